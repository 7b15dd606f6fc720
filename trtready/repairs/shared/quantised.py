"""Quantised arithmetic on whole numbers that float32 holds."""

import math
from collections.abc import Callable

from trtready.graph import Node, Value, dtypes
from trtready.repairs.shared import clamped, size, trailing
from trtready.repairs.shared.integers import limits, narrow, widen
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline
from trtready.shapes.registry import axis_of

EMULATED = "Some quantised layers are computed in float32, so the engine gains no int8 speed from them."
_LARGEST_OFFSET = 255


def note_emulation(op: Ops) -> None:
    op.note(EMULATED)


def centred(op: Ops, x: Value, zero: Value | None, axis: int = -1) -> Value:
    """Return `x` less its zero point, as float32. A vector of zero points lies along `axis`."""
    numbers = widen(op, x, dtypes.FLOAT)
    if zero is None or (zero.const is not None and not zero.const.astype("f").any()):
        return numbers
    return op.Sub(numbers, along(op, widen(op, zero, dtypes.FLOAT), axis, x.rank))


def along(op: Ops, parameter: Value, axis: int, rank: int) -> Value:
    """Return a scale or zero point, shaped to broadcast along an axis."""
    if parameter.sizes == (1,):
        return op.scalar(parameter)
    return trailing(op, parameter, rank - axis_of(axis, rank) - 1) if parameter.rank == 1 else parameter


def spread(node: Node, op: Ops, parameter: Value) -> Value:
    """Return a scale or zero point of a QuantizeLinear or DequantizeLinear, shaped to broadcast against its operand."""
    x, axis, block = node[0], node.attrs.get("axis", 1), node.attrs.get("block_size")
    if not block:
        return along(op, parameter, axis, x.rank)
    return op.Gather(parameter, op.Div(op.arange(size(op, x, axis)), block), axis=axis)


def stored(op: Ops, steps: Value, zero: Value | None, dtype: int) -> Value:
    """Round a number of steps, add the zero point, and saturate."""
    shifted = op.Round(op.cast(steps, dtypes.FLOAT))
    if zero is not None:
        shifted = op.Add(shifted, widen(op, zero, dtypes.FLOAT))
    return narrow(op, clamped(op, shifted, *limits(dtype)), dtype, wraps=False)


def quantise_dynamically(op: Ops, x: Value) -> list[Value]:
    """Return the three results of DynamicQuantizeLinear."""
    low, high = op.Min(op.ReduceMin(x, keepdims=0), 0), op.Max(op.ReduceMax(x, keepdims=0), 0)
    scale = op.Where(op.Equal(low, high), 1, op.Div(op.Sub(high, low), 255))
    zero = stored(op, op.Neg(op.Div(low, scale)), None, dtypes.UINT8)
    return [stored(op, op.Div(x, scale), zero, dtypes.UINT8), scale, zero]


def exact_sums(op: Ops, x: Value, terms: float, apply: Callable[[Value], Value]) -> Value:
    """Return `apply(x)` as int32, for a linear function that sums `terms` products with 8-bit weights.

    Where a sum could outgrow float32, `x` goes through it a few bits at a time.
    """
    room = dtypes.EXACT_IN_FLOAT / (_LARGEST_OFFSET * max(terms, 1))
    if room < 2:
        raise Decline("its sums are too long, or of unknown length, to be exact in float32")
    base, total = 1 << int(math.log2(room)), None
    weight = 1
    while weight * base <= _LARGEST_OFFSET:
        higher = op.Floor(op.Div(x, base))
        piece = op.Mul(op.cast(apply(op.Sub(x, op.Mul(higher, base))), dtypes.INT32), weight)
        x, weight, total = higher, weight * base, piece if total is None else op.Add(total, piece)
    piece = op.Mul(op.cast(apply(x), dtypes.INT32), weight)
    return piece if total is None else op.Add(total, piece)
