"""Masks that TensorRT scans before the first attention."""

import math

from trtready.graph import Node, Value, dtypes
from trtready.graph.walk import reach
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import rule
from trtready.speed.attention import LAYOUTS, number_in

_TO_THE_SOFTMAX = LAYOUTS | {"Add", "Expand", "Max", "Slice", "Where"}


def is_chosen_mask(node: Node) -> bool:
    """Whether a Where makes a half-precision term of 0 and -inf, which is added to an attention's scores."""
    if node.fault or node.output.dtype not in dtypes.HALVES:
        return False
    if {number_in(node[1]), number_in(node[2])} != {0, -math.inf}:
        return False
    later = reach([node], lambda reader: reader.output.consumers() if reader.op in _TO_THE_SOFTMAX else ())
    return any(reader.op in ("Attention", "Softmax") for reader in later)


@rule("Where", kind="exact")
def scanned_mask(node: Node, op: Ops) -> Value | None:
    """With `--tune`, a mask that is made from booleans may be hidden from the builder behind a Cast.

    Where it sees the booleans, it scans them in about seven kernels, seemingly to skip the tiles that are all masked.
    That may pay for long sequences, and not for short ones.
    """
    if not is_chosen_mask(node):
        return None
    return op.Cast(op.Where(node[0], *(op.cast(value, dtypes.FLOAT) for value in list(node)[1:])), to=node.output.dtype)
