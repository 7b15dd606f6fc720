"""Half precision as types in the graph: measure ranges, choose each node's type, and write the casts."""

from trtready.graph import Node, Value, dtypes
from trtready.graph.operators import names

TYPES = {"fp32": dtypes.FLOAT, "fp16": dtypes.FLOAT16, "bf16": dtypes.BFLOAT16}
REALS = dtypes.HALVES | {dtypes.FLOAT}

PRODUCTS = names("Attention Conv ConvTranspose Einsum GRU Gemm LSTM MatMul RNN")
"""The operators that half precision is for."""
_MANY_WEIGHTS = 1 << 16


def is_real(value: Value) -> bool:
    """Whether a value is a tensor of float32, float16 or bfloat16."""
    return value.dtype in REALS and value.container is None


def benefits_from_half(node: Node) -> bool:
    """Whether half precision saves real time or space here: in a product, or in a lookup in a large table."""
    return node.op in PRODUCTS or any(v.tensor and is_real(v) and v.tensor.size >= _MANY_WEIGHTS for v in node)


def has_compute_type(node: Node, index: int) -> bool:
    """Whether an operand has the type in which the node computes. Resize's region and scales have their own."""
    value = node.inputs[index]
    return value is not None and is_real(value) and not (node.op == "Resize" and index)


def reals(node: Node) -> list[Value]:
    """Return the operands and results that have the type in which the node computes."""
    operands = [node[index] for index in range(len(node.inputs)) if has_compute_type(node, index)]
    return operands + [value for value in node.outputs if is_real(value)]
