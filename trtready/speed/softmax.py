"""An attention's Softmax that is written out in other operators."""

from typing import NamedTuple

from trtready.graph import Node, Value, dtypes
from trtready.graph.walk import reach
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import rule
from trtready.speed.attention import RESHAPES, product_behind, without_casts

_AROUND_A_MAXIMUM = RESHAPES | {"Cast", "Expand", "Max", "ReduceMax"}


class Written(NamedTuple):
    """What a written-out Softmax computes."""

    scores: Value
    axis: int
    """Counted from the end."""
    values: Value | None = None
    """What the probabilities are multiplied with, where the division comes only after that product."""


def softmax_ending_in(node: Node) -> Written | None:
    """Return what the node computes, if it ends a written-out Softmax of a half-precision product."""
    if node.fault or any(value.shape is None for value in (*node, node.output)):
        return None
    found = _READERS[node.op](node)
    if found is None:
        return None
    scores = _unshifted(found.scores, found.axis)
    product = product_behind(scores)
    is_plain = node.op == "Softmax" and scores is found.scores
    is_wanted = product is not None and product[0].output.dtype in dtypes.HALVES and not is_plain
    return found._replace(scores=scores) if is_wanted else None


@rule("Div Mul Softmax", kind="rounding")
def written_out_softmax(node: Node, op: Ops) -> Value | None:
    """The Softmax of a half-precision attention is written out, which TensorRT does not fuse. It becomes one Softmax.

    That covers Exp with a division before or after the second product, and a row's maximum that is subtracted first.
    """
    found = softmax_ending_in(node)
    if found is None:
        return None
    result = op.Softmax(found.scores, axis=found.axis)
    if found.values is not None:
        result = op.MatMul(op.cast(result, found.values.dtype), found.values)
    return op.cast(result, node.output.dtype)


def _from_softmax(node: Node) -> Written:
    return Written(node[0], _from_the_end(node.attrs.get("axis", -1), node[0]))


def _from_product(node: Node) -> Written | None:
    for share, other in ((node[0], node[1]), (node[1], node[0])):
        if (reciprocal := without_casts(other).made_by("Reciprocal")) and (found := _quotient(share, reciprocal[0])):
            return found
    return None


def _quotient(share: Value, total: Value) -> Written | None:
    powers, values = without_casts(share), None
    if product := powers.made_by("MatMul"):
        powers, values = without_casts(product[0]), product[1]
    exponential = powers.made_by("Exp")
    axis = _reduction(total, "ReduceSum", powers)
    if exponential is None or axis is None or (values is not None and (axis != -1 or len(values.shape or ()) < 2)):
        return None
    return Written(exponential[0], axis, values)


def _reduction(value: Value, operator: str, operand: Value) -> int | None:
    """Return the axis along which the value reduces the operand, if it is that and broadcasts back against it."""
    value = without_casts(value)
    if (spread := value.made_by("Expand")) and value.shape == operand.shape:
        value = without_casts(spread[0])
    shape = value.shape
    while reshape := value.made_by(*RESHAPES):
        value = without_casts(reshape[0])
    node = value.made_by(operator)
    given = node and node.optional(1)
    axes = given and given.ints
    if node is None or not axes or len(axes) != 1 or without_casts(node[0]) is not operand or operand.shape is None:
        return None
    axis = _from_the_end(axes[0], operand)
    kept = list(operand.dims)
    kept[axis] = 1
    return axis if shape == tuple(kept) else None


def _unshifted(scores: Value, axis: int) -> Value:
    """Return the scores before each row's maximum was subtracted, which a Softmax does itself."""
    difference = without_casts(scores).made_by("Sub")
    if difference is None or difference[0].shape != scores.shape:
        return scores
    shift = without_casts(difference[1])
    shift = spread[0] if (spread := shift.made_by("Expand")) else shift
    if shift.shape is None or (shift.rank >= -axis and shift.dims[axis] != 1):
        return scores
    makers = reach(
        [shift.node],
        lambda node: () if node.op == "ReduceMax" else (value.node for value in node),
        lambda node: node.op in _AROUND_A_MAXIMUM,
    )
    bare = without_casts(difference[0])
    is_maximum = any(node.op == "ReduceMax" and without_casts(node[0]) is bare for node in makers)
    return difference[0] if is_maximum else scores


def _from_the_end(axis: int, x: Value) -> int:
    return axis if axis < 0 else axis - x.rank


_READERS = {
    "Div": lambda node: _quotient(node[0], node[1]),
    "Mul": _from_product,
    "Softmax": _from_softmax,
}
