"""Quantisation in blocks that TensorRT refuses or misreads. Weights stay quantised."""

import math

import numpy as np

from trtready.graph import Node, Value, dtypes
from trtready.graph.dtypes import Array
from trtready.repairs.quantisation import asymmetric_quantisation
from trtready.repairs.shared import derived, fixed, moved, part, size
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Phase, rule
from trtready.target import blocks


@rule("MatMul", kind="rounding", phase=Phase.PATTERN, misread=True)
def short_block_in_product(node: Node, op: Ops) -> Value | None:
    """A MatMul's weights end in a short block, which TensorRT refuses or misreads. Zeros fill the block.

    The input is padded to match, or the result is cut, so that the product still reads the quantised weights directly.
    """
    maker = node[1].made_by("DequantizeLinear")
    if maker is None or maker[0].tensor is None or maker[0].rank != 2 or not blocks.unusual_blocks.test(maker):
        return None
    if not blocks.has_a_short_block(maker):
        return None
    axis, block = maker.attrs.get("axis", 1) % 2, maker.attrs["block_size"]
    length = fixed(maker[0], axis, "number of weights")
    shape = [dim + -length % block * (index == axis) for index, dim in enumerate(maker[0].tensor.shape)]
    filled = derived(op, maker[0], maker[0].dtype, shape, lambda numbers: _filled(numbers, shape))
    (weights,) = op.redo(maker, [filled, *maker.inputs[1:]])
    if axis == 0:
        return op.MatMul(op.Pad(node[0], [0, -length % block], None, [-1]), weights)
    return part(op, op.MatMul(node[0], weights), -1, 0, length)


def _filled(numbers: Array, shape: list[int]) -> Array:
    """Return the numbers at the start of an array of zeros."""
    result = np.zeros(shape, numbers.dtype)
    result[tuple(map(slice, numbers.shape))] = numbers
    return result


@rule(blocks.unusual_blocks, kind="rounding")
def unusual_blocks(node: Node, op: Ops) -> Value:
    """A tensor is quantised with a short last block, or in blocks along an early axis, which TensorRT lacks.

    Weights are stored with one block in each row, and take their own shape after DequantizeLinear. Any other tensor
    is quantised with a scale of 1, and the blocks' scales are applied beside that.
    """
    x, block = node[0], node.attrs["block_size"]
    axis = node.attrs.get("axis", 1) % x.rank
    if node.op == "DequantizeLinear" and x.tensor is not None and block > 1:
        return _by_rows(node, op, axis, block)
    if blocks.has_half_a_byte(node):
        return asymmetric_quantisation(node, op)
    scales = op.Gather(node[1], op.Div(op.arange(size(op, x, axis)), block), axis=axis)
    if node.op == "DequantizeLinear":
        return op.Mul(op.DequantizeLinear(x, op.constant(1, scales.dtype)), scales)
    steps = op.Div(op.cast(x, dtypes.FLOAT), op.cast(scales, dtypes.FLOAT))
    return op.QuantizeLinear(steps, 1.0, op.constant(0, node.output.dtype), saturate=node.attrs.get("saturate"))


def _by_rows(node: Node, op: Ops, axis: int, block: int) -> Value:
    """Dequantise a constant as a matrix that has one block in each row, filled up to an even width."""
    assert node[0].tensor is not None
    others = list(node[0].tensor.shape)
    length = others.pop(axis)
    block = min(block, length)
    count, width = -(-length // block), block + block % 2
    rows = math.prod(others) * count

    def arranged(numbers: Array) -> Array:
        whole = _filled(np.moveaxis(numbers, axis, -1), [*others, count * block])
        return _filled(whole.reshape(rows, block), [rows, width])

    scales = op.Reshape(moved(op, node[1], axis, -1), [rows, 1])
    numbers = derived(op, node[0], node[0].dtype, (rows, width), arranged)
    real = part(op, op.DequantizeLinear(numbers, scales, axis=1, block_size=width), 1, 0, block)
    return moved(op, part(op, op.Reshape(real, [*others, count * block]), -1, 0, length), -1, axis)
