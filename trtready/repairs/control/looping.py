"""Making a Loop again with changes, and counting its passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trtready.graph import Graph, Node, Value, dims, dtypes
from trtready.graph.control import states
from trtready.graph.dims import Dim, Symbol
from trtready.graph.walk import downstream
from trtready.rewrite.ops import Ops
from trtready.shapes.registry import items_of

_MOST_PASSES = 1 << 16


def is_true(op: Ops, value: Value | None) -> Value:
    """Return a Loop's condition as a scalar. One that is left out is true."""
    return op.constant(True) if value is None else op.scalar(value)


def is_nominal(trips: Value | None) -> bool:
    """Whether a trip count is so large that no tensor should be sized by it."""
    return trips is not None and (trips.ints or [0])[0] > _MOST_PASSES


def one_pass(op: Ops, body: Graph, index: Value, state: Sequence[Value]) -> list[Value]:
    """Inline one pass of a body. Return the condition as a scalar, the next state, and the scan outputs."""
    index = op.Unsqueeze(index, [0]) if body.inputs[0].rank else index
    going = op.Reshape(op.constant(True), list(body.inputs[1].shape or ()))
    results = op.inline(body, [index, going, *state])
    return [op.scalar(results[0]), *results[1:]]


def new_loop(
    op: Ops,
    trips: Value | None,
    condition: Value | None,
    state: Sequence[Value],
    body: Callable[..., Sequence[Value]],
) -> list[Value]:
    """Make a Loop. `body(index, *state)` returns the condition, the next state, and the scan outputs."""
    return op.changing_loop(trips, is_true(op, condition), state, lambda index, _, *now: body(index, *now))


def step_of(before: Value, after: Value) -> int | None:
    """Return what each pass adds to a counter."""
    node = after.made_by("Add", "Sub")
    if node is None or before.dtype not in (dtypes.INT32, dtypes.INT64) or before.shape not in ((), (1,)):
        return None
    for counter, step in ((node[0], node[1]), (node[1], node[0]))[: 2 if node.op == "Add" else 1]:
        if counter is before and step.ints and after.shape == before.shape:
            return step.ints[0] * (1 if node.op == "Add" else -1)
    return None


@dataclass
class Limits:
    """What a Loop's condition says about the count of passes.

    It goes on after the pass `i` only while `offset + slope * i > 0`, for each pair in `gaps`.
    `rest` holds the other parts of the condition. `first` holds the gaps that the first condition demands,
    and `unsure` says that it demands something else too.
    """

    gaps: list[tuple[Dim, int]]
    rest: list[Value]
    first: list[Dim]
    unsure: bool


def read_limits(op: Ops, loop: Node) -> Limits:
    body: Graph = loop.attrs["body"]
    varying = downstream(body, body.inputs)
    index = op.model.space.symbol("data", depth=op.solver.depth + 1)
    (symbol,) = index.symbols
    counters: dict[Value, Dim] = {body.inputs[0]: index}
    growing: dict[Symbol, Dim] = dict.fromkeys(dims.symbols_of((body.inputs[0].items or (0,))[0]), index)
    for initial, before, after in states(loop):
        if (step := step_of(before, after)) and (start := items_of(initial, op.solver)):
            counters[before] = start[0] + index * step
        for first, old, new in zip(initial.shape or (), before.shape or (), after.shape or (), strict=False):
            if (own := dims.as_symbol(old)) and old != first and isinstance(growth := new - old, int):
                growing[own] = first + index * growth

    def number(value: Value) -> Dim | None:
        node = value.node
        if value in counters or value.dtype not in (dtypes.INT32, dtypes.INT64) or value.sizes not in ((), (1,)):
            return counters.get(value)
        if node and value in varying and node.op in ("Add", "Sub"):
            a, b = number(node[0]), number(node[1])
            return None if a is None or b is None else a + b if node.op == "Add" else a - b
        if node and value in varying and node.op in ("Cast", "Reshape", "Squeeze", "Unsqueeze"):
            return number(node[0])
        items = items_of(value, op.solver)
        return dims.substitute(dims.resolve(items[0]), growing) if items else None

    def gap(test: Value) -> tuple[Dim, int] | None:
        node = test.made_by("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
        a, b = map(number, node) if node else (None, None)
        if node is None or a is None or b is None:
            return None
        found = (b - a if node.op.startswith("Less") else a - b) + node.op.endswith("Equal")
        slope, offset = (isinstance(found, dims.Expr) and dims.linear_in(found, symbol)) or (0, found)
        return None if op.solver.is_local(offset) else (offset, slope)

    limits = Limits([], [], [], False)
    for test, whole in _conjuncts(body.outputs[0]):
        found = gap(test)
        if found is not None and found[1] < 0:
            limits.gaps.append(found)
        if whole and (found is None or found[1] >= 0) and test is not body.inputs[1]:
            limits.rest.append(test)
    for test, whole in _conjuncts(loop[1]) if loop.optional(1) else ():
        found = gap(test)
        if found is not None and any(offset - slope == found[0] for offset, slope in limits.gaps):
            limits.first.append(found[0])
        elif whole:
            limits.unsure = True
    return limits


def _conjuncts(condition: Value, whole: bool = True) -> list[tuple[Value, bool]]:
    """Return the tests that hold whenever the condition does.

    Those flagged true are together the whole condition. The others only follow from it.
    """
    node = condition.node
    if condition.items == (1,):
        return []
    if node and (node.op == "And" or (node.op in ("Squeeze", "Unsqueeze", "Reshape") and node[0].dtype == dtypes.BOOL)):
        return [test for value in list(node)[: 2 if node.op == "And" else 1] for test in _conjuncts(value, whole)]
    if node and node.op == "If" and node.attrs["else_branch"].outputs[node.outputs.index(condition)].items == (0,):
        return [(condition, whole), *_conjuncts(node[0], False)]
    return [(condition, whole)]
