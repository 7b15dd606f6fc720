"""The quantisation that TensorRT runs itself."""

from onnx import TensorProto

from trtready.graph import Node, Value, dtypes
from trtready.target.limit import limit

_TYPES = frozenset({dtypes.INT8, dtypes.INT4, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT4E2M1})


def is_native(dtype: int, scale: Value, zero: Value | None) -> bool:
    if dtype not in _TYPES or (zero is not None and (zero.const is None or zero.const.astype("f").any())):
        return False
    return scale.const is None or bool((scale.const > 0).all())


@limit("QuantizeLinear DequantizeLinear", hint="Quantise the model symmetrically, to int8.")
def asymmetric_quantisation(node: Node) -> bool:
    """TensorRT quantises only to signed types, with a zero point of 0 and positive scales."""
    stored, real = (node.output, node[0]) if node.op == "QuantizeLinear" else (node[0], node.output)
    return real.dtype != node[1].dtype or not is_native(stored.dtype, node[1], node.optional(2))
