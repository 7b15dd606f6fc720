"""Compaction and sorting, in operators whose shapes do not depend on the data until one last Slice."""

import numpy as np

from trtready.graph import Value, dtypes
from trtready.repairs.shared import part, size
from trtready.rewrite.ops import Ops

_INDEX_BITS = 31


def flat(op: Ops, x: Value) -> Value:
    return op.Reshape(x, [-1])


def steps(op: Ops, count: Value) -> Value:
    """0 up to `count` as int32, which every TensorRT computes with quickly."""
    return op.cast(op.arange(count), dtypes.INT32)


def as_mask(op: Ops, x: Value) -> Value:
    return x if x.dtype == dtypes.BOOL else op.Not(op.Equal(x, 0))


def fenced(op: Ops, count: Value) -> Value:
    """The same int64 numbers, which TensorRT now computes as data and does not trace back as shape arithmetic."""
    return op.Squeeze(op.CumSum(op.Unsqueeze(op.cast(count, dtypes.INT64), [0]), 0), [0])


def placed(op: Ops, slots: Value, count: Value, most: Value | None = None) -> Value:
    """The positions, as int64, of the vector's elements 1 up to `count`. Its other elements are 0.

    All the zeros write to one spare slot, which is dropped. `most` is a bound on the count.
    """
    length = size(op, slots, 0)
    room = op.full([op.Add(length, 1)], 0, dtypes.INT32)
    positions = part(op, op.ScatterElements(room, slots, steps(op, length)), 0, 1)
    positions = part(op, positions, 0, 0, most) if most else positions
    return op.cast(part(op, positions, 0, 0, fenced(op, count)), dtypes.INT64)


def running_total(op: Ops, counts: Value) -> Value:
    """The sum before each element of a vector, and then the whole sum. It is never empty."""
    return op.CumSum(op.Concat([0], counts, axis=0), 0)


def hits(op: Ops, mask: Value) -> Value:
    """Return the positions at which a boolean vector is true."""
    ones = op.cast(mask, dtypes.INT32)
    totals = running_total(op, ones)
    return placed(op, op.Mul(part(op, totals, 0, 1), ones), op.Gather(totals, size(op, ones, 0)))


def non_zero(op: Ops, mask: Value) -> Value:
    """Return what `hits` does, through NonZero. A target that lacks the operator lowers it to `hits`."""
    return op.Squeeze(op.NonZero(mask), [0])


def coordinates(op: Ops, positions: Value, sizes: list[Value]) -> list[Value]:
    """Return flat positions as one index for each axis."""
    found = []
    for length in reversed(sizes[1:]):
        divisor = op.Max(length, 1)
        rest = op.Div(positions, divisor)
        found.append(op.Sub(positions, op.Mul(rest, divisor)))
        positions = rest
    return [positions, *reversed(found)]


def stable_order(op: Ops, rows: Value) -> Value:
    """The order that sorts a vector, or a matrix's rows from their first column on. Equal ones keep their order.

    TopK takes at most 3,840 elements, settles no ties and rounds large integers, so this is a bitonic network.
    Every exchange puts the lesser element first, which lets an element whose partner is past the end stay put.
    """
    count = size(op, rows, 0)
    here = steps(op, count)
    schedule = [(2 << low, low == high) for high in range(_INDEX_BITS - 1) for low in range(high, -1, -1)]
    levels = op.ReduceSum(op.cast(op.Less(1 << np.arange(_INDEX_BITS - 1), count), dtypes.INT64), keepdims=0)

    def exchange(index: Value, going: Value, order: Value) -> list[Value]:
        block, mirrored = (
            op.Gather(op.constant(column, dtypes.INT32), index) for column in zip(*schedule, strict=True)
        )
        offset, half = op.Sub(here, op.Mul(op.Div(here, block), block)), op.Div(block, 2)
        lower = op.Less(offset, half)
        mirror = op.Sub(op.Sub(block, 1), op.Mul(offset, 2))
        partner = op.Add(here, op.Where(op.Equal(mirrored, 1), mirror, op.Where(lower, half, op.Neg(half))))
        other = op.Gather(order, op.Where(op.Less(partner, op.cast(count, dtypes.INT32)), partner, here))
        first = _precedes(op, op.Gather(rows, order), op.Gather(rows, other), op.Less(order, other))
        return [going, op.Where(op.Xor(first, lower), other, order)]

    passes = op.Div(op.Mul(levels, op.Add(levels, 1)), 2)
    return op.loop(passes, op.constant(True), [here], exchange)[0]


def _precedes(op: Ops, a: Value, b: Value, if_equal: Value) -> Value:
    """Return where one element sorts before the other. NaN comes last."""
    less, greater = op.Less(a, b), op.Greater(a, b)
    if a.dtype in dtypes.FLOATS:
        odd_a, odd_b = op.IsNaN(a), op.IsNaN(b)
        less, greater = op.Or(less, op.And(odd_b, op.Not(odd_a))), op.Or(greater, op.And(odd_a, op.Not(odd_b)))
    if a.rank == 2:
        width = size(op, a, 1)
        first_less, first_greater = (
            op.ReduceMin(op.Where(where, steps(op, width), op.cast(width, dtypes.INT32)), [1], keepdims=0)
            for where in (less, greater)
        )
        less, greater = op.Less(first_less, first_greater), op.Less(first_greater, first_less)
    return op.Or(less, op.And(op.Not(greater), if_equal))
