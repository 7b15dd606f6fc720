"""Loop and Scan. Each rule makes a loop that is nearer to what TensorRT builds, and the next goes on from there."""

from collections.abc import Sequence
from functools import reduce

from trtready.graph import Graph, Node, Value, dims, is_random
from trtready.graph.clone import copy_node
from trtready.graph.control import ENDLESS, runs_to_the_end, scan_outputs, states, trip_count
from trtready.graph.walk import reads, upstream
from trtready.repairs.control.fixed_loop import FixedLoop
from trtready.repairs.control.looping import is_nominal, is_true, new_loop, one_pass, read_limits, step_of
from trtready.repairs.shared import moved, part, reshaped, size
from trtready.repairs.shared.measuring import Ruler
from trtready.repairs.sizes import unbounded_size
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, rule
from trtready.shapes.operators.control import most_passes, surely_starts
from trtready.target import control

_FEW_PASSES = 6
_MOST_UNROLLED = 50_000


@rule(control.changing_shapes, control.early_exit, kind="exact")
def counted_while(node: Node, op: Ops) -> list[Value] | None:
    """A while Loop counts up to a limit, or grows a tensor to one. It gets a trip count, which sizes can follow."""
    if op.rule in node.rules:
        return None
    body: Graph = node.attrs["body"]
    limits, ruler = read_limits(op, node), Ruler(op, reads(node))
    steps = [step_of(before, after) if before.consumers() else None for _, before, after in states(node)]
    if not limits.gaps and not (any(steps) and control.changing_shapes.test(node)):
        return None
    counts = [
        ruler(dims.maximum(dims.ceil_divide(offset, -slope) + 1, int(offset - slope not in limits.first)))
        for offset, slope in limits.gaps
    ]
    counts += [op.scalar(trips)] if (trips := trip_count(node)) else []
    initial = [first for first, _, _ in states(node)]

    def step(index: Value, *now: Value) -> list[Value]:
        state = [
            op.Add(first, op.cast(op.Mul(index, by), first.dtype)) if by else value
            for first, by, value in zip(initial, steps, now, strict=True)
        ]
        probe = Graph(body.inputs, body.nodes, [op.constant(True), *limits.rest, *body.outputs[1:]])
        _, *results = one_pass(op, probe, index, state)
        probe.exit.alive = False
        tests = map(op.scalar, results[: len(limits.rest)])
        return [reduce(op.And, tests, op.constant(True)), *results[len(limits.rest) :]]

    return new_loop(op, reduce(op.Min, counts) if counts else None, node[1] if limits.unsure else None, initial, step)


@rule(control.changing_shapes, control.container_in_loop, kind="exact")
def first_pass_differs(node: Node, op: Ops) -> list[Value] | None:
    """A Loop's state takes its lasting shape, or its first value, only in the first pass. That pass is written out."""
    if op.rule in node.rules or not surely_starts(node, op.solver) or not any(_settles(*s) for s in states(node)):
        return None
    body, count = node.attrs["body"], len(states(node))
    going, *first = one_pass(op, body, op.constant(0), [initial for initial, _, _ in states(node)])
    trips = op.Sub(op.scalar(given), 1) if (given := trip_count(node)) else None
    rest = new_loop(op, trips, going, first[:count], lambda index, *now: one_pass(op, body, op.Add(index, 1), now))
    return rest[:count] + [
        op.Concat(op.Unsqueeze(row, [0]), reshaped(op, rows, size(op, rows, 0), op.Shape(row)), axis=0)
        for row, rows in zip(first[count:], rest[count:], strict=True)
    ]


def _settles(initial: Value, before: Value, after: Value) -> bool:
    """Whether the first pass gives a state a shape, or an optional a value, that later passes may keep."""
    if initial.container:
        return initial.container.kind.startswith("optional") and initial.container.length == 0
    if before.shape is None or after.shape is None:
        return initial.shape is not None
    for old, new in zip(before.dims, after.dims, strict=True):
        atom = new.atom if isinstance(new, dims.Expr) else None
        if old != new and (not dims.from_data(new) or (atom is not None and atom.kind == "broadcast")):
            return True
    return False


@rule(control.changing_shapes, kind="rounding")
def changing_shapes(node: Node, op: Ops) -> list[Value] | None:
    """A shape in a Loop changes from pass to pass. The Loop works on tensors of their greatest size instead.

    State that is only appended to becomes a stacked output. Other growing state gets a buffer and a length, and what
    lies past a length is masked. A window that moves becomes a Gather, and so does a piece that is resized and pasted
    onto a canvas. A loop that nothing bounds makes at most `--size-limit` passes.
    """
    passes = most_passes(node)
    if isinstance(passes, int) and passes <= _FEW_PASSES and runs_to_the_end(node):
        return None
    loop = FixedLoop(op, node)
    limit, rules = op.settings.size_limit, [rule.name for rule in op.settings.rules]
    if not loop.needs_a_bound() or (isinstance(passes, int) and passes <= (limit or 0)):
        return loop.build()
    if limit is None or op.solver.depth or unbounded_size.__name__ not in rules:
        raise Decline("its state grows, and nothing bounds the count of passes", "Give a bound with --size-limit N.")

    def step(index: Value, *now: Value) -> list[Value]:
        going, *results = one_pass(op, node.attrs["body"], index, now[1:])
        return [going, going, *results]

    start = [is_true(op, node.optional(1)), *(initial for initial, _, _ in states(node))]
    unfinished, *results = new_loop(op, op.constant(limit), start[0], start, step)
    op.excesses.set_inputs([*op.excesses, unfinished])
    return results


@rule(control.early_exit, kind="exact", waives=True)
def early_exit_stack(node: Node, op: Ops) -> list[Value]:
    """A Loop stacks results and may stop early, but TensorRT gives the stack its full length. It is cut to the count.

    TensorRT needs a trip count for a stack. Where there is none, the part of the loop that decides when to stop runs
    once beforehand, to count the passes.
    """
    body, initial = node.attrs["body"], [first for first, _, _ in states(node)]
    trips = trip_count(node)
    trips = _count_passes(node, op) if trips is None or is_nominal(trips) else trips

    def step(index: Value, done: Value, *now: Value) -> list[Value]:
        going, *results = one_pass(op, body, index, now)
        return [going, op.Add(done, 1), *results]

    done, *results = new_loop(op, op.Max(trips, 0), node.optional(1), [op.constant(0), *initial], step)
    return results[: len(initial)] + [part(op, stack, 0, 0, done) for stack in results[len(initial) :]]


def _count_passes(node: Node, op: Ops) -> Value:
    """Return the number of passes, from a loop that computes only what the condition depends on."""
    body = node.attrs["body"]
    kept: list[tuple[Value, Value, Value]] = []
    while True:
        results = [body.outputs[0], *(after for _, _, after in kept)]
        needed = upstream(results, within=body)
        read = {*results, *(value for inner in needed for value in reads(inner))}
        more = [state for state in states(node) if state[1] in read]
        if more == kept:
            break
        kept = more
    nodes = [inner for inner in body.nodes if inner in needed]
    if any(is_random(inner) for inner in Graph((), nodes).walk()):
        raise Decline("it has no trip count, and stops at random", "Give the loop a trip count in the export.")

    def step(_: Value, done: Value, *now: Value) -> list[Value]:
        known = dict(zip((before for _, before, _ in kept), now, strict=True))
        known |= {body.inputs[0]: op.Reshape(done, list(body.inputs[0].dims)), body.inputs[1]: op.constant(True)}
        for inner in nodes:
            known.update(zip(inner.outputs, op.emit(copy_node(inner, known)), strict=True))
        going, *results = (known.get(value, value) for value in (body.outputs[0], *(state[2] for state in kept)))
        return [op.scalar(going), op.Add(done, 1), *results]

    start = [op.constant(0), *(first for first, _, _ in kept)]
    return new_loop(op, trip_count(node), node.optional(1), start, step)[0]


@rule(control.changing_shapes, control.container_in_loop, kind="exact", last=True)
def unrolled_loop(node: Node, op: Ops) -> list[Value] | None:
    """A Loop that TensorRT cannot build makes a known count of passes. They are written out, up to 50,000 nodes."""
    body, trips = node.attrs["body"], trip_count(node)
    if trips is not None and trips.ints is None:
        return None
    most = trips.ints[0] if trips and trips.ints else ENDLESS
    room = _MOST_UNROLLED // (sum(1 for _ in body.walk()) + 1)
    if most > room and runs_to_the_end(node):
        raise Decline(f"its {most} passes are too many to write out")
    going, state = is_true(op, node.optional(1)), [initial for initial, _, _ in states(node)]
    rows: list[Sequence[Value]] = []
    while len(rows) < most and going.items != (0,):
        if going.items != (1,) or len(rows) > room:
            return None
        going, *results = one_pass(op, body, op.constant(len(rows)), state)
        rows.append(results[len(state) :])
        state = results[: len(state)]
    if not rows and scan_outputs(node):
        return None
    return state + [
        op.Concat(*(op.Unsqueeze(row, [0]) for row in column), axis=0) for column in zip(*rows, strict=True)
    ]


@rule(control.omitted_operand, kind="exact", last=True)
def omitted_loop_operand(node: Node, op: Ops) -> list[Value]:
    """A Loop has no trip count or no condition, and TensorRT then gives its body no index or ignores its condition.

    The condition is written out, and the index is carried as state.
    """
    body, initial, trips = node.attrs["body"], [first for first, _, _ in states(node)], trip_count(node)
    if trips is not None:
        return new_loop(op, trips, node.optional(1), initial, lambda index, *now: one_pass(op, body, index, now))

    def step(_: Value, index: Value, *now: Value) -> list[Value]:
        going, *results = one_pass(op, body, index, now)
        return [going, op.Add(index, 1), *results]

    return new_loop(op, None, node.optional(1), [op.constant(0), *initial], step)[1:]


@rule(control.unusual_scan, kind="exact")
def unusual_scan(node: Node, op: Ops) -> list[Value]:
    """A Scan has no state, negative axes, or shapes that change, which TensorRT's Scan cannot. It becomes a Loop."""
    return _scan_as_loop(op, node, list(node), node.attrs.get("scan_input_directions"))


@rule("Scan", kind="exact", phase=Phase.MEND, misread=True)
def batched_scan(node: Node, op: Ops) -> list[Value] | None:
    """Opset 8's Scan works on a batch, which later opsets dropped. It becomes one Loop inside another."""
    if op.model.opsets[""] > 8:
        return None
    if node.optional(0) is not None:
        raise Decline("its rows have different lengths", "Export the model at opset 9 or later.")

    def row(index: Value) -> list[Value]:
        rows = [op.Gather(value, index) for value in node]
        return [op.constant(True), *_scan_as_loop(op, node, rows, node.attrs.get("directions"))]

    return new_loop(op, size(op, node[1], 0), None, [], row)


def _scan_as_loop(op: Ops, node: Node, inputs: list[Value], backwards: Sequence[int] | None) -> list[Value]:
    """Write a Scan over these inputs as a Loop. `backwards` flags the inputs that are scanned from their end."""
    scanned = node.attrs["num_scan_inputs"]
    state, sources = inputs[:-scanned], inputs[-scanned:]
    axes = node.attrs.get("scan_input_axes") or [0] * scanned
    count = size(op, sources[0], axes[0])

    def step(index: Value, *now: Value) -> list[Value]:
        rows = [
            op.Gather(source, op.Sub(op.Sub(count, 1), index) if back else index, axis=axis)
            for source, axis, back in zip(sources, axes, backwards or [0] * scanned, strict=True)
        ]
        return [op.constant(True), *op.inline(node.attrs["body"], [*now, *rows])]

    results = new_loop(op, count, None, state, step)
    stacks = results[len(state) :]
    for index, back in enumerate(node.attrs.get("scan_output_directions", ())):
        stacks[index] = op.Gather(stacks[index], op.Sub(op.Sub(count, 1), op.arange(count))) if back else stacks[index]
    for index, axis in enumerate(node.attrs.get("scan_output_axes", ())):
        stacks[index] = moved(op, stacks[index], 0, axis)
    return results[: len(state)] + stacks
