"""Operators that compute on padded tensors, with the padding masked where it could reach a result."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, NoReturn

from trtready.graph import Node, Value, dims, dtypes
from trtready.graph.data_sizes import from_contents, size_operands
from trtready.graph.dims import Dim
from trtready.graph.operators import names
from trtready.repairs.shared import clamped, fixed, highest, known, lowest, part, single, size, trailing
from trtready.repairs.shared.safety import ELEMENTWISE, divides_by_data
from trtready.repairs.shared.selecting import as_mask, coordinates, flat, running_total, steps
from trtready.rewrite.rule import Decline

if TYPE_CHECKING:
    from trtready.repairs.control.padding import Padding

_SUMS = names("ReduceL1 ReduceL2 ReduceMean ReduceSum ReduceSumSquare")
_BY_ROW = names("AveragePool BatchNormalization Conv ConvTranspose Gemm GlobalAveragePool MaxPool")


def compute(pad: "Padding", node: Node) -> list[Value]:
    """Run the operator on padded operands."""
    op, x, out = pad.op, node[0], node.output
    if node.op in ELEMENTWISE and not (divides_by_data(node) and node[1] in pad.views):
        return op.redo(node, [value and _broadcast(pad, value, out.dims) for value in node.inputs])
    if node.op == "Expand":
        return [op.Expand(_broadcast(pad, x, out.dims), op.pack(*(_extent(pad, dim) for dim in out.dims)))]
    if node.op in ("Reshape", "Flatten"):
        return [_reshaped(pad, x, out)]
    if node.op == "Gather":
        index = front_indices(pad, node[1], x.dims[node.attrs.get("axis", 0)])
        return op.redo(node, [pad.take(x), index])
    if node.op == "GatherND" and x not in pad.views:
        return op.redo(node, [pad.take(x), _masked(pad, node[1], range(node[1].rank), 0)])
    if node.op == "GatherElements" and pad.loose_axes(node[1]) == [axis := node.attrs.get("axis", 0) % x.rank]:
        return op.redo(node, [pad.take(x), front_indices(pad, node[1], x.dims[axis])])
    if node.op in ("ScatterElements", "ScatterND"):
        return [_scattered(pad, node)]
    if node.op == "NonZero":
        return [_hits(pad, node)]
    if node.op == "MatMul":
        return [_product(pad, node)]
    if node.op == "TopK" and node.attrs.get("sorted", 1):
        axis, largest = node.attrs.get("axis", -1) % x.rank, node.attrs.get("largest", 1)
        ranked = _masked(pad, x, [axis], lowest(x.dtype) if largest else highest(x.dtype))
        if dims.at_least(pad.capacity(x.dims[axis]), pad.capacity(out.dims[axis])):
            return op.redo(node, [ranked, op.pack(_extent(pad, out.dims[axis]))])
    if node.subgraphs or any(value in pad.views or from_contents(value) for value in size_operands(node)):
        refuse(node)
    if any(value in pad.views for value in list(node)[1:]):
        refuse(node)
    return _along_axes(pad, node, [value and pad.take(value) for value in node.inputs[1:]])


def _along_axes(pad: "Padding", node: Node, rest: list[Value | None]) -> list[Value]:
    """Run an operator that has one padded operand, and mixes its elements only along certain axes."""
    op, x = pad.op, node[0]
    loose, axis = pad.loose_axes(x), node.attrs.get("axis")
    if node.op.startswith("Reduce"):
        given = known(op, node[1], "axes").tolist() if node.optional(1) else []
        axes = [a % x.rank for a in given] or ([] if node.attrs.get("noop_with_empty_axes") else range(x.rank))
        fills = {"ReduceMax": lowest(x.dtype), "ReduceMin": highest(x.dtype), "ReduceProd": 1}
        if node.op not in _SUMS and node.op not in fills:
            refuse(node)
        masked = _masked(pad, x, axes, fills.get(node.op, 0))
        if node.op != "ReduceMean" or set(axes).isdisjoint(loose):
            return op.redo(node, [masked, *rest])
        count = reduce(op.Mul, (pad.length(x.dims[a]) for a in axes))
        total = op.ReduceSum(single(op, masked), list(axes), keepdims=node.attrs.get("keepdims", 1))
        return [op.cast(op.Div(total, op.cast(op.Max(count, 1), total.dtype)), x.dtype)]
    if node.op in ("Softmax", "LogSoftmax"):
        return op.redo(node, [_masked(pad, x, [(-1 if axis is None else axis) % x.rank], -math.inf)])
    if node.op in ("ArgMax", "ArgMin") and not node.attrs.get("select_last_index"):
        fill = lowest(x.dtype) if node.op == "ArgMax" else highest(x.dtype)
        return op.redo(node, [_masked(pad, x, [(axis or 0) % x.rank], fill)])
    if node.op == "LayerNormalization":
        apart = max(loose) < (-1 if axis is None else axis) % x.rank
    elif node.op == "Split":
        apart = (axis or 0) % x.rank not in loose
    elif node.op == "Squeeze":
        apart = bool(rest) and len(pad.loose_axes(node.output)) == len(loose)
    elif node.op in _BY_ROW:
        apart = loose == [0] and node.output.dims[0] == x.dims[0] and not node.attrs.get("transA")
    else:
        apart = node.op in ("Transpose", "Trilu") or (node.op == "CumSum" and not node.attrs.get("reverse"))
    if not apart:
        refuse(node)
    return op.redo(node, [pad.take(x), *rest])


def _product(pad: "Padding", node: Node) -> Value:
    a, b, shape = node[0], node[1], node.output.dims
    batches = [pair for v in (a, b) for pair in zip(v.dims[-3::-1], shape[-3::-1], strict=False)]
    inner = max(b.rank - 2, 0)
    if a.dims[-1] != b.dims[inner] or any(own not in (1, dim) and pad.varies(own + dim) for own, dim in batches):
        refuse(node)
    return pad.op.MatMul(_masked(pad, a, [a.rank - 1], 0), _masked(pad, b, [inner], 0))


def _scattered(pad: "Padding", node: Node) -> Value:
    """Updates that lie in the padding go to a spare row, which is then dropped."""
    op, (x, indices, updates) = pad.op, node
    is_by_axis = node.op == "ScatterElements"
    axis, loose = node.attrs.get("axis", 0) % x.rank, pad.loose_axes(indices)
    shared = indices.rank - (not is_by_axis)
    if set(pad.loose_axes(x)) - {axis} or pad.loose_axes(updates) != loose or (is_by_axis and set(loose) - {axis}):
        refuse(node)
    if any(pad.capacity(indices.dims[a]) != pad.capacity(updates.dims[a]) or a >= shared for a in loose):
        refuse(node)
    data, given = pad.take(x), op.cast(pad.take(indices), dtypes.INT64)
    spare = size(op, data, axis)
    if is_by_axis:
        lengths, elsewhere = pad.length(x.dims[axis]), spare
    else:
        depth = fixed(indices, -1, "number of indexed axes")
        lengths, elsewhere = op.pack(*map(pad.length, x.dims[:depth])), op.pack(spare, *[0] * (depth - 1))
    given = op.Where(op.Less(given, 0), op.Add(given, lengths), given)
    for a in loose:
        is_real = op.Less(pad.every(indices.dims[a]), pad.length(indices.dims[a]))
        given = op.Where(trailing(op, is_real, indices.rank - a - 1), given, elsewhere)
    row = op.full(op.pack(*(1 if a == axis else size(op, data, a) for a in range(x.rank))), 0, x.dtype)
    (result,) = op.redo(node, [op.Concat(data, row, axis=axis), given, pad.take(updates)])
    return part(op, result, axis, 0, -1)


def _hits(pad: "Padding", node: Node) -> Value:
    """Return a NonZero's coordinates, with room for every element, and record how many are hits."""
    op, x = pad.op, node[0]
    mask = as_mask(op, _masked(pad, x, range(x.rank), 0))
    ones = op.cast(flat(op, mask), dtypes.INT32)
    totals, length = running_total(op, ones), size(op, ones, 0)
    pad.inside.learn(node.output.dims[1], op.cast(op.Gather(totals, length), dtypes.INT64))
    slots = op.Mul(part(op, totals, 0, 1), ones)
    positions = op.ScatterElements(op.full([op.Add(length, 1)], 0, dtypes.INT32), slots, steps(op, length))
    sizes = [size(op, mask, axis) for axis in range(x.rank)]
    rows = coordinates(op, op.cast(part(op, positions, 0, 1), dtypes.INT64), sizes)
    return op.Concat(*(op.Unsqueeze(row, [0]) for row in rows), axis=0)


def _broadcast(pad: "Padding", value: Value, shape: Sequence[Dim]) -> Value:
    """Broadcast padded operands. An axis that may turn out to be 1 long repeats its last element."""
    op, positions = pad.op, {}
    for axis, (own, dim) in enumerate(zip(value.dims, shape[len(shape) - value.rank :], strict=True)):
        if own not in (1, dim) and (pad.varies(own) or pad.varies(dim)):
            positions[axis] = op.Min(pad.every(dim), op.Sub(pad.length(own), 1))
    return pad.take(value, positions)


def _masked(pad: "Padding", value: Value, axes: Sequence[int], fill: float) -> Value:
    op, result = pad.op, pad.take(value)
    for axis in (axis for axis in pad.loose_axes(value) if axis in axes):
        real = op.Less(pad.every(value.dims[axis]), pad.length(value.dims[axis]))
        result = op.Where(trailing(op, real, value.rank - axis - 1), result, fill)
    return result


def front_indices(pad: "Padding", indices: Value, dim: Dim) -> Value:
    """Return the indices counted from the front, and 0 in the padding."""
    op = pad.op
    at = op.cast(_masked(pad, indices, range(indices.rank), 0), dtypes.INT64)
    return op.Where(op.Less(at, 0), op.Add(at, pad.length(dim)), at)


def _extent(pad: "Padding", dim: Dim) -> Value:
    """Return the capacity, read from a shape: in a subgraph, TensorRT takes no size from a tensor's contents."""
    capacity = pad.capacity(dim)
    return size(pad.op, pad.every(dim), 0) if dims.from_data(capacity) else pad.length(capacity)


def _reshaped(pad: "Padding", before: Value, after: Value) -> Value:
    """Where loose axes merge or split, each element is fetched from where its true flat position puts it."""
    op, padded = pad.op, pad.take(before)
    old, new = ([(dims.product(v.dims[:a]), v.dims[a]) for a in pad.loose_axes(v)] for v in (before, after))
    if old == new:
        return op.Reshape(padded, op.pack(*(_extent(pad, dim) for dim in after.dims)), allowzero=1)
    true = op.constant(0)
    for dim in after.dims:
        true = op.Add(op.Unsqueeze(op.Mul(true, pad.length(dim)), [-1]), pad.every(dim))
    places = coordinates(op, true, list(map(pad.length, before.dims)))
    stored = places[0]
    for place, dim in zip(places[1:], before.dims[1:], strict=True):
        stored = op.Add(op.Mul(stored, _extent(pad, dim)), place)
    return op.Gather(op.Reshape(padded, [-1]), clamped(op, stored, 0, op.Sub(op.Size(padded), 1)))


def refuse(node: Node) -> NoReturn:
    raise Decline(f"its {node.op} {node.origin[0]!r} meets a size that changes, and cannot work on padded tensors")
