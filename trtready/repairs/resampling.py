"""Resize, GridSample and AffineGrid in forms that TensorRT lacks."""

from functools import reduce
from typing import Any

from trtready.graph import Node, Value, dtypes
from trtready.repairs.shared import clamped, fixed, operands, reshaped, single, size, trailing
from trtready.repairs.shared.integers import limits
from trtready.repairs.shared.rounding import lost_in_sum, minus_product
from trtready.repairs.shared.windows import inside, taps
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, rule
from trtready.target import windows
from trtready.target.types import BYTES

_TIE = 1e-6
"""How far from the middle between two pixels ONNX Runtime still sees a tie."""


@rule(windows.unusual_resize, kind="rounding", general=True)
def unusual_resize(node: Node, op: Ops) -> Value:
    """A Resize has antialiasing, a crop, an aspect ratio to keep, or axes that TensorRT does not interpolate along.

    Along each axis in turn, the neighbours of every output position are gathered, weighted and summed.
    """
    x, (_, roi, *_), attrs = node[0], operands(node, 2), node.attrs
    axes = [axis % x.rank for axis in attrs.get("axes", range(x.rank))]
    cropping, nearest = _coordinates(attrs) == "tf_crop_and_resize", attrs.get("mode", "nearest") == "nearest"
    result = x if nearest else single(op, x) if x.dtype in dtypes.FLOATS else op.cast(x, dtypes.FLOAT)
    targets = _targets(node, op, axes)
    keeps_length = [_keeps_length(op, size(op, x, axis), *target) for axis, target in zip(axes, targets, strict=True)]
    never_keeps_shape = any(keeps.ints == [0] for keeps in keeps_length)
    keeps_shape = op.constant(False) if never_keeps_shape else reduce(op.And, keeps_length)
    outside = []
    for place in reversed(range(len(axes))):
        axis, (count, scale) = axes[place], targets[place]
        ends = []
        if roi and cropping:
            if roi.rank != 1:
                raise Decline("its region is not a vector")
            ends = [op.cast(op.Gather(roi, place + side), dtypes.FLOAT) for side in (0, len(axes))]
        if scale.const is not None and scale.const == 1:
            continue
        length = size(op, x, axis)
        sources = _sources(op, _coordinates(attrs), length, count, scale, ends)
        # ONNX Runtime copies an axis whose scale is 1, and a tensor that keeps its shape, whatever the region.
        # With antialiasing, it copies any axis that keeps its length.
        is_copied = keeps_length[place] if attrs.get("antialias") else op.Or(keeps_shape, op.Equal(scale, 1))
        sources = op.Where(is_copied, op.cast(op.arange(count), dtypes.FLOAT), sources)
        if nearest:
            result = taps(op, result, axis, op.cast(_nearest(op, sources, attrs), dtypes.INT64))
        else:
            result = _interpolate(op, result, axis, sources, scale, attrs)
            if x.dtype in BYTES and attrs.get("antialias"):  # Pillow rounds after each axis, from the last on.
                result = clamped(op, op.Floor(op.Add(result, 0.5)), *limits(x.dtype))
        if cropping:
            beyond = op.Or(op.Less(sources, 0), op.Greater(sources, op.cast(op.Sub(length, 1), dtypes.FLOAT)))
            outside.append(trailing(op, beyond, x.rank - axis - 1))
    if outside:
        result = op.Where(reduce(op.Or, outside), attrs.get("extrapolation_value", 0.0), result)
    if x.dtype in BYTES and not nearest:
        result = clamped(op, result, *limits(x.dtype))
    return op.cast(result, x.dtype)


def _keeps_length(op: Ops, length: Value, count: Value, scale: Value) -> Value:
    """Return whether an axis keeps its length. Most constant scales settle that for any length."""
    if count.const is None and scale.const is not None and not 0.99 < scale.const < 2:
        return op.constant(False)
    return op.Equal(count, length)


def _coordinates(attrs: dict[str, Any]) -> str:
    return str(attrs.get("coordinate_transformation_mode", "half_pixel"))


def _targets(node: Node, op: Ops, axes: list[int]) -> list[tuple[Value, Value]]:
    """Return the new length and the scale along each axis."""
    x, (_, _, scales, sizes) = node[0], operands(node, 4)
    lengths = [op.cast(size(op, x, axis), dtypes.FLOAT) for axis in axes]
    policy = node.attrs.get("keep_aspect_ratio_policy", "stretch") if sizes else "stretch"
    if sizes is None:
        assert scales is not None
        factors = [op.Gather(scales, place) for place in range(len(axes))]
    else:
        counts = [op.Gather(sizes, place) for place in range(len(axes))]
        factors = [
            op.constant(1.0) if count.items == (x.dims[axis],) else op.Div(op.cast(count, dtypes.FLOAT), length)
            for axis, count, length in zip(axes, counts, lengths, strict=True)
        ]
        if policy == "stretch":
            return list(zip(counts, factors, strict=True))
        factors = [op.Min(*factors) if policy == "not_larger" else op.Max(*factors)] * len(axes)
    rounding = 0.0 if sizes is None else 0.5
    return [
        (op.cast(op.Floor(op.Add(op.Mul(length, factor), rounding)), dtypes.INT64), factor)
        for length, factor in zip(lengths, factors, strict=True)
    ]


def _sources(op: Ops, mode: str, length: Value, count: Value, scale: Value, ends: list[Value]) -> Value:
    """Return where in the input each output position lies, rounded as ONNX Runtime rounds it."""
    steps, old, new = (op.cast(value, dtypes.FLOAT) for value in (op.arange(count), length, count))
    centres, lone = op.Div(op.Add(steps, 0.5), scale), op.Equal(count, 1)
    match mode:
        case "asymmetric":
            return op.Div(steps, scale)
        case "tf_half_pixel_for_nn":
            return centres
        case "half_pixel":
            return op.Sub(centres, 0.5)
        case "pytorch_half_pixel":
            return op.Where(lone, 0, op.Sub(centres, 0.5))
        case "half_pixel_symmetric":
            offset = op.Mul(op.Mul(old, 0.5), op.Sub(1, op.Div(new, op.Mul(scale, old))))
            return _rounded_once(op, op.Add(steps, 0.5), scale, offset)
        case "align_corners":
            return op.Div(op.Mul(steps, op.Sub(old, 1)), op.Max(op.Sub(new, 1), 1))
        case "tf_crop_and_resize" if ends:
            last = op.Sub(old, 1)
            along = op.Div(op.Mul(op.Mul(steps, op.Sub(ends[1], ends[0])), last), op.Max(op.Sub(new, 1), 1))
            middle = op.Mul(op.Mul(op.Add(*ends), 0.5), last)
            return op.Where(lone, middle, op.Add(op.Mul(ends[0], last), along))
    raise Decline(f"its coordinate mode {mode!r} is unknown, or lacks a region")


def _rounded_once(op: Ops, dividend: Value, divisor: Value, offset: Value) -> Value:
    """Return `dividend / divisor - 0.5 + offset` as if it were computed in float64, which ONNX Runtime does here.

    The last bit decides which neighbour is nearest, so the errors of the quotient and of the sum are added back.
    That is good to about 1e-14, so a position that near to a tie may still be rounded the other way.
    """
    quotient = op.Div(dividend, divisor)
    remainder = minus_product(op, dividend, quotient, divisor)
    position = op.Sub(quotient, 0.5)
    total = op.Add(position, offset)
    return op.Add(total, op.Add(lost_in_sum(op, position, offset, total), op.Div(remainder, divisor)))


def _nearest(op: Ops, sources: Value, attrs: dict[str, Any]) -> Value:
    mode = attrs.get("nearest_mode")
    if mode == "ceil":
        return op.Ceil(sources)
    below = op.Floor(sources)
    if mode == "floor":
        return below
    past_middle = op.Sub(op.Sub(sources, below), 0.5)
    rounds_up = op.GreaterOrEqual(past_middle, -_TIE) if mode == "round_prefer_ceil" else op.Greater(past_middle, _TIE)
    return op.Add(below, op.cast(rounds_up, dtypes.FLOAT))


def _interpolate(op: Ops, x: Value, axis: int, sources: Value, scale: Value, attrs: dict[str, Any]) -> Value:
    cubic = attrs["mode"] == "cubic"
    squeeze = op.Min(scale, 1) if attrs.get("antialias") else op.constant(1.0)
    reach = op.cast(op.Ceil(op.Div(2.0 if cubic else 1.0, squeeze)), dtypes.INT64)
    sources = trailing(op, sources, 1)
    positions = op.Add(op.cast(op.Floor(sources), dtypes.INT64), op.Range(op.Sub(1, reach), op.Add(reach, 1), 1))
    gap = op.Abs(op.Mul(op.Sub(op.cast(positions, dtypes.FLOAT), sources), squeeze))
    weights = op.Max(op.Sub(1, gap), 0)
    if cubic:
        a = attrs.get("cubic_coeff_a", -0.75)
        near = op.Add(op.Mul(op.Sub(op.Mul(gap, a + 2), a + 3), op.Mul(gap, gap)), 1)
        rest = op.Min(op.Sub(gap, 2), 0)
        weights = op.Where(op.Less(gap, 1), near, op.Mul(op.Mul(op.Sub(gap, 1), a), op.Mul(rest, rest)))
    if attrs.get("exclude_outside"):
        weights = op.Where(inside(op, positions, size(op, x, axis)), weights, 0)
    weights = op.cast(op.Div(weights, op.ReduceSum(weights, [1])), x.dtype)
    weighted = op.Mul(taps(op, x, axis, positions), trailing(op, weights, x.rank - axis - 1))
    return op.ReduceSum(weighted, [axis + 1], keepdims=0)


@rule(windows.one_dimensional_grid, kind="exact")
def one_dimensional_grid(node: Node, op: Ops) -> Value:
    """A GridSample reads a signal, and TensorRT samples only images and volumes. The signal gets a height of 1."""
    grid = op.Pad(op.Unsqueeze(node[1], [1]), [0, 1], None, [3])
    return op.Squeeze(op.redo(node, [op.Unsqueeze(node[0], [2]), grid])[0], [2])


@rule("AffineGrid", kind="rounding")
def affine_grid(node: Node, op: Ops) -> Value:
    """TensorRT lacks AffineGrid. Each axis's positions are scaled by their column of the matrices, and summed.

    With `align_corners`, a lone position lies at 1, as in ONNX Runtime.
    """
    theta = single(op, node[0])
    axes = fixed(node[1], 0, "number of sizes") - 2

    def column(index: int) -> Value:
        return reshaped(op, op.Gather(theta, index, axis=2), size(op, theta, 0), *[1] * axes, axes)

    grid = column(axes)
    for index in range(axes):  # The columns go from the last axis to the first.
        count = op.Gather(node[1], -1 - index)
        length, doubled = op.cast(count, theta.dtype), op.Mul(op.cast(op.arange(count), theta.dtype), 2)
        if node.attrs.get("align_corners"):
            shares = op.Where(op.Equal(count, 1), 2, op.Div(doubled, op.Max(op.Sub(length, 1), 1)))
        else:
            shares = op.Div(op.Add(doubled, 1), length)
        grid = op.Add(grid, op.Mul(trailing(op, op.Sub(shares, 1), index + 1), column(index)))
    return op.cast(grid, node[0].dtype)
