"""A reference whose 8-bit products are exact.

On x86 processors without VNNI, ONNX Runtime adds pairs of uint8-by-int8 products in 16 bits, and they saturate.
Its uint8-by-uint8 kernels are exact, so the weights and their zero points are moved up by 128.
"""

import numpy as np

from trtready.graph import Model, Node, Value, dtypes
from trtready.graph.clone import clone
from trtready.graph.tensor import Tensor

_PRODUCTS = {
    "MatMulInteger": [(1, 3, 2)],
    "QLinearConv": [(3, 5, 2)],
    "QLinearMatMul": [(3, 5, 2)],
    "com.microsoft::DynamicQuantizeLSTM": [(1, 9, 0), (2, 11, 0)],
    "com.microsoft::DynamicQuantizeMatMul": [(1, 3, 0)],
    "com.microsoft::MatMulIntegerToFloat": [(1, 5, 4)],
    "com.microsoft::QAttention": [(1, 7, 6)],
    "com.microsoft::QGemm": [(3, 5, 2)],
}
"""For each product, the positions of the weights, of their zero point, and of an operand of the activations' type."""


def without_saturation(model: Model) -> Model:
    """Return a copy with uint8 weights in the products that may saturate, or the model itself if it has none."""
    if not any(map(_may_saturate, model.graph.walk())):
        return model
    twin = clone(model).model
    for node in filter(_may_saturate, list(twin.graph.walk())):
        for weights, zero, _ in _PRODUCTS[node.op]:
            for place in (weights, zero):
                node.set_input(place, _unsigned(twin, node.optional(place)))
    return twin


def _may_saturate(node: Node) -> bool:
    return node.op in _PRODUCTS and all(_is_mixed(node, places) for places in _PRODUCTS[node.op])


def _is_mixed(node: Node, places: tuple[int, int, int]) -> bool:
    """Whether a product takes unsigned activations and constant, signed weights."""
    weights, zero, activations = map(node.optional, places)
    signed = any(value is not None and value.dtype == dtypes.INT8 for value in (activations, node.optional(0)))
    constant = weights is not None and weights.tensor is not None and (zero is None or zero.tensor is not None)
    return weights is not None and weights.dtype == dtypes.INT8 and constant and not signed


def _unsigned(model: Model, value: Value | None) -> Value:
    source = value.tensor if value and value.tensor else Tensor.of(np.array(0, np.int8))
    return model.constant(Tensor(dtypes.UINT8, source.shape, lambda: np.asarray(source.numpy().view(np.uint8) ^ 128)))
