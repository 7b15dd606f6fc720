"""The quantised operators that only ONNX Runtime has."""

import numpy as np

from trtready.graph import Node, Value, dtypes, schemas
from trtready.graph.dtypes import Array
from trtready.repairs.shared import derived, known, moved, operands, plus, reshaped, size
from trtready.repairs.shared.foreign import microsoft
from trtready.repairs.shared.forms import check_foreign
from trtready.repairs.shared.quantised import centred, note_emulation, quantise_dynamically, stored
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, rule
from trtready.shapes.solver import ShapeError

_BETWEEN = (
    "QLinearAdd QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul "
    "QLinearReduceMean QLinearSigmoid QLinearSoftmax QLinearWhere"
)
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3], np.float32) / 12
_NF4_BELOW = (-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0)
_NF4_ABOVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0)
_BNB_LEVELS = np.array([(*_FP4, *-_FP4), (*_NF4_BELOW, *_NF4_ABOVE)], np.float32)
"""By `quant_type`, what each of bitsandbytes' 16 codes stands for, as a share of its block's largest weight."""


@rule(microsoft(_BETWEEN + " QuantizeLinear DequantizeLinear"), kind="rounding", phase=Phase.MEND)
def quantised_operator(node: Node, op: Ops) -> Value | list[Value]:
    """A QLinear operator of ONNX Runtime becomes the float operator between DequantizeLinear and QuantizeLinear."""
    check_foreign(node)
    name, attrs, inputs = schemas.split(node.op)[1].removeprefix("QLinear"), dict(node.attrs), list(node.inputs)
    if name.endswith("uantizeLinear"):
        return op.multi(name, 1, *inputs, **attrs)
    plain = [inputs.pop(0)] if name == "Where" else []
    inputs += [None] * ((2 - len(inputs)) % 3)
    (scale, zero), triples = (inputs[:2], inputs[2:]) if name == "Concat" else (inputs[-2:], inputs[:-2])
    if not triples:
        raise ShapeError("lacks its quantised input")
    real = [op.DequantizeLinear(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    last = attrs.pop("channels_last", 0)
    if last:
        real = [moved(op, real[0], -1, 1)]
    if name == "Softmax" and attrs.pop("opset") < 13:
        result = op.Reshape(op.Softmax(op.Flatten(real[0], axis=attrs.get("axis", -1))), op.Shape(real[0]))
    else:
        axes = [attrs.pop("axes")] if name == "ReduceMean" else []
        (result,) = op.multi(name, 1, *plain, *real, *axes, **attrs)
    dtype = triples[0].dtype if triples[0] else dtypes.UINT8
    return op.QuantizeLinear(moved(op, result, 1, -1) if last else result, scale, zero or op.constant(0, dtype))


@rule(microsoft("DynamicQuantizeMatMul MatMulIntegerToFloat QGemm"), kind="rounding", phase=Phase.MEND)
def quantised_product(node: Node, op: Ops) -> Value:
    """ONNX Runtime's quantised matrix products are computed on whole numbers in float32, with no int8 speed."""
    check_foreign(node)
    note_emulation(op)
    if node.op.endswith("QGemm"):
        return _quantised_gemm(node, op)
    a_zero: Value | None
    if node.op.endswith("ToFloat"):
        a, a_scale, b_scale = node[0], node[2], node[3]
        a_zero, b_zero, bias = operands(node, 7)[4:]
    else:
        a, a_scale, a_zero = quantise_dynamically(op, node[0])
        b_scale = node[2]
        b_zero, bias = operands(node, 5)[3:]
    sums = op.MatMul(centred(op, a, a_zero), centred(op, node[1], b_zero))
    scale = op.Mul(op.cast(a_scale, dtypes.FLOAT), op.cast(b_scale, dtypes.FLOAT))
    return plus(op, op.cast(op.Mul(sums, scale), b_scale.dtype), bias)


def _quantised_gemm(node: Node, op: Ops) -> Value:
    attrs, (_, _, a_zero, _, _, b_zero, bias, y_scale, y_zero) = node.attrs, operands(node, 9)
    a, b = centred(op, node[0], a_zero), centred(op, node[3], b_zero, 0 if attrs.get("transB") else 1)
    sums = op.Gemm(a, b, bias and op.cast(bias, dtypes.FLOAT), transA=attrs.get("transA"), transB=attrs.get("transB"))
    gain = op.Mul(op.Mul(node[1], attrs.get("alpha", 1.0)), node[4])
    if y_scale is None:
        return op.Mul(sums, gain)
    return stored(op, op.Mul(sums, op.Div(gain, y_scale)), y_zero, (y_zero or node[0]).dtype)


@rule(microsoft("DynamicQuantizeLSTM"), kind="narrowing", phase=Phase.MEND)
def quantised_lstm(node: Node, op: Ops) -> list[Value]:
    """ONNX Runtime's DynamicQuantizeLSTM becomes an LSTM on the dequantised weights.

    Its activations are no longer rounded to 8 bits, so the results move by about that rounding.
    """
    check_foreign(node)
    weights = []
    for index, scale, zero in ((1, node[8], node[9]), (2, node[10], node[11])):
        scale, zero = (op.Reshape(value, [size(op, node[index], 0), 1, -1]) for value in (scale, zero))
        weights.append(op.force(op.Transpose(op.Mul(centred(op, node[index], zero), scale), perm=[0, 2, 1])))
    return op.multi("LSTM", len(node.outputs), node[0], *weights, *operands(node, 8)[3:], **node.attrs)


def _unpacked(packed: Array, bits: int) -> Array:
    """Split the bytes of the last axis, low bits first, into numbers about a middle of 0."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    numbers = (packed[..., None] >> shifts & np.uint8((1 << bits) - 1)) - np.uint8(1 << bits - 1)
    return np.asarray(numbers.view(np.int8).reshape(*packed.shape[:-1], -1))


def _offsets(op: Ops, zeros: Value, scales: Array, bits: int) -> Array:
    """Return how far each block's zero point lies from the middle, in real units."""
    numbers = known(op, zeros, "zero points")
    each = 8 // bits if zeros.dtype == dtypes.UINT8 else 1
    if scales.ndim != 2 or not scales.size or numbers.size % len(scales) or numbers.size * each < scales.size:
        raise ShapeError("has zero points that do not fit its scales")
    numbers = numbers.reshape(len(scales), -1)
    steps = _unpacked(numbers, bits) if zeros.dtype == dtypes.UINT8 else numbers.astype("f") - (1 << bits - 1)
    return np.asarray(steps[:, : scales.shape[1]] * scales)


@rule(microsoft("MatMulNBits"), kind="rounding", phase=Phase.MEND)
def packed_weights(node: Node, op: Ops) -> Value:
    """ONNX Runtime's MatMulNBits becomes a MatMul on 4-bit or 8-bit weights that TensorRT dequantises in blocks."""
    check_foreign(node)
    x, attrs, (_, _, _, zeros, groups, bias) = node[0], node.attrs, operands(node, 6)
    bits, block, depth, width = attrs.get("bits", 4), attrs["block_size"], attrs["K"], attrs["N"]
    weights = op.force(node[1])
    if groups is not None or attrs.get("weight_prepacked") or bits not in (2, 4, 8) or weights.tensor is None:
        raise Decline("its weights are reordered, not constant, or not of 2, 4 or 8 bits")
    blocks = -(-depth // block)
    dtype, shape = dtypes.INT8 if bits == 8 else dtypes.INT4, (blocks * block, width)
    scales = known(op, node[2], "scales")
    if weights.dtype != dtypes.UINT8:
        raise ShapeError("has weights that are not packed into uint8")
    if scales.size != width * blocks or weights.tensor.size * 8 != width * blocks * block * bits:
        raise ShapeError(f"has weights or scales that do not fit K={depth}, N={width} and its blocks")
    scales = scales.reshape(width, blocks)
    flipped = (scales < 0) & (dtype != dtypes.INT4 or op.settings.target.name != "rtx")

    def turned(packed: Array) -> Array:
        """Where TensorRT takes only positive scales, q times a negative one is (1 + ~q) times its size."""
        numbers = _unpacked(packed.reshape(width, blocks, -1), bits)
        numbers = np.where(flipped[..., None], ~numbers, numbers) * (scales[..., None] != 0)
        return np.transpose(numbers.reshape(width, -1))

    steps = op.constant(np.where(scales == 0, 1, np.where(flipped, -scales, scales)).T, node[2].dtype)
    x = op.Pad(x, [0, blocks * block - depth], None, [-1])
    result = op.MatMul(
        x, op.DequantizeLinear(derived(op, weights, dtype, shape, turned), steps, axis=0, block_size=block)
    )
    offsets = np.where(flipped, scales, 0) + (0 if zeros is None else _offsets(op, zeros, scales, bits))
    if offsets.any():  # An offset moves the result by the sum of its block of the input.
        sums = op.ReduceSum(reshaped(op, x, op.Shape(x, end=-1), blocks, block), [-1], keepdims=0)
        result = op.Sub(result, op.MatMul(sums, op.constant(offsets.T, x.dtype)))
    return plus(op, result, bias)


@rule(microsoft("GatherBlockQuantized"), kind="rounding", phase=Phase.MEND)
def packed_table(node: Node, op: Ops) -> Value:
    """ONNX Runtime's GatherBlockQuantized becomes a Gather from a table that is dequantised in blocks."""
    check_foreign(node)
    table, scales, zeros, attrs = op.force(node[0]), node[2], node.optional(3), node.attrs
    axis, block, bits = attrs.get("quantize_axis", 1), attrs.get("block_size", 128), attrs.get("bits", 4)
    if table.dtype != dtypes.UINT8:
        real = op.DequantizeLinear(table, scales, zeros, axis=axis % table.rank, block_size=block)
        return op.Gather(real, node[1], axis=attrs.get("gather_axis", 0))
    if table.tensor is None or table.rank != 2 or axis % 2 != 1 or attrs.get("gather_axis", 0):
        raise Decline("its table is not a constant matrix with blocks along its rows")
    rows, width = table.tensor.shape[0], table.tensor.shape[1] * 8 // bits
    numbers = derived(op, table, dtypes.INT8 if bits == 8 else dtypes.INT4, (rows, width), lambda q: _unpacked(q, bits))

    def spread(blocks: Value) -> Value:
        return op.Gather(op.Gather(blocks, node[1]), np.arange(width) // block, axis=-1)

    result = op.Mul(op.Gather(op.DequantizeLinear(numbers, op.constant(1, scales.dtype)), node[1]), spread(scales))
    if zeros is None:
        return result
    return op.Sub(result, spread(op.constant(_offsets(op, zeros, known(op, scales, "scales"), bits), scales.dtype)))


@rule(microsoft("MatMulBnb4"), kind="rounding", phase=Phase.MEND)
def bitsandbytes_weights(node: Node, op: Ops) -> Value:
    """ONNX Runtime's MatMulBnb4 becomes a MatMul. TensorRT has neither NF4 nor this FP4, so the weights are decoded."""
    check_foreign(node)
    attrs, codes, peaks = node.attrs, op.force(node[1]), known(op, node[2], "scales").astype(np.float32).reshape(-1)
    rows, columns, block = attrs["N"], attrs["K"], attrs["block_size"]
    if codes.tensor is None or attrs["quant_type"] not in (0, 1):
        raise Decline("its weights are not constant, or neither FP4 nor NF4")
    if not attrs.get("transB", 1):
        raise Decline("it has transB=0, which is for training, and which ONNX Runtime does not compute as defined")
    count = rows * columns
    if codes.dtype != dtypes.UINT8 or codes.tensor.size != -(-count // 2) or peaks.size != -(-count // block):
        raise ShapeError(f"has weights or scales that do not fit K={columns}, N={rows} and its blocks")

    def decoded(packed: Array) -> Array:
        indices = np.stack([packed >> 4, packed & 15], -1).reshape(-1)[:count]
        weights = _BNB_LEVELS[attrs["quant_type"]][indices] * np.repeat(peaks, min(block, count))[:count]
        return np.transpose(weights.reshape(rows, columns))

    op.note("TensorRT lacks bitsandbytes' 4-bit formats, so those weights are stored as floats, and take more room.")
    return op.MatMul(node[0], derived(op, codes, node[0].dtype, (columns, rows), decoded))
