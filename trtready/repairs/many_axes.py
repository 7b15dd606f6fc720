"""Tensors of more than 8 axes, held in fewer."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from trtready.graph import Node, Value, dims, dtypes
from trtready.graph.dims import Dim
from trtready.graph.operators import READS_ONLY_SHAPES, names
from trtready.repairs.shared import fixed, known, reshaped
from trtready.repairs.shared.measuring import Ruler
from trtready.repairs.shared.safety import ELEMENTWISE
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, rule
from trtready.target import operators
from trtready.target.boundary import MOST_RANK

_REGROUPING = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_BROADCASTING = ELEMENTWISE | names("Acos Acosh Asin Asinh Atanh Celu Cosh PRelu Shrink Sinh ThresholdedRelu")
_DEFAULT_AXES = {
    **dict.fromkeys(names("ArgMax ArgMin Concat Gather Split"), 0),
    **dict.fromkeys(names("Hardmax LogSoftmax LpNormalization Softmax TopK"), -1),
}


@rule(operators.unusable_rank, kind="exact")
def many_axes(node: Node, op: Ops) -> list[Value] | None:
    """A tensor has more than 8 axes. Each operator gets a view in which the axes that it treats alike are merged.

    That covers arithmetic, MatMul, reductions, operators along one axis, and those that move elements about. An
    input, an output or a loop's state cannot have so many axes.
    """
    if node.subgraphs or any(value.shape is None for value in (*node, *node.outputs)):
        return None
    if node.op in _REGROUPING and node[0].rank <= MOST_RANK and node.output.rank > MOST_RANK:
        return None  # Its readers look through it, and then it is unread.
    views = _Views(op, node)
    if node.op in READS_ONLY_SHAPES:
        items = node.output.items
        return None if items is None else [op.Reshape(views.ruler.shape(items), list(node.output.dims))]
    results = _on_views(node, views)
    return results and [views.of(new, old.dims) for new, old in zip(results, node.outputs, strict=True)]


class _Views:
    """Gives the operands of one node other shapes, without reading a tensor that has too many axes."""

    def __init__(self, op: Ops, node: Node) -> None:
        self.op = op
        self._sources: dict[Value, Value] = {}
        measured = []
        for value in node:
            source = value
            while source.rank > MOST_RANK and source.tensor is None:
                maker = source.made_by(*_REGROUPING)
                if maker is None:
                    raise Decline("an operand has too many axes, and they cannot be merged where it is made")
                source, *targets = maker
                measured += targets
            self._sources[value] = source
        self.ruler = Ruler(op, [*self._sources.values(), *measured])

    def of(self, x: Value, shape: Sequence[Dim]) -> Value:
        source = self._sources.get(x, x)
        self.ruler.read(source, source)
        view = reshaped(self.op, source, self.ruler.shape(shape))
        return self.op.force(view) if source.tensor else view

    def around(self, x: Value, shape: Sequence[Dim], axis: int) -> Value:
        """Return three axes: all before this one, itself, and all after it."""
        axis %= len(shape)
        return self.of(x, [dims.product(shape[:axis]), shape[axis], dims.product(shape[axis + 1 :])])

    def axis_by_axis(self, x: Value, shape: Sequence[Dim], steps: dict[int, Callable[[Value], Value]]) -> Value:
        """Apply each step to the view around its axis."""
        shape = list(shape)
        for axis, step in steps.items():
            x = step(self.around(x, shape, axis))
            shape[axis] = x.dims[1]
        return x

    def expanded(self, x: Value, full: Sequence[Dim]) -> Value:
        """Return the elements of `x` broadcast to a shape."""

        def widen(dim: Dim, view: Value) -> Value:
            return self.op.Expand(view, self.ruler.shape([1, dim, 1]))

        own = _aligned(x, len(full))
        return self.axis_by_axis(x, own, {a: partial(widen, dim) for a, dim in enumerate(full) if own[a] != dim})


def _on_views(node: Node, views: _Views) -> list[Value] | None:
    """Return the elements of the node's outputs, in order but in any shape."""
    op, x = views.op, node[0]
    if node.op in _BROADCASTING or (node.op == "MatMul" and min(x.rank, node[1].rank) > 1):
        return _broadcasting(node, views)
    if node.op in _DEFAULT_AXES:
        axis, count = node.attrs.get("axis", _DEFAULT_AXES[node.op]), len(node.inputs) if node.op == "Concat" else 1
        rest = [views.of(node[1], [dims.product(node[1].dims)])] if node.op == "Gather" else node.inputs[count:]
        return op.redo(node, [*(views.around(value, value.dims, axis) for value in list(node)[:count]), *rest], axis=1)
    if node.op.startswith("Reduce"):
        return _reduction(node, views)
    match node.op:
        case "Flatten" | "Reshape" | "Squeeze" | "Unsqueeze":
            return [x]
        case "ConstantOfShape":
            return op.redo(node, [views.ruler.shape([dims.product(node.output.dims)])])
        case "CumSum":
            return op.redo(node, [views.around(x, x.dims, known(op, node[1], "axis").item()), 1])
        case "Expand":
            return [views.expanded(x, node.output.dims)]
        case "Transpose":
            return [_transposed(views, x, node.attrs.get("perm") or range(x.rank)[::-1])]
        case "Pad" | "Slice" | "Tile":
            return [views.axis_by_axis(x, x.dims, _steps(node, op))]
    return None


def _aligned(x: Value, rank: int) -> list[Dim]:
    return [1] * (rank - x.rank) + list(x.dims)


def _runs(shape: Sequence[Dim], key: Callable[[int], Hashable]) -> list[list[int]]:
    """Return the runs of neighbouring axes with one key. Axes of size 1 are left out."""
    return [list(run) for _, run in itertools.groupby((a for a, dim in enumerate(shape) if dim != 1), key)]


def _merged(shape: Sequence[Dim], runs: Sequence[Sequence[int]]) -> list[Dim]:
    return [dims.product(shape[axis] for axis in run) for run in runs]


def _broadcasting(node: Node, views: _Views) -> list[Value]:
    """Merge the axes along which the same operands are repeated. If too many remain, the operands are expanded."""
    rank = node.output.rank
    lead = rank - 2 * (node.op == "MatMul")
    full, shapes = node.output.dims[:lead], {value: _aligned(value, rank) for value in node}

    def key(axis: int) -> Hashable:
        sizes = [shape[axis] for shape in shapes.values()]
        return tuple(dim == 1 for dim in sizes) if set(sizes) <= {1, full[axis]} else axis

    def view(value: Value) -> Value:
        shape = shapes[value]
        if not value.rank:
            return value
        if len(runs) + rank - lead <= MOST_RANK:
            return views.of(value, _merged(shape, runs) + shape[lead:])
        return views.of(views.expanded(value, [*full, *shape[lead:]]), [dims.product(full), *shape[lead:]])

    runs = _runs(full, key)
    return views.op.redo(node, [value and view(value) for value in node.inputs])


def _reduction(node: Node, views: _Views) -> list[Value]:
    op, x, given = views.op, node[0], node.optional(1)
    axes = {axis % x.rank for axis in known(op, given, "axes").tolist()} if given else set()
    axes = axes or (set() if node.attrs.get("noop_with_empty_axes") else set(range(x.rank)))
    runs = _runs(x.dims, axes.__contains__)
    if len(runs) >= MOST_RANK:
        runs = [[axis for axis in range(x.rank) if axis not in axes], sorted(axes)]
        x = _transposed(views, x, runs[0] + runs[1])
    reduced = [place for place, run in enumerate(runs) if axes.issuperset(run)]
    # A last axis of size 1 is always reduced, since no axes at all would mean every axis.
    view = views.of(x, [*_merged(node[0].dims, runs), 1])
    return op.redo(node, [view, op.constant([*reduced, len(runs)])], noop_with_empty_axes=None)


def _transposed(views: _Views, x: Value, perm: Sequence[int]) -> Value:
    """Merge the axes that stay neighbours. While too many remain, the one that is to come first moves on its own."""
    shape, wanted = x.dims, [axis for axis in perm if x.dims[axis] != 1]
    order = sorted(wanted)
    while True:
        shift = {axis: wanted.index(axis) - place for place, axis in enumerate(order)}
        runs = [list(run) for _, run in itertools.groupby(order, shift.get)] or [[]]
        if len(runs) <= MOST_RANK:
            places = sorted(range(len(runs)), key=lambda place: list(map(wanted.index, runs[place])))
            return views.op.Transpose(views.of(x, _merged(shape, runs)), perm=places)
        place = next(place for place, axis in enumerate(order) if axis != wanted[place])
        now = order.index(wanted[place])
        blocks = (order[:place], order[place:now], [order[now]], order[now + 1 :])
        x = views.op.Transpose(views.of(x, _merged(shape, blocks)), perm=[0, 2, 1, 3])
        order.insert(place, order.pop(now))


def _steps(node: Node, op: Ops) -> dict[int, Callable[[Value], Value]]:
    """Return what a Pad, a Slice or a Tile does along each axis, as a function of the view around it."""
    count = fixed(node[1], 0, "number of axes") // (2 if node.op == "Pad" else 1)
    axes = known(op, node[3], "axes").tolist() if node.optional(3) else range(count)

    def step(place: int, view: Value) -> Value:
        def entry(index: int, *places: int) -> Value | None:
            value = node.optional(index)
            return value and op.cast(op.Gather(value, list(places)), dtypes.INT64)

        if node.op == "Slice":
            return op.Slice(view, entry(1, place), entry(2, place), [1], entry(4, place))
        if node.op == "Tile":
            return op.Tile(view, [1, entry(1, place), 1])
        return op.redo(node, [view, entry(1, place, place + count), node.optional(2), [1]])[0]

    idle, numbers = {"Pad": {0}, "Tile": {1}}.get(node.op), node[1].items
    return {
        axis: partial(step, place)
        for place, axis in enumerate(axes)
        if numbers is None or set(numbers[place::count]) != idle
    }
