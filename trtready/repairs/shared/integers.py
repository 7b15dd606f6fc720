"""Integers of any width, carried in int32 or int64.

A rule widens its operands, computes, and narrows the result. Narrowing is a Cast that the next widening looks
through, so between two repaired nodes nothing is left of the narrow type. int64 carries the bits of a uint64.
"""

import math

import numpy as np

from trtready.graph import Value, dtypes
from trtready.repairs.shared import derived, floor_divide
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline

CARRIERS = {
    **dict.fromkeys((dtypes.INT4, dtypes.UINT4, dtypes.INT8, dtypes.UINT8, dtypes.INT16, dtypes.UINT16), dtypes.INT32),
    dtypes.UINT32: dtypes.INT64,
    dtypes.UINT64: dtypes.INT64,
}
SIGN_BIT = -(2**63)
LARGE_WEIGHT = 1 << 14
"""8-bit constants of more elements than this stay 8 bits wide in the file."""


def need_types(*values: Value) -> None:
    """Decline unless the element types are known, which those of a plugin's results may not be."""
    if not all(value.dtype for value in values):
        raise Decline("the type of an operand is not known", "State the type of that tensor in the file's value_info.")


def limits(dtype: int) -> tuple[int, int]:
    """Return the least and greatest value of an integer type, as the wider type that carries it holds them."""
    if dtype == dtypes.BOOL:
        return 0, 1
    span = 1 << dtypes.bits(dtype)
    unsigned = dtype in (dtypes.UINT4, dtypes.UINT8, dtypes.UINT16, dtypes.UINT32)
    return (0, span - 1) if unsigned else (-span // 2, span // 2 - 1)


def range_of(op: Ops, x: Value) -> tuple[float, float]:
    """Return bounds on the elements of `x`, which are finite only if it holds whole numbers."""
    if x in op.ranges:
        return op.ranges[x]
    if x.dtype not in CARRIERS and x.dtype not in (dtypes.BOOL, dtypes.INT32, dtypes.INT64):
        return -math.inf, math.inf
    if x.tensor is not None and 0 < x.tensor.size <= LARGE_WEIGHT:
        numbers = x.tensor.numpy().astype(np.int64)
        return int(numbers.min()), int(numbers.max())
    cast = x.made_by("Cast")
    return range_of(op, cast[0]) if cast and _fits(op, cast[0], x.dtype) else limits(x.dtype)


def widen(op: Ops, x: Value, to: int = 0) -> Value:
    """Return the numbers in `x` as the type `to`, or by default in the wider type that carries theirs."""
    if x.dtype not in CARRIERS:
        return op.cast(x, to or x.dtype)
    to = to or CARRIERS[x.dtype]
    if x.dtype == dtypes.UINT64 and to in dtypes.FLOATS:
        bits = widen(op, x)
        halved = op.Mul(op.cast(unsigned_half(op, bits), to), 2)
        return op.Where(op.Less(bits, 0), halved, op.cast(bits, to))
    if x.tensor is not None:
        return _widen_constant(op, x, to)
    cast = x.made_by("Cast")
    if cast is None:
        return op.Cast(x, to=to)
    source = cast[0] if _fits(op, cast[0], x.dtype) else _wrap(op, cast[0], x.dtype)
    if x.name and source is cast[0] and source.dtype == dtypes.FLOAT:
        op.carriers[x.name] = source
    if to not in (dtypes.INT32, dtypes.INT64, dtypes.FLOAT, dtypes.DOUBLE):
        return op.cast(source if source.dtype not in dtypes.FLOATS else op.cast(source, dtypes.INT32), to)
    return op.cast(source, to)


def narrow(op: Ops, x: Value, dtype: int, wraps: bool = True) -> Value:
    """Return `x` as `dtype`. Without `wraps`, the caller knows that it holds whole numbers that fit."""
    if not wraps and dtype in CARRIERS and not _fits(op, x, dtype):
        op.ranges[x] = limits(dtype)
    return op.cast(x, dtype)


def signed_twin(op: Ops, x: Value) -> tuple[Value, int]:
    """Return a 4-bit or 8-bit constant as a signed one of the same width, and what must be added to that."""
    if x.dtype not in (dtypes.UINT4, dtypes.UINT8):
        return x, 0
    assert x.sizes is not None
    shift, dtype = (8, dtypes.INT4) if x.dtype == dtypes.UINT4 else (128, dtypes.INT8)
    return derived(op, x, dtype, x.sizes, lambda stored: stored.astype(np.int16) - shift), shift


def unsigned_half(op: Ops, bits: Value) -> Value:
    """Return a uint64 shifted right by one."""
    half = floor_divide(op, bits, 2)
    return op.Sub(half, op.Where(op.Less(half, 0), SIGN_BIT, 0))


def in_signed_order(op: Ops, bits: Value) -> Value:
    """Flip the top bit, which gives a uint64 the order of an int64, or back."""
    return op.Add(bits, SIGN_BIT)


def _fits(op: Ops, x: Value, dtype: int) -> bool:
    (low, high), (least, most) = range_of(op, x), limits(dtype)
    return least <= low and high <= most


def _wrap(op: Ops, x: Value, dtype: int) -> Value:
    if dtype == dtypes.UINT64 and x.dtype in dtypes.FLOATS:
        x = op.cast(x, dtypes.DOUBLE if x.dtype == dtypes.DOUBLE else dtypes.FLOAT)
        return op.cast(op.Where(op.Less(x, 2.0**63), x, op.Sub(x, 2.0**64)), dtypes.INT64)
    need_types(x)
    x = op.cast(x, dtypes.INT64 if dtypes.bits(x.dtype) == 64 else CARRIERS[dtype])
    low, high = limits(dtype)
    wrapped = op.Add(op.Mod(op.Sub(x, low), high - low + 1), low)
    op.ranges[wrapped] = low, high
    return wrapped


def _widen_constant(op: Ops, x: Value, to: int) -> Value:
    assert x.tensor is not None
    if x.tensor.size <= LARGE_WEIGHT or dtypes.bits(x.dtype) > 8:
        return derived(op, x, to, x.tensor.shape, lambda stored: stored)
    twin, shift = signed_twin(op, x)
    numbers = op.DequantizeLinear(twin, np.float32(1))
    return op.cast(op.Add(numbers, shift) if shift else numbers, to)
