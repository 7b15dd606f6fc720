"""Operators that slide a window over an image or a signal, or resample one."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from trtready.graph import Node, dims
from trtready.graph.dims import Dim
from trtready.shapes.registry import (
    Out,
    Unknown,
    axes_of,
    axis_of,
    check_count,
    decided_by,
    infers,
    known_ints,
    sizes_of,
)
from trtready.shapes.solver import ShapeError, Solver


class Window(NamedTuple):
    """One spatial axis of a convolution or a pooling."""

    kernel: Dim
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> Dim:
        return (self.kernel - 1) * self.dilation + 1


def windows_of(node: Node, kernel: Sequence[Dim]) -> list[Window]:
    """The explicit pads: `auto_pad` is left to the caller."""
    count, attrs = len(kernel), node.attrs
    pads = (attrs.get("pads") if attrs.get("auto_pad", "NOTSET") in ("NOTSET", "") else None) or (0,) * 2 * count
    strides, dilations = attrs.get("strides") or (1,) * count, attrs.get("dilations") or (1,) * count
    check_count(strides, count, "strides")
    check_count(dilations, count, "dilations")
    check_count(pads, 2 * count, "pads", "ends of axes")
    return [Window(*axis) for axis in zip(kernel, strides, dilations, pads[:count], pads[count:], strict=True)]


def _same(node: Node) -> bool:
    return node.attrs.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def _slide(node: Node, sizes: Sequence[Dim], kernel: Sequence[Dim], solver: Solver) -> list[Dim]:
    if len(sizes) != len(kernel):
        raise ShapeError(f"has a kernel of {len(kernel)} axes for an input of {len(sizes)}")
    result = []
    for size, window in zip(sizes, windows_of(node, kernel), strict=True):
        if _same(node):
            result.append(dims.ceil_divide(size, window.stride))
            continue
        room = size + window.before + window.after - window.reach
        if node.attrs.get("ceil_mode"):
            # A last window that would start in the padding is dropped.
            last = dims.minimum(dims.ceil_divide(room, window.stride), (size + window.before - 1) // window.stride)
        else:
            last = room // window.stride
        solver.expect_at_least(last, 0)
        result.append(last + 1)
    return result


@infers("Conv ConvInteger QLinearConv DeformConv")
def conv(node: Node, solver: Solver) -> Out:
    x, weights = node[0], node[3 if node.op == "QLinearConv" else 1].dims
    if x.shape is None:
        return Out([Unknown(True), weights[0], *[Unknown(True)] * (len(weights) - 2)])
    solver.equal(x.dims[1], weights[1] * node.attrs.get("group", 1))
    return Out([x.dims[0], weights[0], *_slide(node, x.dims[2:], weights[2:], solver)])


@infers("ConvTranspose")
def conv_transpose(node: Node, solver: Solver) -> Out:
    x, weights = node[0].dims, node[1].dims
    solver.equal(x[1], weights[0])
    count = len(weights) - 2
    extras = node.attrs.get("output_padding") or (0,) * count
    check_count(weights[2:], len(x) - 2, "kernel sizes")
    if 0 < len(node.attrs.get("output_shape", ())) < count:
        raise ShapeError(f"has an output shape of fewer than {count} sizes")
    check_count(extras, count, "output paddings")
    sizes = [
        size * w.stride if _same(node) else (size - 1) * w.stride + extra + w.reach - w.before - w.after
        for size, w, extra in zip(x[2:], windows_of(node, weights[2:]), extras, strict=True)
    ]
    return Out([x[0], weights[1] * node.attrs.get("group", 1), *(node.attrs.get("output_shape") or sizes)[-count:]])


@infers("MaxPool AveragePool LpPool")
def pool(node: Node, solver: Solver) -> list[Out]:
    x = node[0].dims
    return [Out([*x[:2], *_slide(node, x[2:], node.attrs["kernel_shape"], solver)])] * 2


@infers("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def global_pool(node: Node, solver: Solver) -> Out:
    return Out([*node[0].dims[:2], *[1] * (node[0].rank - 2)])


@infers("MaxUnpool")
def max_unpool(node: Node, solver: Solver) -> Out:
    x, given = node[0].dims, node.optional(2)
    if given is not None:
        return Out(sizes_of(given, solver) or [decided_by(given)] * len(x))
    windows = windows_of(node, node.attrs["kernel_shape"])
    check_count(windows, len(x) - 2, "kernel sizes")
    return Out(
        [*x[:2], *((n - 1) * w.stride + w.kernel - w.before - w.after for n, w in zip(x[2:], windows, strict=True))]
    )


@infers("Col2Im")
def col2im(node: Node, solver: Solver) -> Out:
    x, image, block = node[0].dims, sizes_of(node[1], solver), sizes_of(node[2], solver)
    if image is None or block is None:
        return Out(None)
    if 0 in block:
        raise ShapeError("has an empty block")
    solver.equal(x[2], dims.product(_slide(node, image, block, solver)))
    return Out([x[0], x[1] // dims.product(block), *image])


@infers("RoiAlign MaxRoiPool")
def roi_pool(node: Node, solver: Solver) -> Out:
    count, picks = node[1].dims[0], node.optional(2)
    if picks is not None and picks.shape:
        count = solver.equal(count, picks.dims[0])
    grid = node.attrs.get("pooled_shape") or (node.attrs.get("output_height", 1), node.attrs.get("output_width", 1))
    return Out([count, node[0].dims[1], *grid])


@infers("GridSample")
def grid_sample(node: Node, solver: Solver) -> Out:
    x, grid = node[0].dims, node[1].dims
    return Out([solver.equal(x[0], grid[0]), x[1], *grid[1:-1]])


def _scaled(size: Dim, scale: float) -> Dim | Unknown:
    """Runtimes multiply in float32. That is exact for whole numbers and short binary fractions."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    ratio = Fraction(scale)
    return size * ratio.numerator // ratio.denominator if ratio.denominator <= 256 else Unknown()


@infers("Resize")
def resize(node: Node, solver: Solver) -> Out:
    x, scales, target = node[0], node.optional(2), node.optional(3)
    if target is not None and target.sizes == (0,):
        target = None
    wanted = sizes_of(target, solver) if target else None
    if x.shape is None and wanted and "axes" not in node.attrs:
        return Out(wanted)
    axes = axes_of(node.attrs.get("axes", range(x.rank)), x.rank)
    before = [x.dims[axis] for axis in axes]
    after: Sequence[Dim | Unknown] = [decided_by(scales, target)] * len(axes)
    policy = node.attrs.get("keep_aspect_ratio_policy", "stretch")
    if wanted is not None:
        check_count(wanted, len(axes), "sizes")
    if wanted is not None and policy == "stretch":
        after = wanted
    elif target is not None and (numbers := known_ints(target)) and all(isinstance(n, int) for n in before):
        fixed = [n for n in before if isinstance(n, int)]
        if 0 in fixed:
            raise ShapeError("keeps the aspect ratio of an empty tensor")
        scale = (min if policy == "not_larger" else max)(n / size for n, size in zip(numbers, fixed, strict=True))
        after = [math.floor(scale * size + 0.5) for size in fixed]
    elif target is None and scales is not None:
        after = [
            Unknown(scales.from_data) if s is None else _scaled(n, s)
            for n, s in zip(before, _floats(node, len(axes)), strict=True)
        ]
    elif target is None:
        raise ShapeError("has neither scales nor sizes")
    sizes: list[Dim | Unknown] = list(x.dims)
    for axis, size in zip(axes, after, strict=True):
        sizes[axis] = size
    return Out(sizes)


def _floats(node: Node, count: int) -> list[float | None]:
    """A Resize's scales. Exporters join constant ones for batch and channels to computed ones."""
    joined = node[2].made_by("Concat")
    scales: list[float | None] = []
    for part in joined or [node[2]]:
        if part.sizes is None:
            return [None] * count
        scales += [None] * math.prod(part.sizes) if part.const is None else map(float, part.const.flat)
    check_count(scales, count, "scales")
    if not all(scale is None or math.isfinite(scale) for scale in scales):
        raise ShapeError("has a scale that is not finite")
    return scales


@infers("DFT")
def dft(node: Node, solver: Solver) -> Out:
    x, length, given = node[0], node.optional(1), node.optional(2)
    axes = [-2] if given is None else known_ints(given)
    if not axes:
        return Out([*[decided_by(given)] * (x.rank - 1), 2])
    axis = axis_of(axes[0], x.rank)
    onesided, inverse = node.attrs.get("onesided", 0), node.attrs.get("inverse", 0)
    sizes: list[Dim | Unknown] = [*x.dims[:-1], 1 if onesided and inverse else 2]
    points = sizes_of(length, solver) if length else [2 * (x.dims[axis] - 1) if onesided and inverse else x.dims[axis]]
    sizes[axis] = decided_by(length) if not points else points[0] // 2 + 1 if onesided and not inverse else points[0]
    return Out(sizes)


@infers("STFT")
def stft(node: Node, solver: Solver) -> Out:
    signal, step, window, given = node[0].dims, sizes_of(node[1], solver), node.optional(2), node.optional(3)
    length = sizes_of(given, solver) if given else window.shape if window else signal[1:2]
    if not step or not length:
        return Out([signal[0], decided_by(node[1], given), decided_by(given), 2])
    if step[0] == 0:
        raise ShapeError("has a step of 0")
    solver.expect_at_least(signal[1], length[0])
    bins = length[0] // 2 + 1 if node.attrs.get("onesided", 1) else length[0]
    return Out([signal[0], (signal[1] - length[0]) // step[0] + 1, bins, 2])
