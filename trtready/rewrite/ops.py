"""`op`, with which a rule writes its replacement as a formula: `op.Sub(x, op.Mul(q, y))`.

Each node is inferred, folded and repaired as it is made. So the value that comes back has its facts,
may be a constant or an earlier value, and may come from other operators than the one asked for.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from trtready.graph import EXIT, Graph, Model, Node, Value, dtypes, schemas
from trtready.graph.clone import copy_graph
from trtready.graph.dtypes import Array
from trtready.graph.edit import Editor
from trtready.graph.tensor import Tensor
from trtready.rewrite import functions
from trtready.rewrite.rule import Decline
from trtready.shapes.bodies import Slot, slot_of
from trtready.shapes.solver import Solver

if TYPE_CHECKING:
    from trtready.rewrite.driver import Driver
    from trtready.rewrite.settings import Settings

Operand: TypeAlias = "Value | float | Array | np.generic | Sequence[Any] | None"
"""A Python number, or a list of them, takes the type of the operand that it must match: else int64, float32 or bool.
A list that holds values is joined into one int64 vector, as for a shape."""
Body: TypeAlias = Callable[..., Sequence[Value]]

_DEEPEST_FORCE = 200
_LONGEST_RANGE = 1 << 22


class Operator(Protocol):
    def __call__(self, *operands: Operand, **attrs: Any) -> Value: ...


class Ops:
    """Makes the nodes of a replacement, in the form of opset 21 and later. An attribute given as None is left out."""

    def __init__(self, driver: "Driver") -> None:
        self._driver = driver
        self.model: Model = driver.model
        self.solver: Solver = driver.solver
        self.settings: Settings = driver.settings
        self.excesses = Node(EXIT, [], outputs=0)
        """Its operands are booleans of the main graph, true in a run that has passed the size limit."""
        self.overrules_original = False
        """Set by a rule that, on evidence of the exporter, reads a node that runs in another way than ONNX does.

        The checks then hold the model to that reading. Otherwise the untouched file has the first word.
        """
        self.has_misplaced_slopes = False
        """Whether a PRelu was met that cannot run, which shows how the exporter meant the others."""
        self.ranges: dict[Value, tuple[int, int]] = {}
        """Values that rules know to hold only whole numbers between two bounds."""
        self.carriers: dict[str, Value] = {}
        """By the name of a narrow integer tensor, the float tensor that rules read the same numbers from."""

    def __getattr__(self, op: str) -> Operator:
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *operands, **attrs: self.multi(op, 1, *operands, **attrs)[0]

    def multi(self, op: str, outputs: int, /, *operands: Operand, **attrs: Any) -> list[Value]:
        """Make a node with several outputs, and return them."""
        inputs = [self._operand(op, index, operands) for index in range(len(operands))]
        given = {name: _attribute(content) for name, content in attrs.items() if content is not None}
        return self._driver.emit(Node(op, inputs, given, outputs))

    def emit(self, node: Node) -> list[Value]:
        """Place a node that is made by hand, such as a copy."""
        return self._driver.emit(node)

    def redo(self, node: Node, operands: Sequence[Operand] | None = None, /, **attrs: Any) -> list[Value]:
        """Make the node again, with other operands or attributes. None removes an attribute."""
        own = {
            name: copy_graph(item, {}) if isinstance(item, Graph) else item
            for name, item in node.attrs.items()
            if name not in attrs
        }
        return self.multi(node.op, len(node.outputs), *(operands or node.inputs), **own, **attrs)

    def constant(self, content: "float | Sequence[Any] | Array | np.generic | Tensor", dtype: int = 0) -> Value:
        if isinstance(content, Tensor):
            return self.model.constant(content)
        array = np.asarray(content, str if dtype == dtypes.STRING else None)
        if not dtype and not isinstance(content, np.ndarray | np.generic) and array.dtype.kind == "f":
            dtype = dtypes.FLOAT if array.size else dtypes.INT64
        with np.errstate(over="ignore"):
            return self.model.constant(array.astype(dtypes.to_numpy(dtype)) if dtype else array)

    def cast(self, x: Value, dtype: int) -> Value:
        return x if x.dtype == dtype else self.Cast(x, to=dtype)

    def dim(self, x: Value, axis: int) -> Value:
        """Return the size of one axis, as an int64 vector of one element."""
        return self.Shape(x, start=axis, end=axis + 1 or None)

    def scalar(self, x: Value) -> Value:
        """Return a tensor of one element as rank 0."""
        return x if x.shape == () else self.Reshape(x, [])

    def pack(self, *parts: int | Value) -> Value:
        """Join numbers, scalars and vectors into one int64 vector."""
        vectors = [
            self.cast(self.Unsqueeze(part, [0]) if part.shape == () else part, dtypes.INT64)
            if isinstance(part, Value)
            else self.constant([part], dtypes.INT64)
            for part in parts
        ]
        return self.Concat(*vectors, axis=0) if vectors else self.constant([])

    def full(self, shape: Operand, fill: float, dtype: int) -> Value:
        return self.Expand(self.constant(fill, dtype), shape)

    def arange(self, count: int | Value) -> Value:
        """Return the numbers from 0 up to `count`, as int64."""
        return self.Range(0, self.scalar(count) if isinstance(count, Value) else count, 1)

    def force(self, value: Value, depth: int = 0) -> Value:
        """Return the value as a constant if only constants feed it, whatever the budget on growth, or else as it is."""
        node = value.node
        if node is None or value.from_data or depth > _DEEPEST_FORCE:
            return value
        inputs = []
        for operand in node.inputs:
            inputs.append(operand and self.force(operand, depth + 1))
            if (forced := inputs[-1]) and forced.tensor is None:
                return value
        twin = Node(node.op, inputs, node.attrs, 0)
        twin.outputs, twin.alive = node.outputs, False
        results = self._driver.constants.evaluate(twin, force=True)
        return results[node.outputs.index(value)] if results else value

    def inline(self, graph: Graph, inputs: Sequence[Value] = ()) -> list[Value]:
        """Copy a subgraph's nodes to here, reading `inputs` for its own, and return its outputs."""
        return self._driver.inline(graph, dict(zip(graph.inputs, inputs, strict=True)))

    def function_body(self, node: Node, opset: int = 0) -> list[Value] | None:
        """Inline the body that ONNX defines for the operator: by default, the one of the model's opset."""
        body = functions.standard_body(node, self.model, opset)
        return None if body is None else self._driver.expand(body)

    def subgraph(self, slots: Sequence[Slot], body: Body) -> Graph:
        """Return a graph with these inputs, whose nodes `body` makes with this same `op`. It may read outer values."""
        return self._driver.subgraph(slots, body)

    def branch(self, condition: Value, then: Body, otherwise: Body) -> list[Value]:
        """Make an If whose branches the two functions write, and return its outputs."""
        first, second = self.subgraph([], then), self.subgraph([], otherwise)
        return self.multi("If", len(first.outputs), condition, then_branch=first, else_branch=second)

    def loop(self, trips: Operand, condition: Value | None, carried: Sequence[Value], body: Body) -> list[Value]:
        """A Loop whose state keeps its shapes.

        `body(index, condition, *carried)` returns the next condition, the next state, and any scan outputs.
        """
        graph = self.subgraph([Slot(dtypes.INT64, ()), Slot(dtypes.BOOL, ()), *map(slot_of, carried)], body)
        return self.multi("Loop", len(graph.outputs) - 1, trips, condition, *carried, body=graph)

    def changing_loop(self, trips: Value | None, condition: Value, carried: Sequence[Value], body: Body) -> list[Value]:
        """A Loop whose state may change its shapes. `body` is as for `loop`, and may be called several times."""
        node = Node("Loop", [trips, condition, *carried], outputs=0)
        graph = node.attrs["body"] = self._driver.settled_body(node, body)
        node.outputs = [Value(node=node) for _ in graph.outputs[1:]]
        return self.emit(node)

    @property
    def rule(self) -> str:
        """The name of the rule in hand."""
        return self._driver.active[-1]

    def has_applied(self) -> bool:
        """Whether the rule in hand has repaired any earlier node."""
        return any(use.rule == self.rule for use in reversed(self._driver.uses))

    def is_redoing(self, node: Node) -> bool:
        """Whether the rule in hand has met the node that it is itself making, and so would go round in a circle."""
        return self._driver.is_redoing(node)

    def editor(self) -> Editor:
        """For a model rule: return an editor whose new nodes are put down to the rule."""
        return Editor(self.model, self.rule)

    def record(self, place: Node | str) -> None:
        """For a model rule: it has repaired this node, or this input or output."""
        self._driver.record(self._driver.active[-1], place)

    def note(self, text: str) -> None:
        """Tell the user something that the rule's summary does not. It is shown once."""
        self._driver.notes[text] = None

    def suspect_batch(self) -> None:
        """Report that a Reshape was left alone whose target may hold a baked batch."""
        self._driver.may_hide_a_batch = True

    def _operand(self, op: str, index: int, operands: Sequence[Operand]) -> Value | None:
        operand = operands[index]
        if operand is None or isinstance(operand, Value):
            return operand
        if isinstance(operand, np.ndarray | np.generic):
            return self.constant(operand)
        if isinstance(operand, range) and len(operand) > _LONGEST_RANGE:
            raise Decline(f"it would need a table of {len(operand):,} numbers")
        if isinstance(operand, Sequence) and any(isinstance(part, Value) for part in operand):
            return self.pack(*operand)
        found = schemas.signature(op)
        variable = found.input_variable(index) if found else ""
        if found and variable:
            for position, other in enumerate(operands):
                if isinstance(other, Value) and other.dtype and found.input_variable(position) == variable:
                    return self.constant(operand, other.dtype)
            if len(found.allowed[variable]) == 1:
                return self.constant(operand, next(iter(found.allowed[variable])))
        return self.constant(operand)


def _attribute(content: Any) -> Any:
    if isinstance(content, np.ndarray):
        return Tensor.of(content)
    if isinstance(content, list | tuple | range):
        return tuple(map(_attribute, content))
    if isinstance(content, np.generic):
        content = content.item()
    return int(content) if isinstance(content, bool) else content
