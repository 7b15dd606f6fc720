"""The biases of an attention's projections."""

from typing import NamedTuple

import numpy as np

from trtready.graph import Node, Value, dtypes
from trtready.graph.dtypes import Array
from trtready.graph.operators import READS_ONLY_SHAPES, names
from trtready.graph.walk import reach
from trtready.repairs.shared import derived
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import rule
from trtready.speed.attention import LAYOUTS, PRODUCTS, is_dequantised
from trtready.speed.fusion import standing_for

_ALIGNMENT = 8
"""Half-precision products are fastest when the summed axis is a multiple of this."""
_TO_THE_HEADS = LAYOUTS | names("Gather Slice Split")


class Projection(NamedTuple):
    """A product with a matrix of weights, and any bias that is added to it."""

    product: Node
    bias: Value | None
    is_transposed: bool = False
    """Whether the weights have a row, and not a column, for each element of the bias."""


def biased_projection(node: Node) -> Projection | None:
    """Return the half-precision projection that ends in this node, if it makes queries, keys or values."""
    found = _projection(node) if node.output.dtype in dtypes.HALVES and not node.fault else None
    if found is None:
        return None
    x, weights, bias = found.product[0], found.product[1], found.bias
    if weights.tensor is None or weights.rank != 2 or x.shape is None or x.rank < 2 or is_dequantised(x):
        return None
    width = weights.dims[0 if found.is_transposed else 1]
    if bias is not None and not (
        bias.tensor and bias.dims[-1:] == (width,) == (bias.tensor.size,) and bias.rank <= x.rank
    ):
        return None
    return found if _feeds_an_attention(node.output) and (bias is not None or _has_a_biased_twin(x)) else None


@rule("Add Gemm MatMul", kind="rounding")
def projection_biases(node: Node, op: Ops) -> Value | None:
    """With `--tune`, the biases of an attention's queries, keys and values may move into their weights.

    The input gains columns of ones, so the product is a little larger. In return the attention kernel reads the
    product where it lies, without the three copies that add the biases.
    """
    found = biased_projection(node)
    if found is None:
        return None
    x, weights = found.product[0], found.product[1]
    depth, width = (weights.sizes or ())[:: -1 if found.is_transposed else 1]
    extra = _ALIGNMENT - depth % _ALIGNMENT
    bias = found.bias.const if found.bias else 0

    def with_the_bias(matrix: Array) -> Array:
        rows = np.zeros((extra, width), matrix.dtype)
        rows[0] = np.reshape(np.asarray(bias), -1)
        return np.concatenate([matrix.T if found.is_transposed else matrix, rows])

    with_ones = op.Pad(x, [0] * (2 * x.rank - 1) + [extra], op.constant(1, x.dtype))
    longer = derived(op, weights, x.dtype, (depth + extra, width), with_the_bias)
    return standing_for(op, found.product, "MatMul", [with_ones, longer])


def _projection(node: Node) -> Projection | None:
    if node.op == "MatMul":
        return Projection(node, None)
    if node.op == "Gemm":
        attrs, bias = node.attrs, node.optional(2)
        is_plain = not attrs.get("transA") and attrs.get("alpha", 1) == attrs.get("beta", 1) == 1
        return Projection(node, bias, bool(attrs.get("transB"))) if is_plain and bias is not None else None
    for result, bias in ((node[0], node[1]), (node[1], node[0])):
        if (product := result.made_by("MatMul")) and _readers(result) == [node]:
            return Projection(product, bias)
    return None


def _has_a_biased_twin(x: Value) -> bool:
    """Whether another projection of `x` has or had a bias. One without must follow it, to stay in the same kernel."""
    if any(reader.op == "Pad" and projection_biases.__name__ in reader.rules for reader in _readers(x)):
        return True
    sums = (node for product in _readers(x) if product.op == "MatMul" for node in _readers(product.output))
    return any(node.op == "Add" and biased_projection(node) for node in sums)


def _readers(value: Value) -> list[Node]:
    return [reader for reader in value.consumers() if reader.op not in READS_ONLY_SHAPES]


def _feeds_an_attention(value: Value) -> bool:
    """Whether the value is split into heads, perhaps scaled, and then multiplied with another activation."""

    def passes(node: Node) -> bool:
        is_scaling = node.op in ("Mul", "Div") and any(not other.from_data for other in node)
        return node.op in _TO_THE_HEADS or is_scaling

    def following(node: Node) -> list[Node]:
        return [reader for output in node.outputs for reader in _readers(output)] if passes(node) else []

    return any(
        node.op == "Attention" or (node.op in PRODUCTS and all(operand.from_data for operand in node))
        for node in reach(_readers(value), following)
    )
