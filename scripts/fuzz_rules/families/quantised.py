"""Quantisation, in ONNX's operators and in ONNX Runtime's own.

Scales are powers of two and inputs are eighths, so every step is exact and the integers must be equal.
"""

import ml_dtypes
import numpy as np

from ..draft import generator
from ..values import BYTES, POWERS_OF_TWO, between, eighths, normal, one_of, whole_range
from .windows import window


def _zero(g, dtype, shape=()):
    middle = 0 if dtype.startswith("int") else (np.iinfo(dtype).max + 1) // 2
    return g.operand(dtype, list(shape), g.pick([whole_range, one_of(middle), one_of(middle)]))


def _scale(g, shape=(), dtype="float32"):
    return g.operand(dtype, list(shape), POWERS_OF_TWO)


def _parameter_shape(g, shape):
    """Return the shape of the scales, and the attributes that say how they lie."""
    axis, kind = g.axis(len(shape)), g.pick(["tensor"] + ["axis"] * (g.opset > 12) + ["block"] * (g.opset > 20))
    if kind == "block":
        block = g.pick([2, 3, 4, 16])
        blocks = [
            (size + block - 1) // block if index == axis % len(shape) else size for index, size in enumerate(shape)
        ]
        return blocks, {"axis": axis, "block_size": block}
    return ([shape[axis]], {"axis": axis}) if kind == "axis" else (g.pick([[], [], [1]]), {})


@generator
def quantise(g):
    g.opsets(*g.pick([(10, 20), (21, 25), (21, 25)]))
    shape, dtype = g.shape(1, 3, high=7), g.pick(BYTES * 2 + ["int16", "uint16"] * (g.opset > 20))
    real = g.pick(["float32"] * 3 + ["float16"] * (g.opset > 18))
    x = g.input(real, shape, g.pick([eighths, one_of(-6e4, -200, 0.5, 1.5, 2.5, 127.5, 6e4)]))
    sizes, attributes = _parameter_shape(g, shape)
    scale, zero = _scale(g, sizes, real), g.maybe(_zero(g, dtype, sizes), 0.8)
    to = g.element_type(dtype) if g.opset > 20 and g.chance() else None
    stored = g.QuantizeLinear(x, scale, zero, output_dtype=to, **attributes)
    return g.DequantizeLinear(stored, scale, zero, **attributes) if g.chance() else stored


@generator
def dequantise(g):
    g.opsets(*g.pick([(10, 20), (21, 25), (21, 25)]))
    shape, dtype = (
        g.shape(1, 3, high=7),
        g.pick([*BYTES, "int32"] + ["int16", "uint16", "int4", "uint4"] * (g.opset > 20)),
    )
    if dtype.endswith("int4"):
        shape, kind = g.ints(len(shape), 1, 7), getattr(ml_dtypes, dtype)
        fill = between(ml_dtypes.iinfo(kind).min, ml_dtypes.iinfo(kind).max)
        sizes, attributes = _parameter_shape(g, shape)
        x, zero = g.weight(kind, shape, fill), g.maybe(g.weight(kind, sizes, g.pick([fill, one_of(0)])))
    else:
        x = g.operand(dtype, shape, whole_range)
        sizes, attributes = _parameter_shape(g, shape)
        zero = None if dtype == "int32" else g.maybe(_zero(g, dtype, sizes))
    scale = g.operand("float32", sizes, g.pick([POWERS_OF_TWO, one_of(-0.5, 0, 0.3)]))
    return g.Add(g.DequantizeLinear(x, scale, zero, **attributes), g.input("float32", []))


@generator
def dynamic_quantisation(g):
    g.opsets(11)
    x = g.input("float32", g.shape(1, 3), g.pick([normal(2), between(1, 5), between(-5, -1), one_of(0)]))
    return g.DynamicQuantizeLinear(x, outputs=3)


@generator
def integer_product(g):
    g.opsets(10)
    left, right = g.pick(BYTES), g.pick(BYTES)
    depth, columns = g.pick([g.size(), 300]), g.size()
    a = g.input(left, [*g.shape(1, 2, high=3), depth], whole_range)
    b = g.operand(right, [depth, columns], whole_range)
    product = g.MatMulInteger(a, b, g.maybe(_zero(g, left)), g.maybe(_zero(g, right, g.pick([[], [1], [columns]]))))
    return g.cast(product, "float32") if g.chance(0.3) else product


@generator
def quantised_convolution(g):
    g.opsets(10)
    rank, group, dtype = g.int(1, 2), g.int(1, 2), g.pick(BYTES)
    kernel = g.ints(rank, 1, 3)
    attributes, filters = window(g, kernel)[0] | {"group": group}, group * g.int(1, 2)
    x = g.input(dtype, [g.size(1, 2), 2 * group, *g.shape(rank, rank, 5, 6)], whole_range)
    kind = g.pick([dtype, "int8"])
    weights = g.operand(kind, [filters, 2, *kernel], whole_range)
    if g.chance(0.3):
        return g.ConvInteger(x, weights, g.maybe(_zero(g, dtype)), g.maybe(_zero(g, kind)), **attributes)
    operands = [x, _scale(g), _zero(g, dtype), weights, _scale(g, g.pick([[], [filters]])), _zero(g, kind)]
    bias = g.maybe(g.operand("int32", [filters], between(-999, 999)))
    return g.QLinearConv(*operands, 32.0, _zero(g, dtype), bias, **attributes)


@generator
def quantised_matrices(g):
    g.opsets(10)
    dtype, depth, columns = g.pick(BYTES), g.size(), g.size()
    kind, each = g.pick([dtype, "int8"]), g.pick([[], [1], [columns]])
    a, b = g.input(dtype, [*g.shape(1, 2, high=3), depth], whole_range), g.operand(kind, [depth, columns], whole_range)
    return g.QLinearMatMul(
        a, _scale(g), _zero(g, dtype), b, _scale(g, each), _zero(g, kind, each), 32.0, _zero(g, dtype)
    )


@generator
def quantised_operator(g):
    dtype, shape = g.pick(BYTES), g.shape(2, 3)
    op = g.pick("Add Mul Concat Where LeakyRelu")

    def quantised(sizes):
        zero = g.weight(dtype, [], whole_range)
        scale = g.weight("float32", [], POWERS_OF_TWO)
        return [g.input(dtype, sizes, whole_range), scale, zero if op in ("Concat", "Where") else g.maybe(zero, 0.8)]

    first, (_, *result) = quantised(shape), quantised(shape)
    result[1] = result[1] or g.constant(0, dtype)  # ONNX Runtime crashes without it.
    match op:
        case "Concat":
            return g.node("com.microsoft::QLinearConcat", *result, *first, *quantised(shape), axis=g.axis(len(shape)))
        case "Where":
            return g.node("com.microsoft::QLinearWhere", g.input("bool", shape), *first, *quantised(shape), *result)
        case "LeakyRelu":
            return g.node("com.microsoft::QLinearLeakyRelu", *first, *result, alpha=0.25)
    # ONNX Runtime adds the zero point before it rounds, so an odd one moves a tie. These scales give no ties.
    return g.node(f"com.microsoft::QLinear{op}", *first, *quantised(g.broadcast(shape)), 2.0**-8, result[1])


@generator
def quantised_products(g):
    depth, columns, kind = g.size(), g.size(), g.pick(BYTES)
    each, rows = g.pick([[], [columns]]), g.shape(1, 2, high=3)
    op = g.pick("DynamicQuantizeMatMul MatMulIntegerToFloat QGemm")
    a = g.input("float32", [*rows, depth], normal(2)) if "Dynamic" in op else None
    if op == "QGemm":
        flips = g.flag(), g.flag()
        a = g.input("uint8", [rows[0], depth][:: -1 if flips[0] else 1], whole_range)
        b = g.operand(kind, [depth, columns][:: -1 if flips[1] else 1], whole_range)
        operands = [a, _scale(g), _zero(g, "uint8"), b, _scale(g, each), _zero(g, kind, each)]
        operands.append(g.maybe(g.operand("int32", g.broadcast([rows[0], columns]), between(-999, 999))))
        operands += g.pick([[], [32.0, _zero(g, "uint8")]])
        return g.node("com.microsoft::QGemm", *operands, transA=flips[0], transB=flips[1], alpha=g.maybe(0.5))
    b, scale = g.operand(kind, [depth, columns], whole_range), _scale(g, each)
    zero, bias = g.maybe(_zero(g, kind, each)), g.maybe(g.operand("float32", [columns]))
    if a:
        return g.node(f"com.microsoft::{op}", a, b, scale, zero, bias)
    a = g.input("uint8", [*rows, depth], whole_range)
    return g.node(f"com.microsoft::{op}", a, b, _scale(g), scale, g.maybe(_zero(g, "uint8")), zero, bias)


_SIGNED_SCALES = one_of(0.125, 0.25, -0.125, 0)


@generator
def packed_weights(g):
    bits, block, depth, width = g.pick([4, 4, 8, 2]), g.pick([16, 32]), g.pick([16, 24, 32, 70]), g.int(1, 4)
    blocks, dtype = -(-depth // block), g.pick(["float32", "float32", "float16"])
    x = g.input(dtype, [*g.shape(0, 2, high=3), depth], eighths)
    weights = g.weight("uint8", [width, blocks, block * bits // 8], whole_range)
    scales = g.weight(dtype, g.pick([[width * blocks], [width, blocks]]), _SIGNED_SCALES)
    zeros = g.pick([None, g.weight("uint8", [width, -(-blocks * bits // 8)], whole_range)])
    if bits == 4 and g.chance(0.2):
        zeros = g.weight(dtype, [width, blocks], one_of(0, 7.5, 8, 15))
    attributes = {"K": depth, "N": width, "bits": bits, "block_size": block}
    bias = g.maybe(g.operand(dtype, [width]))
    return g.node("com.microsoft::MatMulNBits", x, weights, scales, zeros, None, bias, **attributes)


@generator
def packed_table(g):
    rows, width, block = g.int(1, 4), g.pick([16, 32, 48]), g.pick([16, 32])
    blocks, kind = -(-width // block), g.pick(["uint8", ml_dtypes.int4, ml_dtypes.uint4])
    indices, scales = (
        g.input("int64", g.shape(1, 2), between(-rows, rows - 1)),
        g.weight("float32", [rows, blocks], _SIGNED_SCALES),
    )
    bits = g.pick([4, 8]) if kind == "uint8" else 4
    if kind == "uint8":
        table = g.weight(kind, [rows, width * bits // 8], whole_range)
        zeros = g.weight(kind, [rows, -(-blocks * bits // 8)], whole_range)
    else:
        fill = between(ml_dtypes.iinfo(kind).min, ml_dtypes.iinfo(kind).max)
        table, zeros = g.weight(kind, [rows, width], fill), g.weight(kind, [rows, blocks], fill)
    return g.node(
        "com.microsoft::GatherBlockQuantized", table, indices, scales, g.maybe(zeros), bits=bits, block_size=block
    )


@generator
def gguf_blocks(g):
    g.opsets(29)
    name, size = g.pick({"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "iq4_nl": 18, "mxfp4": 17}.items())
    count = g.int(1, 3)

    def blocks(random, dtype, shape, run):
        """Any codes, under scales of a moderate size."""
        content = whole_range(random, dtype, (count, size), run)
        content[:, :4] = np.float16(random.normal(size=(count, 2))).view(np.uint8)
        content[:, 0] = random.integers(120, 130, count)
        return content.reshape(shape)

    return g.DequantizePacked(g.input("uint8", [count * size], blocks), format=f"gguf:{name}", shape=[count, 32])


@generator
def product_with_blocks(g):
    g.opsets(21, 25)
    shape, axis, block = g.ints(2, 2, 9), g.axis(2), g.int(2, 4)
    blocks = [-(-size // block) if index == axis % 2 else size for index, size in enumerate(shape)]
    stored = g.weight(g.pick(["int8", ml_dtypes.int4]), shape, between(-8, 7))
    weights = g.DequantizeLinear(stored, g.weight("float32", blocks, POWERS_OF_TWO), axis=axis, block_size=block)
    return g.MatMul(g.input("float32", [*g.shape(0, 2), shape[0]], eighths), weights)


@generator
def quantised_pooling(g):
    """The output's scale is so fine that no result is near a tie between two steps."""
    dtype, last = g.pick(BYTES), g.int(0, 1)
    x = g.input(dtype, [g.size(1, 2), 4, 4, 4], between(0, 7))
    operands = [x, 1.0, g.constant(g.int(0, 7), dtype), 1 / 16, g.constant(g.int(0, 7), dtype)]
    match g.pick("AveragePool GlobalAveragePool"):
        case "AveragePool":
            attributes = {"kernel_shape": [2, 2], "strides": g.ints(2, 1, 2), "pads": g.ints(4, 0, 1)}
            attributes |= {"count_include_pad": g.flag(), "channels_last": last}
            return g.node("com.microsoft::QLinearAveragePool", *operands, **attributes)
    return g.node("com.microsoft::QLinearGlobalAveragePool", *operands, channels_last=last)


@generator
def quantised_again(g):
    """Before a new quantisation, the old one is undone. Here it rounds nothing, so that changes no result."""
    g.opsets(13, 21)
    g.options, g.spoil = {"precision": "int8"}, lambda model: None
    dtype, depth, columns = g.pick(BYTES), g.int(1, 3), g.int(1, 3)
    x, zero = g.input("float32", [g.size(), depth], one_of(-300, -2, 0, 1, 5, 300)), g.weight(dtype, [], between(3, 9))
    each = g.pick([[], [columns]])
    weights = [g.weight("int8", [depth, columns], between(-1, 1)), g.weight("float32", each, one_of(1, 2))]
    weights.append(g.weight("int8", each, between(0, 1)))
    steps = g.QuantizeLinear(x, 1.0, zero)
    match g.pick("pair layer dynamic"):
        case "pair":
            turned = g.Transpose(g.Concat(steps, steps, axis=0))
            return g.MatMul(g.Transpose(g.DequantizeLinear(turned, 1.0, zero)), g.DequantizeLinear(*weights, axis=1))
        case "layer":
            return g.DequantizeLinear(g.QLinearMatMul(steps, 1.0, zero, *weights, 1.0, zero), 1.0, zero)
    spanning = g.Concat(g.Clip(x, 0.0, 255.0), np.full((1, depth), 255, np.float32), axis=0)
    if g.chance():
        return g.node("com.microsoft::DynamicQuantizeMatMul", spanning, *weights)
    steps, scale, zero = g.DynamicQuantizeLinear(spanning, outputs=3)
    return g.Mul(g.cast(g.MatMulInteger(steps, weights[0], zero, weights[2]), "float32"), g.Mul(scale, weights[1]))


@generator
def weights_in_two_branches(g):
    g.opsets(13)
    dtype, depth, columns = g.pick(BYTES), g.int(1, 3), g.int(1, 3)
    x, each = g.input("float32", [g.size(), depth], eighths), g.pick([[], [columns]])
    weights = [g.weight(dtype, [depth, columns], whole_range), g.weight("float32", each, POWERS_OF_TWO)]
    weights.append(g.maybe(g.weight(dtype, each, g.pick([whole_range, one_of(0)]))))

    def product(rows):
        return g.MatMul(rows, g.DequantizeLinear(*weights, axis=1))

    [chosen] = g.branch(g.input("bool", []), lambda: product(x), lambda: product(g.Relu(x)))
    return g.Add(chosen, product(x)) if g.chance() else chosen
