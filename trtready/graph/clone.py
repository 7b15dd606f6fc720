"""Copy a model or a part of it.

`clone` keeps every inferred fact. `copy_node` and `copy_graph`, on which it is built, copy the structure alone.
They are for the driver and its rules, which put the copy where other facts hold and infer it again.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from trtready.graph import Graph, Model, Node, Value
from trtready.graph.dtypes import Array
from trtready.graph.walk import tensors_of, upstream


class Clone(NamedTuple):
    model: Model
    """The copy. It shares no node or value with the original, and does share the weights' contents."""
    values: dict[Value, Value]
    """Each value of the original that was copied, those in subgraphs included, and what stands for it."""


def clone(
    model: Model,
    outputs: Iterable[str] | None = None,
    inputs: Collection[str] = (),
    overrides: Mapping[str, Array] | None = None,
) -> Clone:
    """Copy the nodes that the outputs need, with all that is known about them.

    `outputs`, `inputs` and `overrides` cut the model at tensors of the main graph, whose names must have been
    assigned. Those in `inputs` become inputs, and those in `overrides` constants. A copy that is cut keeps only the
    inputs that it reads, and a whole one keeps them all.
    """
    overrides = overrides or {}
    is_cut = outputs is not None or bool(inputs) or bool(overrides)
    tensors = tensors_of(model) if is_cut else {}
    names = list(model.output_names if outputs is None else outputs)
    results = [tensors[name] for name in names] if is_cut else model.graph.outputs
    copy = dataclasses.replace(model, opsets=dict(model.opsets), output_names=names, _constants={})

    entries = model.graph.inputs
    if is_cut:
        entries = [v for name, v in tensors.items() if name not in overrides and (name in inputs or v.node is None)]
    known = {value: copy_facts(value, Value()) for value in entries}
    known |= {tensors[name]: copy.constant(array) for name, array in overrides.items()}

    needed = upstream(results, {*inputs, *overrides})
    nodes = [clone_node(node, known) for node in model.graph.nodes if node in needed]
    _copy_constants(results, known)
    copy.graph = Graph([known[v] for v in entries], nodes, [known[v] for v in results], model.graph.name)
    if is_cut:
        copy.graph.inputs = [value for value in copy.graph.inputs if value.uses]
    return Clone(copy, known)


def copy_facts(old: Value, new: Value) -> Value:
    """Give `new` the name of `old` and all that is known about it, and return `new`."""
    new.name, new.dtype, new.shape, new.container = old.name, old.dtype, old.shape, old.container
    new.items, new.span, new.tensor = old.items, old.span, old.tensor
    new.from_data, new.depth, new.stamp = old.from_data, old.depth, old.stamp
    return new


def copy_node(node: Node, known: dict[Value, Value]) -> Node:
    """Return a copy of a node without its facts. `known` maps old values to new, and gains those of its subgraphs."""
    attrs = {name: copy_graph(item, known) if isinstance(item, Graph) else item for name, item in node.attrs.items()}
    operands = [value and known.get(value, value) for value in node.inputs]
    twin = Node(node.op, operands, attrs, len(node.outputs), node.name)
    twin.origin, twin.rules, twin.waived = node.origin, node.rules, node.waived
    twin.version, twin.extra = node.version, node.extra
    for new, old in zip(twin.outputs, node.outputs, strict=True):
        new.name = old.name
    return twin


def copy_graph(graph: Graph, known: dict[Value, Value]) -> Graph:
    """Return a copy of a subgraph without its facts. `known` maps old values to new, and gains the subgraph's."""
    inputs = [Value(value.name, value.dtype) for value in graph.inputs]
    for new, old in zip(inputs, graph.inputs, strict=True):
        new.container = old.container
        # A Loop's index may be declared as a vector of one element, which inference cannot work out again.
        new.shape = (1,) if old.shape == (1,) else None
    known.update(zip(graph.inputs, inputs, strict=True))
    nodes = []
    for node in graph.nodes:
        if node.alive:
            nodes.append(copy_node(node, known))
            known.update(zip(node.outputs, nodes[-1].outputs, strict=True))
    return Graph(inputs, nodes, [known.get(value, value) for value in graph.outputs], graph.name)


def clone_node(node: Node, known: dict[Value, Value]) -> Node:
    """Return a copy of a node with its facts. `known` maps old values to new, and gains the node's results."""
    _copy_constants(node, known)
    subgraphs = node.subgraphs
    for graph in subgraphs:
        for inner in graph.graphs():
            _copy_constants((value for reader in (*inner.nodes, inner.exit) for value in reader), known)
    twin = copy_node(node, known)
    _restore_facts(node, twin, known)
    for old, new in zip(node.outputs, twin.outputs, strict=True):
        if known.setdefault(old, new) is not new:
            new.name = ""  # The cut has made an input or a constant of this output, which takes the name.
    return twin


def _copy_constants(values: Iterable[Value], known: dict[Value, Value]) -> None:
    for value in values:
        if value.tensor is not None and value not in known:
            known[value] = copy_facts(value, Value())


def _restore_facts(node: Node, twin: Node, known: dict[Value, Value]) -> None:
    twin.dirty, twin.fault, twin.crash = node.dirty, node.fault, node.crash
    twin.refusals, twin.declined = node.refusals, node.declined
    for old, new in zip(node.outputs, twin.outputs, strict=True):
        copy_facts(old, new)
    for graph, copy in zip(node.subgraphs, twin.subgraphs, strict=True) if node.attrs else ():
        for value in graph.inputs:
            copy_facts(value, known[value])
        alive = (inner for inner in graph.nodes if inner.alive)
        for inner, inner_twin in zip(alive, copy.nodes, strict=True):
            _restore_facts(inner, inner_twin, known)
