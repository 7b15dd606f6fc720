"""Poolings, and the operators that undo one."""

import math

from trtready.graph import Node, Value, dtypes
from trtready.repairs.shared import known, lowest, reshaped, single, size, trailing
from trtready.repairs.shared.windows import inside, per_axis, slide, taps
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, rule
from trtready.shapes.form import check_form
from trtready.target import windows


@rule("MaxPool AveragePool LpPool", kind="exact", phase=Phase.MEND, misread=True)
def padding_over_window(node: Node, op: Ops) -> list[Value] | None:
    """A pooling is padded by its window or more, which ONNX Runtime refuses. A Pad does that instead.

    A window that holds nothing but padding gives 0, or for a maximum the lowest value.
    """
    if not windows.padding_over_window.test(node):
        return None
    check_form(node)
    x, attrs, axes = node[0], node.attrs, range(2, node[0].rank)
    if len(node.outputs) > 1 or attrs.get("ceil_mode") or attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    if node.op == "AveragePool" and not attrs.get("count_include_pad"):
        return None
    padded = op.Pad(x, attrs["pads"], lowest(x.dtype) if node.op == "MaxPool" else 0, list(axes))
    return op.redo(node, [padded], pads=None)


@rule(windows.unusual_pooling, windows.misplaced_window, windows.padding_over_window, kind="rounding", general=True)
def unusual_pooling(node: Node, op: Ops) -> Value | list[Value]:
    """A pooling has dilations, indices or an unusual norm, or windows that lie in its padding.

    The windows are gathered and reduced, one axis at a time.
    """
    x, kernel = node[0], node.attrs["kernel_shape"]
    slides = {
        axis: slide(op, node, axis - 2, size(op, x, axis), op.constant(length), len(kernel))
        for axis, length in enumerate(kernel, 2)
    }
    if node.op == "MaxPool":
        return _max_pool(node, op, {axis: along.positions for axis, along in slides.items()})
    p = node.attrs.get("p", 2)
    total = op.Pow(op.Abs(single(op, x)), p) if node.op == "LpPool" else single(op, x)
    for axis, (positions, padded_end) in slides.items():
        total = op.ReduceSum(taps(op, total, axis, positions, 0), [axis + 1], keepdims=0)
        if node.op == "AveragePool":
            padded = node.attrs.get("count_include_pad")
            if padded and per_axis(node, "dilations", len(kernel), 1)[axis - 2] > 1 and node.attrs.get("ceil_mode"):
                overhang = op.GreaterOrEqual(positions, padded_end).const
                if overhang is None or overhang.any():
                    raise Decline("ONNX and ONNX Runtime count a dilated window that hangs over the end differently")
            counted = op.Less(positions, padded_end) if padded else inside(op, positions, size(op, x, axis))
            counts = op.Max(op.ReduceSum(op.cast(counted, total.dtype), [1], keepdims=0), 1)
            total = op.Div(total, trailing(op, counts, x.rank - axis - 1))
    return op.cast(op.Pow(total, 1 / p) if node.op == "LpPool" else total, x.dtype)


def _max_pool(node: Node, op: Ops, positions: dict[int, Value]) -> list[Value]:
    """Return the maxima and their indices. The last axis goes first, so the earliest of equal maxima wins."""
    x = best = node[0]
    places = op.Reshape(op.arange(op.Size(x)), op.Shape(x), allowzero=1)
    if node.attrs.get("storage_order"):
        order = [0, 1, *reversed(positions)]
        places = op.Transpose(op.Reshape(places, op.Gather(op.Shape(x), order)), perm=order)
    for axis in reversed(positions):
        window = taps(op, best, axis, positions[axis], lowest(x.dtype))
        best = op.ReduceMax(window, [axis + 1], keepdims=0)
        if len(node.outputs) > 1:
            winner = op.ArgMax(window, axis=axis + 1)
            # Padding wins if it ties with the window's first real element, which then stands for it.
            real = op.Where(op.Less(positions[axis], 0), size(op, x, axis), positions[axis])
            moved_in = op.Max(positions[axis], op.ReduceMin(real, [1]))
            chosen = op.GatherElements(taps(op, places, axis, moved_in), winner, axis=axis + 1)
            places = op.Squeeze(chosen, [axis + 1])
    return [best, places]


@rule(windows.odd_norm, kind="rounding", general=True)
def odd_norm(node: Node, op: Ops) -> Value:
    """TensorRT would leave the absolute value out of a GlobalLpPool with odd `p`. The formula replaces it."""
    x, p = node[0], node.attrs.get("p", 2)
    return op.cast(op.Pow(op.ReduceSum(op.Pow(op.Abs(single(op, x)), p), range(2, x.rank)), 1 / p), x.dtype)


@rule(windows.unusual_lrn, kind="rounding", general=True)
def unusual_lrn(node: Node, op: Ops) -> Value:
    """An LRN has an even or large size, or not four axes, which TensorRT gets wrong. The formula replaces it."""
    x, attrs, width = single(op, node[0]), node.attrs, node.attrs["size"]
    positions = op.Add(trailing(op, op.arange(size(op, x, 1)), 1), range(-((width - 1) // 2), width // 2 + 1))
    squares = op.ReduceSum(taps(op, op.Mul(x, x), 1, positions, 0), [2], keepdims=0)
    base = op.Add(op.Mul(squares, attrs.get("alpha", 1e-4) / width), attrs.get("bias", 1.0))
    return op.cast(op.Div(x, op.Pow(base, attrs.get("beta", 0.75))), node[0].dtype)


@rule("MaxUnpool", kind="exact")
def max_unpool(node: Node, op: Ops) -> Value:
    """TensorRT lacks MaxUnpool, which becomes a scatter into zeros."""
    x, shape, kernel = node[0], node.optional(2), node.attrs["kernel_shape"]
    if shape is None:
        strides, pads = per_axis(node, "strides", len(kernel), 1), per_axis(node, "pads", 2 * len(kernel), 0)
        margins = [
            k - s - pads[axis] - pads[axis + len(kernel)]
            for axis, (k, s) in enumerate(zip(kernel, strides, strict=True))
        ]
        shape = op.Add(op.Mul(op.Shape(x), [1, 1, *strides]), [0, 0, *margins])
    zeros = op.Reshape(op.full(shape, 0, x.dtype), [-1])
    return op.Reshape(op.ScatterElements(zeros, op.Reshape(node[1], [-1]), op.Reshape(x, [-1])), shape)


@rule("Col2Im", kind="rounding")
def col2im(node: Node, op: Ops) -> Value:
    """TensorRT lacks Col2Im. Each pixel gathers and sums its share of the blocks that cover it, one axis at a time."""
    x, image, block = node[0], op.cast(node[1], dtypes.INT64), known(op, node[2], "block shape").tolist()
    axes = len(block)
    lengths = [op.Gather(image, axis) for axis in range(axes)]
    counts = [size(op, slide(op, node, a, lengths[a], op.constant(block[a]), axes).positions, 0) for a in range(axes)]
    paired = op.Transpose(
        reshaped(op, x, -1, *block, *counts), perm=[0, *(1 + a + side for a in range(axes) for side in (0, axes))]
    )
    total = reshaped(op, paired, -1, *(op.Mul(count, width) for count, width in zip(counts, block, strict=True)))
    for axis, (width, count) in enumerate(zip(block, counts, strict=True)):
        stride, dilation = (per_axis(node, name, axes, 1)[axis] for name in ("strides", "dilations"))
        pixels = op.Add(op.arange(lengths[axis]), per_axis(node, "pads", 2 * axes, 0)[axis])
        starts = op.Sub(trailing(op, pixels, 1), range(0, width * dilation, dilation))
        index = op.Div(starts, stride)
        covers = op.And(op.Equal(op.Mul(index, stride), starts), inside(op, index, count))
        positions = op.Where(covers, op.Add(index, op.Mul(op.arange(width), count)), -1)
        total = op.ReduceSum(taps(op, total, axis + 1, positions, 0), [axis + 2], keepdims=0)
    return reshaped(op, total, size(op, x, 0), op.Div(size(op, x, 1), math.prod(block)), image)
