"""Convolutions, poolings and resampling that TensorRT refuses, or reads as something else."""

import math

from trtready.graph import Node, dtypes
from trtready.target.limit import limit

_MOST_POOLED = 100_000
_PLAIN_COORDINATES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
_REWRITE = "Write the node in other operators, in the export or with --surgery edit.py."


@limit("MaxPool AveragePool LpPool", hint=_REWRITE)
def unusual_pooling(node: Node) -> bool:
    """TensorRT pools over at most three axes, with no dilation or indices, and with a norm of 1 or 2."""
    attrs, kernel = node.attrs, node.attrs["kernel_shape"]
    return (
        len(node.outputs) > 1
        or max(attrs.get("dilations") or [1]) > 1
        or attrs.get("p", 2) not in (1, 2)
        or len(kernel) > 3
        or math.prod(kernel) >= _MOST_POOLED
    )


@limit("MaxPool AveragePool LpPool", hint="Use explicit pads, and ceil_mode=0.", silent=True, onnxruntime=True)
def misplaced_window(node: Node) -> bool:
    """TensorRT keeps a last window that starts in the padding, and ONNX Runtime fails on far-apart windows."""
    attrs, kernel = node.attrs, node.attrs["kernel_shape"]
    strides = attrs.get("strides") or [1] * len(kernel)
    if attrs.get("auto_pad", "").startswith("SAME"):
        return any(stride > size for stride, size in zip(strides, kernel, strict=True))
    pads = attrs.get("pads") or [0] * 2 * len(kernel)
    for axis, size in enumerate(node[0].dims[2:] if attrs.get("ceil_mode") else ()):
        before, after, stride = pads[axis], pads[axis + len(kernel)], strides[axis]
        slack = (kernel[axis] - size - before - after) % stride if isinstance(size, int) else stride - 1
        if after + slack >= kernel[axis]:
            return True
    return False


@limit("MaxPool AveragePool LpPool", hint="Pad with a Pad node first.", onnxruntime=True)
def padding_over_window(node: Node) -> bool:
    """ONNX Runtime refuses a pooling that is padded by as much as its window."""
    return any(
        pad >= size for pad, size in zip(node.attrs.get("pads", ()), node.attrs["kernel_shape"] * 2, strict=False)
    )


@limit("GlobalLpPool", hint="Take the absolute value first.", silent=True)
def odd_norm(node: Node) -> bool:
    """TensorRT leaves out the absolute value of an odd norm."""
    return bool(node.attrs.get("p", 2) % 2)


@limit("LRN", hint=_REWRITE, silent=True)
def unusual_lrn(node: Node) -> bool:
    """TensorRT's LRN takes four axes, and an odd size up to 15."""
    return node[0].rank != 4 or node.attrs["size"] not in range(1, 16, 2)


@limit("Conv ConvTranspose", hint="Fix the kernel's sizes with --dim.")
def unusual_kernel(node: Node) -> bool:
    """TensorRT needs a kernel of fixed size, over at most three axes."""
    return node[1].sizes is None or node[1].rank > 5


@limit("ConvTranspose", hint="Use explicit pads.", silent=True)
def implied_padding(node: Node) -> bool:
    """TensorRT and ONNX crop a transposed convolution differently when its padding is implied."""
    return "output_shape" in node.attrs or node.attrs.get("auto_pad", "NOTSET") != "NOTSET"


@limit("ConvTranspose", hint="Spread the kernel out with zeros.")
def strided_and_dilated(node: Node) -> bool:
    """TensorRT has no transposed convolution with both strides and dilations."""
    return bool(max(node.attrs.get("strides") or [1]) > 1 and max(node.attrs.get("dilations") or [1]) > 1)


@limit("GridSample", hint="Give the signal a height of 1.")
def one_dimensional_grid(node: Node) -> bool:
    """TensorRT samples only images and volumes."""
    return node[0].rank == 3


@limit("Resize", hint="Resize the input before it reaches the engine.")
def unusual_resize(node: Node) -> bool:
    """TensorRT's Resize has no antialiasing, cropping or aspect ratio, and interpolates only along the last axes."""
    x, attrs = node[0], node.attrs
    mode, coordinates = attrs.get("mode", "nearest"), attrs.get("coordinate_transformation_mode", "half_pixel")
    if attrs.get("antialias") or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return True
    if mode == "nearest":
        rounds = attrs.get("nearest_mode", "round_prefer_floor") == "round_prefer_floor"
        by_scales = node.optional(3) is None
        plain = coordinates in _PLAIN_COORDINATES or (coordinates == "tf_half_pixel_for_nn" and rounds and by_scales)
        return not plain or x.dtype in (dtypes.INT32, dtypes.INT64, dtypes.BOOL)
    scales = node[2].const if node.optional(2) else None
    axes = [axis % x.rank for axis in attrs.get("axes", range(x.rank))]
    changes = {axis: node.output.dims[axis] - x.dims[axis] for axis in axes}
    resized = [
        axis
        for place, (axis, change) in enumerate(changes.items())
        if (isinstance(change, int) and change) or (scales is not None and scales[place] != 1)
    ]
    # ONNX Runtime sets the ranks, and allows a linear resize with the channels last.
    first = {2: 0, 4: 2} if mode == "cubic" else {2: 0, 3: 0, 4: 2 if 3 in resized else 1, 5: 2}
    return coordinates not in _PLAIN_COORDINATES or min(resized, default=x.rank) < first.get(x.rank, x.rank + 1)
