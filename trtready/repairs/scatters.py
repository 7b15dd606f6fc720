"""Scatters that combine their updates, and sorts that are longer than TensorRT's."""

import math

from trtready.graph import Node, Value, dims, dtypes
from trtready.repairs.shared import doubling, fixed, floor_divide, moved, part, reshaped, single, size, trailing
from trtready.repairs.shared.integers import limits
from trtready.rewrite.ops import Operator, Ops
from trtready.rewrite.rule import Decline, Phase, rule
from trtready.target import classic_parser, layers
from trtready.target.sizes import MOST_TOP_K, most_kept

_COMBINERS = {"add": "Add", "mean": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_MOST_ROUNDS = 32


# After the loops and branches, which can pad a scatter and not the Loops that this writes.
@rule(layers.reducing_scatter, layers.scatter_plugin, classic_parser.narrow_updates, kind="rounding", phase=Phase.TYPES)
def reducing_scatter(node: Node, op: Ops) -> Value:
    """A scatter adds or otherwise combines updates that share a target, which TensorRT needs a plugin for.

    The updates are sorted by target, combined in runs, and written once. That takes memory in proportion to the
    updates, and a number of passes that grows with the logarithm of their count.
    """
    if node.attrs["reduction"] not in _COMBINERS:
        raise Decline(f"its reduction {node.attrs['reduction']!r} is not one that ONNX defines")
    data, indices, updates = single(op, node[0]), op.cast(node[1], dtypes.INT64), single(op, node[2])
    depth = fixed(indices, -1, "index length") if node.op == "ScatterND" else data.rank
    targets = op.constant(0)
    for axis in range(depth):
        length = size(op, data, axis)
        if node.op == "ScatterND":
            coordinate = op.Mod(op.Gather(indices, axis, axis=-1), length)
        elif axis == node.attrs.get("axis", 0) % depth:
            coordinate = op.Mod(indices, length)
        else:
            coordinate = trailing(op, op.arange(size(op, indices, axis)), depth - axis - 1)
        targets = op.Add(op.Mul(targets, length), coordinate)
    table, targets = op.Flatten(data, axis=depth), op.Reshape(targets, [-1])
    rows = reshaped(op, updates, size(op, targets, 0), size(op, table, 1))
    mean = node.attrs["reduction"] == "mean"
    if mean:  # A column of ones counts the terms.
        table, rows = (op.Pad(value, [0, 0, 0, 1], 1) for value in (table, rows))
    result = _combine(op, getattr(op, _COMBINERS[node.attrs["reduction"]]), table, targets, rows)
    if mean:
        sums, counts = part(op, result, 1, 0, -1), part(op, result, 1, -1)
        result = op.Div(sums, counts) if data.dtype in dtypes.FLOATS else floor_divide(op, sums, counts)
    return op.cast(reshaped(op, result, op.Shape(data)), node[0].dtype)


def _combine(op: Ops, combine: Operator, table: Value, targets: Value, rows: Value) -> Value:
    """Return the table with each row of updates combined into its target row.

    A spare row takes what is not wanted, and one update for it keeps every tensor from being empty.
    """
    spare = size(op, table, 0)
    table, rows = op.Pad(table, [0, 0, 1, 0]), op.Pad(rows, [0, 0, 1, 0])
    targets = op.Concat(targets, op.pack(spare), axis=0)
    count = size(op, targets, 0)
    places = op.arange(count)

    def sort_by_bit(bit: Value, order: Value) -> list[Value]:
        high = op.Equal(op.Mod(op.Div(op.Gather(targets, order), bit), 2), 1)
        return [op.ScatterElements(order, _partition(op, high, places), order)]

    def absorb(offset: Value, sums: Value) -> list[Value]:
        earlier = op.Max(op.Sub(places, offset), 0)
        same = op.And(op.Equal(op.Gather(ordered, earlier), ordered), op.GreaterOrEqual(places, offset))
        return [op.Where(trailing(op, same, 1), combine(op.Gather(sums, earlier), sums), sums)]

    (order,) = doubling(op, op.Add(spare, 1), [places], sort_by_bit)
    ordered = op.Gather(targets, order)
    (sums,) = doubling(op, count, [op.Gather(rows, order)], absorb)
    goes_on = op.Equal(op.Gather(ordered, op.Min(op.Add(places, 1), op.Sub(count, 1))), ordered)
    written = trailing(op, op.Where(goes_on, spare, ordered), 1)
    return part(op, op.ScatterND(table, written, combine(op.Gather(table, ordered), sums)), 0, 0, spare)


def _partition(op: Ops, last: Value, places: Value) -> Value:
    """Return each element's place along the final axis after a stable partition that moves `last` to the end."""
    behind = op.CumSum(op.cast(last, dtypes.INT64), -1)
    first_count = op.Sub(size(op, last, -1), part(op, behind, -1, -1))
    return op.Where(last, op.Add(first_count, op.Sub(behind, 1)), op.Sub(places, behind))


@rule(layers.int32_coordinates, kind="exact")
def int32_coordinates(node: Node, op: Ops) -> list[Value]:
    """GatherND or ScatterND has int32 indices, or Pad int32 axes, which ONNX Runtime refuses. They become int64."""
    place = 3 if node.op == "Pad" else 1
    return op.redo(node, [*node.inputs[:place], op.cast(node[place], dtypes.INT64), *node.inputs[place + 1 :]])


@rule(layers.cache_update, kind="exact")
def circular_cache_update(node: Node, op: Ops) -> Value | None:
    """TensorRT's TensorScatter has no circular mode. It becomes ScatterElements."""
    return _scattered_cache(node, op) if node.attrs.get("mode") == "circular" else None


@rule(layers.cache_update, kind="exact")
def cache_update(node: Node, op: Ops) -> Value | None:
    """TensorRT runs TensorScatter only in place. It becomes ScatterElements, which copies the cache on each step.

    `--in-place-cache` undoes that where TensorRT allows.
    """
    return None if node.attrs.get("mode") == "circular" else _scattered_cache(node, op)


def _scattered_cache(node: Node, op: Ops) -> Value:
    cache, update, starts = node[0], node[1], node.optional(2)
    axis = node.attrs.get("axis", -2) % cache.rank
    places = trailing(op, op.arange(size(op, update, axis)), cache.rank - axis - 1)
    if starts is not None:
        places = op.Add(places, trailing(op, starts, cache.rank - 1))
    if node.attrs.get("mode") == "circular":
        places = op.Mod(places, size(op, cache, axis))
    return op.ScatterElements(cache, op.Expand(places, op.Shape(update)), update, axis=axis)


@rule("Slice", kind="exact", phase=Phase.PATTERN)
def sort_then_slice(node: Node, op: Ops) -> list[Value] | None:
    """A TopK sorts more elements than TensorRT can, and a Slice keeps the first few. The TopK keeps only those."""
    top = node[0].made_by("TopK")
    if top is None or not top.attrs.get("sorted", 1) or top[1].items is None:
        return None
    starts, ends, axes, steps = (value and value.ints for value in map(node.optional, range(1, 5)))
    if not starts or not ends or not axes or dims.at_least(MOST_TOP_K, top[1].items[0]):
        return None
    wanted, axes = top.attrs.get("axis", -1) % node[0].rank, [axis % node[0].rank for axis in axes]
    if wanted not in axes or (node.optional(4) and min(steps or [0]) < 1):
        return None
    start, end = starts[axes.index(wanted)], ends[axes.index(wanted)]
    if not 0 <= start < end <= MOST_TOP_K:
        return None
    shorter = op.multi("TopK", 2, top[0], op.Min(top[1], end), **top.attrs)
    return op.redo(node, [shorter[top.outputs.index(node[0])], *node.inputs[1:]])


@rule("TopK", kind="exact")
def long_top_k(node: Node, op: Ops) -> list[Value] | None:
    """A TopK may keep more than TensorRT's 3840 elements. It takes 3840 at a time from what is left, up to 32 times.

    A dynamic count is taken at its greatest within the given profiles, and the result is cut to the real count.
    """
    most = most_kept(node, op.settings.ranges)
    if most <= MOST_TOP_K:
        return None
    if most > _MOST_ROUNDS * MOST_TOP_K:
        raise Decline(f"its count is not known to stay within {_MOST_ROUNDS * MOST_TOP_K}")
    axis, largest = node.attrs.get("axis", -1), node.attrs.get("largest", 1)
    x = moved(op, node[0], axis, -1)
    if node[1].ints is not None:
        indices = _best_in_rounds(op, x, int(most), largest)
    else:
        length = size(op, x, -1)
        low, high = limits(x.dtype) if x.dtype in dtypes.INTEGERS else (-math.inf, math.inf)
        padded = op.Pad(x, [0, op.Max(op.Sub(int(most), length), 0)], low if largest else high, [-1])
        indices = part(op, _best_in_rounds(op, padded, int(most), largest), -1, 0, node[1])
        indices = op.Min(indices, op.Sub(length, 1))  # The padding may win a tie with an infinite element.
    return [moved(op, value, -1, axis) for value in (op.GatherElements(x, indices, axis=-1), indices)]


def _best_in_rounds(op: Ops, x: Value, wanted: int, largest: int) -> Value:
    """Return the indices that a TopK along the last axis gives. Each round moves its picks out of what is left."""
    left = op.Expand(op.arange(size(op, x, -1)), op.Shape(x))
    picks = []
    for done in range(0, wanted, MOST_TOP_K):
        count = min(MOST_TOP_K, wanted - done)
        _, best = op.multi("TopK", 2, op.GatherElements(x, left, axis=-1), [count], largest=largest)
        picks.append(op.GatherElements(left, best, axis=-1))
        marked = op.ScatterElements(left, best, op.full(op.Shape(best), -1, dtypes.INT64), axis=-1)
        places = _partition(op, op.Less(marked, 0), op.arange(size(op, left, -1)))
        left = part(op, op.ScatterElements(left, places, left, axis=-1), -1, 0, -count)
    return op.Concat(*picks, axis=-1)
