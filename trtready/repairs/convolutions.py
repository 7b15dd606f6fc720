"""Convolutions that TensorRT refuses or misreads."""

import math

import numpy as np

from trtready.graph import Node, Value
from trtready.repairs.shared import fixed, plus, reshaped, single, size, trailing
from trtready.repairs.shared.windows import inside, per_axis, slide, taps
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, rule
from trtready.target import classic_parser, operators, windows


@rule(windows.unusual_kernel, kind="rounding")
def unusual_kernel(node: Node, op: Ops) -> Value | list[Value] | None:
    """A convolution's kernel has a dynamic size, as in a tracker's template, or more than three axes.

    Where `kernel_shape` gives the size, the kernel is reshaped to it. Otherwise a Conv gathers its windows and
    multiplies matrices, which takes as many times the input's memory as the kernel has elements.
    """
    x, weights, groups = node[0], node[1], node.attrs.get("group", 1)
    axes, stated = x.rank - 2, node.attrs.get("kernel_shape")
    if stated and axes <= 3 and all(isinstance(dim, int) for dim in weights.dims[:2]):
        return op.redo(node, [x, op.Reshape(weights, [*weights.dims[:2], *stated]), node.optional(2)])
    if node.op != "Conv":
        return None
    positions, counts = op.constant([[0]]), []
    for axis in range(axes):
        length = size(op, x, axis + 2)
        along = slide(op, node, axis, length, size(op, weights, axis + 2), axes).positions
        earlier, now = op.Unsqueeze(positions, [1, 3]), op.Unsqueeze(along, [0, 2])
        valid = op.And(op.GreaterOrEqual(earlier, 0), inside(op, now, length))
        positions = op.Flatten(op.Where(valid, op.Add(op.Mul(earlier, length), now), -1), axis=2)
        counts.append(size(op, along, 0))
    patches = taps(op, op.Reshape(x, [0, 0, -1]), 2, op.Transpose(positions), 0)
    columns = op.Reshape(patches, [0, groups, -1, size(op, positions, 0)])
    filters = size(op, weights, 0)
    product = op.MatMul(op.Reshape(weights, [groups, op.Div(filters, groups), -1]), columns)
    bias = node.optional(2)
    return plus(op, op.Reshape(product, [0, filters, *counts]), bias and trailing(op, bias, axes))


@rule(windows.implied_padding, kind="exact")
def implied_padding(node: Node, op: Ops) -> Value:
    """A ConvTranspose has `auto_pad` or `output_shape`, which TensorRT reads differently. It gets explicit pads."""
    x, axes, auto = node[0], node[0].rank - 2, node.attrs.get("auto_pad", "NOTSET")
    strides, dilations = per_axis(node, "strides", axes, 1), per_axis(node, "dilations", axes, 1)
    extras, wanted = per_axis(node, "output_padding", axes, 0), node.attrs.get("output_shape")
    before, after, short = [], [], []
    for axis in range(axes):
        total = (fixed(node[1], axis + 2, "kernel size") - 1) * dilations[axis] + 1 + extras[axis] - strides[axis]
        if wanted:
            total += fixed(x, axis + 2, "input size") * strides[axis] - wanted[axis - axes]
        elif auto == "VALID":
            total = 0
        short.append(max(-total, 0) if wanted else 0)
        total = max(total, 0)
        before.append(total // 2 if auto == "SAME_UPPER" else total - total // 2)
        after.append(total - before[-1])
    grown = any(short)
    inputs = [x, node[1]] if grown else node.inputs
    (result,) = op.redo(node, inputs, auto_pad=None, output_shape=None, pads=before + after)
    bias = node.optional(2) if grown else None
    return plus(op, op.Pad(result, [0] * (axes + 4) + short), bias and trailing(op, bias, axes))


@rule(windows.strided_and_dilated, kind="exact")
def strided_and_dilated(node: Node, op: Ops) -> list[Value]:
    """A ConvTranspose has both strides and dilations, which TensorRT lacks. Its kernel is spread out with zeros."""
    weights = node[1]
    for axis, dilation in enumerate(node.attrs["dilations"], 2):
        steps = np.arange((fixed(weights, axis, "kernel size") - 1) * dilation + 1)
        weights = taps(op, weights, axis, op.constant(np.where(steps % dilation, -1, steps // dilation)), 0)
    return op.redo(node, [node[0], op.force(weights), node.optional(2)], dilations=None, kernel_shape=None)


@rule(operators.missing_plugin, classic_parser.uneven_deformable_convolution, kind="rounding")
def deformable_convolution(node: Node, op: Ops) -> Value:
    """TensorRT for RTX lacks DeformConv, and classic TensorRT some of its forms.

    GridSample reads the shifted positions, and a 1x1 Conv applies the weights.
    """
    x, weights, offsets, mask = node[0], node[1], single(op, node[2]), node.optional(4)
    if x.rank != 4:
        raise Decline("it is not two-dimensional")
    filters, depth, *kernel = (fixed(weights, axis, "kernel size") for axis in range(4))
    groups, places = node.attrs.get("offset_group", 1), math.prod(kernel)
    channels, grid = depth * node.attrs.get("group", 1), op.Shape(offsets, start=2)
    offsets = reshaped(op, offsets, -1, *kernel, 2, grid)
    coordinates = []
    for axis in (1, 0):
        length = size(op, x, axis + 2)
        regular = op.Transpose(slide(op, node, axis, length, op.constant(kernel[axis]), 2).positions)
        regular = op.cast(op.Unsqueeze(regular, [0, 2] if axis else [1, 3]), offsets.dtype)
        centres = op.Add(op.Add(op.Gather(offsets, axis, axis=3), regular), 0.5)
        coordinates.append(trailing(op, op.Sub(op.Div(op.Mul(centres, 2), op.cast(length, offsets.dtype)), 1), 1))
    points = op.Reshape(op.Concat(*coordinates, axis=-1), [0, places, -1, 2])
    sampled = op.GridSample(reshaped(op, single(op, x), -1, channels // groups, op.Shape(x, start=2)), points)
    sampled = op.cast(sampled, x.dtype)
    if mask is not None:
        sampled = op.Mul(sampled, reshaped(op, mask, -1, 1, places, size(op, points, 2)))
    columns = reshaped(op, sampled, -1, channels * places, grid)
    flat = op.Reshape(weights, [filters, depth * places, 1, 1])
    return op.Conv(columns, flat, node.optional(3), group=node.attrs.get("group", 1))
