"""Copy nodes and graphs, without their facts. `known` maps old values to new, and grows."""

from trtready.graph import Graph, Node, Value


def copy_node(node: Node, known: dict[Value, Value]) -> Node:
    attrs = {name: copy_graph(item, known) if isinstance(item, Graph) else item for name, item in node.attrs.items()}
    twin = Node(
        node.op, [value and known.get(value, value) for value in node.inputs], attrs, len(node.outputs), node.name
    )
    twin.origin, twin.rules, twin.version, twin.extra = node.origin, node.rules, node.version, node.extra
    for new, old in zip(twin.outputs, node.outputs, strict=True):
        new.name = old.name
    return twin


def copy_graph(graph: Graph, known: dict[Value, Value]) -> Graph:
    inputs = [Value(value.name, value.dtype) for value in graph.inputs]
    for new, old in zip(inputs, graph.inputs, strict=True):
        new.container, new.shape = old.container, (1,) if old.shape == (1,) else None
    known.update(zip(graph.inputs, inputs, strict=True))
    nodes = []
    for node in graph.nodes:
        if node.alive:
            nodes.append(copy_node(node, known))
            known.update(zip(node.outputs, nodes[-1].outputs, strict=True))
    return Graph(inputs, nodes, [known.get(value, value) for value in graph.outputs], graph.name)
