"""The blocks in which TensorRT quantises."""

import math

from trtready.graph import Node, dtypes
from trtready.target.limit import limit
from trtready.target.quantisation import asymmetric_quantisation


@limit("QuantizeLinear DequantizeLinear", silent=True, hint="Quantise in whole blocks along one of the last two axes.")
def unusual_blocks(node: Node) -> bool:
    """TensorRT takes only whole blocks of two or more along a matrix's axes, and an even count of 4-bit numbers.

    It works the size of a block out from the shapes, so a last block that is short may move all the others.
    """
    x, block = node[0], node.attrs.get("block_size")
    if not block or node[1].sizes in ((), (1,)) or asymmetric_quantisation.test(node):
        return False
    axis = node.attrs.get("axis", 1) % x.rank
    return x.rank == 1 or block == 1 or axis < x.rank - 2 or has_a_short_block(node) or has_half_a_byte(node)


def has_a_short_block(node: Node) -> bool:
    """Whether the last of several blocks may be shorter than the others."""
    axis, block = node.attrs.get("axis", 1), node.attrs["block_size"]
    length, count = node[0].dims[axis], node[1].dims[axis]
    return bool(count != 1 and length != count * block)


def has_half_a_byte(node: Node) -> bool:
    """Whether the quantised tensor is an odd count of 4-bit numbers."""
    stored = node.output if node.op == "QuantizeLinear" else node[0]
    return dtypes.bits(stored.dtype) == 4 and math.prod(stored.sizes or (0,)) % 2 == 1
