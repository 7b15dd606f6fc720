"""Keys and values that a group of heads shares."""

import math
from typing import NamedTuple

from trtready.graph import Node, Value
from trtready.graph.dims import evaluate
from trtready.profiles.plan import ProfilePlan
from trtready.repairs.shared import any_in_row
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import rule
from trtready.speed.attention import Attention, Step, attention_ending_in, nan_test, number_in
from trtready.speed.fusibility import LEAST_HEAD, MOST_HEAD, is_low, limit_on
from trtready.speed.fusion import misspelling
from trtready.target import layers

_SWAP = (0, 1, 3, 2)
_HEAD_STEP = 8


class Grouped(NamedTuple):
    """An attention whose keys and values are copies of fewer heads."""

    attention: Attention
    keys: Value
    """As they were before the copy, with the axes batch, head, token, element. So are the values."""
    values: Value
    scale: float
    mask: Step | None
    """An Add or a Where."""
    floor: Value | None
    """The constant that the scores are raised to after the mask."""


def grouped_attention(node: Node) -> Grouped | None:
    """Return the attention that ends in this node, if it copies heads and the Attention operator can do its work."""
    attention = attention_ending_in(node)
    if attention is None or node.output.depth or limit_on(attention) or misspelling(node):
        return None
    scores, width = attention.first.output, node.output.dims[-1]
    if (attention.first.op, node.op) != ("MatMul", "MatMul") or width not in range(
        LEAST_HEAD, MOST_HEAD + 1, _HEAD_STEP
    ):
        return None
    if scores.rank != 4 or any(x.dims[:-2] != scores.dims[:2] for x in attention.operands):
        return None
    keys, values = _before_the_copy(attention.first[1], swapped=True), _before_the_copy(attention.values, swapped=False)
    if keys is None or values is None or keys[0].dims != values[0].dims or values[1] != 1:
        return None
    if any(step.node.op != "Cast" and not nan_test(step) for step in attention.after):
        return None
    return _with_steps(Grouped(attention, keys[0], values[0], keys[1], None, None))


def decodes(node: Node, plan: ProfilePlan) -> bool:
    """Whether a profile gives the attention one query at most. For more, TensorRT makes the copies itself."""
    return any(evaluate(node.output.dims[2], high) == 1 for _, _, high in plan.points)


def only_gains(node: Node, plan: ProfilePlan) -> bool:
    """Whether there is nothing to lose. A profile of many queries may take a kernel more than the export's spelling."""
    only_decodes = all(evaluate(node.output.dims[2], high) == 1 for _, _, high in plan.points)
    return only_decodes or (bool(node.rules) and decodes(node, plan))


@rule("MatMul", kind="rounding")
def repeated_heads(node: Node, op: Ops) -> Value | None:
    """A decoder copies its whole cache for each head of a group, on every step. The Attention operator does not.

    This is for TensorRT for RTX, in half precision, where a profile has one token for each step. If the export spells
    the attention out and another profile has more tokens, it is a trade, which only `--tune` makes.
    """
    found = grouped_attention(node) if op.settings.target.name == "rtx" else None
    if found is None:
        return None
    attention, dtype = found.attention, node.output.dtype
    queries, bias = _masked(op, found)
    operands = [queries, op.cast(found.keys, dtype), op.cast(found.values, dtype), *filter(None, [bias])]
    native = Node("Attention", operands, {"scale": found.scale}, name=attention.softmax.name)
    native.origin, native.rules = attention.softmax.origin, attention.softmax.rules
    native.waived = (layers.unfused_attention.name,)  # It refuses a mask for the sake of rows that are all masked.
    (result,) = op.emit(native)
    if bias is not None and any(map(nan_test, attention.after)):
        return op.Where(op.Equal(op.ReduceMax(bias, [-1]), -math.inf), 0, result)
    return result


def _masked(op: Ops, found: Grouped) -> tuple[Value, Value | None]:
    """Return the queries, and the mask as a term to add.

    A fill or a floor gives all keys the same weight in a row that is all masked. A query of zeros does that too.
    """
    queries, step = found.attention.first[0], found.mask
    if step is None:
        return queries, None
    if step.node.op == "Where":
        allowed = step.node[0] if step.position == 1 else op.Not(step.node[0])
        has_a_key, bias = any_in_row(op, allowed), op.Where(allowed, 0, step.node[3 - step.position])
    elif found.floor is None:
        return queries, step.node[1 - step.position]
    else:
        bias = step.node[1 - step.position]
        has_a_key = op.Greater(op.ReduceMax(bias, [-1]), found.floor)
    return op.Where(has_a_key, queries, 0), op.Where(has_a_key, bias, 0)


def _with_steps(found: Grouped) -> Grouped | None:
    """Add what is done to the scores: any scaling, then one mask, then a floor."""
    scores = found.attention.first.output
    for step in found.attention.before:
        node, others = step.node, [value for value in step.node if value is not step.operand]
        if node.op == "Cast":
            continue
        if step.operand.dtype != scores.dtype or node.output.dims != scores.dims or not others:
            return None
        if found.mask is None and not step.position and (factor := _factor_of(node)):
            found = found._replace(scale=found.scale * factor)
        elif found.mask is None and _is_mask(node, others, scores):
            found = found._replace(mask=step)
        elif found.mask and not found.floor and node.op == "Max" and len(others) == 1 and _is_low_number(others[0]):
            found = found._replace(floor=others[0])
        else:
            return None
    return found


def _is_mask(node: Node, others: list[Value], scores: Value) -> bool:
    """ONNX Runtime, which the checks run on, takes only a mask with a row for each query."""
    is_applied = node.op == "Add" or (node.op == "Where" and _is_low_number(others[-1]))
    return is_applied and others[0].dims[-2:] == scores.dims[-2:]


def _is_low_number(value: Value) -> bool:
    return value.sizes in ((), (1,)) and is_low(value) and number_in(value) > -math.inf


def _factor_of(node: Node | None) -> float | None:
    """Return the positive constant by which the node multiplies its first operand."""
    if node is None or node.op not in ("Mul", "Div") or not 0 < (number := number_in(node[1])) < math.inf:
        return None
    return number if node.op == "Mul" else 1 / number


def _before_the_copy(value: Value, swapped: bool) -> tuple[Value, float] | None:
    """Return the heads that this tensor repeats, and the factor by which it scales them."""
    scale = 1.0
    while node := value.node:
        if factor := _factor_of(node):
            value, scale = node[0], scale * factor
        elif node.op == "Cast":
            value = node[0]
        elif swapped and (source := _before_swap(value)):
            value, swapped = source, False
        else:
            break
    merge = value.made_by("Reshape")
    spread = merge[0].made_by("Expand", "Tile") if merge else None
    lift = spread[0].made_by("Unsqueeze", "Reshape") if spread else None
    if swapped or spread is None or lift is None or any(x.shape is None for x in (lift[0], lift.output, spread.output)):
        return None
    if lift[0].rank != 4 or spread.output.rank != 5:
        return None
    batch, shared, *rest = lift[0].dims
    copies = spread.output.dims[2]
    wanted = [(batch, shared, 1, *rest), (batch, shared, copies, *rest), (batch, shared * copies, *rest)]
    return (lift[0], scale) if [lift.output.dims, spread.output.dims, value.shape] == wanted else None


def _before_swap(value: Value) -> Value | None:
    """Return the tensor whose last two axes were swapped. PyTorch merges the other axes around that."""
    if swap := value.made_by("Transpose"):
        return swap[0] if tuple(swap.attrs.get("perm", ())) == _SWAP else None
    split = value.made_by("Reshape")
    swap = split[0].made_by("Transpose") if split else None
    merge = swap[0].made_by("Reshape") if swap and tuple(swap.attrs.get("perm", ())) == (0, 2, 1) else None
    if merge is None or any(x.shape is None or x.rank < 3 for x in (value, merge[0], merge.output)):
        return None
    *batch, rows, columns = merge[0].dims
    return merge[0] if merge.output.dims[1:] == (rows, columns) and value.dims == (*batch, columns, rows) else None
