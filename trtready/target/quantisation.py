"""The quantisation that TensorRT runs itself."""

from onnx import TensorProto

from trtready.graph import Node, Value, dtypes
from trtready.target.limit import limit

_TYPES = frozenset({dtypes.INT8, dtypes.INT4, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT4E2M1})


def is_native(dtype: int, scale: Value | None, zero: Value | None) -> bool:
    if dtype not in _TYPES or (zero is not None and (zero.const is None or zero.const.astype("f").any())):
        return False
    return scale is None or _is_positive(scale)


@limit("QuantizeLinear DequantizeLinear", hint="Quantise the model symmetrically, to int8.")
def asymmetric_quantisation(node: Node) -> bool:
    """TensorRT quantises only to signed types, with a zero point of 0 and positive scales."""
    stored, real = (node.output, node[0]) if node.op == "QuantizeLinear" else (node[0], node.output)
    scale = None if _dequantises_int4(node) else node[1]
    return real.dtype != node[1].dtype or not is_native(stored.dtype, scale, node.optional(2))


@limit("DequantizeLinear", only="tensorrt", hint="Quantise the model with positive scales, or use --target rtx.")
def signed_int4_scales(node: Node) -> bool:
    """Classic TensorRT takes only positive scales for int4 too, where TensorRT for RTX takes any."""
    return _dequantises_int4(node) and not _is_positive(node[1])


def _dequantises_int4(node: Node) -> bool:
    return node.op == "DequantizeLinear" and node[0].dtype == dtypes.INT4


def _is_positive(scale: Value) -> bool:
    return scale.const is None or bool((scale.const > 0).all())
