"""Control flow inside or after other control flow, in the forms that TensorRT for RTX fails on."""

from collections.abc import Iterable

from trtready.graph import Graph, Node, Value, dims, dtypes
from trtready.graph.clone import copy_graph, copy_node
from trtready.graph.control import branches, runs_to_the_end, scan_outputs, trip_count
from trtready.graph.data_sizes import from_contents
from trtready.graph.dims import Dim
from trtready.graph.operators import names
from trtready.graph.walk import reads
from trtready.repairs.control.looping import is_true
from trtready.repairs.shared.measuring import Ruler
from trtready.repairs.shared.safety import cannot_fail
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, rule
from trtready.shapes.operators.control import surely_positive
from trtready.target import builder_faults, control

_COSTLY = names("Conv ConvTranspose Gemm MatMul")


@rule(control.loop_reads_loop, kind="exact", phase=Phase.TYPES)
def loop_reads_loop(node: Node, op: Ops) -> list[Value]:
    """A Loop's body reads the result of a Loop or If, which TensorRT for RTX fails on. `Max(x, x)` goes between."""
    known = {
        value: (op.Or if value.dtype == dtypes.BOOL else op.Max)(value, value)
        for value in control.results_of_loops(node)
    }
    return op.redo(node, **{name: copy_graph(g, known) for name, g in node.attrs.items() if isinstance(g, Graph)})


@rule(control.nested_control, builder_faults.loop_in_branch, kind="exact", phase=Phase.TYPES)
def nested_control(node: Node, op: Ops) -> list[Value]:
    """An If holds another with dynamic results, or Loops that feed each other, which TensorRT for RTX fails on.

    The nest becomes a row of Ifs. Each does one stretch of the work if its conditions hold, and else gives zeros.
    The same is tried after a failed build for a branch whose Loop reads values from outside its body.
    """
    if control.branch_ranks.test(node) or any(value.container for value in node.outputs):
        raise Decline("its branches differ in rank or kind")
    if op.rule in node.rules and not any(inner.op == "If" for graph in branches(node) for inner in graph.nodes):
        raise Decline("its loops stack their results, so they cannot leave the branch")
    return _Row(op, node).choose(node, None)


@rule("If", kind="exact", phase=Phase.PATTERN)
def growing_loop_in_branch(node: Node, op: Ops) -> list[Value] | None:
    """A branch holds a Loop whose shapes change, for a count of passes that depends on data. The Loop leaves the If.

    Its results have sizes that depend on data, which TensorRT cannot build in a branch.
    It makes no pass unless the branch is taken.
    """
    if control.branch_ranks.test(node) or op.is_redoing(node) or not _holds_growing_loop(node):
        return None
    if any(value.container for graph in branches(node) for inner in graph.walk() for value in inner.outputs):
        return None
    return _Row(op, node).choose(node, None)


def _holds_growing_loop(node: Node) -> bool:
    """Whether a branch holds a Loop whose shapes change, and whose count of passes is known only as it runs."""
    for inner in (inner for graph in branches(node) for inner in graph.nodes):
        if inner.op == "Loop" and not inner.fault and not scan_outputs(inner) and control.changing_shapes.test(inner):
            trips = trip_count(inner)
            if trips is None or from_contents(trips) or not runs_to_the_end(inner):
                return True
    return False


class _Row:
    """Writes a nest of Ifs and Loops as a row of them. `taken` is always the condition under which a part runs."""

    def __init__(self, op: Ops, root: Node) -> None:
        self.op, self.ruler, self.depth = op, Ruler(op, reads(root)), op.solver.depth
        self.known: dict[Value, Value] = {}
        """What stands in the row for each value of the nest. Where its branch is not taken, it holds anything."""

    def choose(self, node: Node, taken: Value | None) -> list[Value]:
        """Write out both branches of an If, and return a choice between their results."""
        op = self.op
        condition = self.known.get(node[0], node[0])
        if taken is not None and condition.sizes is None:
            raise Decline("an inner condition may not be one element where its branch is not taken")
        test = op.scalar(condition)
        then, otherwise = (
            self._branch(graph, side if taken is None else op.And(taken, side))
            for graph, side in zip(branches(node), (test, op.Not(test)), strict=True)
        )
        if all(a.dims == b.dims for a, b in zip(then, otherwise, strict=True)):
            return [op.Where(test, a, b) for a, b in zip(then, otherwise, strict=True)]
        return op.branch(test, lambda: then, lambda: otherwise)

    def _branch(self, graph: Graph, taken: Value) -> list[Value]:
        """Write out one branch, cut into stretches at its Ifs and Loops, and return its results."""
        stretch: list[Node] = []
        for node in graph.nodes:
            if node.op != "If" and (node.op != "Loop" or scan_outputs(node)):
                stretch.append(node)
                continue
            self._place(stretch, taken)
            stretch = []
            results = self.choose(node, taken) if node.op == "If" else self._loop(node, taken)
            self.known.update(zip(node.outputs, results, strict=False))
        self._place(stretch, taken)
        return [self.known.get(value, value) for value in graph.outputs]

    def _loop(self, node: Node, taken: Value) -> list[Value]:
        """Move a Loop out of a branch, so that it makes no pass unless the branch is taken."""
        twin = copy_node(node, dict(self.known))
        twin.set_input(1, self.op.And(taken, is_true(self.op, twin.optional(1))))
        return self.op.emit(twin)

    def _place(self, stretch: list[Node], taken: Value) -> None:
        """Write nodes that hold no control flow: as they are if that is cheap and safe, and else in an If."""
        op, inside = self.op, set(stretch)
        read = [self.known.get(value, value) for node in stretch for value in node]
        cheap = all(node.op not in _COSTLY for node in stretch) and all(self._is_outer(value.dims) for value in read)
        if cheap and cannot_fail(op, stretch, taken, operands=self.known):
            self._copy(stretch, self.known)
            return
        needed = [value for node in stretch for value in node.outputs if not inside.issuperset(value.consumers())]
        sizes = [value for value in needed if value.items and self._is_outer(value.items)]
        results = [value for value in needed if value not in sizes]

        def work() -> list[Value]:
            known = self._copy(stretch, dict(self.known))
            return [known[value] for value in results]

        def zeros() -> list[Value]:
            return [op.full(self.ruler.shape(map(self._idle_size, v.dims)), 0, v.dtype) for v in results]

        self.known.update(zip(results, op.branch(taken, work, zeros) if results else (), strict=True))
        for value in sizes:
            self.known[value] = op.cast(op.Reshape(self.ruler.shape(value.items or ()), list(value.dims)), value.dtype)

    def _idle_size(self, dim: Dim) -> Dim:
        """The size of a stand-in for a result. `length - 3` may be negative where its branch is not taken."""
        if not self._is_outer([dim]):
            return 1
        return dim if surely_positive(dim, self.op.solver) else dims.maximum(dim, 0)

    def _copy(self, stretch: list[Node], known: dict[Value, Value]) -> dict[Value, Value]:
        for node in stretch:
            known.update(zip(node.outputs, self.op.emit(copy_node(node, known)), strict=True))
        return known

    def _is_outer(self, sizes: Iterable[Dim]) -> bool:
        """Whether the sizes mean something outside the nest."""
        return all(symbol.depth <= self.depth for dim in sizes for symbol in dims.symbols_of(dims.resolve(dim)))
