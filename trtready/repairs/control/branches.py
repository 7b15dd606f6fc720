"""If: branches that disagree in rank or kind, and sizes that depend on data inside a branch."""

from collections.abc import Callable
from functools import partial

import numpy as np

from trtready.graph import Graph, Node, Value, dims, dtypes, is_random
from trtready.graph.clone import copy_node
from trtready.graph.control import branches
from trtready.graph.dims import Dim
from trtready.graph.walk import reads
from trtready.repairs.control.padding import Padding
from trtready.repairs.shared import part, reshaped
from trtready.repairs.shared.measuring import Ruler, within_profiles
from trtready.repairs.shared.safety import cannot_fail
from trtready.rewrite.ops import Body, Ops
from trtready.rewrite.rule import Decline, Phase, rule
from trtready.shapes.operators.control import surely_positive
from trtready.target import control
from trtready.target.limit import ANY

_MOST_COPIED = 500
_STILL_SIZED = "padding its tensors leaves a size that depends on the data"
_SAYS_EMPTY: dict[tuple[object, ...], bool] = {
    ("Cast",): False,
    ("Equal", 0): True,
    ("Equal", 0, "flipped"): True,
    ("Greater", 0): False,
    ("GreaterOrEqual", 1): False,
    ("Less", 0, "flipped"): False,
    ("Less", 1): True,
    ("LessOrEqual", 0): True,
}
"""Tests of a count against a constant, which comes first if "flipped", and whether they hold when the count is 0."""


@rule("If", kind="exact", phase=Phase.PATTERN)
def branch_never_taken(node: Node, op: Ops) -> list[Value] | None:
    """The branches of an If differ in rank, and every profile leads to the same one. Only that one is kept.

    Exporters write such an If for `squeeze` on a dynamic axis. The prepared model then holds within the profiles only.
    """
    test = node[0].made_by("Equal")
    if test is None or not control.branch_ranks.test(node) or not (test[0].items and test[1].items):
        return None
    gap = within_profiles(op, test[0].items[0] - test[1].items[0])
    if gap != 0 and not dims.differ(gap, 0):
        return None
    op.note("An If was decided from the ranges that were given, so the prepared model is right only within them.")
    return op.inline(branches(node)[gap != 0])


@rule("If", kind="exact", phase=Phase.PATTERN)
def guard_around_empty(node: Node, op: Ops) -> list[Value] | None:
    """An If skips some work on an empty tensor, and that work has sizes that depend on data, which a branch cannot.

    The work moves out of the If, where it is certain to run without an error on the empty tensor too.
    The If itself goes only if that work then gives the same empty results as the other branch.
    """
    if not control.data_size_in_branch.test(node) or (test := _emptiness(node[0])) is None:
        return None
    count, then_is_empty = test
    then, otherwise = branches(node)
    skipping, working = (then, otherwise) if then_is_empty else (otherwise, then)

    def is_zero(dim: Dim) -> bool:
        return dims.at_least(count, dims.resolve(dim))

    def both_empty(a: Value, b: Value) -> bool:
        """Whether two results have the same shape, with no elements, when the count is 0."""
        if a.rank != b.rank:
            return False
        empty = [is_zero(x) and is_zero(y) for x, y in zip(a.dims, b.dims, strict=True)]
        return any(empty) and all(x == y or both for x, y, both in zip(a.dims, b.dims, empty, strict=True))

    if control.branch_ranks.test(node) or not cannot_fail(op, working.nodes, node[0], is_zero):
        return None
    results = op.inline(working)
    if all(map(both_empty, skipping.outputs, results)):
        return results
    skip = partial(op.inline, skipping)
    return op.branch(node[0], skip, lambda: results) if then_is_empty else op.branch(node[0], lambda: results, skip)


def _emptiness(condition: Value) -> tuple[Dim, bool] | None:
    """Return the size that a condition tests against 0, and whether the condition is true when it is 0."""
    node = condition.node
    if node is None:
        return None
    if node.op in ("Not", "Squeeze", "Unsqueeze", "Reshape") or (node.op == "Cast" and node[0].dtype == dtypes.BOOL):
        inner = _emptiness(node[0])
        return inner and (inner[0], inner[1] != (node.op == "Not"))
    items = tuple(dims.resolve(item) for value in node for item in value.items or (-1,))
    for count, form in ((items[0], (node.op, *items[1:])), (items[-1], (node.op, *items[:-1], "flipped"))):
        if not isinstance(count, int) and dims.at_least(count, 0) and form in _SAYS_EMPTY:
            return count, _SAYS_EMPTY[form]
    return None


@rule("If", kind="exact", phase=Phase.PATTERN)
def data_size_in_branch(node: Node, op: Ops) -> list[Value] | None:
    """A branch has sizes that depend on data, which TensorRT cannot build there. Its work moves out of the If.

    That is done only where the work cannot fail, because it now runs whichever branch is taken.
    """
    if not control.data_size_in_branch.test(node) or control.branch_ranks.test(node):
        return None
    hoisted = [control.has_data_size(graph) for graph in branches(node)]
    if not all(
        cannot_fail(op, graph.nodes, node[0]) for graph, moves in zip(branches(node), hoisted, strict=True) if moves
    ):
        return None
    bodies: list[Body] = [
        partial(list, op.inline(graph)) if moves else partial(op.inline, graph)
        for graph, moves in zip(branches(node), hoisted, strict=True)
    ]
    return op.branch(node[0], *bodies)


@rule(control.data_size_in_branch, kind="rounding")
def data_size_kept_in_branch(node: Node, op: Ops) -> list[Value]:
    """A branch has sizes that depend on data, and might fail if it ran when not taken. It works on padded tensors.

    Each branch gives its results at their greatest size together with their true shapes, and they are cut after the If.
    """
    depth, outside = op.solver.depth, Ruler(op, reads(node))

    def padded(graph: Graph) -> list[Value]:
        padding = Padding(op, graph, depth, outside)
        padding.run(graph.nodes)
        shapes = [op.pack(*map(padding.length, value.dims)) for value in graph.outputs]
        return [*map(padding.take, graph.outputs), *shapes]

    if control.branch_ranks.test(node):
        raise Decline("its branches differ in rank")
    if op.is_redoing(node):
        raise Decline(_STILL_SIZED)
    found = op.branch(node[0], *(partial(padded, graph) for graph in branches(node)))
    if (made := found[0].made_by("If")) and control.data_size_in_branch.test(made):
        raise Decline(_STILL_SIZED)
    results = found[: len(found) // 2]
    for index, (a, b) in enumerate(zip(*(graph.outputs for graph in branches(node)), strict=True)):
        for axis in (axis for axis in range(a.rank) if op.solver.is_local(a.dims[axis] + b.dims[axis])):
            results[index] = part(op, results[index], axis, 0, op.Gather(found[len(results) + index], axis))
    return results


# After the loops, which have a better way for an If whose results grow from pass to pass.
@rule(control.partly_equal_shapes, kind="exact", phase=Phase.TYPES)
def branch_sizes_differ(node: Node, op: Ops) -> list[Value]:
    """The results of an If differ in size along some axes only, which TensorRT for RTX fails on. They leave it flat.

    A decoder that is merged with its cached form has such an If.
    """
    pairs, ruler = list(zip(*(graph.outputs for graph in branches(node)), strict=True)), Ruler(op, reads(node))
    odd = [index for index, pair in enumerate(pairs) if control.is_partly_equal(*pair)]

    def flattened(graph: Graph) -> list[Value]:
        results = op.inline(graph)
        shapes = [op.Shape(results[index]) for index in odd]
        return [*(op.Reshape(v, [-1]) if index in odd else v for index, v in enumerate(results)), *shapes]

    found = op.branch(node[0], *(partial(flattened, graph) for graph in branches(node)))
    for index, shape in zip(odd, found[len(pairs) :], strict=True):
        shared = [x if x == y else None for x, y in zip(*(value.dims for value in pairs[index]), strict=True)]
        if shared.count(None) == 1 and all(dim is None or surely_positive(dim, op.solver) for dim in shared):
            found[index] = op.Reshape(found[index], [-1 if dim is None else ruler(dim) for dim in shared])
        else:
            sizes = (op.Gather(shape, axis) if dim is None else ruler(dim) for axis, dim in enumerate(shared))
            found[index] = reshaped(op, found[index], *sizes)
    return found[: len(pairs)]


@rule("If", kind="exact", phase=Phase.PATTERN)
def lists_from_branches(node: Node, op: Ops) -> list[Value] | None:
    """Both branches of an If give lists of the same length. The If gives their members one by one instead."""
    lengths = [v.container.length if v.container and v.container.kind == "sequence" else None for v in node.outputs]
    counts = [length if isinstance(length, int) and length else None for length in lengths]
    if not any(counts):
        return None

    def unpacked(graph: Graph) -> list[Value]:
        pairs = zip(op.inline(graph), counts, strict=False)
        return [x for v, count in pairs for x in ([op.SequenceAt(v, i) for i in range(count)] if count else [v])]

    found = iter(op.branch(node[0], *(partial(unpacked, graph) for graph in branches(node))))
    return [op.SequenceConstruct(*(next(found) for _ in range(count))) if count else next(found) for count in counts]


@rule(ANY, kind="exact", phase=Phase.PATTERN)
def branches_disagree(node: Node, op: Ops) -> list[Value] | None:
    """The branches of an If give different ranks, lists or optionals. Their readers move into both branches.

    That goes on until the results agree. A branch in which a reader could never run is dropped.
    """
    source = next((value.node for value in node.inputs if value and value.node and _disagrees(value)), None)
    if source is None or (node.op == "Loop" and node.output.container):
        return None
    condition = source[0]
    sources = dict.fromkeys(v.node for v in node if v.node and _disagrees(v) and v.node[0] is condition)
    copied = [inner for other in sources for graph in branches(other) for inner in graph.walk()]
    if len(copied) > _MOST_COPIED or any(map(is_random, copied)):
        return None

    def body(side: int, inline: Callable[[Graph], list[Value]]) -> list[Value]:
        known: dict[Value, Value] = {}
        for other in sources:
            known.update(zip(other.outputs, inline(branches(other)[side]), strict=False))
        return op.emit(copy_node(node, known))

    graphs = [op.subgraph([], partial(body, side, partial(_unsqueezing, op))) for side in (0, 1)]
    runs = [not any(inner.fault for inner in graph.nodes) for graph in graphs]
    if runs[0] != runs[1]:
        if not op.solver.depth:
            test = condition.made_by("Equal")
            if runs[0] and test and test[0].items and test[1].items:
                op.solver.equal(test[0].items[0], test[1].items[0])
            condition.replace_with(op.constant(np.full(condition.sizes or (), runs[0])))
        return body(runs.index(True), op.inline)
    return op.multi("If", len(node.outputs), condition, then_branch=graphs[0], else_branch=graphs[1])


def _disagrees(value: Value) -> bool:
    """Whether an If gives this value as a container, in two ranks, or as two shape vectors of different lengths."""
    node = value.node
    if node is None or node.op != "If" or node.fault:
        return False
    a, b = (graph.outputs[node.outputs.index(value)] for graph in branches(node))
    if a.container or b.container or a.shape is None or b.shape is None:
        return bool(a.container or b.container)
    return a.rank != b.rank or (
        a.shape != b.shape and a.items is not None and b.items is not None and not node[0].from_data
    )


def _unsqueezing(op: Ops, branch: Graph) -> list[Value]:
    """Inline a branch. The builder checks both branches at every size, so a lone Squeeze becomes a Gather."""
    node = branch.nodes[0] if len(branch.nodes) == 1 else None
    axes = node[1].ints if node and node.op == "Squeeze" and len(node.inputs) > 1 else None
    if node is None or not axes or len(axes) > 1 or branch.outputs != node.outputs:
        return op.inline(branch)
    return [op.Gather(node[0], 0, axis=axes[0])]
