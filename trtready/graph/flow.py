"""Questions about control flow, and about sizes that are read from the contents of tensors."""

from collections.abc import Iterable, Iterator

from trtready.graph import Graph, Node, Value, is_random

ENDLESS = 2**31 - 1
"""TensorRT takes a trip count this large for none."""
SELECTORS = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})
READS_ONLY_SHAPES = frozenset({"Shape", "Size"})
_SIZE_OPERANDS = {
    **dict.fromkeys(("ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Split", "Tile", "TopK"), (1,)),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 4),
}


def size_operands(node: Node) -> list[Value]:
    """The computed operands whose contents decide the shape of an output."""
    positions = (0,) if node.op == "Loop" and scan_outputs(node) else _SIZE_OPERANDS.get(node.op, ())
    return [value for value in map(node.optional, positions) if value is not None and value.tensor is None]


def from_contents(value: Value) -> bool:
    """Whether the contents of an input reach the value other than through some tensor's shape."""
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        node = value.node
        if not value.from_data or (node is not None and node.op in READS_ONLY_SHAPES):
            continue
        if node is None or node.subgraphs or is_random(node):
            return True
        pending += [operand for operand in node if operand not in seen]
        seen.update(node)
    return False


def makes_data_size(node: Node) -> bool:
    """Whether the node turns contents into a size."""
    return node.op in SELECTORS or any(map(from_contents, size_operands(node)))


def read_by(node: Node) -> Iterator[Value]:
    """Its operands, and the outer values that its subgraphs read."""
    yield from node
    for graph in node.subgraphs:
        yield from graph.captured()


def dependents(graph: Graph, sources: Iterable[Value]) -> set[Value]:
    """The sources, and the graph's values that are computed from them."""
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(read_by(node)):
            found.update(node.outputs)
    return found


def ancestors(graph: Graph, results: Iterable[Value]) -> set[Value]:
    """The results, and the values that the graph computes them from."""
    found = set(results)
    for node in reversed(graph.nodes):
        if not found.isdisjoint(node.outputs):
            found.update(read_by(node))
    return found


def branches(node: Node) -> tuple[Graph, Graph]:
    return node.attrs["then_branch"], node.attrs["else_branch"]


def states(loop: Node) -> list[tuple[Value, Value, Value]]:
    """Each carried value: before the loop, as a pass finds it, and as the pass leaves it."""
    body: Graph = loop.attrs["body"]
    initial = [loop[index] for index in range(2, len(loop.inputs))]
    return list(zip(initial, body.inputs[2:], body.outputs[1:], strict=False))


def scan_outputs(loop: Node) -> list[Value]:
    """What each pass adds to the stacked outputs."""
    body: Graph = loop.attrs["body"]
    return body.outputs[len(body.inputs) - 1 :]


def trip_count(loop: Node) -> Value | None:
    """None where the loop has none that means anything."""
    trips = loop.optional(0)
    return None if trips is None or (trips.ints or [0])[0] >= ENDLESS else trips


def runs_to_the_end(loop: Node) -> bool:
    """Whether the loop makes every pass that its trip count allows.

    ONNX Runtime heeds the body's condition even where the loop has no condition operand.
    """
    body, condition = loop.attrs["body"], loop.optional(1)
    if condition is not None and condition.items != (1,):
        return False
    return body.outputs[0] is body.inputs[1] or body.outputs[0].items == (1,)
