"""The form of a model in which some readers of chosen tensors read further inputs instead."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trtready.checks.runnable import Runnable
from trtready.graph import EXIT, Model, Value
from trtready.graph.clone import clone_node, copy_facts
from trtready.graph.dtypes import Array
from trtready.graph.edit import Editor, Place
from trtready.graph.walk import reads, tensors_of, upstream

HELD = "trtready::held/"
"""Comes before a held tensor's name, to name the input that stands in for it."""


class Amount(NamedTuple):
    """How a rounded number or a remainder is made. Unlike a label, it carries its operands' error on."""

    op: str
    operands: Sequence[str | Array]
    """Each is a tensor's name, or a constant."""


@dataclass(frozen=True)
class Holds:
    """The tensors to hold, in running order."""

    names: Sequence[str]
    for_all: Collection[str]
    """Those that every reader gets. Only decisions get the others, so that what amplifies their error still shows."""
    quantised: Collection[str] = ()
    """The held tensors that were rounded to a quantisation step."""
    margin: float = 1.0
    """Scales the tolerance of the held tensors."""
    shared: Collection[str] = ()
    """The tensors that all models have. Between them, a decision may be written in any operators."""
    decided: Collection[str] = ()
    """The first of those after each decision."""
    amounts: Mapping[str, Amount] = field(default_factory=dict)


def held_model(model: Runnable, targets: Sequence[str], holds: Holds) -> Model:
    """Return the part that computes the targets. A target that is held is still the model's own."""
    part = model.part(targets)
    tensors = tensors_of(part)
    stand_ins = {}
    for name in holds.names:
        if (inner := name_inside(model, name, holds)) in tensors:
            stand_ins[inner] = copy_facts(tensors[inner], Value())
            stand_ins[inner].name = HELD + name
    _decide_on_stand_ins(part, stand_ins, holds)
    tensors = tensors_of(part)
    with Editor(part) as edit:
        for name in filter(stand_ins.__contains__, holds.names):
            own, stand_in = tensors[name], stand_ins[name]
            edit.reroute(own, stand_in if name in holds.for_all else _with_sign_of(edit, own, stand_in), outputs=False)
    part.graph.prune()
    part.graph.inputs = [value for value in (*part.graph.inputs, *stand_ins.values()) if value.consumers()]
    return part


def name_inside(model: Runnable, name: str, holds: Holds) -> str:
    """Return the name under which the model's own nodes read a tensor. An output may be only a Cast of that."""
    if (value := model.tensors.get(name)) is None:  # The model is only a part.
        return name
    if name in holds.decided:  # Its Cast counts as part of the decision, and must not read its own stand-in.
        return name
    is_only_returned = all(reader.op == EXIT for reader in value.consumers())
    while is_only_returned and (cast := value.made_by("Cast")) and cast[0].node and cast[0].name not in holds.shared:
        value = cast[0]
        if len(value.consumers()) > 1:
            return value.name
    return name


def _with_sign_of(edit: Editor, own: Value, stand_in: Value) -> Value:
    """Hold the elements that rounding took across zero, or a held guard would let them into a root or a division."""
    place = edit.after(own)
    agrees = place.add("Equal", place.add("Sign", own), place.add("Sign", stand_in))
    return place.add_like(own, "Where", agrees, own, stand_in)


def _decide_on_stand_ins(part: Model, stand_ins: Mapping[str, Value], holds: Holds) -> None:
    """Compute each decision in a copy of its nodes, since others may read a Cast on the way or a TopK's values."""
    graph = part.graph
    makers = {node for node in graph.nodes if any(value.name in holds.decided for value in node.outputs)}
    deciding = makers | upstream((value for node in makers for value in reads(node)), holds.shared)
    own = {value.name: value for value in graph.inputs}
    held = dict(stand_ins)
    with Editor(part) as edit:
        for node in graph.nodes:
            own |= {value.name: value for value in node.outputs}
            if node not in deciding or not any(value.name in held for value in reads(node)):
                continue
            twin = clone_node(node, {value: held.get(value.name, value) for value in reads(node)})
            place = edit.after(node.outputs[-1])
            place.nodes.append(twin)
            for old, new in zip(node.outputs, twin.outputs, strict=True):
                name, new.name = old.name, ""
                if name in holds.decided:
                    own[name] = _with_error(place, new, holds.amounts.get(name), own, stand_ins)
                    edit.replace(old, own[name])
                else:
                    held.setdefault(name, new)


def _with_error(
    place: Place, result: Value, amount: Amount | None, own: Mapping[str, Value], stand_ins: Mapping[str, Value]
) -> Value:
    """Add to a held result the part of its operands' error that is no near tie."""
    if amount is None or any(isinstance(operand, str) and operand not in own for operand in amount.operands):
        return result

    def both(operand: str | Array) -> tuple[Value, Value]:
        """Return an operand's held value and its error."""
        ours = own[operand] if isinstance(operand, str) else operand
        theirs = stand_ins.get(operand, ours) if isinstance(operand, str) else ours
        held = place.add("CastLike", theirs, result)
        return held, place.add("Sub", place.add("CastLike", ours, result), held)

    held, error = both(amount.operands[0])
    if amount.op == "Mod":
        divisor, its_error = both(amount.operands[1])
        quotient = place.add("Div", place.add("Sub", held, result), divisor)
        error = place.add("Sub", error, place.add("Mul", quotient, its_error))
    else:
        error = place.add("Mul", place.add("Sign", error), place.add("Floor", place.add("Abs", error)))
    moved = place.add("Add", result, error)
    return place.add_like(result, "Where", place.add("IsNaN", moved), result, moved)  # An infinity has no error.
