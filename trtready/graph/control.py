"""The parts of an If and of a Loop."""

from trtready.graph import Graph, Node, Value

ENDLESS = 2**31 - 1
"""TensorRT takes a trip count this large for none."""


def branches(node: Node) -> tuple[Graph, Graph]:
    return node.attrs["then_branch"], node.attrs["else_branch"]


def states(loop: Node) -> list[tuple[Value, Value, Value]]:
    """Return each loop-carried value: its initial value, the body's input for it, and the body's output for it."""
    body: Graph = loop.attrs["body"]
    initial = [loop[index] for index in range(2, len(loop.inputs))]
    return list(zip(initial, body.inputs[2:], body.outputs[1:], strict=False))


def scan_outputs(loop: Node) -> list[Value]:
    """Return the body's outputs that are stacked over all passes."""
    body: Graph = loop.attrs["body"]
    return body.outputs[len(body.inputs) - 1 :]


def trip_count(loop: Node) -> Value | None:
    """Return the trip count, or None if it is absent or so large that it stands for no limit."""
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
