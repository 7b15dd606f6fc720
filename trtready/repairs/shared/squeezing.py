"""Which axes a Squeeze without axes drops, and whether it matters where that changes from run to run."""

from collections.abc import Sequence

from trtready.graph import EXIT, Node, Value, dims
from trtready.graph.dims import Dim
from trtready.graph.operators import names
from trtready.repairs.shared.measuring import within_profiles
from trtready.repairs.shared.safety import ELEMENTWISE
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline

_DEFAULT_AXIS = {
    **dict.fromkeys(names("ArgMax ArgMin Gather Split"), 0),
    **dict.fromkeys(names("Hardmax LogSoftmax LpNormalization Softmax TopK"), -1),
}
_KEEP_THE_RANK = names("CumSum Hardmax LogSoftmax LpNormalization Softmax")
_HINT = "Give the Squeeze its axes in the export, or a range with --dim in which that size is always 1, or never."


def axes_to_squeeze(node: Node, op: Ops) -> list[int]:
    """Return the axes that are always 1. Raise `Decline` if one that is sometimes 1 is seen to change a result."""
    shape = node[0].dims
    sizes = [within_profiles(op, dim) for dim in shape]
    axes = [axis for axis, size in enumerate(sizes) if size == 1]
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    for place, axis in enumerate(kept):
        if _is_sometimes_one(op, shape[axis], sizes[axis]) and _changes_results(node.output, place, len(kept)):
            raise Decline(f"the model computes something else in the runs where its axis {axis} is 1", _HINT)
    if any(shape[axis] != 1 for axis in axes):
        op.note("A Squeeze took its axes from the given ranges, so the prepared model is right only within them.")
    return axes


def _is_sometimes_one(op: Ops, dim: Dim, within: Dim) -> bool:
    """Whether runs with this size at 1 are to be expected. Other sizes with no given range are left to the checks."""
    if dims.differ(within, 1):
        return False
    is_batch = op.settings.batch is not None and dims.resolve(op.settings.batch[0]) == dim
    has_range = all(symbol in op.settings.ranges for symbol in dims.symbols_of(dim))
    return is_batch or has_range or dims.from_data(dim)


def _changes_results(squeezed: Value, axis: int, rank: int) -> bool:
    """Whether dropping an axis of length 1 from the value makes a reader work on another axis, or reaches an output.

    A reader that cannot run without the axis shows that it was meant to stay. The readers have no facts yet.
    """
    pending, seen, changes = [(squeezed, axis, rank)], {squeezed}, False
    while pending:
        value, axis, rank = pending.pop()
        for reader in value.consumers():
            if reader.op == EXIT:
                changes = True
                continue
            named = _named_axes(reader) if reader.inputs[0] is value else []
            needs_a_matrix = reader.op == "Gemm" and rank == 2 and value in reader.inputs[:2]
            if needs_a_matrix or any(not -(rank - 1) <= other < rank - 1 for other in named):
                return False
            changes |= any(other >= axis if other >= 0 else other + rank <= axis for other in named)
            if (place := _place_in_output(reader, value, axis, rank)) and reader.output not in seen:
                seen.add(reader.output)
                pending.append((reader.output, *place))
    return changes


def _named_axes(node: Node) -> Sequence[int]:
    """The axes of its first operand that a node works along, as far as they are known."""
    if node.op in _DEFAULT_AXIS:
        is_old_softmax = node.op.endswith("max") and 0 < node.version < 13
        return [node.attrs.get("axis", 1 if is_old_softmax else _DEFAULT_AXIS[node.op])]
    if node.op.startswith("Reduce") or node.op == "CumSum":
        given = node.optional(1)
        return node.attrs.get("axes") or (given.ints if given else None) or []
    if node.op == "Slice":
        given = node.optional(3)
        return node.attrs.get("axes") or (given.ints if given else None) or []
    return node.attrs.get("perm", []) if node.op == "Transpose" else []


def _place_in_output(reader: Node, value: Value, axis: int, rank: int) -> tuple[int, int] | None:
    """Return the axis and the rank in the reader's output, if that lacks the axis whenever the value does."""
    others = [operand for operand in reader if operand is not value]
    if reader.op in _KEEP_THE_RANK and reader.inputs[0] is value:
        return axis, rank
    if any(operand.shape is None for operand in others):
        return None
    if reader.op == "Gather" and reader.inputs[0] is not value and reader[0].rank:
        return reader.attrs.get("axis", 0) % reader[0].rank + axis, reader[0].rank + rank - 1
    if reader.op == "MatMul" and reader.inputs[0] is value:
        return (axis, rank) if axis < rank - 1 and all(operand.rank == 2 for operand in others) else None
    return (axis, rank) if reader.op in ELEMENTWISE and all(operand.rank < rank for operand in others) else None
