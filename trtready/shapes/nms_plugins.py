"""The outputs of the NMS plugins, for a target that keeps them."""

from trtready.graph import Node, dtypes
from trtready.graph.nms_plugins import EFFICIENT, MMDEPLOY, ROW_COUNTS, STATIC, nms_plugin_of
from trtready.shapes.registry import Out


def plugin_outputs(node: Node) -> list[Out] | None:
    """Return None for any other node, which may be another plugin of the same name."""
    name, boxes = nms_plugin_of(node), node.optional(0)
    rows = node.attrs.get(ROW_COUNTS[name]) if name else None
    if not isinstance(rows, int) or rows < 1 or boxes is None or not boxes.shape:
        return None
    batch, real = boxes.dims[0], boxes.dtype
    if name == MMDEPLOY:
        return [Out([batch, rows, 5], real), Out([batch, rows], dtypes.INT32), Out([batch, rows], dtypes.INT32)]
    return [
        Out([batch] if name == STATIC else [batch, 1], dtypes.INT32),
        Out([batch, rows, 4], real),
        Out([batch, rows], real),
        Out([batch, rows], dtypes.INT32 if name == EFFICIENT else real),
    ]
