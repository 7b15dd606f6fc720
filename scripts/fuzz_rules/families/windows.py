"""Convolutions, poolings, normalisations and resampling."""

import math

import numpy as np

from ..draft import generator
from ..sizes import least
from ..values import ORDERED, SINGLE_OR_HALF, eighths, ordinary


def window(g, kernel, dilates=True, automatic=True):
    """Return the attributes of a sliding window, and sizes that hold at least one."""
    axes = len(kernel)
    dilations = g.maybe(g.ints(axes, 1, 2), 0.4 * dilates)
    attributes = {"strides": g.maybe(g.ints(axes, 1, 3)), "dilations": dilations}
    if automatic and g.chance(0.3):
        attributes["auto_pad"] = g.pick("SAME_UPPER SAME_LOWER VALID")
    else:
        attributes["pads"] = g.maybe([g.int(0, least(size) - 1) for size in kernel * 2])
    steps = dilations or [1] * axes
    return attributes, [g.size(1, 7 - axes) + (size - 1) * step for size, step in zip(kernel, steps, strict=True)]


@generator
def convolution(g):
    dtype, group, axes = g.pick(SINGLE_OR_HALF), g.int(1, 2), g.pick([1, 2, 2, 3, 4])
    kernel = [g.size(1, 3 if axes < 3 else 2) for _ in range(axes)]
    attributes, sizes = window(g, kernel)
    depth, filters = g.int(1, 2), group * g.int(1, 2)
    x, weights = g.input(dtype, [g.size(1, 2), depth * group, *sizes], eighths), [filters, depth, *kernel]
    return g.Conv(
        x, g.operand(dtype, weights, eighths), g.maybe(g.operand(dtype, [filters])), group=group, **attributes
    )


@generator
def transposed_convolution(g):
    dtype, group, kernel = g.pick(SINGLE_OR_HALF), g.int(1, 2), g.ints(g.int(1, 3), 1, 3)
    attributes, sizes = window(g, kernel)
    strides = attributes["strides"] or [1] * len(kernel)
    attributes["output_padding"] = g.maybe([g.int(0, stride - 1) for stride in strides], 0.4)
    if g.chance(0.3):
        sizes = list(map(least, sizes))
        attributes["output_shape"] = [size * stride + g.int(-1, 1) for size, stride in zip(sizes, strides, strict=True)]
    depth, filters = group * g.int(1, 2), g.int(1, 2)
    x, weights = g.input(dtype, [g.size(1, 2), depth, *sizes], eighths), [depth, filters, *kernel]
    bias = g.maybe(g.operand(dtype, [filters * group]))
    return g.ConvTranspose(x, g.operand(dtype, weights, eighths), bias, group=group, **attributes)


def deformable_operands(g, kernel, strides, dilations, pads, group, offset_group):
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    sizes = [g.size(1, 3) + (length - 1) for length in reach]
    places = [(sizes[axis] + (sum(pads[axis::2]) - reach[axis])) // strides[axis] + 1 for axis in range(2)]
    batch, filters, taps = g.size(1, 2), 2 * g.int(1, 2), offset_group * math.prod(kernel)
    return (
        g.input("float32", [batch, 4, *sizes]),
        g.operand("float32", [filters, 4 // group, *kernel]),
        g.input("float32", [batch, 2 * taps, *places]),
        g.operand("float32", [filters]),
        g.input("float32", [batch, taps, *places]),
    )


@generator
def deformable_convolution(g):
    attributes = {"strides": g.ints(2, 1, 2), "dilations": g.ints(2, 1, 2), "pads": g.ints(4, 0, 2)}
    attributes |= {"group": g.int(1, 2), "offset_group": g.int(1, 2)}
    *operands, bias, mask = deformable_operands(g, g.ints(2, 1, 3), **attributes)
    return g.DeformConv(*operands, g.maybe(bias), g.maybe(mask), **attributes)


def _above_minus_infinity(random, dtype, shape, run):
    """For a window of nothing but -inf, ONNX Runtime gives the least finite number, and onnx.reference -inf."""
    numbers = ORDERED(random, dtype, shape, run)
    return np.maximum(numbers, np.finfo(dtype if dtype.itemsize < 8 else "f").min) if dtype.kind == "f" else numbers


@generator
def pooling(g):
    op, kernel = g.pick("AveragePool LpPool MaxPool MaxPool"), g.ints(g.int(1, 3), 1, 3)
    attributes, sizes = window(g, kernel)
    attributes |= {"kernel_shape": kernel, "ceil_mode": None if "auto_pad" in attributes else g.flag()}
    shape = [g.size(1, 2), g.size(1, 2), *sizes]
    has_gaps = attributes["dilations"] or (np.array(attributes["strides"] or 1) > kernel).any()
    is_misplaced = attributes.get("auto_pad", "").startswith("SAME") and has_gaps
    shape = list(map(least, shape)) if is_misplaced else shape
    if op == "MaxPool":
        x = g.input(
            g.pick([*SINGLE_OR_HALF, "float64", "int8", "uint8"]), shape, g.pick([ordinary, _above_minus_infinity])
        )
        attributes |= {"storage_order": g.flag(), "outputs": g.int(1, 2)}
    else:
        x = g.input(g.pick(SINGLE_OR_HALF), shape)
        attributes |= {"p": g.maybe(g.int(1, 4))} if op == "LpPool" else {"count_include_pad": g.flag()}
    if is_misplaced:  # ONNX Runtime leaves the dilation out of such padding, and lets it go below 0.
        g.twin = g.node(op, x, **attributes | {"auto_pad": None, "pads": _same_padding(shape[2:], attributes)})
    return g.node(op, x, **attributes)


def _same_padding(sizes, attributes):
    kernel = np.array(attributes["kernel_shape"])
    strides, reach = np.array(attributes["strides"] or 1), (kernel - 1) * (attributes["dilations"] or 1) + 1
    total = np.maximum((np.array(sizes) - 1) // strides * strides + reach - sizes, 0)
    before = (total + (attributes["auto_pad"] == "SAME_LOWER")) // 2
    return [*before.tolist(), *(total - before).tolist()]


@generator
def global_pooling(g):
    g.opset, op = 21, g.pick("GlobalAveragePool GlobalLpPool GlobalLpPool GlobalMaxPool")
    x = g.input(g.pick(SINGLE_OR_HALF), g.shape(3, 5, high=3))
    return g.node(op, x, p=g.maybe(g.int(1, 4)) if op == "GlobalLpPool" else None)


@generator
def unpooling(g):
    kernel = g.ints(g.int(1, 3), 1, 3)
    sizes = [g.size(1, 3) * size for size in kernel]
    x = g.input("float32", [g.size(1, 2), g.size(1, 2), *sizes])
    pooled = g.MaxPool(x, kernel_shape=kernel, strides=kernel, outputs=2)
    return g.MaxUnpool(*pooled, g.maybe(g.Shape(x)), kernel_shape=kernel, strides=kernel)


@generator
def columns_to_image(g):
    block = g.ints(g.int(1, 3), 1, 3)
    attributes, sizes = window(g, block, automatic=False)
    axes, count = len(block), 1
    pads = attributes["pads"] or [0] * 2 * axes
    for axis, size in enumerate(sizes):
        stride, dilation = ((attributes[name] or [1] * axes)[axis] for name in ("strides", "dilations"))
        count *= (size + (sum(pads[axis::axes]) - (block[axis] - 1) * dilation - 1)) // stride + 1
    x = g.input("float32", [g.size(1, 2), g.int(1, 2) * math.prod(block), count])
    return g.Col2Im(x, g.sizes(sizes), block, **attributes)


@generator
def local_response(g):
    x = g.input(g.pick(SINGLE_OR_HALF), g.shape(4, 4))
    return g.LRN(x, size=g.pick([1, 3, 5, 17]), alpha=g.maybe(0.3), beta=g.maybe(0.5), bias=g.maybe(2.0))


@generator
def centre_crop(g):
    shape = g.shape(1, 3)
    axes = g.maybe(g.axes(len(shape)))
    return g.CenterCropPad(g.input("float32", shape), g.sizes([g.size() for _ in axes or shape]), axes=axes)


@generator
def old_forms(g):
    """Operators whose attributes later became inputs, or whose meaning changed."""
    g.opsets(7, 10)
    shape = [g.size(1, 2), 2, *g.shape(2, 2, low=2)]
    x, axes = g.input("float32", shape), sorted(axis % 4 for axis in g.axes(4))
    match g.pick("Clip Pad Reduce Slice Softmax Split Squeeze PRelu"):
        case "Clip":
            return g.Clip(x, min=g.maybe(g.pick([-1.0, 2.0])), max=g.maybe(1.0))
        case "Pad":
            return g.Pad(x, pads=g.ints(8, 0, 1), value=g.maybe(1.5), mode=g.maybe(g.pick("constant edge")))
        case "Reduce":
            return g.node(
                g.pick("ReduceL2 ReduceLogSumExp ReduceMax ReduceSum"), x, axes=g.maybe(axes), keepdims=g.flag()
            )
        case "Slice":
            g.opsets(7, 9)
            return g.Slice(x, starts=g.ints(len(axes), -3, 3), ends=g.ints(len(axes), -3, 9), axes=g.maybe(axes))
        case "Softmax":
            return g.node(g.pick("Hardmax LogSoftmax Softmax"), x, axis=g.maybe(g.int(0, 3)))
        case "Split":
            return g.Split(x, axis=1, split=g.maybe([1, 1]), outputs=2)
        case "Squeeze":
            return g.Squeeze(g.Unsqueeze(x, axes=axes), axes=axes[:1])
    return g.PRelu(x, g.operand("float32", g.broadcast(shape)))


@generator
def widely_padded_pooling(g):
    """ONNX Runtime refuses these, so the twin pads first."""
    op, kernel = g.pick("AveragePool LpPool MaxPool"), g.ints(g.int(1, 2), 1, 2)
    axes, pads = range(2, 2 + len(kernel)), [g.int(0, 3) for _ in kernel * 2]
    x = g.input("float32", [g.size(1, 2), 2, *g.shape(len(kernel), len(kernel), low=3)])
    attributes = {
        "kernel_shape": kernel,
        "strides": g.ints(len(kernel), 1, 2),
        "dilations": g.maybe(g.ints(len(kernel), 1, 2)),
    }
    padded = g.Pad(x, pads, -np.inf if op == "MaxPool" else 0.0, list(axes))
    g.twin = g.Max(g.node(op, padded, **attributes), -99.0)
    return g.Max(g.node(op, x, pads=pads, count_include_pad=1 if op == "AveragePool" else None, **attributes), -99.0)


@generator
def kernel_for_each_sample(g):
    """StyleGAN's modulated convolution, whose `group` holds the batch size of the export."""
    exported, depth, filters, kernel = g.int(1, 3), g.int(1, 3), g.int(1, 3), g.ints(2, 1, 3)
    batch, (attributes, sizes) = g.dynamic(1, 3), window(g, kernel, automatic=False)
    sizes = list(map(least, sizes))
    x, weights = (
        g.input("float32", [batch, depth, *sizes], eighths),
        g.input("float32", [batch, filters, depth, *kernel], eighths),
    )

    def one_sample(index, going):
        return [going, g.Conv(g.Gather(x, g.Unsqueeze(index, [0])), g.Gather(weights, index), **attributes)]

    g.twin = g.Reshape(g.loop(g.Gather(g.Shape(x), 0), True, [], one_sample)[0], [-1])
    g.spoil = lambda model: None
    folded = g.Reshape(x, [1, -1, *sizes]), g.Reshape(weights, [-1, depth, *kernel])
    return g.Reshape(g.Conv(*folded, group=exported, **attributes), [-1])
