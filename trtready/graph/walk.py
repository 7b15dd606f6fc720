"""Walks along a graph's edges: what a node reads, what a value is computed from, and what is computed from it."""

from collections.abc import Callable, Collection, Iterable, Iterator

from trtready.graph import Graph, Model, Node, Value


def tensors_of(model: Model) -> dict[str, Value]:
    """Return the main graph's inputs and computed tensors by name, in running order. Names must have been assigned."""
    values = (*model.graph.inputs, *(value for node in model.graph.nodes for value in node.outputs))
    return {value.name: value for value in values}


def reads(node: Node) -> list[Value]:
    """Return a node's operands, and then the outer values that its subgraphs read."""
    found = list(node)
    for graph in node.subgraphs:
        found += graph.captured()
    return found


def with_inner(node: Node) -> list[Node]:
    """Return the node, and then the nodes of its subgraphs at any depth."""
    return [node, *(inner for graph in node.subgraphs for inner in graph.walk())]


def reach(
    start: Iterable[Node | None],
    neighbours: Callable[[Node], Iterable[Node | None]],
    admits: Callable[[Node], bool] = lambda _: True,
) -> Iterator[Node]:
    """Yield each node that `neighbours` leads to from `start`, once, depth first.

    A node that `admits` rejects is neither yielded nor passed through. None, the maker of an input, is skipped.
    """
    seen, pending = set(), list(start)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and admits(node):
            seen.add(node)
            yield node
            pending += neighbours(node)


def upstream(values: Iterable[Value], stop: Collection[str] = (), within: Graph | None = None) -> set[Node]:
    """Return the nodes that these values are computed by, their own makers included.

    The walk does not go behind the tensors named in `stop`, nor out of the subgraph `within`.
    """

    def makers(operands: Iterable[Value]) -> list[Node | None]:
        return [value.node for value in operands if value.name not in stop]

    own = None if within is None else set(within.nodes)
    return set(reach(makers(values), lambda node: makers(reads(node)), lambda node: own is None or node in own))


def downstream(graph: Graph, sources: Iterable[Value], passes: Callable[[Node], bool] = lambda _: True) -> set[Value]:
    """Return the sources, and the graph's values that are computed from them through nodes that `passes` accepts."""
    found = set(sources)
    for node in graph.nodes if found else ():
        if passes(node) and not found.isdisjoint(reads(node)):
            found.update(node.outputs)
    return found
