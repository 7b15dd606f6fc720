"""The form of a model in which some readers of chosen tensors read further inputs instead."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from trtready.checks.runnable import Runnable
from trtready.graph import EXIT, Model, Node, Value
from trtready.graph.clone import clone_node, copy_facts
from trtready.graph.edit import Editor
from trtready.graph.walk import reads, tensors_of, upstream, with_inner

HELD = "trtready::held/"
"""Comes before a held tensor's name, to name the input that stands in for it."""


@dataclass(frozen=True)
class Holds:
    """The tensors to hold, in running order."""

    names: Sequence[str]
    for_all: Collection[str]
    """Those that every reader gets. Only decisions get the others, so that what amplifies their error still shows."""
    decided: Collection[str] = ()
    """The first tensors after the decisions that all models have."""
    shared: Collection[str] = ()
    """All tensors that all models have. Between them, a decision may be written in any operators."""
    quantised: Collection[str] = ()
    """The held tensors that were rounded to a quantisation step."""
    margin: float = 1.0
    """Scales the tolerance of the held tensors."""


def held_model(model: Runnable, targets: Sequence[str], holds: Holds) -> Model:
    """Return the part that computes the targets. A target that is held is still the model's own."""
    part = model.part(targets)
    tensors = tensors_of(part)
    stand_ins = {tensors[name]: copy_facts(tensors[name], Value()) for name in holds.names if name in tensors}
    for value, stand_in in stand_ins.items():
        stand_in.name = HELD + value.name
        part.graph.inputs.append(stand_in)
        if value.name in holds.for_all:
            _rewire(value.consumers(), {value: stand_in})
    _feed_decisions(part, [tensors[name] for name in holds.decided if name in tensors], stand_ins, holds.shared)
    own = {stand_in: value for value, stand_in in stand_ins.items() if value.name not in holds.for_all}
    with Editor(part) as edit:
        for node in (node for node in part.graph.nodes if node.op in ("Mod", "TopK")):
            _pass_on_own_numbers(edit, node, own)
    part.graph.prune()
    part.graph.inputs = [value for value in part.graph.inputs if value.consumers()]
    return part


def _rewire(nodes: Iterable[Node], new: Mapping[Value, Value]) -> None:
    for node in nodes:
        if node.op != EXIT:
            node.set_inputs([value and new.get(value, value) for value in node.inputs])


def _feed_decisions(
    part: Model, decided: Sequence[Value], stand_ins: Mapping[Value, Value], shared: Collection[str]
) -> None:
    """Compute the decisions from the stand-ins. A node on the way, such as a Cast, is copied: others may read it."""
    makers = {value.node for value in decided if value.node}
    on_the_way = upstream((value for node in makers for value in reads(node)), shared)
    held = dict(stand_ins)
    with Editor(part) as edit:
        for node in part.graph.nodes:
            if node in makers:
                _rewire(with_inner(node), held)
            elif node in on_the_way and not held.keys().isdisjoint(reads(node)):
                twin = clone_node(node, {value: held.get(value, value) for value in reads(node)})
                edit.after(node.outputs[-1]).nodes.append(twin)
                for old, new in zip(node.outputs, twin.outputs, strict=True):
                    held.setdefault(old, new)


def _pass_on_own_numbers(edit: Editor, node: Node, own: dict[Value, Value]) -> None:
    """These decide, and also hand their operand's numbers on. The numbers must keep their error."""
    stand_in, result = node[0], node.output
    while step := stand_in.made_by("Cast", "Identity"):
        stand_in = step[0]
    if stand_in not in own:
        return
    place = edit.after(node.outputs[-1])
    if node.op == "TopK":
        numbers = place.add("GatherElements", own[stand_in], node.outputs[1], axis=node.attrs.get("axis", -1))
        new = place.add_like(result, "CastLike", numbers, result)
    else:
        error = place.add("CastLike", place.add("Sub", own[stand_in], stand_in), result)
        new = place.add_like(result, "Add", result, error)
    for reader in result.consumers():
        if reader not in place.nodes:
            reader.set_inputs([new if operand is result else operand for operand in reader.inputs])
    new.name, result.name = result.name, ""
    own |= {other: new for other, value in own.items() if value is result}
