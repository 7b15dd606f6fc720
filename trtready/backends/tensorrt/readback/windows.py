"""Layers that slide a window over an image, or sample one."""

import math

from trtready.backends.tensorrt.readback.network import Layer
from trtready.backends.tensorrt.readback.writer import Operand, Writer, translates

_INTERPOLATION = {"NEAREST": "nearest", "LINEAR": "linear", "CUBIC": "cubic"}
_ROUNDING = {"HALF_UP": "round_prefer_ceil", "HALF_DOWN": "round_prefer_floor", "FLOOR": "floor", "CEIL": "ceil"}
_BORDERS = {"FILL": "zeros", "CLAMP": "border", "REFLECT": "reflection"}


@translates("CONVOLUTION")
def convolution(op: Writer, layer: Layer) -> str:
    x, window, maps = op.input(layer), layer["kernel_size_nd"], layer["num_output_maps"]
    kernel = _operand(op, layer, 1, "kernel", [maps, layer["kernel"].count // (maps * math.prod(window)), *window])
    pads = layer["pre_padding"] + layer["post_padding"]
    if layer["padding_mode"] != "EXPLICIT_ROUND_DOWN":
        before, after, beyond = _padding(op, layer, _reach(layer))
        x, pads = _padded(op, layer, x, before, op.Add(after, beyond), 0.0), [0] * len(pads)
    bias = _operand(op, layer, 2, "bias", [maps])
    strides, dilations = layer["stride_nd"], layer["dilation_nd"]
    return op.Conv(x, kernel, bias, group=layer["num_groups"], pads=pads, strides=strides, dilations=dilations)


@translates("DECONVOLUTION")
def deconvolution(op: Writer, layer: Layer) -> str:
    window, maps, groups = layer["kernel_size_nd"], layer["num_output_maps"], layer["num_groups"]
    channels = layer["kernel"].count // (maps // groups * math.prod(window))
    kernel = _operand(op, layer, 1, "kernel", [channels, maps // groups, *window])
    strides, pads = layer["stride_nd"], layer["pre_padding"] + layer["post_padding"]
    if layer["padding_mode"].startswith("SAME"):
        totals = [max(reach - stride, 0) for reach, stride in zip(_reach(layer), strides, strict=True)]
        small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = small + large if layer["padding_mode"] == "SAME_UPPER" else large + small
    x, bias = op.input(layer), _operand(op, layer, 2, "bias", [maps])
    return op.ConvTranspose(x, kernel, bias, group=groups, pads=pads, strides=strides, dilations=layer["dilation_nd"])


def _operand(op: Writer, layer: Layer, index: int, attribute: str, shape: list[int]) -> str | None:
    if layer.optional(index):
        return op.Reshape(op.input(layer, index), [-1]) if attribute == "bias" else op.input(layer, index)
    return op.weights(layer[attribute], shape) if layer[attribute].count else None


def _reach(layer: Layer) -> list[int]:
    return [1 + gap * (size - 1) for size, gap in zip(layer["kernel_size_nd"], layer["dilation_nd"], strict=True)]


def _padding(op: Writer, layer: Layer, reach: list[int]) -> tuple[Operand, Operand, Operand]:
    """The padding before and after, and how far a last window that was rounded up reaches beyond that."""
    mode, strides, none = layer["padding_mode"], layer["stride_nd"], [0] * len(reach)
    if mode == "EXPLICIT_ROUND_DOWN":
        return layer["pre_padding"], layer["post_padding"], none
    sizes = op.Shape(op.input(layer), start=-len(reach))
    if mode == "EXPLICIT_ROUND_UP":
        padded = op.Add(op.Add(sizes, layer["pre_padding"]), layer["post_padding"])
        return layer["pre_padding"], layer["post_padding"], op.Mod(op.Sub(reach, padded), strides)
    last = op.Mul(op.Div(op.Sub(sizes, 1), strides), strides)
    total = op.Max(op.Sub(op.Add(last, reach), sizes), 0)
    small = op.Div(total, 2)
    return (small, op.Sub(total, small), none) if mode == "SAME_UPPER" else (op.Sub(total, small), small, none)


def _padded(op: Writer, layer: Layer, x: str, before: Operand, after: Operand, value: float) -> str:
    return op.Pad(x, op.Concat(before, after, axis=0), value, list(range(-len(layer["stride_nd"]), 0)))


@translates("POOLING")
def pooling(op: Writer, layer: Layer) -> str:
    x, window = op.held_as(layer.input(), "float32"), layer["window_size_nd"]
    before, after, beyond = _padding(op, layer, window)
    end, sliding = op.Add(after, beyond), {"kernel_shape": window, "strides": layer["stride_nd"]}
    if layer["type"] == "MAX":
        largest = op.MaxPool(_padded(op, layer, x, before, end, float("-inf")), **sliding)
        return op.rounded(largest, "float32", "int8") if layer.input().dtype == "int8" else largest
    if layer["type"] != "AVERAGE":
        raise layer.unreadable(f"the pooling {layer['type']} is unknown")
    counted = op.Expand(1.0, op.Concat([1, 1], op.Shape(x, start=2), axis=0))
    counted = _padded(op, layer, counted, before, after, 0.0 if layer["average_count_excludes_padding"] else 1.0)
    counted = _padded(op, layer, counted, [0] * len(window), beyond, 0.0)
    return op.Div(
        op.AveragePool(_padded(op, layer, x, before, end, 0.0), **sliding), op.AveragePool(counted, **sliding)
    )


@translates("LRN")
def lrn(op: Writer, layer: Layer) -> str:
    """The channels are the third axis from the end."""
    x = op.input(layer)
    images = op.Reshape(x, op.Concat([-1], op.Shape(x, start=-3), axis=0))
    normalised = op.LRN(images, size=layer["window_size"], alpha=layer["alpha"], beta=layer["beta"], bias=layer["k"])
    return op.Reshape(normalised, op.Shape(x))


@translates("RESIZE")
def resize(op: Writer, layer: Layer) -> str:
    """Given scales, coordinates follow them and not the ratio of lengths, as Torch-TensorRT's tests rely on."""
    if layer.optional(1):
        how: list[Operand] = [None, op.indices(layer, 1)]
    else:
        how = [op.constant(layer["scales"], "float32")] if layer["scales"] else [None, layer.outputs[0].shape]
    coordinates = layer["coordinate_transformation"].lower()
    if coordinates == "half_pixel" and layer["selector_for_single_pixel"] == "UPPER":
        coordinates = "pytorch_half_pixel"
    return op.Resize(
        op.input(layer),
        None,
        *how,
        mode=_INTERPOLATION[layer["resize_mode"]],
        coordinate_transformation_mode=coordinates,
        nearest_mode=_ROUNDING[layer["nearest_rounding"]],
        cubic_coeff_a=layer["cubic_coeff"],
        exclude_outside=bool(layer["exclude_outside"]) and layer["resize_mode"] == "CUBIC",
    )


@translates("GRID_SAMPLE")
def grid_sample(op: Writer, layer: Layer) -> str:
    return op.GridSample(
        op.input(layer),
        op.input(layer, 1),
        mode=_INTERPOLATION[layer["interpolation_mode"]],
        padding_mode=_BORDERS[layer["sample_mode"]],
        align_corners=layer["align_corners"],
    )
