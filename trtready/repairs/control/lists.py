"""Two views of a sequence: its members, and one tensor with a row for each."""

from trtready.graph import Value, dims
from trtready.repairs.shared import moved, reshaped, size
from trtready.rewrite.ops import Ops


def members(op: Ops, sequence: Value) -> list[Value] | None:
    """Return the tensors of a sequence, or None unless its length is a number."""
    if maker := sequence.made_by("SequenceConstruct"):
        return list(maker)
    length = sequence.container and sequence.container.length
    return [op.SequenceAt(sequence, index) for index in range(length)] if isinstance(length, int) else None


def stacked(op: Ops, sequence: Value) -> Value | None:
    """Return a sequence as one stacked tensor, or None unless its members are known to have one shape."""
    maker, element = sequence.node, sequence.container and sequence.container.element
    if maker is None or not isinstance(element, tuple) or None in element:
        return None
    if maker.op == "SequenceConstruct":
        return op.Concat(*(op.Unsqueeze(value, [0]) for value in maker), axis=0)
    if maker.op != "SplitToSequence":
        return None
    x = maker[0]
    axis = maker.attrs.get("axis", 0) % x.rank
    step = element[axis] if len(element) == x.rank else None
    if step is not None:
        assert isinstance(step, int) and not dims.from_data(step)
        sizes = [size(op, x, other) for other in range(x.rank)]
        x = reshaped(op, x, *sizes[:axis], op.Div(sizes[axis], step), step, *sizes[axis + 1 :])
    return moved(op, x, axis, 0)


def unstacked(op: Ops, stack: Value) -> Value:
    return op.SplitToSequence(stack, keepdims=0)
