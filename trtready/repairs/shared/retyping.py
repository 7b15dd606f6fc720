"""A node, or the model's boundary, in other element types."""

from collections.abc import Callable, Mapping
from typing import Any

from trtready.graph import Graph, Node, Value, dtypes, schemas
from trtready.graph.operators import COMPUTE_TYPE_ATTRIBUTES, RESULT_TYPE_ATTRIBUTES
from trtready.graph.tensor import Tensor
from trtready.rewrite.ops import Ops
from trtready.shapes.bodies import slot_of
from trtready.target.operators import NEED_A_PLUGIN, no_importer

# A Cast's `to` stays, since the rules for types treat casts themselves.
_TYPE_ATTRIBUTES = (RESULT_TYPE_ATTRIBUTES | COMPUTE_TYPE_ATTRIBUTES) - {"to"}
_AWAITED = NEED_A_PLUGIN | {no_importer.name}


def may_retype(node: Node) -> bool:
    """Whether a node's types may be changed. One that is unknown, or awaits its own repair, may depend on them."""
    return schemas.signature(node.op) is not None and not _AWAITED & set(node.refusals or ())


def retyped(
    op: Ops,
    node: Node,
    carriers: Mapping[int, int],
    lift: Callable[[Value], Value],
    lower: Callable[[Value, int], Value],
) -> list[Value]:
    """Make the node again with each type in its carrier. `lift` converts an operand, and `lower` a result back."""

    def lifted(value: Value) -> Value:
        return lift(value) if value.dtype in carriers else value

    def lowered(new: list[Value], old: list[Value]) -> list[Value]:
        return [lower(a, b.dtype) if b.dtype in carriers else a for a, b in zip(new, old, strict=False)]

    def rewritten(graph: Graph) -> Graph:
        slots = [slot_of(value)._replace(dtype=carriers.get(value.dtype, value.dtype)) for value in graph.inputs]
        return op.subgraph(slots, lambda *new: list(map(lifted, op.inline(graph, lowered(list(new), graph.inputs)))))

    attrs: dict[str, Any] = {}
    for name, content in node.attrs.items():
        if isinstance(content, Graph):
            attrs[name] = rewritten(content)
        elif isinstance(content, Tensor) and content.dtype in carriers:
            attrs[name] = content.numpy().astype(dtypes.to_numpy(carriers[content.dtype]))
        elif name in _TYPE_ATTRIBUTES and content in carriers:
            attrs[name] = carriers[content]
    return lowered(op.redo(node, [value and lifted(value) for value in node.inputs], **attrs), node.outputs)


def replace_ports(op: Ops, carrier_of: Callable[[Value], int | None]) -> None:
    """For a model rule: give inputs and outputs their carrier's type, with a Cast just inside."""
    graph = op.model.graph
    with op.editor() as edit:
        for index, (name, value) in enumerate(zip(op.model.output_names, graph.outputs, strict=True)):
            if (carrier := carrier_of(value)) and not value.container:
                graph.exit.set_input(index, edit.at_end(graph).add("Cast", value, to=carrier, name=f"{name}/Cast"))
                op.record(name)
        for value in graph.inputs:
            if (carrier := carrier_of(value)) and not value.container:
                name = f"{value.name}/Cast"
                edit.reroute(value, edit.after(value, (name, "Cast")).add("Cast", value, to=value.dtype, name=name))
                value.dtype = carrier
                op.record(value.name)
