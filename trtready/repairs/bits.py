"""Operators on bits, written with integer division and remainders."""

import re

import numpy as np

from trtready.graph import Node, Value, dtypes
from trtready.repairs.shared import clamped, floor_divide
from trtready.repairs.shared.integers import narrow, need_types, range_of, unsigned_half, widen
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, rule

_DIGIT = 16
_FUNCTIONS = {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}
_FRACTION_BITS = {dtypes.FLOAT: 23, dtypes.FLOAT16: 10, dtypes.BFLOAT16: 7}


@rule("BitwiseAnd BitwiseOr BitwiseXor BitwiseNot", kind="exact")
def bitwise_logic(node: Node, op: Ops) -> Value:
    """TensorRT lacks bitwise logic. A constant mask becomes remainders; otherwise a table gives four bits at a time."""
    need_types(*node)
    dtype = node[0].dtype
    if node.op == "BitwiseNot":
        return narrow(op, op.Sub(-1, widen(op, node[0])), dtype, wraps=dtype in dtypes.UNSIGNED)
    x, other = sorted(node, key=lambda value: value.tensor is not None)
    a, b = widen(op, x), widen(op, other)
    if b.ints is None or len(b.ints) != 1 or b.rank > a.rank:
        low, high = zip(range_of(op, x), range_of(op, other), strict=True)
        width = max(int(max(high)), -int(min(low)) - 1).bit_length() + (min(low) < 0)
        return narrow(op, _by_digits(op, node.op, a, b, max(-(-width // 4), 1), min(low) < 0), dtype, wraps=False)
    both = _masked(op, a, b.ints[0])
    if node.op != "BitwiseAnd":
        both = op.Add(op.Sub(a, both), b if node.op == "BitwiseOr" else op.Sub(b, both))
    return narrow(op, both, dtype, wraps=False)


def _masked(op: Ops, x: Value, mask: int) -> Value:
    """Return the bitwise And with a constant mask. Each run of ones in it is the difference of two remainders."""
    width = dtypes.bits(x.dtype)

    def below(bit: int) -> Value:
        if bit == width - 1:
            return op.Sub(x, op.Where(op.Less(x, 0), op.constant(-(1 << bit), x.dtype), 0))
        return x if bit == width else op.Mod(x, 1 << bit)

    total = None
    for run in re.finditer("1+", f"{mask % (1 << width):b}"[::-1]):
        piece = op.Sub(below(run.end()), below(run.start())) if run.start() else below(run.end())
        total = piece if total is None else op.Add(total, piece)
    return total or op.Mul(x, 0)


def _by_digits(op: Ops, name: str, a: Value, b: Value, count: int, signed: bool) -> Value:
    table = _FUNCTIONS[name].outer(np.arange(_DIGIT), np.arange(_DIGIT)).reshape(-1)
    total = None
    for place in range(count):
        low_a, low_b = op.Mod(a, _DIGIT), op.Mod(b, _DIGIT)
        digits = np.where(table >= _DIGIT // 2, table - _DIGIT, table) if signed and place == count - 1 else table
        piece = op.Gather(op.constant(digits << 4 * place, a.dtype), op.Add(op.Mul(low_a, _DIGIT), low_b))
        total = piece if total is None else op.Add(total, piece)
        a, b = op.Div(op.Sub(a, low_a), _DIGIT), op.Div(op.Sub(b, low_b), _DIGIT)
    assert total is not None
    return total


@rule("BitShift", kind="exact")
def bit_shift(node: Node, op: Ops) -> Value:
    """TensorRT lacks BitShift, which becomes a product with a power of two, or a quotient that rounds down."""
    dtype, left = node[0].dtype, node.attrs["direction"] == "LEFT"
    need_types(*node)
    x, count, width = widen(op, node[0]), widen(op, node[1]), dtypes.bits(node[0].dtype)
    count = op.Where(op.Or(op.Less(count, 0), op.Greater(count, width)), width, count)
    shifted = x
    if dtype == dtypes.UINT64 and not left:
        shifted, unshifted, count = unsigned_half(op, x), op.Equal(count, 0), op.Max(op.Sub(count, 1), 0)
    powers = op.constant(1 << np.arange(dtypes.bits(x.dtype) - 1), x.dtype)
    half = op.Div(count, 2)  # The carrier cannot hold the highest powers, so those take two steps.
    for step in (
        [count] if min(width, range_of(op, count)[1]) < dtypes.bits(x.dtype) - 1 else [half, op.Sub(count, half)]
    ):
        shifted = (
            op.Mul(shifted, op.Gather(powers, step)) if left else floor_divide(op, shifted, op.Gather(powers, step))
        )
    if dtype == dtypes.UINT64 and not left:
        shifted = op.Where(unshifted, x, shifted)
    return narrow(op, shifted, dtype, wraps=left)


@rule("BitCast", kind="exact")
def bit_cast(node: Node, op: Ops) -> Value:
    """TensorRT lacks BitCast. Integers wrap around; a float is taken apart into sign, exponent and fraction, or built.

    Every NaN gets the same bits. The bits of a float64 are out of reach.
    """
    x, to = node[0], node.attrs["to"]
    if not {x.dtype, to} <= {*_FRACTION_BITS, *dtypes.INTEGERS, dtypes.BOOL}:
        raise Decline("an engine cannot hold the bits of this type")
    if x.dtype in _FRACTION_BITS:
        x = _bits_of(op, x)
    return _float_from(op, widen(op, x, dtypes.INT64), to) if to in _FRACTION_BITS else op.cast(x, to)


def _layout(dtype: int) -> tuple[int, int, np.ndarray]:
    """Return the sign bit, the unit of the exponent, and the power of two that each finite exponent stands for."""
    sign, unit = 1 << dtypes.bits(dtype) - 1, 1 << _FRACTION_BITS[dtype]
    count = sign // unit
    return sign, unit, (2.0 ** (np.maximum(np.arange(count - 1), 1) - (count // 2 - 1))).astype(np.float32)


def _float_from(op: Ops, bits: Value, dtype: int) -> Value:
    sign, unit, powers = _layout(dtype)
    magnitude = op.Mod(bits, sign)
    exponent, fraction = op.Div(magnitude, unit), op.Mod(magnitude, unit)
    digits = op.Div(op.cast(op.Add(fraction, op.Where(op.Equal(exponent, 0), 0, unit)), dtypes.FLOAT), unit)
    finite = op.Mul(digits, op.Gather(powers, op.Min(exponent, len(powers) - 1)))
    result = op.Where(op.Equal(exponent, len(powers)), op.Where(op.Equal(fraction, 0), np.inf, np.nan), finite)
    return op.cast(op.Mul(result, op.Where(op.Less(op.Mod(bits, 2 * sign), sign), 1.0, -1.0)), dtype)


def _bits_of(op: Ops, x: Value) -> Value:
    sign, unit, powers = _layout(x.dtype)
    x = op.cast(x, dtypes.FLOAT)
    magnitude, exponent = op.Abs(x), op.constant(1)
    for bit in reversed(range(len(powers).bit_length())):
        higher = op.Min(op.Add(exponent, 1 << bit), len(powers) - 1)
        exponent = op.Where(op.GreaterOrEqual(magnitude, op.Gather(powers, higher)), higher, exponent)
    digits = op.cast(op.Mul(clamped(op, op.Div(magnitude, op.Gather(powers, exponent)), 0, 2), unit), dtypes.INT64)
    bits = op.Where(op.IsNaN(x), sign - unit // 2, op.Add(op.Mul(op.Sub(exponent, 1), unit), digits))
    return op.Sub(bits, op.Where(op.Or(op.Less(x, 0), op.Less(op.Reciprocal(x), 0)), sign, 0))
