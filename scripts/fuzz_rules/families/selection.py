"""Scatters, sorts, and operators whose size depends on the data."""

import math

import numpy as np

from ..draft import generator
from ..sizes import least
from ..values import ANY, FLOATS, INDICES, INTEGERS, NOT_FINITE, ORDERED, between, eighths, exactly, one_of

_TYPES = ["float32", "float32", "float32", "float16", *INDICES, "int8", "uint8"]


def _reduction(g):
    """Return a reduction and a type, with a fill whose sums and products are exact in any order."""
    reduction, dtype = g.pick(["add", "mul", "max", "min"]), g.pick(_TYPES)
    if g.chance(0.15):
        g.opsets(29)
        reduction, dtype = "mean", g.pick(["float32", "int32"])
    fills = {"max": ORDERED, "min": ORDERED, "mul": one_of(0, 1, 1, 1, 2)}
    return reduction, dtype, fills.get(reduction, eighths if "float" in dtype else between(0, 9))


@generator
def scatter_elements(g):
    g.opsets(18)
    shape, (reduction, dtype, fill) = g.shape(1, 3), _reduction(g)
    axis = g.axis(len(shape))
    places = [g.pick([size, g.int(1, least(size))]) for size in shape]
    places[axis] = g.size(0, 6)
    if g.chance(0.2):
        reduction, places[axis] = None, 1
    x, indices = g.input(dtype, shape, fill), g.indices(places, shape[axis], g.pick(INDICES))
    if reduction is None and g.chance():
        g.opsets(9, 10)
        return g.Scatter(x, indices, g.operand(dtype, places, fill), axis=axis)
    return g.ScatterElements(x, indices, g.operand(dtype, places, fill), axis=axis, reduction=reduction)


@generator
def scatter_slices(g):
    g.opsets(18)
    shape, (reduction, dtype, fill) = g.shape(1, 3), _reduction(g)
    depth, places = g.int(1, len(shape)), g.shape(0, 2, low=0, high=4)
    if g.chance(0.35):
        reduction, places = g.maybe("none"), [1]
    x = g.input(dtype, shape, fill)
    indices = g.indices([*places, depth], min(map(least, shape[:depth])), g.pick(INDICES) if g.opset > 28 else "int64")
    return g.ScatterND(x, indices, g.operand(dtype, places + shape[depth:], fill), reduction=reduction)


@generator
def cache_update(g):
    g.opsets(24)
    shape, dtype, mode = g.shape(2, 4, high=3), g.pick(_TYPES), g.maybe(g.pick("linear circular"))
    axis, new, room = g.int(1, len(shape) - 1), g.size(1, 3), g.size(0, 3)
    cache = g.input(dtype, [*shape[:axis], new + room, *shape[axis + 1 :]], ANY)
    update = g.input(dtype, [*shape[:axis], new, *shape[axis + 1 :]], ANY)
    starts = g.maybe(g.input("int64", shape[:1], between(0, 20 if mode == "circular" else room)), 0.8)
    return g.TensorScatter(cache, update, starts, axis=axis - g.pick([0, len(shape)]), mode=mode)


@generator
def top_k(g):
    g.opsets(*g.pick([(1, 9), (11, 28), (11, 28), (11, 28)]))
    shape = g.shape(1, 3)
    axis, dtype = g.axis(len(shape)), g.pick(FLOATS + INTEGERS * (g.opset > 10))
    x, count = g.input(dtype, shape, ORDERED), g.int(1, least(shape[axis]))
    if g.opset < 10:
        return g.TopK(x, k=count, axis=axis, outputs=2)
    k = g.pick([[count], g.sizes([shape[axis]]), g.input("int64", [1], between(0, shape[axis]))])
    return g.TopK(x, k, axis=axis, largest=g.flag(), outputs=2)


@generator
def long_sort(g):
    g.opsets(13)
    length = g.size(3830, 3900)
    x = g.input(g.pick(["float32", "int32", "int64"]), [length, *g.shape(0, 1, high=2)], ORDERED)
    count = g.pick([[least(length)], g.Gather(g.Shape(x), [0])])
    results = g.TopK(x, count, axis=0, largest=g.flag(), outputs=2)
    if g.chance():
        return results
    ends = g.pick([(0, 5), (2, 3840), (3, 3845), (-5, 9000)])
    return [g.Slice(result, [ends[0]], [ends[1]], [0], g.maybe([g.pick([1, 2])])) for result in results]


@generator
def non_zero(g):
    g.opsets(9)
    return g.NonZero(g.input(g.pick([*_TYPES, "bool"]), g.shape(1, 3, low=0), g.pick([ANY, one_of(0, 0, 1)])))


@generator
def compress(g):
    g.opsets(11)
    shape = g.shape(1, 3, low=0)
    axis = g.maybe(g.axis(len(shape)))
    length = math.prod(shape) if axis is None else shape[axis]
    x = g.input(g.pick([*_TYPES, "bool"]), shape, ANY)
    return g.Compress(x, g.operand("bool", [g.pick([length, length, g.int(0, least(length))])]), axis=axis)


@generator
def unique(g):
    g.opsets(11)
    flat = g.chance(0.4)
    shape = g.shape(1, 3, low=0 if flat else 1, high=4)  # Empty slices crash ONNX Runtime.
    x = g.input(g.pick(["float32", "float32", "int64", "int8"]), shape, g.pick([ORDERED, one_of(0, 1)]))
    return g.Unique(x, axis=None if flat else g.axis(len(shape)), sorted=g.flag(), outputs=g.int(1, 4))


def _masked(g):
    """Return a tensor, the places of a mask's hits in it, and an element-wise function of the elements there."""
    shape = g.shape(1, 3)
    depth = g.int(1, len(shape))
    x = g.input("float32", shape, g.pick([eighths, NOT_FINITE]))
    places = g.Transpose(g.NonZero(g.input(g.pick(["bool", "bool", "int32"]), shape[:depth])), perm=[1, 0])
    picked = g.GatherND(x, places)
    for _ in range(g.int(0, 2)):
        same, row = (
            g.GatherND(g.input("float32", shape), places),
            g.operand("float32", g.broadcast([1, *shape[depth:]])),
        )
        picked = g.node(g.pick("Add Mul Sub"), *[picked, g.pick([same, row])][:: g.pick([1, -1])])
    return x, places, picked, 1 + len(shape) - depth


@generator
def masked_assignment(g):
    x, places, picked, _ = _masked(g)
    if g.chance(0.3):
        picked = g.Expand(g.operand("float32", g.pick([[], [1]])), g.Shape(picked))
    return g.ScatterND(x, places, picked)


@generator
def masked_reduction(g):
    *_, picked, rank = _masked(g)
    op = "Reduce" + g.pick("Sum Mean Max Min")
    if op in ("ReduceMax", "ReduceMin"):  # The place of NaN in an order is left open.
        picked = g.Where(g.IsNaN(picked), 0.0, picked)
    return g.node(op, picked, g.maybe(g.axes(rank)), keepdims=g.flag())


def boxes(random, dtype, shape, run):
    """Corners on a coarse grid, so that boxes repeat, touch, have no area, and overlap by just the threshold."""
    return random.integers(0, 5, shape)


@generator
def suppression(g):
    g.opsets(11)
    batch, count, classes = g.size(1, 2), g.size(0, g.pick([9, 45])), g.size(1, 3)
    scores = g.input("float32", [batch, classes, count], g.pick([between(-1, 1), one_of(0, 0.25, 0.5, 1)]))
    limits = [
        g.maybe(g.operand("int64", [1], one_of(0, 1, 3, 16, 17, 33, 100, 2**63 - 1)), 0.9),
        g.maybe(g.operand("float32", [1], one_of(0, 0.25, 0.5, 1))),
        g.maybe(g.operand("float32", [1], one_of(-0.5, 0, 0.25))),
    ]
    picks = g.NonMaxSuppression(
        g.input("float32", [batch, count, 4], boxes), scores, *limits, center_point_box=g.flag()
    )
    return g.Slice(picks, [0], [g.int(0, 3)]) if g.chance(0.2) else picks


@generator
def roi_align(g):
    g.opsets(10, 21)
    batch, count = g.size(1, 2), g.size(0, 3)

    def regions(random, dtype, shape, run):
        corner = random.uniform(-3, 6, (shape[0], 2))
        return np.concatenate([corner, corner + random.uniform(0, 7, corner.shape)], 1)

    x = g.input("float32", [batch, g.size(1, 2), *g.shape(2, 2, 1, 6)])
    return g.RoiAlign(
        x,
        g.input("float32", [count, 4], regions),
        g.input("int64", [count], between(0, batch - 1)),
        mode=g.maybe(g.pick("avg max")),
        output_height=g.maybe(g.int(1, 3)),
        output_width=g.maybe(g.int(1, 3)),
        sampling_ratio=g.maybe(g.int(0, 2)),
        spatial_scale=g.maybe(0.5),
        coordinate_transformation_mode=g.maybe(g.pick("half_pixel output_half_pixel")) if g.opset > 15 else None,
    )


@generator
def wide_order(g):
    """Unsigned integers whose repairs order int64 values on both sides of bit 31."""
    g.opsets(18)
    shape, fill = g.shape(1, 2), one_of(0, 5, 2**31 - 1, 2**31, 2**32 - 1)
    x = g.input("uint32", shape, fill)
    if g.chance():
        return g.Clip(x, g.operand("uint32", [], exactly(7)), g.operand("uint32", [], exactly(2**31 + 9)))
    return g.node(g.pick("Max Min"), x, g.operand("uint32", shape, fill))
