"""The limit that the parse check finds out at run time."""

from trtready.graph import Node
from trtready.target.limit import limit


@limit("", hint="Write the node in other operators with --surgery, and report it to NVIDIA.", silent=True)
def misread_by_parser(node: Node) -> bool:
    """TensorRT's parser turns this node into layers that compute something else."""
    return False
