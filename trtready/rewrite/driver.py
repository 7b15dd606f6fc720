"""The one driver. It walks the graph in running order, and examines each node that is new or has changed:

upgrade its opset, mend it, infer its shapes, fold it, and repair it. What a rule makes is examined at once,
and a replacement marks only its readers, so the cost follows the size of the model and of the changes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from trtready.errors import BUGS, InputError, internal_fault
from trtready.fold.constants import Constants
from trtready.fold.scope import Scope
from trtready.fold.simplify import SIMPLIFICATIONS
from trtready.graph import Graph, Model, Node, UnknownRank, Value, is_invalid, schemas
from trtready.graph.clone import copy_node
from trtready.graph.load import MOST_NODES
from trtready.rewrite import functions, opsets
from trtready.rewrite.lookup import Lookup
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, Rule
from trtready.rewrite.settings import Settings
from trtready.shapes import bodies
from trtready.shapes.form import check_form
from trtready.shapes.infer import has_rule, infer, inherit
from trtready.shapes.registry import Out, Unknown
from trtready.shapes.solver import ShapeError, Solver
from trtready.target.operands import ill_typed

_DEEPEST_REWRITE = 40
_MOST_REPEATS = 4
"""How often one rule may nest on the same If or Loop. Each time may multiply the size of its bodies."""
_MOST_SWEEPS = 32
"""A sweep is repeated only for what a later node taught about an earlier one. Real models need a few."""
_CIRCLE = "the repairs for this node go round in a circle"
_SKETCH_NODES = 12


class Use(NamedTuple):
    """One application of a rule."""

    rule: str
    place: str
    """The user's name for the node or tensor."""
    before: Node | None = None
    after: Sequence[Node] = ()


class Driver:
    """Runs shape inference, constant folding and the rules over one model, until nothing changes."""

    def __init__(self, model: Model, solver: Solver, settings: Settings) -> None:
        self.model, self.solver, self.settings = model, solver, settings
        self._in_hand: list[Node] = []
        """The nodes that are being replaced, outermost first: what a rule makes may be repaired in turn."""
        self.constants = Constants(model, self._in_hand, self._note_bug)
        self.op = Ops(self)
        self.uses: list[Use] = []
        self.notes: dict[str, None] = {}
        """What to tell the user, as an ordered set."""
        self.active: list[str] = []
        """The names of the rules that are running, outermost first."""
        self.may_hide_a_batch = False
        """Whether a Reshape was met that only `Settings.free_every_batch` would change."""
        self.phase = Phase.MEND
        self._scope = Scope()
        self._attempts: list[tuple[str, str, tuple[str, str], int]] = []
        """For each node in hand: the rule's name, the node's operator and origin, and the depth of its graph."""
        self._is_circling = False
        """Whether repairs have nested too deep. None is tried until the outermost one has returned."""
        self._made = 0
        self._changed = False
        self._model_rules = [rule for rule in settings.rules if rule.on_model]
        self._waivers = {rule.name: [entry.name for entry in rule.limits] for rule in settings.rules if rule.waives}
        node_rules = (rule for rule in settings.rules if rule.on_node)
        self._node_rules = sorted(node_rules, key=lambda rule: (rule.phase, rule.last))
        self._mends = self._select(lambda phase: phase == Phase.MEND)
        self._current = self._so_far = Lookup([])

    def run(self, phases: Iterable[Phase] = Phase) -> None:
        for phase in phases:
            self._enter(phase)
            self.settle()

    def settle(self) -> None:
        """Sweep until nothing is dirty and nothing new is learned."""
        graph = self.model.graph
        for _ in range(_MOST_SWEEPS):
            version, self._changed = self.model.space.version, False
            self._sweep(graph, None)
            self._current = Lookup([])
            if self._changed:
                graph.prune(set(self.op.excesses.inputs))
            learned = version != self.model.space.version
            if not learned and not (self._changed and any(node.dirty for node in graph.walk())):
                return
        error = RuntimeError(f"the graph still changes after {_MOST_SWEEPS} sweeps")
        self.notes[str(internal_fault("the driver", error))] = None

    def emit(self, node: Node) -> list[Value]:
        """Place a new node, which stands for the one being replaced."""
        self._made += 1
        if self._made > MOST_NODES:
            raise InputError(f"the repaired model grows past the limit of {MOST_NODES:,} nodes")
        if self._in_hand:
            parent = self._in_hand[-1]
            if not node.origin[0]:
                node.origin = parent.origin
            node.rules = tuple(dict.fromkeys((*node.rules, *parent.rules, *self.active[-1:])))
            waived = self._waivers.get(self.active[-1], ()) if self.active else ()
            if waived or parent.waived:
                node.waived = tuple(dict.fromkeys((*node.waived, *parent.waived, *waived)))
        return list(self._place(node))

    def inline(self, graph: Graph, known: dict[Value, Value]) -> list[Value]:
        """Place copies of a graph's nodes, and return its outputs. `known` maps its values to those to read.

        All are copied before the first is placed, so that each is examined with its readers in sight.
        """
        copy = Graph()
        for node in graph.nodes:
            if node.alive:
                copy.nodes.append(copy_node(node, known))
                known.update(zip(node.outputs, copy.nodes[-1].outputs, strict=True))
        copy.exit.set_inputs(known.get(value, value) for value in graph.outputs)
        for node in copy.nodes:
            self.emit(node)
        copy.exit.alive = False
        return copy.outputs

    def expand(self, body: Graph) -> list[Value]:
        """Place the nodes of a function body, which nothing else owns."""
        for node in body.walk():
            node.name, node.origin = "", self._in_hand[-1].origin
            for value in node.outputs:
                value.name = ""
        body.prune()
        for node in body.nodes:
            self.emit(node)
        body.exit.alive = False
        return body.outputs

    def subgraph(self, slots: Sequence[bodies.Slot], body: Callable[..., Sequence[Value]]) -> Graph:
        with self._inside(self._scope) as scope:
            inputs = [slot.value(self.solver) for slot in slots]
            graph = Graph(inputs, (), body(*inputs))
            graph.nodes = scope.nodes
        return graph

    def settled_body(self, node: Node, body: Callable[..., Sequence[Value]]) -> Graph:
        """Return a loop's body, made anew with ever less assumed of the carried shapes until a pass keeps to that."""
        slots = bodies.first_slots(node, self.solver)
        while True:
            uses = len(self.uses)
            trial = self.subgraph(slots, body)
            wider = bodies.widen(node, slots, trial)
            if wider == slots:
                return trial
            trial.discard()
            slots, self.uses[uses:] = wider, []

    def record(self, rule: str, place: Node | str, after: Sequence[Node] = ()) -> None:
        self._changed = True
        if isinstance(place, str):
            self.uses.append(Use(rule, place))
        else:
            place.rules += (rule,)
            self.uses.append(Use(rule, place.origin[0], place, after))

    def is_redoing(self, node: Node) -> bool:
        """Whether the running rule is also at work further out, on a node of the same kind, origin and depth."""
        return self._attempts.count((self.active[-1], node.op, node.origin, self.solver.depth)) > 1

    def _select(self, wanted: Callable[[Phase], bool]) -> Lookup:
        return Lookup([rule for rule in self._node_rules if wanted(rule.phase)])

    def _enter(self, new: Phase) -> None:
        self.phase = new
        self._so_far = self._select(lambda phase: Phase.MEND < phase <= new)
        self._current = self._select(lambda phase: Phase.MEND < phase == new)
        if new == Phase.SIZES and any(node.fault for node in self.model.graph.walk()):
            return  # These rules follow sizes through the whole graph, and the model is blocked anyway.
        for rule in self._model_rules:
            if rule.phase == new and rule.on_model:
                self.active.append(rule.name)
                try:
                    with suppress(UnknownRank):
                        rule.on_model(self.model, self.op)
                except BUGS as error:  # The graph may be half edited, so there is no going on.
                    raise internal_fault(f"the repair {rule.name}", error) from error
                self.active.pop()

    @contextmanager
    def _inside(self, outer: Scope | None) -> Iterator[Scope]:
        saved, depth = self._scope, self.solver.depth
        self._scope, self.solver.depth = Scope(outer), depth + (outer is not None)
        try:
            yield self._scope
        finally:
            self._scope, self.solver.depth = saved, depth

    def _sweep(self, graph: Graph, outer: Scope | None) -> None:
        with self._inside(outer) as scope:
            for node in graph.nodes:
                if node.alive:
                    self._place(node)
            self._refresh(graph.exit)
            graph.nodes = scope.nodes

    def _refresh(self, node: Node) -> None:
        """Apply what the solver has learned to the node's operands, and mark the nodes around those that change."""
        version = self.model.space.version
        for value in node.inputs:
            if value is not None and value.stamp != version and self.solver.refresh(value):
                self._changed = True
                for other in (*value.uses, value.node or node):
                    other.dirty = True

    def _place(self, node: Node) -> list[Value]:
        """Put the node in the graph, or what replaces it, and return the outputs that then stand."""
        self._refresh(node)
        if node.attrs and not node.dirty:
            for graph in node.subgraphs:
                graph.exit.dirty, made = False, self._made
                self._sweep(graph, self._scope)
                node.dirty |= graph.exit.dirty
                node.refusals = node.refusals if made == self._made else None  # Limits look into subgraphs.
        start = len(self._scope.nodes)
        new = self._examine(node) if node.dirty else self._repair(node, self._current)
        if new is None:
            node.dirty = False
            self._scope.nodes.append(node)
            return node.outputs
        return self._replace(node, new, start)

    def _examine(self, node: Node) -> Sequence[Value | None] | None:
        self._changed = True
        node.refusals = node.declined = node.crash = None
        node.fault = ""
        if node.version and ((new := self._adopt(node)) is not None or node.fault):
            return new
        if not node.outputs:
            return ()
        mends = self._mends.matching(node.op, (ill_typed.name,) if ill_typed.test(node) else ())
        if mends and (new := self._apply(node, mends)) is not None:
            return new
        if node.op == "If" and (new := self._taken_branch(node)) is not None:
            return new
        self._infer(node)
        if not node.fault and (new := self._fold(node)) is not None:
            return new
        return self._repair(node, self._so_far)

    def _adopt(self, node: Node) -> Sequence[Value | None] | None:
        """Inline the function that a node from the file calls, or upgrade the node to the working opset."""
        if node.op in self.model.functions:
            return self._try(node, "local_function", lambda: self.expand(functions.local_body(node, self.model)))
        if len(node.outputs) > 1 and not self._in_hand:
            _drop_unread_outputs(node)
        if not opsets.needs_upgrade(node):
            node.version = 0
            return None
        version, outdated, form = node.version, opsets.is_outdated(node), _form(node)
        node.version = 0
        try:
            new = self._try(node, "", lambda: opsets.upgrade(node, version, self.op))
        except ShapeError as error:
            node.fault, node.version = str(error), version
            return None
        if outdated and (new is not None or form != _form(node)):
            self.record("old_opset", node)
        self._refresh(node)
        return new

    def _taken_branch(self, node: Node) -> list[Value] | None:
        """Inline the branch of an If whose condition is constant."""
        condition = node.optional(0)
        name = "else_branch" if condition is None or condition.items == (0,) else "then_branch"
        branch = node.attrs.get(name)
        if condition is None or condition.items not in ((0,), (1,)) or not isinstance(branch, Graph):
            return None
        if len(branch.outputs) < len(node.outputs):
            return None
        return self.inline(branch, {})

    def _infer(self, node: Node) -> None:
        given = None
        try:
            if node.op in ("Loop", "Scan", "SequenceMap"):
                check_form(node)
                self._settle_body(node)
            elif not has_rule(node.op) and functions.has_standard_body(node.op):
                check_form(node)
                given = self._facts_from_body(node)
            elif node.attrs:
                for graph in node.subgraphs:
                    self._sweep(graph, self._scope)
        except ShapeError as error:
            node.fault = str(error)
            return
        infer(node, self.solver, self.model, given)

    def _settle_body(self, node: Node) -> None:
        original: Graph = node.attrs["body"]
        trial = self.settled_body(node, lambda *inputs: self.op.inline(original, inputs))
        trial.name = original.name
        for new, old in zip(trial.inputs, original.inputs, strict=True):
            new.name = old.name
        original.discard()
        node.attrs["body"] = trial

    def _facts_from_body(self, node: Node) -> list[Out] | None:
        """Infer an operator that has no shape rule, from a throw-away copy of the body that ONNX defines for it."""
        uses, phase, rules = len(self.uses), self.phase, self._so_far
        self.phase, self._so_far = Phase.MEND, Lookup([])
        with self._inside(self._scope) as scope:
            try:
                results = self._try(node, "", lambda: self.op.function_body(node))
            finally:
                self.phase, self._so_far, self.uses[uses:] = phase, rules, []
                Graph((), scope.nodes).discard()

        def outside(value: Value) -> Out:
            shape = value.shape and [Unknown(True) if self.solver.is_local(dim) else dim for dim in value.shape]
            return Out(shape, value.dtype, container=value.container)

        return [outside(value or Value()) for value in results] if results else None

    def _fold(self, node: Node) -> Sequence[Value] | None:
        """Try constant folding, then simplification, then common subexpression elimination."""
        if (new := self.constants.evaluate(node)) is not None or self.settings.constants_only:
            return new
        if (new := self.constants.from_items(node)) is not None:
            return new
        simplify = SIMPLIFICATIONS.get(node.op)
        if simplify and len(node.outputs) == 1 and (same := simplify(node, self.model)) is not None:
            return [same]
        return self._scope.find(node)

    def _repair(self, node: Node, rules: Lookup) -> Sequence[Value | None] | None:
        if node.refusals is None and self.phase >= Phase.LOWER:
            node.refusals = self.settings.target.refusals(node)
        matching = rules.matching(node.op, node.refusals or ())
        return self._apply(node, matching) if matching else None

    def _apply(self, node: Node, rules: list[Rule]) -> Sequence[Value | None] | None:
        for rule in rules:
            if rule.on_node and (new := self._try(node, rule.name, rule.on_node, node, self.op)) is not None:
                return new
        return None

    def _try(
        self, node: Node, name: str, function: Callable[..., Value | Sequence[Value | None] | None], *arguments: object
    ) -> Sequence[Value | None] | None:
        """Run a rule or another rewrite, and return its replacement. One with a name is recorded if it gives any."""
        scope = self._scope
        start, uses, made = len(scope.nodes), len(self.uses), self._made
        attempt = name, node.op, node.origin, self.solver.depth
        is_too_deep = len(self._in_hand) > _DEEPEST_REWRITE
        is_copying_bodies = bool(name and node.attrs and node.subgraphs)
        if is_too_deep or (is_copying_bodies and self._attempts.count(attempt) >= _MOST_REPEATS):
            self._is_circling = True
        elif not self._in_hand:
            self._is_circling = False
        if is_too_deep or (name and self._is_circling):
            node.declined = _CIRCLE, ""
            return None
        self._in_hand.append(node)
        self._attempts.append(attempt)
        if name:
            self.active.append(name)
        result = None
        try:
            result = function(*arguments)
        except UnknownRank:
            pass
        except Decline as error:
            node.declined = error.reason, error.hint
        except ShapeError as error:
            if not name:
                raise
            node.declined = f"it {error}", ""
        except BUGS as error:
            if not name:  # A node that is half upgraded might mean something else.
                raise internal_fault(f"the reading of a {node.op}", error) from error
            if not _is_malformed(node):
                self._note_bug(node, f"the repair {name}", error)
        finally:
            self._in_hand.pop()
            self._attempts.pop()
            if name:
                self.active.pop()
        self._changed |= made != self._made
        if name and self._is_circling:
            node.declined, result = (_CIRCLE, ""), None
        if result is None:
            if name:
                del self.uses[uses:]
            return None
        new = [result] if isinstance(result, Value) else result
        if any(node.uses_output(i) and (i >= len(new) or new[i] is None) for i in range(len(node.outputs))):
            node.declined = f"the repair {name} cannot give every output that is read", ""
            return None
        if name:
            self.record(name, node, scope.nodes[start : start + _SKETCH_NODES])
        return new

    def _note_bug(self, node: Node, where: str, error: Exception) -> None:
        """Report a crash that only leaves work undone. If the node then blocks, `blockers_of` raises it."""
        node.crash = internal_fault(where, error)
        self.notes[str(node.crash)] = None

    def _replace(self, node: Node, new: Sequence[Value | None], start: int) -> list[Value]:
        self._changed = True
        node.alive = False
        results = []
        for old, value in zip(node.outputs, new, strict=False):
            results.append(value or old)
            if value is None:
                continue
            if value.tensor is None:
                inherit(old, value, self.solver)
            if len(self._scope.nodes) > start or value.tensor:
                _hand_on_names(node, old, value)
            old.replace_with(value)
        kept = [graph for other in self._scope.nodes[start:] for graph in other.subgraphs] if node.subgraphs else []
        for graph in node.subgraphs:
            if graph not in kept:
                graph.discard()
        return results + node.outputs[len(results) :]


def _form(node: Node) -> tuple[str, int, int]:
    return node.op, len(node.inputs), len(node.attrs)


def _is_malformed(node: Node) -> bool:
    """Whether a rule could not be expected to cope with the node, because it or the maker of an operand is invalid.

    The form is checked here too, since the rules that mend meet a node before inference does.
    """
    try:
        check_form(node)
    except ShapeError:
        return True
    return is_invalid(node) or any(value.node and value.node.fault for value in node)


def _hand_on_names(node: Node, old: Value, new: Value) -> None:
    if not new.name:
        new.name = old.name
    if new.node is not None and not new.node.name and node.name and new.node.origin == node.origin:
        new.node.name, new.node.extra, node.name = node.name, node.extra, ""


def _drop_unread_outputs(node: Node) -> None:
    found = schemas.signature(node.op)
    if found is None or node.attrs.get("training_mode") or opsets.may_train_by_its_outputs(node):
        return
    while (last := len(node.outputs) - 1) and last in found.optional_outputs and not node.uses_output(last):
        node.outputs.pop()
