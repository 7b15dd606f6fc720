"""Resize, GridSample and Fourier transforms."""

from functools import partial

import numpy as np

from ..draft import generator
from ..sizes import least
from ..values import INDICES, SINGLE_OR_HALF, between, exactly, normal, one_of, ordinary

_COORDINATES = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_crop_and_resize"
_SCALES = [0.4, 0.5, 0.75, 1.0, 1.0, 1.1, 1.5, 2.0, 3.0]


@generator
def resize(g):
    g.opsets(19)
    mode, coordinates = g.pick("nearest linear cubic"), g.maybe(g.pick(_COORDINATES), 0.9)
    kept, moved = g.pick([(0, 2), (2, 2), (2, 2)] + [(2, 1), (2, 3), (0, 3)] * (mode != "cubic"))
    shape = [*g.shape(kept, kept, 1, 2), *g.shape(moved, moved, 3, 8)]
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest":
        attributes["nearest_mode"] = g.maybe(g.pick("round_prefer_floor round_prefer_ceil floor ceil"))
    else:
        attributes["antialias"] = g.maybe(1, 0.3)
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": g.maybe(-0.5), "exclude_outside": g.flag()}
    if g.chance():
        attributes["axes"] = [axis - g.pick([0, len(shape)]) for axis in range(kept, len(shape))]
        kept = 0
    x = g.input(g.pick(["float32"] * 3 + ["uint8", "int32", "float16"] * (mode == "nearest")), shape)
    region = None
    if coordinates == "tf_crop_and_resize":
        starts, ends = ([g.pick(choices) for _ in range(moved)] for choices in ([0, 0.25, -0.25], [1, 0.75, 1.25]))
        region = g.operand("float32", [2 * (kept + moved)], exactly([0] * kept + starts + [1] * kept + ends))
        attributes["extrapolation_value"] = g.maybe(5.0)
    if g.chance():
        scales = [1.0] * kept + [g.pick(_SCALES) for _ in range(moved)]
        return g.Resize(x, region, g.operand("float32", [len(scales)], exactly(scales)), **attributes)
    if not kept:
        attributes["keep_aspect_ratio_policy"] = g.maybe(g.pick("stretch not_larger not_smaller"))
    operands = x, region, None, g.sizes([*shape[:kept], *g.shape(moved, moved, 1, 9)])
    if "axes" in attributes:  # ONNX Runtime leaves an axis that counts from the end out of the aspect ratio.
        g.twin = g.Resize(*operands, **attributes | {"axes": [axis % len(shape) for axis in attributes["axes"]]})
    return g.Resize(*operands, **attributes)


@generator
def old_resize(g):
    g.opsets(7, 12)
    x, mode = g.input("float32", [g.size(1, 2), 2, *g.shape(2, 2, 3, 9)]), g.pick("nearest linear")
    scales = [1.0, 1.0, *(g.pick([scale for scale in _SCALES if scale >= 1 or g.opset > 9]) for _ in range(2))]
    if g.opset == 10 and min(scales) < 1:
        # This becomes two Resizes, and ONNX Runtime wrongly skips one that happens to keep the shape.
        scales = [1.5 if 1 < scale < 1.5 else scale for scale in scales]
    if g.opset < 9:
        return g.Upsample(x, scales=scales, mode=mode)
    given = g.operand("float32", [4], exactly(scales))
    if g.opset < 11:
        return g.node("Upsample" if g.opset == 9 else "Resize", x, given, mode=mode)
    attributes = {"coordinate_transformation_mode": g.pick("tf_half_pixel_for_nn asymmetric half_pixel")}
    attributes["nearest_mode"] = g.maybe(g.pick("floor ceil round_prefer_ceil"))
    return g.Resize(x, g.constant([], "float32"), given, mode=mode, **attributes)


@generator
def grid_sample(g):
    g.opsets(16)
    rank, batch = g.int(1, 3) if g.opset > 19 else 2, g.size(1, 2)
    mode = g.pick(["linear", "nearest"] + ["cubic"] * (rank < 3))
    x = g.input("float32", [batch, g.size(1, 2), *g.shape(rank, rank, 2, 5)])
    grid = g.input("float32", [batch, *g.shape(rank, rank, 1, 3), rank], between(-1.5, 1.5))
    attributes = {"padding_mode": g.maybe(g.pick("zeros border reflection")), "align_corners": g.flag()}
    attributes["mode"] = g.maybe(mode if g.opset > 19 or mode == "nearest" else f"bi{mode}", 0.9)
    if rank == 1:  # ONNX Runtime samples no signals. The twin samples the middle of five equal rows.
        image, points = g.Tile(g.Unsqueeze(x, [2]), [1, 1, 5, 1]), g.Pad(g.Unsqueeze(grid, [1]), [0, 1], None, [3])
        g.twin = g.Squeeze(g.GridSample(image, points, **attributes), [2])
    return g.GridSample(x, grid, **attributes)


@generator
def affine_grid(g):
    g.opsets(20)
    rank, batch = g.int(2, 3), g.size(1, 2)
    theta = g.input("float32", [batch, rank, rank + 1])
    return g.AffineGrid(theta, g.sizes([batch, 1, *g.shape(rank, rank, 1, 4)]), align_corners=g.flag())


def _inverse_real(x, length, axis):
    return np.fft.irfft(x[..., :1] + 1j * x[..., 1:], length, axis).astype(np.float32)


@generator
def fourier_transform(g):
    g.opsets(17)
    shape, inverse, onesided = g.shape(2, 3, high=9), g.flag(), g.flag()
    parts = 2 if inverse and onesided else 1 if onesided else g.int(1, 2)
    axis = g.int(0, len(shape) - 1) - g.pick([0, len(shape) + 1])
    x = g.input("float32", [*shape, parts], normal(1))
    length = g.maybe(g.operand(g.pick(INDICES), [], between(1, 12)), 0.4)
    if inverse and onesided and length:  # ONNX Runtime pads and cuts the bins wrongly.
        g.formula = partial(_inverse_real, axis=axis), x, length
        return g.DFT(x, length, *[axis] * (g.opset > 19), axis=None if g.opset > 19 else axis, inverse=1, onesided=1)
    if g.opset < 20:
        return g.DFT(x, length, axis=g.maybe(axis), inverse=inverse, onesided=onesided)
    return g.DFT(x, length, g.maybe(axis), inverse=inverse, onesided=onesided)


@generator
def short_time_transform(g):
    g.opsets(17)
    total, parts = g.size(8, 16), g.int(1, 2)
    length = g.int(1, least(total))
    signal = g.input("float32", [g.size(1, 2), total, parts], normal(1))
    window = g.maybe(g.operand("float32", [length], between(0, 1)))
    given = g.maybe(g.operand("int64", [], exactly(length)), 0.5 if window else 1)
    return g.STFT(signal, g.operand("int64", [], between(1, 4)), window, given, onesided=g.flag() if parts == 1 else 0)


@generator
def window_function(g):
    g.opsets(17)
    size = g.operand(g.pick(INDICES), [], between(2, 9))
    to = g.maybe(g.element_type(g.pick(SINGLE_OR_HALF)))
    return g.node(g.pick("Hann Hamming Blackman") + "Window", size, periodic=g.flag(), output_datatype=to)


@generator
def mel_weights(g):
    g.opsets(17)
    bins, length = (600, 1024) if g.chance(0.1) else (g.int(2, 6), g.pick([16, 32]))
    matrix = g.MelWeightMatrix(bins, length, 8000, g.weight("float32", [], one_of(0, 125)), 3500.0)
    return g.MatMul(g.input("float32", [g.size(), length // 2 + 1], ordinary), matrix)


@generator
def long_fourier_transform(g):
    """Lengths that are split into factors."""
    g.opsets(20)
    length, onesided = g.pick([1025, 1200, 2048]), g.flag()
    x = g.input("float32", [g.size(1, 2), g.pick([length, 700]), 1 if onesided else g.int(1, 2)], normal(0.03))

    def transform(x):
        bins = np.fft.fft(x @ np.array([1, 1j])[: x.shape[-1]], length)[:, : length // 2 + 1 if onesided else None]
        return np.stack([bins.real, bins.imag], -1).astype(np.float32)

    g.formula = transform, x
    return g.DFT(x, length, 1, onesided=onesided)
