"""Operators that only move positions about. Each gives a view for every output, or None if it cannot."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING

from trtready.graph import Node, Value, dtypes
from trtready.graph.control import branches
from trtready.repairs.control.padded_operators import front_indices, refuse
from trtready.repairs.shared import clamped, known, size, trailing
from trtready.repairs.shared.safety import cannot_fail
from trtready.rewrite.ops import Ops

if TYPE_CHECKING:
    from trtready.repairs.control.padding import Padding

Positions = dict[int, Value]
View = Callable[[Positions], Value]


def _at(pad: "Padding", node: Node, positions: Positions, axis: int, output: int = 0) -> Value:
    return positions.get(axis) or pad.every(node.outputs[output].dims[axis])


def _matched(pad: "Padding", node: Node, positions: Positions, parts: Sequence[Value], output: int = 0) -> Positions:
    """Positions along every axis on which a part is not known to be as long as the output."""
    shape = node.outputs[output].dims
    odd = [axis for axis, dim in enumerate(shape) if any(value.dims[axis] != dim for value in parts)]
    return positions | {axis: _at(pad, node, positions, axis, output) for axis in odd}


def _slice(pad: "Padding", node: Node) -> list[View]:
    op, x = pad.op, node[0]
    starts, ends = (op.cast(pad.take(node[index]), dtypes.INT64) for index in (1, 2))
    axes = known(op, node[3], "axes").tolist() if node.optional(3) else list(range((starts.sizes or (0,))[0]))
    strides = known(op, node[4], "steps").tolist() if node.optional(4) else [1] * len(axes)
    moves = {}
    for place, (axis, stride) in enumerate(zip(axes, strides, strict=True)):
        whole, back = pad.length(x.dims[axis]), stride < 0
        first, last = (
            clamped(op, op.Add(at, op.Where(op.Less(at, 0), whole, 0)), low, op.Sub(whole, int(back)))
            for at, low in ((op.Gather(starts, place), 0), (op.Gather(ends, place), -back))
        )
        span = op.Max(op.Sub(first, last) if back else op.Sub(last, first), 0)
        pad.inside.learn(node.output.dims[axis], op.Div(op.Add(span, abs(stride) - 1), abs(stride)))
        moves[axis % x.rank] = first, stride

    def view(positions: Positions) -> Value:
        shifted = {a: op.Add(op.Mul(_at(pad, node, positions, a), by), first) for a, (first, by) in moves.items()}
        return pad.take(x, positions | shifted)

    return [view]


def _concat(pad: "Padding", node: Node) -> list[View]:
    op, parts, rank = pad.op, list(node), node.output.rank
    axis = node.attrs["axis"] % rank
    offsets = [op.constant(0)]
    for value in parts:
        offsets.append(op.Add(offsets[-1], pad.length(value.dims[axis])))
    pad.inside.learn(node.output.dims[axis], offsets[-1])

    def view(positions: Positions) -> Value:
        positions = _matched(pad, node, positions, parts)
        at, result = _at(pad, node, positions, axis), None
        for value, offset in zip(parts, offsets, strict=False):
            piece = pad.take(value, positions | {axis: op.Sub(at, offset)})
            reached = trailing(op, op.GreaterOrEqual(at, offset), rank - axis - 1)
            result = piece if result is None else op.Where(reached, piece, result)
        assert result is not None
        return result

    return [view]


def _border(pad: "Padding", node: Node) -> list[View]:
    op, x, fill = pad.op, node[0], node.optional(2)
    if node.attrs.get("mode", "constant") != "constant":
        refuse(node)
    axes = [a % x.rank for a in known(op, node[3], "axes").tolist()] if node.optional(3) else range(x.rank)
    pads, items, fronts = pad.take(node[1]), node[1].items, {}
    for place, axis in enumerate(axes):
        if items is None or items[place :: len(axes)] != (0, 0):
            fronts[axis], back = op.Gather(pads, place), op.Gather(pads, place + len(axes))
            pad.inside.learn(node.output.dims[axis], op.Add(op.Add(fronts[axis], back), pad.length(x.dims[axis])))

    def view(positions: Positions) -> Value:
        shifted = {axis: op.Sub(_at(pad, node, positions, axis), front) for axis, front in fronts.items()}
        result = pad.take(x, positions | shifted)
        for axis, at in shifted.items():
            real = op.And(op.GreaterOrEqual(at, 0), op.Less(at, pad.length(x.dims[axis])))
            result = op.Where(trailing(op, real, x.rank - axis - 1), result, pad.take(fill) if fill else 0)
        return result

    return [view]


def _filled(pad: "Padding", node: Node) -> list[View]:
    op, shape = pad.op, node.output.dims
    for axis, dim in enumerate(shape):
        pad.inside.learn(dim, op.Gather(pad.take(node[0]), axis))

    def view(positions: Positions) -> Value:
        sizes = [size(op, positions[i], 0) if i in positions else pad.length(dim) for i, dim in enumerate(shape)]
        return op.redo(node, [op.pack(*sizes)])[0]

    return [view]


def _range(pad: "Padding", node: Node) -> list[View]:
    op, dtype = pad.op, node.output.dtype
    start, _, step = (op.scalar(pad.take(value)) for value in node)
    return [lambda positions: op.Add(op.Mul(op.cast(_at(pad, node, positions, 0), dtype), step), start)]


def _unsqueeze(pad: "Padding", node: Node) -> list[View]:
    op, rank = pad.op, node.output.rank
    added = [axis % rank for axis in known(op, node[1], "axes").reshape(-1).tolist()]
    kept = [axis for axis in range(rank) if axis not in added]

    def view(positions: Positions) -> Value:
        inner = pad.take(node[0], {kept.index(axis): at for axis, at in positions.items() if axis in kept})
        result = op.Unsqueeze(inner, added)
        for axis in (axis for axis in added if axis in positions):
            result = op.Gather(result, op.Mul(positions[axis], 0), axis=axis)
        return result

    return [view]


def _element(pad: "Padding", node: Node) -> list[View] | None:
    """A Gather of one element."""
    x, axis = node[0], node.attrs.get("axis", 0) % node[0].rank
    if node[1].rank:
        return None
    index = pad.op.Unsqueeze(front_indices(pad, node[1], x.dims[axis]), [0])

    def view(positions: Positions) -> Value:
        moved = {other + (other >= axis): at for other, at in positions.items()}
        return pad.op.Squeeze(pad.take(x, moved | {axis: index}), [axis])

    return [view]


def _resize(pad: "Padding", node: Node) -> list[View]:
    op, x, get = pad.op, node[0], node.attrs.get
    mode, sizes = get("coordinate_transformation_mode", "half_pixel"), node.optional(3)
    plain = get("mode") in ("linear", "cubic") and not (get("antialias") or get("exclude_outside") or get("axes"))
    if not plain or sizes is None or mode not in ("half_pixel", "pytorch_half_pixel") or x in pad.views:
        refuse(node)
    if get("keep_aspect_ratio_policy", "stretch") != "stretch" or x.dtype not in dtypes.FLOATS:
        refuse(node)
    counts = [op.Gather(pad.take(sizes), axis) for axis in range(x.rank)]
    resized = [axis for axis in range(x.rank) if x.dims[axis] != node.output.dims[axis]]
    for axis in resized:
        pad.inside.learn(node.output.dims[axis], counts[axis])

    def view(positions: Positions) -> Value:
        result = pad.take(x, {axis: at for axis, at in positions.items() if axis not in resized})
        for axis in resized:
            numbers = (_at(pad, node, positions, axis), pad.length(x.dims[axis]), op.Max(counts[axis], 1))
            at, old, new = (op.cast(number, dtypes.FLOAT) for number in numbers)
            source = op.Sub(op.Div(op.Add(at, 0.5), op.Div(new, old)), 0.5)
            source = op.Where(op.Equal(new, 1), 0, source) if mode == "pytorch_half_pixel" else source
            cubic = get("cubic_coeff_a", -0.75) if get("mode") == "cubic" else None
            result = _interpolated(op, result, axis, source, cubic)
        return result

    return [view]


def _either(pad: "Padding", node: Node) -> list[View]:
    """Stand for an If by computing both branches and choosing one."""
    op, (then, otherwise) = pad.op, branches(node)
    if not (cannot_fail(op, then.nodes, node[0]) and cannot_fail(op, otherwise.nodes, node[0])):
        refuse(node)
    pad.run([*then.nodes, *otherwise.nodes])
    taken, pairs = op.scalar(pad.take(node[0])), list(zip(then.outputs, otherwise.outputs, strict=True))
    for value, (a, b) in zip(node.outputs, pairs, strict=True):
        for dim, x, y in zip(value.dims, a.dims, b.dims, strict=True):
            pad.inside.learn(dim, op.Where(taken, pad.length(x), pad.length(y)))

    def view(output: int, positions: Positions) -> Value:
        positions = _matched(pad, node, positions, pairs[output], output)
        return op.Where(taken, *(pad.take(value, positions) for value in pairs[output]))

    return [partial(view, output) for output in range(len(pairs))]


def _interpolated(op: Ops, x: Value, axis: int, sources: Value, cubic: float | None) -> Value:
    """Interpolate linearly, or cubically with the given coefficient. The edges repeat."""
    low, last, terms = op.Floor(sources), op.Sub(size(op, x, axis), 1), []
    for offset in (0, 1) if cubic is None else (-1, 0, 1, 2):
        gap = op.Abs(op.Sub(op.Sub(sources, low), offset))
        if cubic is None:
            weight = op.Sub(1, gap)
        elif offset in (0, 1):
            weight = op.Add(op.Mul(op.Sub(op.Mul(gap, cubic + 2), cubic + 3), op.Mul(gap, gap)), 1)
        else:
            weight = op.Mul(op.Mul(op.Sub(gap, 1), cubic), op.Mul(op.Sub(gap, 2), op.Sub(gap, 2)))
        neighbour = op.Gather(x, clamped(op, op.Add(op.cast(low, dtypes.INT64), offset), 0, last), axis=axis)
        terms.append(op.Mul(neighbour, trailing(op, op.cast(weight, x.dtype), x.rank - axis - 1)))
    return reduce(op.Add, terms)


VIEWS: dict[str, Callable[["Padding", Node], list[View] | None]] = {
    "Concat": _concat,
    "ConstantOfShape": _filled,
    "Gather": _element,
    "If": _either,
    "Pad": _border,
    "Range": _range,
    "Resize": _resize,
    "Slice": _slice,
    "Unsqueeze": _unsqueeze,
}
