"""Which sizes are read from the contents of tensors."""

from trtready.graph import Node, Value, is_random
from trtready.graph.control import scan_outputs
from trtready.graph.operators import READS_ONLY_SHAPES, SELECTORS

_SIZE_OPERANDS = {
    **dict.fromkeys(("ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Split", "Tile", "TopK"), (1,)),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 4),
}


def size_operands(node: Node) -> list[Value]:
    """Return the computed operands whose contents decide the shape of an output."""
    positions = (0,) if node.op == "Loop" and scan_outputs(node) else _SIZE_OPERANDS.get(node.op, ())
    return [value for value in map(node.optional, positions) if value is not None and value.tensor is None]


def from_contents(value: Value) -> bool:
    """Whether the contents of an input reach the value other than through some tensor's shape."""
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        node = value.node
        if not value.from_data or (node is not None and node.op in READS_ONLY_SHAPES):
            continue
        if node is None or node.subgraphs or is_random(node):
            return True
        pending += [operand for operand in node if operand not in seen]
        seen.update(node)
    return False


def makes_data_size(node: Node) -> bool:
    """Whether the node turns contents into a size."""
    return node.op in SELECTORS or any(map(from_contents, size_operands(node)))
