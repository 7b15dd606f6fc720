"""A Loop whose shapes change, as one whose shapes do not."""

from dataclasses import dataclass, field

from trtready.graph import Graph, Node, Value, dims, dtypes
from trtready.graph.control import runs_to_the_end, scan_outputs, states, trip_count
from trtready.graph.dims import Dim
from trtready.graph.walk import reads
from trtready.repairs.control.looping import is_nominal, is_true
from trtready.repairs.control.padding import Padding
from trtready.repairs.shared import moved, part, reshaped, size
from trtready.repairs.shared.measuring import Ruler, unbounded_symbols, upper_bound
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline
from trtready.shapes.operators.control import most_passes


@dataclass
class _State:
    """One loop-carried value whose shape may change.

    `appends` is the Concat that alone reads it, if there is one. Otherwise `axes` are those that need a buffer.
    """

    initial: Value
    before: Value
    after: Value
    appends: Node | None = None
    axes: list[int] = field(default_factory=list)


class FixedLoop:
    """Rewrites a Loop so that state that grows lives in a buffer with a length, or becomes a stacked output."""

    def __init__(self, op: Ops, loop: Node) -> None:
        self.op, self.loop = op, loop
        self.body: Graph = loop.attrs["body"]
        self.outside = Ruler(op, reads(loop))
        self.padding = Padding(op, self.body, op.solver.depth, self.outside)
        self._bound_by_tables()
        self.states = [self._classify(*state) for state in states(loop)]
        self.carried = [state for state in self.states if not state.appends]
        self.appended = [(state, state.appends) for state in self.states if state.appends]

    def needs_a_bound(self) -> bool:
        """Whether a buffer's size follows from a trip count, and there is none, or only one that stands for none."""
        grows = any(self._growth(state, axis) != 0 for state in self.carried for axis in state.axes)
        return grows and (most_passes(self.loop) is None or is_nominal(trip_count(self.loop)))

    def build(self) -> list[Value]:
        op, start, lengths = self.op, [], []
        for state in self.carried:
            padded = state.initial
            for axis in state.axes:
                capacity = self.padding.capacities[dims.resolve(state.before.dims[axis])] = self._capacity(state, axis)
                room = [size(op, padded, other) for other in range(padded.rank)]
                lengths.append(room[axis])
                room[axis] = self.outside(capacity - state.initial.dims[axis])
                padded = op.Concat(padded, op.full(op.pack(*room), 0, padded.dtype), axis=axis)
            start.append(padded)
        found = op.loop(trip_count(self.loop), is_true(op, self.loop.optional(1)), [*start, *lengths], self._step)
        return self._results(found, len(lengths))

    def _bound_by_tables(self) -> None:
        """A size that each pass looks up in an outer tensor is at most that tensor's greatest element."""
        op, values = self.op, [value for node in self.body.nodes for value in node.outputs]
        needy = unbounded_symbols(values, self.padding.capacities)
        for value in values:
            for index, item in enumerate(map(dims.resolve, value.items or ())):
                symbol = dims.as_symbol(item)
                if (
                    symbol is None
                    or symbol not in needy
                    or not self.padding.is_loose(symbol)
                    or item in self.padding.capacities
                ):
                    continue
                if (table := _table_of(value, index)) is not None and table.depth <= op.solver.depth:
                    most = op.ReduceMax(op.Concat([1], op.Reshape(table, [-1]), axis=0), keepdims=0)
                    room = op.arange(op.cast(most, dtypes.INT64))
                    self.outside.learn(room.dims[0], size(op, room, 0))
                    self.padding.capacities[item] = room.dims[0]

    def _classify(self, initial: Value, before: Value, after: Value) -> _State:
        axes = [axis for axis in self.padding.loose_axes(before) if before.dims[axis] != initial.dims[axis]]
        join = after.made_by("Concat")
        if join is None or join[0] is not before or before.consumers() != [join] or before in join.inputs[1:]:
            return _State(initial, before, after, None, axes)
        steady = not any(join.attrs["axis"] % after.rank in self.padding.loose_axes(v) for v in list(join)[1:])
        alone = after.consumers() == [self.body.exit] and self.body.outputs.count(after) == 1
        return _State(initial, before, after, join) if steady and alone else _State(initial, before, after, None, axes)

    def _growth(self, state: _State, axis: int) -> Dim:
        """Return the most that one pass adds to a state that has no other bound, or else 0."""
        old, new = (dims.resolve(value.dims[axis]) for value in (state.before, state.after))
        if self._plateau(state, axis) is not None:
            return 0
        own, padding = dims.as_symbol(old), self.padding
        most = upper_bound(new, lambda symbol: symbol is not own and padding.is_loose(symbol), padding.capacities)
        if (step := upper_bound(new - old, padding.is_loose, self._windows(old))) is not None:
            most = old + step
        if most is None or self.op.solver.is_local(most - old):
            raise Decline("its state grows by an amount that nothing bounds")
        return dims.maximum(most - old, 0)

    def _plateau(self, state: _State, axis: int) -> Dim | None:
        """Return a size that the state never passes after the first pass, however many follow, if there is one."""
        old, new = (dims.resolve(value.dims[axis]) for value in (state.before, state.after))
        most = 0 if dims.at_least(old, new) else upper_bound(new, self.padding.is_loose, self._windows(old))
        return None if most is None or self.op.solver.is_local(most) else most

    def _windows(self, old: Dim) -> dict[Dim, Dim]:
        """Return the known capacities, without that of the state's own size."""
        return {dim: most for dim, most in self.padding.capacities.items() if dim != old}

    def _capacity(self, state: _State, axis: int) -> Dim:
        first, plateau = state.initial.dims[axis], self._plateau(state, axis)
        if plateau is not None:
            return dims.maximum(first, plateau)
        return first + self._growth(state, axis) * (most_passes(self.loop) or 0)

    def _step(self, index: Value, _: Value, *now: Value) -> list[Value]:
        op, padding, body = self.op, self.padding, self.body
        padding.bind(body.inputs[0], op.Reshape(index, list(body.inputs[0].dims)))
        padding.bind(body.inputs[1], op.Reshape(op.constant(True), list(body.inputs[1].dims)))
        lengths = iter(now[len(self.carried) :])
        for state, value in zip(self.carried, now, strict=False):
            for axis in state.axes:
                padding.inside.learn(state.before.dims[axis], next(lengths))
            padding.store(state.before, value)
        joins = [join for _, join in self.appended]
        padding.run([node for node in body.nodes if node not in joins])
        if any(value in padding.views for value in scan_outputs(self.loop)):
            raise Decline("it stacks results whose sizes are not known to be equal")
        return [
            op.scalar(padding.take(body.outputs[0])),
            *(padding.take(s.after, {a: padding.every(s.before.dims[a]) for a in s.axes}) for s in self.carried),
            *(padding.length(state.after.dims[axis]) for state in self.carried for axis in state.axes),
            *(self._piece(state, join) for state, join in self.appended),
            *map(padding.take, scan_outputs(self.loop)),
        ]

    def _piece(self, state: _State, join: Node) -> Value:
        """Return what a pass appends. Concat demands that it be as large as the first state along the other axes."""
        shape, axis = state.initial.dims, join.attrs["axis"] % state.initial.rank
        pieces = [
            self.padding.take(
                value, {a: self.padding.every(dim) for a, dim in enumerate(shape) if a != axis and dim != value.dims[a]}
            )
            for value in list(join)[1:]
        ]
        return self.op.Concat(*pieces, axis=axis)

    def _results(self, found: list[Value], lengths: int) -> list[Value]:
        """Return the old Loop's outputs from the new one's, which are buffers, then their lengths, then stacks."""
        op, count = self.op, len(self.carried)
        buffers, ends, stacks = iter(found[:count]), iter(found[count:][:lengths]), iter(found[count + lengths :])
        results = []
        for state in self.states:
            if state.appends:
                results.append(self._joined(state, state.appends, next(stacks)))
                continue
            value = next(buffers)
            for axis in state.axes:
                end, growth = next(ends), dims.resolve(state.after.dims[axis] - state.before.dims[axis])
                if not runs_to_the_end(self.loop) or growth != self._growth(state, axis) or growth == 0:
                    value = part(op, value, axis, 0, end)
            results.append(value)
        return [*results, *stacks]

    def _joined(self, state: _State, join: Node, stack: Value) -> Value:
        op, initial = self.op, state.initial
        axis = join.attrs["axis"] % initial.rank
        sizes = [size(op, initial, other) for other in range(initial.rank)]
        sizes[axis] = op.Mul(size(op, stack, 0), self.outside(sum(value.dims[axis] for value in list(join)[1:])))
        return op.Concat(initial, reshaped(op, moved(op, stack, 0, axis), *sizes), axis=axis)


def _table_of(value: Value, index: int) -> Value | None:
    """Return the tensor from which a Gather took this element of a short vector."""
    while node := value.made_by("Cast", "Concat", "Reshape", "Squeeze", "Unsqueeze"):
        if node.op != "Concat":
            value = node[0]
        elif value.rank == 1 and value.sizes:
            value, index = [(piece, at) for piece in node for at in range(sum(piece.sizes or ()))][index]
        else:
            return None
    gather = value.made_by("Gather")
    return gather[0] if gather and gather[0].dtype != dtypes.BOOL else None
