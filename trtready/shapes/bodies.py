"""What the inputs of a Loop's or Scan's body look like on every pass."""

from typing import NamedTuple

from trtready.graph import Container, Graph, Node, Value, dims, dtypes
from trtready.shapes.operators.control import Loose, common, either, most_passes, surely_positive
from trtready.shapes.registry import axis_of, check_count
from trtready.shapes.solver import ShapeError, Solver


class Slot(NamedTuple):
    """What holds for one input of a body on every pass."""

    dtype: int
    shape: Loose
    """None stands for a size that changes from pass to pass."""
    container: Container | None = None
    counts_to: "dims.Dim | float | None" = None
    """For the pass's index, a number that it never exceeds."""
    filled: frozenset[int] = frozenset()
    """The axes that are empty on no pass."""

    def value(self, solver: Solver, name: str = "") -> Value:
        """Return a new input like this. Call it inside the body, so that fresh sizes belong to it."""
        sizes = (
            solver.fresh("data", int(axis in self.filled)) if dim is None else dim
            for axis, dim in enumerate(self.shape or ())
        )
        shape = None if self.shape is None else tuple(sizes)
        value = Value(name, self.dtype, shape)
        value.container, value.depth = self.container, solver.depth
        if self.counts_to is not None:
            value.items = (solver.fresh("data", 0, self.counts_to),)
        elif self.dtype == dtypes.INT64 and shape in ((), (1,)):
            value.items = (solver.fresh("data", -dims.INFINITY),)
        return value


def slot_of(value: Value) -> Slot:
    return Slot(value.dtype, value.shape, value.container)


def first_slots(node: Node, solver: Solver) -> list[Slot]:
    """Return what the first pass sees. Raise `ShapeError` if the body does not fit the node."""
    body: Graph | None = node.attrs.get("body")
    inputs = list(node)
    if node.op == "Loop":
        most, given = most_passes(node), node.optional(1)
        last = dims.INFINITY if most is None else max(most - 1, 1) if isinstance(most, int) else _last_index(most)
        index = Slot(dtypes.INT64, (body.inputs[0].shape if body and body.inputs else None) or (), counts_to=last)
        slots = [index, Slot(dtypes.BOOL, given.shape if given else ())]
        for value in map(node.__getitem__, range(2, len(node.inputs))):
            filled = frozenset(axis for axis, dim in enumerate(value.shape or ()) if surely_positive(dim, solver))
            slots.append(slot_of(value)._replace(filled=filled))
    elif node.op == "Scan":
        states = len(inputs) - node.attrs["num_scan_inputs"]
        if states < 0:
            raise ShapeError(f"scans {node.attrs['num_scan_inputs']} inputs, and has {len(inputs)}")
        slots = list(map(slot_of, inputs[:states]))
        axes = node.attrs.get("scan_input_axes") or [0] * (len(inputs) - states)
        check_count(axes, len(inputs) - states, "axes", "scanned inputs")
        for value, axis in zip(inputs[states:], axes, strict=True):
            shape = value.shape and tuple(d for i, d in enumerate(value.dims) if i != axis_of(axis, value.rank))
            slots.append(Slot(value.dtype, shape))
    else:
        slots = [Slot(v.dtype, v.container.element if v.container else v.shape) for v in inputs]
    if body and len(slots) != len(body.inputs):
        raise ShapeError(f"gives {len(slots)} values to a body that takes {len(body.inputs)}")
    carried = {"Loop": len(slots) - 1, "Scan": len(slots) - node.attrs.get("num_scan_inputs", 0)}.get(node.op, 0)
    if body and len(body.outputs) < carried:
        raise ShapeError(f"carries {carried} values, and has a body that gives {len(body.outputs)}")
    return slots


def _last_index(passes: dims.Expr) -> dims.Dim:
    """Inside the body there is at least one pass, so `max(0, n)` is `n`."""
    atom = passes.atom
    return (atom.args[1] if atom and atom.kind == "max" and len(atom.args) == 2 and atom.args[0] == 0 else passes) - 1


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
        elif shape is not None:
            empty = {axis for axis, dim in enumerate(shape) if dim is None and not dims.at_least(result.dims[axis], 1)}
            wider[index] = slot._replace(filled=slot.filled - empty)
    return wider


def _if_outer(dim: "dims.Dim | None", body: Graph) -> "dims.Dim | None":
    inner = body.inputs[0].depth
    return None if dim is None or any(symbol.depth >= inner for symbol in dims.symbols_of(dim)) else dim
