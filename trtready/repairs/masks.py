"""A NonZero whose hits are only written back or summed becomes arithmetic on its mask, with static shapes."""

from trtready.graph import Node, Value, dtypes
from trtready.repairs.shared import highest, lowest, single, size, trailing
from trtready.repairs.shared.safety import ELEMENTWISE, divides_by_data
from trtready.repairs.shared.selecting import as_mask
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Phase, rule

_DEEPEST = 32


@rule("ScatterND", kind="exact", phase=Phase.PATTERN)
def masked_assignment(node: Node, op: Ops) -> Value | None:
    """`x[mask] = f(y[mask])` was exported with NonZero. With an element-wise `f`, it is `Where(mask, f(y), x)`.

    No size then depends on the data, so the engine does not stop to read a count.
    """
    x, mask, updates = node[0], _mask_of(node[1]), node[2]
    if mask is None or node.attrs.get("reduction", "none") != "none" or mask.dims != x.dims[: mask.rank]:
        return None
    if mask.rank == x.rank:
        mask, updates = _before_flattening(node, mask)
    dense = _Dense(op, mask).of(updates) if updates.dims[1:] == x.dims[mask.rank :] else None
    return dense and op.Where(trailing(op, as_mask(op, mask), x.rank - mask.rank), dense, x)


def _before_flattening(scatter: Node, mask: Value) -> tuple[Value, Value]:
    """Return the mask and the updates as they were before PyTorch flattened them and cut them to the count of hits."""
    x, indices, updates = scatter[0], scatter[1], scatter[2]
    cut = updates.made_by("Slice")
    if cut and cut[1].ints == [0] and cut[2].items == indices.dims[:1]:
        updates = cut[0] if cut.optional(4) is None or cut[4].ints == [1] else updates
    rows, flat = _unspread(mask), updates.made_by("Reshape")
    if flat and rows is not mask and flat[0].dims[1:] == x.dims[rows.rank :]:
        return rows, flat[0]
    return mask, updates


@rule("ReduceMax ReduceMean ReduceMin ReduceSum", kind="rounding", phase=Phase.PATTERN)
def masked_reduction(node: Node, op: Ops) -> Value | None:
    """The sum, mean or extreme of `f(x[mask])` was exported with NonZero. It is taken under the mask instead."""
    x, given = node[0], node.optional(1)
    if x.dtype not in dtypes.FLOATS or not x.shape or isinstance(x.dims[0], int) or (given and not given.ints):
        return None
    axes = sorted({axis % x.rank for axis in given.ints or ()}) if given else list(range(x.rank))
    mask = _first_mask(x) if axes[0] == 0 and (given or not node.attrs.get("noop_with_empty_axes")) else None
    dense = mask and _Dense(op, mask).of(x)
    if mask is None or dense is None or dense.dims != mask.dims + x.dims[1:]:
        return None
    hits = as_mask(op, mask)
    fills = {"ReduceMax": lowest(x.dtype), "ReduceMin": highest(x.dtype)}
    masked = op.Where(trailing(op, hits, x.rank - 1), dense, fills.get(node.op, 0))
    over = [*range(mask.rank), *(axis + mask.rank - 1 for axis in axes[1:])]
    if node.op == "ReduceMean":
        total = op.ReduceSum(single(op, masked), over, keepdims=0)  # Half precision holds neither it nor the count.
        count = op.ReduceSum(op.cast(hits, dtypes.INT64), keepdims=0)
        for axis in over[mask.rank :]:
            count = op.Mul(count, size(op, masked, axis))
        result = op.cast(op.Div(total, op.cast(op.Max(count, 1), total.dtype)), x.dtype)
    else:
        (result,) = op.multi(node.op, 1, masked, over, keepdims=0)
    return op.Unsqueeze(result, axes) if node.attrs.get("keepdims", 1) else result


def _mask_of(indices: Value) -> Value | None:
    """Return the mask, if the indices are `Transpose(NonZero(mask))`."""
    turn = indices.made_by("Transpose")
    hits = turn and turn.attrs.get("perm") in (None, (1, 0)) and turn[0].made_by("NonZero")
    return hits[0] if hits and hits[0].rank else None


def _unspread(mask: Value) -> Value:
    """The mask before it was repeated along new trailing axes."""
    expand = mask.made_by("Expand")
    inner = expand[0] if expand else mask
    while (node := inner.made_by("Unsqueeze")) and inner.dims[: node[0].rank] == node[0].dims:
        inner = node[0]
    aligned = expand and expand[0].rank == mask.rank and inner.dims == mask.dims[: inner.rank]
    return inner if aligned else mask


def _first_mask(value: Value) -> Value | None:
    """Return the mask that selected the value's rows, looking back through element-wise operators."""
    for _ in range(_DEEPEST):
        node = value.node
        if node is None or node.op == "GatherND":
            return _mask_of(node[1]) if node else None
        following = [operand for operand in node if operand.shape and operand.dims[0] == value.dims[0]]
        if node.op not in ELEMENTWISE or not following:
            return None
        value = following[0]
    return None


class _Dense:
    """Computes for every position of the mask what the graph computes for its hits."""

    def __init__(self, op: Ops, mask: Value) -> None:
        self.op, self.mask = op, mask
        self._found: dict[Value, Value | None] = {}

    def of(self, value: Value, depth: int = _DEEPEST) -> Value | None:
        if value not in self._found:
            self._found[value] = self._of(value, value.node, depth) if value.node and depth else None
        return self._found[value]

    def _of(self, value: Value, node: Node, depth: int) -> Value | None:
        if node.op == "GatherND":
            same = _mask_of(node[1]) is self.mask and node[0].dims[: self.mask.rank] == self.mask.dims
            return node[0] if same and not node.attrs.get("batch_dims") else None
        if node.op == "Expand" and node[0].sizes in ((), (1,)):
            return self.op.scalar(node[0])
        if node.op not in ELEMENTWISE or divides_by_data(node):
            return None
        operands = []
        for operand in node.inputs:
            if operand is None or operand.rank < value.rank or operand.dims[0] == 1:
                operands.append(operand)
            elif dense := self.of(operand, depth - 1):
                operands.append(dense)
            else:
                return None
        return self.op.redo(node, operands)[0]
