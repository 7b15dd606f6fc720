"""The NMS plugins of TensorRT and mmdeploy. TensorRT finds a plugin by its name, whatever the node's domain."""

from trtready.graph import Node, schemas

EFFICIENT, MMDEPLOY = "EfficientNMS_TRT", "TRTBatchedNMS"
STATIC, DYNAMIC = "BatchedNMS_TRT", "BatchedNMSDynamic_TRT"
ROW_COUNTS = {EFFICIENT: "max_output_boxes", MMDEPLOY: "keep_topk", STATIC: "keepTopK", DYNAMIC: "keepTopK"}
"""For each plugin, the attribute that says how many detections its outputs have room for."""


def nms_plugin_of(node: Node) -> str | None:
    """Return the name of the NMS plugin that the node stands for, if any."""
    name = schemas.split(node.op)[1]
    return name if name in ROW_COUNTS else None
