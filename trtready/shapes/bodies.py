"""What the inputs of a Loop's or Scan's body look like on every pass."""

from typing import NamedTuple

from trtready.graph import Container, Graph, Node, Value, dims, dtypes
from trtready.shapes.operators.control import Loose, common, either
from trtready.shapes.registry import axis_of
from trtready.shapes.solver import ShapeError, Solver


class Slot(NamedTuple):
    """A body's input. None stands for a size that changes from pass to pass."""

    dtype: int
    shape: Loose
    container: Container | None = None

    def value(self, solver: Solver, name: str = "") -> Value:
        """Call this inside the body, so that fresh sizes belong to it."""
        shape = None if self.shape is None else tuple(solver.fresh("data") if d is None else d for d in self.shape)
        value = Value(name, self.dtype, shape)
        value.container, value.depth = self.container, solver.depth
        if self.dtype == dtypes.INT64 and shape in ((), (1,)):
            value.items = (solver.fresh("data", -dims.INFINITY),)
        return value


def slot_of(value: Value) -> Slot:
    return Slot(value.dtype, value.shape, value.container)


def first_slots(node: Node) -> list[Slot]:
    """What the first pass sees."""
    body: Graph = node.attrs["body"]
    inputs = list(node)
    if node.op == "Loop":
        carried = [slot_of(node[index]) for index in range(2, len(node.inputs))]
        given = node.optional(1)
        slots = [Slot(dtypes.INT64, ()), Slot(dtypes.BOOL, given.shape if given else ()), *carried]
    elif node.op == "Scan":
        states = len(inputs) - node.attrs["num_scan_inputs"]
        slots = list(map(slot_of, inputs[:states]))
        axes = node.attrs.get("scan_input_axes") or [0] * (len(inputs) - states)
        for value, axis in zip(inputs[states:], axes, strict=True):
            shape = value.shape and tuple(d for i, d in enumerate(value.dims) if i != axis_of(axis, value.rank))
            slots.append(Slot(value.dtype, shape))
    else:
        slots = [Slot(v.dtype, v.container.element if v.container else v.shape) for v in inputs]
    if len(slots) != len(body.inputs):
        raise ShapeError(f"gives {len(slots)} values to a body that takes {len(body.inputs)}")
    return slots


def widen(node: Node, slots: list[Slot], body: Graph) -> list[Slot]:
    """Keep of each carried slot what the next pass sees too. The slots hold for good once nothing changes."""
    if node.op == "Loop":
        start, results = 2, body.outputs[1 : len(slots) - 1]
    else:
        start, results = 0, body.outputs[: len(slots) - node.attrs.get("num_scan_inputs", len(slots))]
    wider = list(slots)
    for index, result in enumerate(results, start):
        slot = slots[index]
        if slot.container:
            merged = either(slot.container, result.container or Container("optional", result.shape, 1))
            element = merged.element and tuple(_if_outer(dim, body) for dim in merged.element)
            wider[index] = slot._replace(container=merged._replace(element=element))
        elif (shape := common([slot.shape, result.shape])) != common([slot.shape]):
            wider[index] = slot._replace(shape=shape)
    return wider


def _if_outer(dim: "dims.Dim | None", body: Graph) -> "dims.Dim | None":
    inner = body.inputs[0].depth
    return None if dim is None or any(symbol.depth >= inner for symbol in dims.symbols_of(dim)) else dim
