"""What keeps TensorRT from fusing an attention: a limit of its own, or a spelling that can be changed.

All of it was observed with the builder of TensorRT for RTX 1.7.
"""

from enum import Enum, auto

from trtready.graph import Value, dtypes
from trtready.graph.dims import Dim
from trtready.speed.attention import FUSED_ON_SCORES, LAYOUTS, Attention, Step, nan_test
from trtready.speed.axes import HEAD, KEY, QUERY, Axes, Labelled, axes_of

LEAST_HEAD, MOST_HEAD = 16, 256
_PADDED_FROM = 9
"""From this head size on, the builder does its own padding."""
_LOW_FILL = -4096
"""A score this low has no weight beside any score that half precision can still tell from its neighbours."""


class Limit(Enum):
    """A limit of TensorRT's, as the rest of a sentence that starts with "because", and its cure."""

    FLOAT32 = "TensorRT fuses only half precision, and the products are in float32", "Try --fp16."
    QUANTISED = (
        "TensorRT fuses quantised attention products only in int8, for some head sizes and up to 512 tokens",
        "Quantise the projections alone.",
    )
    SHARED = (
        "TensorRT's kernel never writes out the scores or probabilities, and other nodes or outputs read them",
        "If they are an output that you do not need, leave it out with --outputs.",
    )
    HEAD_SIZE = f"TensorRT's kernel takes only a fixed head size of up to {MOST_HEAD}", ""
    ONE_KEY = "TensorRT has no kernel for a single key", ""
    SCORES = "TensorRT's kernel lacks an operator that is applied to the scores", ""
    PROBABILITIES = "TensorRT's kernel cannot change single probabilities after the Softmax", ""
    AXES = "TensorRT's kernel cannot mix the axes of the scores as the model does", ""


class Change(Enum):
    """What a step between the Softmax and the second product does, and so where else it can be done."""

    NOTHING = auto()
    NAN_ROWS = auto()
    """It zeroes the rows in which the Softmax gave NaN."""
    ROWS = auto()
    """It scales or zeroes whole rows, which can be done to the result."""
    KEYS = auto()
    """It scales or zeroes whole columns, which can be done to the values."""
    MASKS_AGAIN = auto()
    """It zeroes what the scores' mask hid, which only matters in a row that is all hidden."""


def limit_on(attention: Attention) -> Limit | None:
    """Return the limit that no rewrite gets round."""
    if not attention.is_half:
        return Limit.FLOAT32
    if attention.is_quantised:
        return Limit.QUANTISED
    if attention.is_shared:
        return Limit.SHARED
    if any(step.node.op not in FUSED_ON_SCORES | LAYOUTS | {"Tanh"} for step in attention.before):
        return Limit.SCORES
    if (axes := axes_of(attention)) is None:
        return Limit.AXES
    if not all(isinstance(size, int) and 0 < size <= MOST_HEAD for size in head_sizes(axes)):
        return Limit.HEAD_SIZE
    if axes.keys.size(KEY) == 1:
        return Limit.ONE_KEY
    return None if all(change_by(step, attention, axes) for step in attention.after) else Limit.PROBABILITIES


def is_misspelt(attention: Attention, axes: Axes) -> bool:
    """Whether an attention within TensorRT's limits is written in a way that its builder does not fuse."""
    softmax, steps = attention.softmax, attention.steps
    is_turned = (
        softmax.attrs.get("axis", -1) not in (-1, softmax[0].rank - 1)
        or (attention.second.node.op == "MatMul" and attention.second.position == 1)
        or any(step.node.op == "Transpose" for step in steps)
    )
    works_on_another_shape = any(
        step.operand.dims[-2:] != axes.anchors[step.node].value.dims[-2:]
        for step in (*attention.before, *attention.after)
        if step.node.op not in LAYOUTS
    )
    return (
        is_turned
        or works_on_another_shape
        or (len(axes.batch) < 2 and any(operand.sizes is None for operand in attention.operands))
        or padded_head_size(axes) is not None
        or any(_is_broadcast_unfused(operand, attention, axes) for operand in (axes.keys, axes.values))
        or any(step.node.op == "Tanh" for step in attention.before)
        or not all(_is_fused_after_softmax(step, attention) for step in attention.after)
    )


def head_sizes(axes: Axes) -> tuple[Dim, Dim]:
    return axes.keys.size(HEAD), axes.values.size(HEAD)


def padded_head_size(axes: Axes) -> int | None:
    """Return the head size to pad to, if the keys and values differ in theirs or it is too small."""
    sizes = [size for size in head_sizes(axes) if isinstance(size, int)]
    if min(sizes) == max(sizes) and (sizes[0] >= _PADDED_FROM or axes.queries.size(QUERY) == 1):
        return None
    return max(LEAST_HEAD, *sizes)


def is_shared_by_the_batch(operand: Labelled, axes: Axes) -> bool:
    """Whether keys or values are broadcast along an axis of the batch."""
    if axes.regrouped is not None and operand is axes.values:
        return False
    return any(operand.size(label) == 1 != axes.queries.size(label) for label in axes.batch)


def _is_broadcast_unfused(operand: Labelled, attention: Attention, axes: Axes) -> bool:
    """TensorRT fuses a broadcast only over a part of the batch, and only if nothing is done to the scores."""
    is_whole = all(operand.size(label) == 1 for label in axes.batch)
    return is_shared_by_the_batch(operand, axes) and (is_whole or bool(attention.before))


def change_by(step: Step, attention: Attention, axes: Axes) -> Change | None:
    """Return what a step after the Softmax does, or None if it cannot be done anywhere else."""
    node = step.node
    if node.op in LAYOUTS or node.op == "Cast":
        return Change.NOTHING
    if node.op == "Where":
        if not _is_zero(node[3 - step.position]):
            return None
        if nan_test(step):
            return Change.NAN_ROWS
    elif node.op != "Mul" and (node.op != "Div" or step.position):
        return None
    factor = node[0] if node.op == "Where" else node[1 - step.position]
    if not varies_along(factor, KEY, step, axes):
        return Change.ROWS
    if node.op == "Where" and _repeats_the_mask(step, attention, axes):
        return Change.MASKS_AGAIN
    return None if varies_along(factor, QUERY, step, axes) else Change.KEYS


def varies_along(other: Value, label: str, step: Step, axes: Axes) -> bool:
    """Whether another operand of a step may differ along an axis of the scores."""
    anchor = axes.anchors[step.node]
    back = len(anchor.labels) - anchor.labels.index(label)
    if step.operand.dims[-back:] != anchor.value.dims[-back:]:
        return any(dim != 1 for dim in other.dims)
    return other.rank >= back and other.dims[-back] != 1


def _is_fused_after_softmax(step: Step, attention: Attention) -> bool:
    node = step.node
    if node.op == "Where":
        is_plain = step.operand is attention.softmax.output and step.operand.dtype in dtypes.HALVES
        return is_plain and [test.op for test in nan_test(step)] == ["IsNaN"]
    if node.op in ("Mul", "Div"):
        factor = node[1 - step.position].tensor
        return factor is not None and factor.size == 1
    return True


def _is_zero(value: Value) -> bool:
    return value.const is not None and value.const.size == 1 and not value.const.any()


def is_low(value: Value) -> bool:
    return value.const is not None and bool((value.const.astype("f") <= _LOW_FILL).all())


def _hidden_by(step: Step, axes: Axes) -> object:
    """Return something that is equal for two Where steps which replace the same elements."""
    condition, passes_if_true = step.node[0], step.position == 1
    while negation := condition.made_by("Not"):
        condition, passes_if_true = negation[0], not passes_if_true
    return condition, passes_if_true, step.node.output.dims, axes.anchors[step.node].labels


def _repeats_the_mask(guard: Step, attention: Attention, axes: Axes) -> bool:
    for step in reversed(attention.before):
        node = step.node
        if node.op == "Where":
            return is_low(node[3 - step.position]) and _hidden_by(step, axes) == _hidden_by(guard, axes)
        is_low_floor = node.op == "Max" and all(value is step.operand or is_low(value) for value in node)
        if not (is_low_floor or node.op == "Cast" or node.op in LAYOUTS):
            return False
    return False
