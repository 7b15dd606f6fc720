"""NonZero, Compress and Unique, whose outputs have a size that depends on the data."""

from trtready.graph import Node, Value, dtypes
from trtready.repairs.shared import moved, part, size
from trtready.repairs.shared.selecting import as_mask, coordinates, flat, hits, non_zero, stable_order, steps
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import rule
from trtready.target import selection


@rule(selection.no_non_zero, kind="exact")
def missing_non_zero(node: Node, op: Ops) -> Value:
    """TensorRT for RTX has no NonZero. A running sum gives each hit a slot, and its position is scattered there.

    The list is then cut to the count of hits, so the engine waits for that count once.
    """
    x = node[0]
    positions = hits(op, flat(op, as_mask(op, x)))
    rows = coordinates(op, positions, [size(op, x, axis) for axis in range(x.rank)])
    return op.Concat(*(op.Unsqueeze(row, [0]) for row in rows), axis=0)


@rule(selection.no_compress, kind="exact")
def missing_compress(node: Node, op: Ops) -> Value:
    """TensorRT has no Compress. It becomes a NonZero and a Gather."""
    x, axis = (node[0], node.attrs["axis"]) if "axis" in node.attrs else (flat(op, node[0]), 0)
    return op.Gather(x, non_zero(op, part(op, node[1], 0, 0, size(op, x, axis))), axis=axis)


@rule(selection.no_unique, kind="exact")
def missing_unique(node: Node, op: Ops) -> list[Value]:
    """TensorRT has no Unique. The elements are sorted, and those that differ from their neighbour are kept.

    The sort is a Loop of about log2(n)^2 / 2 passes, and is exact for any length and for 64-bit integers.
    """
    x, axis = (node[0], node.attrs["axis"]) if "axis" in node.attrs else (flat(op, node[0]), 0)
    rows = op.cast(x, dtypes.INT32) if x.dtype == dtypes.BOOL else x
    rows = rows if x.rank == 1 else op.Flatten(moved(op, rows, axis, 0))
    count, order = size(op, rows, 0), stable_order(op, rows)
    here = steps(op, count)

    differs = op.Not(op.Equal(op.Gather(rows, order), op.Gather(rows, op.Gather(order, op.Max(op.Sub(here, 1), 0)))))
    if rows.rank == 2:
        differs = op.Greater(op.ReduceMax(op.cast(differs, dtypes.INT32), [1], keepdims=0), 0)
    leads = op.Or(differs, op.Equal(here, 0))
    starts = non_zero(op, leads)
    firsts = op.cast(op.Gather(order, starts), dtypes.INT64)
    ends = op.Gather(op.Concat(starts, op.pack(count), axis=0), op.Add(op.arange(size(op, starts, 0)), 1))
    counts = op.Sub(ends, starts)

    def unsorted(values: Value) -> Value:
        return op.ScatterElements(op.full([count], 0, dtypes.INT32), order, values)

    groups = unsorted(op.Sub(op.CumSum(op.cast(leads, dtypes.INT32), 0), 1))
    if not node.attrs.get("sorted", 1):
        is_first = unsorted(op.cast(leads, dtypes.INT32))
        ranks = op.Gather(op.Sub(op.CumSum(is_first, 0), 1), firsts)
        firsts, counts = (op.ScatterElements(values, ranks, values) for values in (firsts, counts))
        groups = op.Gather(ranks, groups)
    return [op.Gather(x, firsts, axis=axis), firsts, op.cast(groups, dtypes.INT64), counts]
