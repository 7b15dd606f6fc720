"""Quantised models. TensorRT's own int8 is used wherever it is exact, and weights stay small in the file."""

import math
from collections.abc import Sequence

import numpy as np

from trtready.graph import Node, Value, dtypes
from trtready.repairs.shared import operands, part
from trtready.repairs.shared.integers import CARRIERS, narrow, signed_twin, widen
from trtready.repairs.shared.quantised import (
    along,
    centred,
    exact_sums,
    note_emulation,
    quantise_dynamically,
    spread,
    stored,
)
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, rule
from trtready.target import quantisation

_MIDDLES = {dtypes.UINT8: 128, dtypes.UINT4: 8}
_BLOCK_BYTES = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "iq4_nl": 18, "mxfp4": 17}
_LEVELS: dict[str, Sequence[int]] = {
    "q4_0": range(-8, 8),
    "q4_1": range(16),
    "q5_0": range(-16, 16),
    "q5_1": range(32),
    "q8_0": (*range(128), *range(-128, 0)),
    "iq4_nl": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "mxfp4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
}
"""What each code of a GGUF block stands for, before its scale."""


def _is_centred(dtype: int, zero: Value | None) -> bool:
    """Whether the zero point is the middle of the type, where a signed type has 0."""
    if zero is None:
        return dtype == dtypes.INT8
    middle = 0 if dtype == dtypes.INT8 else _MIDDLES.get(dtype)
    return zero.const is not None and bool((zero.const.astype("f") == middle).all())


@rule(quantisation.asymmetric_quantisation, kind="exact")
def centred_unsigned_quantisation(node: Node, op: Ops) -> Value | None:
    """A tensor is quantised to an unsigned type with the zero point in the middle, which TensorRT refuses.

    That is the signed type with a zero point of 0, so TensorRT's own int8 takes over.
    """
    x, scale, zero = node[0], node[1], node.optional(2)
    if zero is None or zero.dtype not in _MIDDLES or not _is_centred(zero.dtype, zero):
        return None
    origin, middle = signed_twin(op, zero)
    real = x if node.op == "QuantizeLinear" else node.output
    if real.dtype != scale.dtype or not quantisation.is_native(origin.dtype, scale, origin):
        return None
    if node.op == "QuantizeLinear":
        if zero.dtype != dtypes.UINT8:
            return None
        (signed,) = op.redo(node, [x, scale, origin], output_dtype=None)
        shifted = op.Add(op.Cast(signed, to=dtypes.INT32), middle)
        op.ranges[shifted] = 0, 255
        return op.Cast(shifted, to=zero.dtype)
    twin = signed_twin(op, x)[0] if x.tensor else _before_shift(x, middle)
    return twin and op.redo(node, [twin, scale, origin])[0]


def _before_shift(x: Value, middle: int) -> Value | None:
    """Return the int8 tensor that an earlier repair shifted to make this uint8 one."""
    outer = x.made_by("Cast")
    shift = outer[0].made_by("Add") if outer else None
    inner = shift[0].made_by("Cast") if shift and shift[1].items == (middle,) else None
    return inner[0] if inner and inner[0].dtype == dtypes.INT8 else None


@rule(quantisation.asymmetric_quantisation, quantisation.signed_int4_scales, kind="rounding")
def asymmetric_quantisation(node: Node, op: Ops) -> Value:
    """QuantizeLinear or DequantizeLinear has a zero point or a type that TensorRT refuses, as for an int32 bias.

    The same rounding and saturation are done in float, which gains no int8 speed. Small constants are stored as
    floats. Large weights stay quantised in the file.
    """
    x, scale, zero = node[0], node[1], node.optional(2)
    dtype = node.output.dtype
    if (dtype if node.op == "QuantizeLinear" else x.dtype) not in (*CARRIERS, dtypes.INT32):
        raise Decline("only integer types can be emulated")
    scale, zero = spread(node, op, scale), zero and spread(node, op, widen(op, zero, dtypes.FLOAT))
    if node.op == "QuantizeLinear":
        note_emulation(op)
        return stored(op, op.Div(op.cast(x, dtypes.FLOAT), op.cast(scale, dtypes.FLOAT)), zero, dtype)
    numbers = widen(op, x, dtypes.FLOAT)
    return op.cast(op.Mul(numbers if zero is None else op.Sub(numbers, zero), op.cast(scale, dtypes.FLOAT)), dtype)


@rule("DynamicQuantizeLinear", kind="rounding")
def dynamic_quantisation(node: Node, op: Ops) -> list[Value]:
    """TensorRT lacks DynamicQuantizeLinear. Its range, rounding and saturation are done in float32."""
    note_emulation(op)
    return quantise_dynamically(op, node[0])


@rule("MatMulInteger ConvInteger", kind="rounding")
def integer_product(node: Node, op: Ops) -> Value:
    """TensorRT lacks MatMulInteger and ConvInteger, which are computed on whole numbers in float32.

    Where the result is read as integers and a sum could pass 2^24, the input goes through a few bits at a time,
    which keeps it exact. The engine gains no int8 speed.
    """
    note_emulation(op)
    (_, _, input_zero, weight_zero), convolves = operands(node, 4), node.op == "ConvInteger"
    x = centred(op, node[0], input_zero, 1 if convolves else -2)
    weights = centred(op, node[1], weight_zero, 0 if convolves else -1)

    def apply(numbers: Value) -> Value:
        return op.Conv(numbers, weights, **node.attrs) if convolves else op.MatMul(numbers, weights)

    if all(reader.op == "Cast" and reader.attrs.get("to") in dtypes.FLOATS for reader in node.output.consumers()):
        return op.cast(apply(x), dtypes.INT32)
    summed = weights.dims[1:] if convolves else x.dims[-1:]
    return exact_sums(op, x, math.prod(dim if isinstance(dim, int) else math.inf for dim in summed), apply)


@rule("QLinearConv QLinearMatMul", kind="rounding")
def quantised_layer(node: Node, op: Ops) -> Value:
    """TensorRT lacks QLinearConv and QLinearMatMul.

    A symmetric layer gets QuantizeLinear and DequantizeLinear around it, which TensorRT runs in int8.
    Any other is computed on whole numbers in float32, with the same rounding and saturation.
    """
    x, x_scale, x_zero, weights, w_scale, w_zero, y_scale, y_zero = list(node)[:8]
    convolves, bias = node.op == "QLinearConv", node.optional(8)
    scales = [op.cast(scale, dtypes.FLOAT) for scale in (x_scale, w_scale, y_scale)]
    name, axis, channels = ("Conv", 0, 1) if convolves else ("MatMul", -1, -1)
    if (
        all(_is_centred(zero.dtype, zero) for zero in (x_zero, w_zero, y_zero))
        and x_scale.sizes in ((), (1,))
        and w_scale.rank < 2
    ):
        w_zero = op.Expand(op.Gather(op.Reshape(w_zero, [-1]), 0), op.Shape(w_scale))  # Either may be per channel.
        real = [
            op.DequantizeLinear(x, scales[0], x_zero),
            op.DequantizeLinear(weights, scales[1], w_zero, axis=axis % weights.rank),
        ]
        real += [op.Mul(op.cast(bias, dtypes.FLOAT), op.Mul(scales[0], scales[1]))] if bias else []
        return op.QuantizeLinear(op.multi(name, 1, *real, **node.attrs)[0], scales[2], y_zero)
    note_emulation(op)
    whole = [centred(op, x, x_zero, -2), centred(op, weights, w_zero, axis)]
    (sums,) = op.multi(name, 1, *whole, *([op.cast(bias, dtypes.FLOAT)] if bias else []), **node.attrs)
    gain = op.Mul(along(op, scales[0], -2, x.rank), along(op, scales[1], channels, sums.rank))
    steps = op.Mul(sums, op.Div(gain, along(op, scales[2], -2, sums.rank)))
    return stored(op, steps, along(op, widen(op, y_zero, dtypes.FLOAT), -2, sums.rank), y_zero.dtype)


@rule("DequantizePacked", kind="rounding")
def packed_input(node: Node, op: Ops) -> Value:
    """TensorRT lacks DequantizePacked. GGUF blocks of 32 values that arrive at run time are decoded with arithmetic."""
    if 0 in node.attrs["shape"]:
        return op.full(node.attrs["shape"], 0, node.output.dtype)
    name = node.attrs["format"].removeprefix("gguf:")
    if name not in _BLOCK_BYTES:
        raise Decline(f"only the formats {', '.join(_BLOCK_BYTES)} are decoded at run time")
    blocks = op.Reshape(widen(op, node[0]), [-1, _BLOCK_BYTES[name]])

    def half(start: int) -> Value:
        bits = op.Add(part(op, blocks, 1, start, start + 1), op.Mul(part(op, blocks, 1, start + 1, start + 2), 256))
        return op.cast(op.BitCast(narrow(op, bits, dtypes.UINT16, wraps=False), to=dtypes.FLOAT16), dtypes.FLOAT)

    tail = part(op, blocks, 1, -16)
    codes = op.Concat(op.Mod(tail, 16), op.Div(tail, 16), axis=1)
    if name.startswith("q5"):
        fifth = op.Div(op.Gather(blocks, np.arange(32) // 8 - 20, axis=1), [1 << bit % 8 for bit in range(32)])
        codes = op.Add(codes, op.Mul(op.Mod(fifth, 2), 16))
    levels = op.Gather(op.constant(_LEVELS[name], dtypes.FLOAT), part(op, blocks, 1, 2) if name == "q8_0" else codes)
    powers = op.constant(2.0 ** np.arange(-128, 128), dtypes.FLOAT)
    result = op.Mul(levels, op.Gather(powers, part(op, blocks, 1, 0, 1)) if name == "mxfp4" else half(0))
    result = op.Add(result, half(2)) if name.endswith("_1") else result
    return op.cast(op.Reshape(result, node.attrs["shape"]), node.output.dtype)
