"""Take a part of a model, as a model of its own."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

from trtready.graph import Graph, Model, Node, Value
from trtready.graph.copy import copy_node
from trtready.graph.dtypes import Array


def tensors_of(model: Model) -> dict[str, Value]:
    """The main graph's inputs and computed tensors by name, in running order. Names must have been assigned."""
    values = (*model.graph.inputs, *(value for node in model.graph.nodes for value in node.outputs))
    return {value.name: value for value in values}


def reads(node: Node) -> list[Value]:
    """What a node needs, its subgraphs' needs included."""
    return [*node, *(value for graph in node.subgraphs for value in graph.captured())]


def ancestors(values: Iterable[Value], stop: Collection[str] = ()) -> set[Node]:
    """The nodes that make these values. The walk does not go behind the tensors named in `stop`."""
    found: set[Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.node is not None and value.node not in found and value.name not in stop:
            found.add(value.node)
            pending += reads(value.node)
    return found


def cut(
    model: Model,
    outputs: Iterable[str] | None = None,
    inputs: Collection[str] = (),
    pins: Mapping[str, Array] | None = None,
) -> Model:
    """A copy that makes `outputs`. The tensors in `inputs` become inputs, and those in `pins` constants."""
    tensors, pins = tensors_of(model), pins or {}
    names = list(model.output_names if outputs is None else outputs)
    part = dataclasses.replace(model, opsets=dict(model.opsets), output_names=names, _constants={})
    known = {tensors[name]: part.constant(array) for name, array in pins.items()}
    entries = [value for name, value in tensors.items() if name not in pins and (name in inputs or not value.node)]
    known |= {value: _like(value, Value()) for value in entries}
    needed = ancestors((tensors[name] for name in names), {*inputs, *pins})
    nodes = []
    for node in model.graph.nodes:
        if node in needed:
            nodes.append(copy_node(node, known))
            for old, new in zip(node.outputs, nodes[-1].outputs, strict=True):
                if known.setdefault(old, _like(old, new)) is not new:
                    new.name = ""
    part.graph = Graph([known[value] for value in entries], nodes, [known[tensors[name]] for name in names])
    part.graph.inputs = [value for value in part.graph.inputs if value.uses]
    return part


def _like(old: Value, new: Value) -> Value:
    new.name, new.dtype, new.shape, new.container = old.name, old.dtype, old.shape, old.container
    return new
