"""Sequences and optionals become plain tensors.

A list of known length is brought to a SequenceConstruct, and any other to a SplitToSequence of one stacked tensor.
Readers look through these two, which then have no readers left.
"""

from trtready.graph import Container, Model, Node, Value, dtypes
from trtready.repairs.control.lists import members, stacked, unstacked
from trtready.repairs.shared import moved, part, reshaped, size
from trtready.repairs.shared.measuring import Ruler
from trtready.repairs.shared.selecting import running_total
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Phase, Replacement, model_rule, rule

_READERS = "ConcatFromSequence SequenceAt SequenceErase SequenceInsert SequenceLength SequenceMap SplitToSequence"
_PLAIN = ("SequenceConstruct", "SequenceEmpty", "SplitToSequence")


@rule(_READERS, kind="exact", phase=Phase.PATTERN)
def sequence(node: Node, op: Ops) -> Replacement:
    """TensorRT has no sequences. A list's members are passed one by one, or as the rows of one stacked tensor."""
    if node.op == "SplitToSequence":
        return _split_into_ones(node, op)
    held = node[0].container
    if node.fault or held is None or not node[0].made_by(*_PLAIN):
        return None
    match node.op:
        case "SequenceLength":
            return _length(op, node[0])
        case "SequenceAt":
            return _member(op, node[0], node[1])
        case "ConcatFromSequence":
            return _joined(op, node[0], node.attrs["axis"], bool(node.attrs.get("new_axis")))
        case "SequenceMap":
            return _mapped(node, op, held)
    return _edited(node, op, held)


def _split_into_ones(node: Node, op: Ops) -> Value | None:
    lengths = node.optional(1)
    filler = lengths and lengths.made_by("ConstantOfShape")
    fill = filler.attrs["value"].numpy().reshape(-1).tolist() if filler and "value" in filler.attrs else None
    if lengths is None or set(fill or lengths.ints or ()) != {1}:
        return None
    keeps = node.attrs.get("keepdims") if lengths.shape == () else None
    return op.SplitToSequence(node[0], axis=node.attrs.get("axis", 0), keepdims=keeps)


def _length(op: Ops, sequence: Value) -> Value | None:
    assert sequence.node and sequence.container
    if sequence.container.length is not None:
        return Ruler(op, sequence.node)(sequence.container.length)
    whole, step = (
        size(op, sequence.node[0], sequence.node.attrs.get("axis", 0)),
        op.cast(sequence.node[1], dtypes.INT64),
    )
    return op.Div(op.Add(whole, op.Sub(step, 1)), step)


def _position(op: Ops, sequence: Value, position: Value) -> Value:
    at = op.cast(op.scalar(position), dtypes.INT64)
    return op.Where(op.Less(at, 0), op.Add(at, op.SequenceLength(sequence)), at)


def _member(op: Ops, sequence: Value, position: Value) -> Value | None:
    maker = sequence.node
    assert maker is not None
    if maker.op != "SplitToSequence":
        if position.ints is not None:
            return maker[position.ints[0]] if -len(maker.inputs) <= position.ints[0] < len(maker.inputs) else None
        stack = stacked(op, sequence)
        return stack and op.Gather(stack, op.scalar(position))
    x, lengths, axis = maker[0], maker.optional(1), maker.attrs.get("axis", 0)
    if lengths is None:
        index = op.scalar(position)
        return op.Gather(x, op.Unsqueeze(index, [0]) if maker.attrs.get("keepdims", 1) else index, axis=axis)
    at, lengths = _position(op, sequence, position), op.cast(lengths, dtypes.INT64)
    if lengths.rank == 0:
        return part(op, x, axis, op.Mul(at, lengths), op.Mul(op.Add(at, 1), lengths))
    if at.ints is not None and lengths.sizes:
        start = op.ReduceSum(part(op, lengths, 0, 0, at)) if at.ints[0] else op.constant([0])
    else:
        start = op.Gather(running_total(op, lengths), at)
    return part(op, x, axis, start, op.Add(start, op.Gather(lengths, at)))


def _joined(op: Ops, sequence: Value, axis: int, new_axis: bool) -> Value | None:
    maker = sequence.node
    assert maker is not None
    if maker.op == "SequenceConstruct":
        return op.Concat(*(op.Unsqueeze(value, [axis]) if new_axis else value for value in maker), axis=axis)
    if maker.op == "SequenceEmpty":
        return None
    x, keeps = maker[0], maker.optional(1) is not None or maker.attrs.get("keepdims", 1)
    if keeps and not new_axis and axis % x.rank == maker.attrs.get("axis", 0) % x.rank:
        return x
    if (stack := stacked(op, sequence)) is None:
        parts = members(op, sequence)
        return (parts and _joined(op, op.SequenceConstruct(*parts), axis, new_axis)) or None
    if new_axis:
        return moved(op, stack, 0, axis)
    axis %= stack.rank - 1
    sizes = [size(op, stack, other) for other in range(1, stack.rank)]
    sizes[axis] = op.Mul(sizes[axis], size(op, stack, 0))
    return reshaped(op, moved(op, stack, 0, axis), *sizes)


def _edited(node: Node, op: Ops, held: Container) -> Value | None:
    inserts = node.op == "SequenceInsert"
    position = node.optional(1 + inserts)
    stack = None if not node[0].made_by("SplitToSequence") and (not position or position.ints) else stacked(op, node[0])
    if stack is None or (inserts and stack.dims[1:] != node[1].dims):
        parts = members(op, node[0])
        if parts is None or (position and position.ints is None):
            return None
        index = position.ints[0] if position and position.ints else len(parts) - (not inserts)
        if not -len(parts) <= index < len(parts) + inserts:
            return None
        if inserts:
            parts.insert(index, node[1])
        else:
            del parts[index]
        return op.SequenceConstruct(*parts) if parts else op.SequenceEmpty(dtype=node[0].dtype)
    count = size(op, stack, 0)
    stack = op.Concat(stack, op.Unsqueeze(node[1], [0]), axis=0) if inserts else stack
    if position is None:
        return unstacked(op, stack if inserts else part(op, stack, 0, 0, -1))
    at, rows = _position(op, node[0], position), op.arange(op.Add(count, 1 if inserts else -1))
    after = op.Where(op.Equal(rows, at), count, op.Sub(rows, 1)) if inserts else op.Add(rows, 1)
    return unstacked(op, op.Gather(stack, op.Where(op.Less(rows, at), rows, after)))


def _mapped(node: Node, op: Ops, held: Container) -> list[Value] | None:
    def apply(index: Value) -> list[Value]:
        return op.inline(
            node.attrs["body"], [op.SequenceAt(value, index) if value.container else value for value in node]
        )

    if held.length == 0:
        return [op.SequenceEmpty(dtype=value.dtype) for value in node.outputs]
    if isinstance(held.length, int):
        results = [apply(op.constant(index)) for index in range(held.length)]
        return [op.SequenceConstruct(*column) for column in zip(*results, strict=True)]
    if any(not value.container or None in (value.container.element or (None,)) for value in node.outputs):
        return None
    stacks = op.loop(op.SequenceLength(node[0]), op.constant(True), [], lambda index, going: [going, *apply(index)])
    return [unstacked(op, stack) for stack in stacks]


@rule("OptionalGetElement OptionalHasElement", kind="exact", phase=Phase.PATTERN)
def optional(node: Node, op: Ops) -> Value | None:
    """TensorRT has no optionals. Where it is known whether one holds anything, readers get that or the content."""
    x = node.optional(0)
    maker = x and x.made_by("Optional")
    if x is not None and maker is None and x.container and x.container.kind != "sequence":
        return None
    content = maker.optional(0) if maker else x
    return op.constant(content is not None) if node.op == "OptionalHasElement" else content


@model_rule(kind="exact", phase=Phase.MEND)
def optional_port(model: Model, op: Ops) -> None:
    """An engine has no optional inputs or outputs. Such an input must now be given, and such an output always is."""
    for value in model.graph.inputs:
        if value.container and value.container.kind == "optional" and value.shape is not None:
            value.container = None
            op.record(value.name)
            op.note(f"The input {value.name!r} was optional, and must now be given.")
    outputs = model.graph.outputs
    for index, value in enumerate(outputs):
        if (maker := value.made_by("Optional")) and maker.optional(0):
            outputs[index] = maker[0]
            op.record(model.output_names[index])
    model.graph.exit.set_inputs(outputs)
