"""Operators whose output size depends on the data, and the other operators of detectors."""

from trtready.graph import Node, dims
from trtready.target.limit import limit

_CLASSIC = "Build with --target tensorrt, which has the operator."
_OUTSIDE = "Do this step outside the engine: cut the graph with --outputs, or rewrite the node with --surgery edit.py."


@limit("NonZero", only="rtx", hint=_CLASSIC)
def no_non_zero(node: Node) -> bool:
    """TensorRT for RTX has no NonZero."""
    return True


@limit("Compress", hint=_OUTSIDE)
def no_compress(node: Node) -> bool:
    """TensorRT has no Compress."""
    return True


@limit("Unique", hint=_OUTSIDE)
def no_unique(node: Node) -> bool:
    """TensorRT has no Unique."""
    return True


@limit("NonMaxSuppression", only="rtx", hint=_CLASSIC)
def no_suppression(node: Node) -> bool:
    """TensorRT for RTX parses NonMaxSuppression, but cannot build it."""
    return True


@limit("NonMaxSuppression", only="tensorrt", silent=True, hint="Export one NonMaxSuppression for each class.")
def picks_by_score(node: Node) -> bool:
    """TensorRT lists an image's picks by score, where ONNX lists them class by class."""
    return node[1].dims[1] != 1


@limit("RoiAlign", only="rtx", hint=_CLASSIC)
def no_roi_align(node: Node) -> bool:
    """TensorRT for RTX lacks the plugin that runs RoiAlign."""
    return True


@limit("RoiAlign", only="tensorrt", silent=True, hint="Write sampling_ratio=0 on the node.")
def default_sampling_ratio(node: Node) -> bool:
    """TensorRT takes a missing sampling_ratio for 1, and ONNX for 0."""
    return "sampling_ratio" not in node.attrs


@limit("Resize", only="rtx", hint=_OUTSIDE)
def data_sized_resize(node: Node) -> bool:
    """TensorRT for RTX cannot resize along an axis whose length depends on the data."""
    pairs = zip(node[0].dims, node.output.dims, strict=True)
    return any(old != new and (dims.from_data(old) or dims.from_data(new)) for old, new in pairs)


@limit("Conv ConvTranspose", only="rtx", hint=_OUTSIDE)
def data_sized_signal(node: Node) -> bool:
    """TensorRT for RTX may fail on a convolution along one axis whose length depends on the data."""
    return node[0].rank == 3 and node.optional(2) is not None and dims.from_data(node[0].dims[2])
