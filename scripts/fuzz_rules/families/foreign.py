"""Nodes that no runtime has, or that ONNX forbids. Each is held to a twin in standard operators, or to a formula."""

import math

import numpy as np

from ..draft import generator
from ..values import ANY, NOT_FINITE, between, invertible, one_of
from .selection import boxes
from .windows import deformable_operands


def _aten(g, name, *operands):
    if g.chance():
        return g.node("org.pytorch.aten::ATen", *operands, operator=name)
    return g.node(f"aten::{name}", *operands)


def _adaptive_average(x, counts):
    for axis, count in enumerate(counts, -len(counts)):
        length = x.shape[axis]
        bins = [range(index * length // count, -(-(index + 1) * length // count)) for index in range(count)]
        x = np.stack([x.take(members, axis).mean(axis) for members in bins], axis)
    return x


@generator
def aten(g):
    shape = g.shape(3, 3)
    x, axis = g.input("float32", shape), g.axis(3)
    match name := g.pick("atan2 roll cumsum triu adaptive_avg_pool2d inverse index_select"):
        case "atan2":
            g.formula = np.arctan2, *(g.input("float32", shape, NOT_FINITE) for _ in range(2))
            return _aten(g, name, *g.formula[1:])
        case "roll":
            axes = g.axes(3, 0)
            shifts = g.ints(len(axes) or 1, -7, 7)
            g.formula = lambda x: np.roll(x, shifts, axes or None), x
            return _aten(g, name, x, shifts, axes)
        case "cumsum":
            g.formula = lambda x: np.cumsum(x, axis), g.input(g.pick("float32 int32 bool"), shape)
            return _aten(g, name, g.formula[1], axis)
        case "triu":
            g.formula = lambda x: np.triu(x, axis), x
            return _aten(g, name, x, axis)
        case "adaptive_avg_pool2d":
            g.formula = _adaptive_average, x, g.constant(g.ints(2, 1, 6))
            return _aten(g, name, *g.formula[1:])
        case "inverse":
            g.formula = np.linalg.inv, g.input("float32", [g.size(), 3, 3], invertible)
            return _aten(g, name, g.formula[1])
    g.formula = lambda x, index: x.take(index, axis), x, g.indices([g.size()], shape[axis], negative=False)
    return _aten(g, name, x, axis, g.formula[2])


@generator
def corner_pool(g):
    mode = g.int(0, 3)
    axis, towards_start = 2 + mode // 2, mode % 2 == 0

    def running_maximum(x):
        if towards_start:
            return np.flip(np.maximum.accumulate(np.flip(x, axis), axis), axis)
        return np.maximum.accumulate(x, axis)

    g.formula = running_maximum, g.input("float32", g.shape(4, 4))
    return g.node("mmcv::MMCVCornerPool", g.formula[1], mode=mode)


@generator
def mmcv_deformable_convolution(g):
    strides, dilations, pads, group, offset_group = g.ints(2, 1, 2), g.ints(2, 1, 2), g.ints(2, 0, 2), *g.ints(2, 1, 2)
    standard = {
        "strides": strides,
        "dilations": dilations,
        "pads": pads * 2,
        "group": group,
        "offset_group": offset_group,
    }
    x, weights, offsets, bias, mask = deformable_operands(g, g.ints(2, 1, 3), **standard)
    own = {"stride": strides, "dilation": dilations, "padding": pads, "groups": group, "deform_groups": offset_group}
    g.twin = g.DeformConv(x, weights, offsets, bias, mask, **standard)
    return g.node("mmcv::MMCVModulatedDeformConv2d", x, offsets, mask, weights, bias, **own)


@generator
def mmcv_detection(g):
    count = g.size(1, 6)
    corners = g.input("float32", [count, 2], boxes)
    regions = g.Concat(corners, g.Add(corners, g.input("float32", [count, 2], one_of(1, 2, 3))), axis=1)
    if g.chance():
        scores = g.input("float32", [count], between(0, 1))
        picks = g.NonMaxSuppression(g.Unsqueeze(regions, [0]), g.Unsqueeze(scores, [0, 1]), [99], [0.25])
        g.twin = g.Gather(picks, 2, axis=1)
        return g.node("mmcv::NonMaxSuppression", regions, scores, iou_threshold=0.25, offset=0)
    g.opsets(16, 21)
    x, images, aligned = g.input("float32", [2, 2, 6, 7]), g.input("int64", [count], between(0, 1)), g.int(0, 1)
    attributes = {"output_height": 2, "output_width": g.int(1, 3), "sampling_ratio": g.int(0, 2), "spatial_scale": 0.5}
    mode = "half_pixel" if aligned else "output_half_pixel"
    g.twin = g.RoiAlign(x, regions, images, coordinate_transformation_mode=mode, **attributes)
    rois = g.Concat(g.Unsqueeze(g.cast(images, "float32"), [1]), regions, axis=1)
    return g.node("mmcv::MMCVRoiAlign", x, rois, aligned=aligned, mode="avg", **attributes)


@generator
def mixed_types(g):
    """The rules promote as PyTorch does."""
    op, shape = g.pick("Add Mul Sub Less Max"), g.shape(0, 2)
    narrow, wide = g.pick([("int32", "int64"), ("int64", "float32"), ("float16", "float32"), ("uint8", "int32")])
    a, b, step = g.input(narrow, shape), g.input(wide, g.broadcast(shape)), g.pick([1, -1])
    g.twin = g.node(op, *[g.cast(a, wide), b][::step])
    return g.node(op, *[a, b][::step])


@generator
def forbidden_forms(g):
    shape = g.shape(2, 2, 2, 4)
    x, flags = g.input("float32", shape), g.input("bool", shape)
    match g.pick("condition sum logic count bounds gemm slope branches"):
        case "condition":
            g.twin = g.Where(flags, x, 1.0)
            return g.Where(g.cast(flags, "uint8"), x, 1.0)
        case "sum":
            g.twin = g.ReduceSum(g.cast(flags, "int64"), [1])
            return g.ReduceSum(flags, [1])
        case "logic":
            other, (written, meant) = (
                g.input("bool", shape),
                g.pick([("Add", "Or"), ("Mul", "And"), ("BitwiseXor", "Xor")]),
            )
            g.twin = g.node(meant, flags, other)
            return g.node(written, flags, other)
        case "count":
            g.twin = g.TopK(x, [2], outputs=2)
            return g.TopK(x, 2, outputs=2)
        case "bounds":
            low, high = g.input("float32", shape, ANY), g.input("float32", shape[1:], ANY)
            g.twin = g.Min(g.Max(x, low), high)
            return g.Clip(x, low, high)
        case "gemm":
            maps, weights = g.input("float32", [g.size(), 2, 3, 1]), g.weight("float32", [4, 6])
            g.twin = g.Gemm(g.Flatten(maps), weights, transB=1)
            return g.Gemm(maps, weights, transB=1)
        case "slope":
            maps, slopes = g.input("float32", [g.size(), 3, g.size(), 2]), g.weight("float32", [3])
            g.twin = g.PRelu(maps, g.Reshape(slopes, [3, 1, 1]))
            return g.PRelu(maps, slopes)
    test, half = g.input("bool", []), g.input("float16", shape)
    g.twin = g.branch(test, lambda: x, lambda: g.cast(half, "float32"))
    return g.branch(test, lambda: x, lambda: half)


@generator
def leftovers(g):
    x = g.input("float32", g.shape(0, low=0), g.pick([NOT_FINITE, between(-2, 6)]))
    formulas = {
        "Erfc": np.vectorize(math.erfc, [np.float32]),
        "IsFinite": np.isfinite,
        "MemcpyToHost": np.copy,
        "Rank": lambda x: np.int32(x.ndim),
        "Rint": np.rint,
        "Rsqrt": lambda x: 1 / np.sqrt(x),
        "Square": np.square,
        "aten::nan_to_num": np.nan_to_num,
    }
    op = g.pick(list(formulas))
    g.formula = formulas[op], x
    return g.node(op, x)


@generator
def deformable_attention(g):
    batch, heads, width, queries, points = g.size(1, 2), *g.ints(2, 1, 2), g.size(1, 3), g.int(1, 2)
    levels = np.array([g.ints(2, 1, 3) for _ in range(g.int(1, 2))])
    starts = np.cumsum([0, *levels.prod(1)])
    values = g.input("float32", [batch, int(starts[-1]), heads, width])
    places = g.input("float32", [batch, queries, heads, len(levels), points, 2], between(-0.3, 1.3))
    weights = g.input("float32", [batch, queries, heads, len(levels), points])

    def attended(values, places, weights):
        total = 0
        for level, (height, length) in enumerate(levels):
            image = values[:, starts[level] : starts[level + 1]].reshape(-1, height, length, heads, width)
            across, down = (
                np.maximum(1 - np.abs(places[:, :, :, level, :, axis, None] * size - 0.5 - np.arange(size)), 0)
                for axis, size in enumerate((length, height))
            )
            total = total + np.einsum("byxhc,bqhpy,bqhpx,bqhp->bqhc", image, down, across, weights[:, :, :, level])
        return total.reshape(*total.shape[:2], -1).astype(np.float32)

    g.formula = attended, values, places, weights
    return g.node("mmcv::MMCVMultiScaleDeformableAttention", values, levels, starts[:-1], places, weights)
