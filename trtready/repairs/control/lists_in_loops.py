"""Loops that carry sequences or optionals, or that go through a list to repeat its members."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from trtready.graph import Node, Value, dtypes
from trtready.graph.control import runs_to_the_end, states
from trtready.graph.walk import reads
from trtready.repairs.control.lists import unstacked
from trtready.repairs.control.looping import new_loop, one_pass
from trtready.repairs.shared import part, size
from trtready.repairs.shared.measuring import Ruler
from trtready.repairs.shared.selecting import running_total
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Phase, rule
from trtready.shapes.operators.control import most_passes


class _Form(NamedTuple):
    """How one loop-carried value is represented by `parts` tensors."""

    parts: int
    unpack: Callable[[Value], list[Value]]
    pack: Callable[[Sequence[Value]], Value]


_AS_IT_IS = _Form(1, lambda value: [value], lambda parts: parts[0])


@rule("Loop", kind="exact", phase=Phase.PATTERN)
def repeat_interleave(node: Node, op: Ops) -> Value | None:
    """A Loop repeats each slice of a tensor as often as a vector says, and a join follows. It becomes one Gather.

    PyTorch exports `repeat_interleave` so.
    """
    if len(node.outputs) != 1 or len(states(node)) != 1 or not runs_to_the_end(node):
        return None
    (initial, before, after), index = states(node)[0], node.attrs["body"].inputs[0]
    axis, append = _joined_axis(node.output, before, after), after.node
    if axis is None or append is None or append[0] is not before or not initial.made_by("SequenceEmpty"):
        return None
    found = _repeated(op, append[1], index, axis)
    if found is None or most_passes(node) != found[0].dims[axis]:
        return None
    x, repeats = found
    totals = running_total(op, part(op, op.cast(repeats, dtypes.INT64), 0, 0, size(op, x, axis)))
    passed = op.GreaterOrEqual(op.Unsqueeze(op.arange(op.Gather(totals, -1)), [1]), part(op, totals, 0, 1))
    return op.SequenceConstruct(op.Gather(x, op.ReduceSum(op.cast(passed, dtypes.INT32), [1], keepdims=0), axis=axis))


def _repeated(op: Ops, piece: Value, index: Value, axis: int) -> tuple[Value, Value] | None:
    """Return `x` and `counts` if the piece is the slice `x[index]` along the axis, repeated `counts[index]` times."""
    merge = piece.made_by("Reshape")
    expand = merge and merge[0].made_by("Expand")
    if expand is None or (row := _row_of(expand[0], index)) is None:
        return None
    target = expand[1]
    if (choice := target.made_by("Where")) and (test := choice[0].made_by("Equal")) and test[0] is choice[2]:
        target = choice[2] if set(test[1].ints or ()) == {-1} else target
    counts = [found[0] for value in target.made_by("Concat") or () if (found := _row_of(value, index))]
    x, shape, sizes = row[0], expand[0].dims, target.items or ()
    if len(counts) != 1 or counts[0].rank != 1 or row.attrs.get("axis", 0) % x.rank != axis:
        return None
    head, tail = x.dims[:axis], x.dims[axis + 1 :]
    if (
        shape != (*head, 1, 1, *tail)
        or len(sizes) != len(shape)
        or (*piece.dims[:axis], *piece.dims[axis + 1 :]) != head + tail
    ):
        return None
    grown = [at for at, (item, dim) in enumerate(zip(sizes, shape, strict=True)) if item not in (1, -1, dim)]
    return (x, counts[0]) if grown in ([axis], [axis + 1]) and op.solver.is_local(sizes[grown[0]]) else None


def _row_of(value: Value, index: Value) -> Node | None:
    """The Gather by the pass's index, from an outer tensor, that gives the value apart from axes of size 1."""
    node = _unwrapped(value).made_by("Gather")
    return node if node and _unwrapped(node[1]) is index and node[0].depth < index.depth else None


def _unwrapped(value: Value) -> Value:
    while node := value.made_by("Squeeze", "Unsqueeze") or (value.sizes in ((), (1,)) and value.made_by("Reshape")):
        value = node[0]
    return value


@rule("Loop", kind="exact", phase=Phase.PATTERN)
def list_in_loop(node: Node, op: Ops) -> list[Value] | None:
    """A Loop carries a sequence or an optional. It carries the members, or one tensor that holds them, instead."""
    every = states(node)
    forms = [_form(op, node, index) if initial.container else _AS_IT_IS for index, (initial, _, _) in enumerate(every)]
    if node.fault or all(form is _AS_IT_IS for form in forms):
        return None

    def unpacked(values: Sequence[Value]) -> list[Value]:
        parts = [part for form, value in zip(forms, values, strict=False) for part in form.unpack(value)]
        return [*parts, *values[len(forms) :]]

    def packed(values: Sequence[Value]) -> list[Value]:
        rest = iter(values)
        return [*(form.pack([next(rest) for _ in range(form.parts)]) for form in forms), *rest]

    def step(index: Value, *now: Value) -> list[Value]:
        going, *results = one_pass(op, node.attrs["body"], index, packed(now))
        return [going, *unpacked(results)]

    return packed(new_loop(op, node.optional(0), node.optional(1), unpacked([state[0] for state in every]), step))


def _form(op: Ops, loop: Node, index: int) -> _Form:
    _, before, after = states(loop)[index]
    held = before.container
    assert held is not None
    if held.kind != "sequence":
        present = held.kind == "optional" and held.length == 1
        return (
            _Form(1, lambda v: [op.OptionalGetElement(v)], lambda parts: op.Optional(*parts)) if present else _AS_IT_IS
        )
    if isinstance(count := held.length, int) and count:
        return _Form(count, lambda v: [op.SequenceAt(v, i) for i in range(count)], lambda p: op.SequenceConstruct(*p))
    if held.element is None:
        return _AS_IT_IS
    axis = _joined_axis(loop.outputs[index], before, after)
    sizes = [0, *held.element] if axis is None else [0 if at == axis else dim for at, dim in enumerate(held.element)]
    shape = [dim for dim in sizes if dim is not None]
    if len(shape) < len(sizes):
        return _AS_IT_IS

    def joined(value: Value) -> list[Value]:
        if value.made_by("SequenceEmpty"):
            return [op.full(Ruler(op, reads(loop)).shape(shape), 0, before.dtype or after.dtype)]
        return [op.ConcatFromSequence(value, axis=axis or 0, new_axis=axis is None)]

    return _Form(1, joined, lambda parts: unstacked(op, *parts) if axis is None else op.SequenceConstruct(*parts))


def _joined_axis(result: Value, before: Value, after: Value) -> int | None:
    """The axis along which a list is joined, if it is only ever appended to and joined."""
    readers, element = result.consumers(), before.container and before.container.element
    if not readers or not element or any(n.op != "ConcatFromSequence" or n.attrs.get("new_axis") for n in readers):
        return None
    while after is not before:
        append = after.made_by("SequenceInsert")
        if append is None or append.optional(2) or len(after.consumers()) != 1 or len(append[0].consumers()) != 1:
            return None
        after = append[0]
    axes = {reader.attrs.get("axis", 0) % len(element) for reader in readers}
    return axes.pop() if len(axes) == 1 else None
