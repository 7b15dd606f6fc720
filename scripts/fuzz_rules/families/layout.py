"""Operators that move, select and scatter elements."""

import numpy as np

from ..draft import generator
from ..sizes import least
from ..values import ANY, EVERY_TYPE, FLOATS, INDICES, between, one_of

_ENDS = [2**63 - 1, -(2**63), 2**31 - 1, -(2**31), 1000, -1000]


def _any_input(g, shape):
    return g.input(g.pick(EVERY_TYPE), shape, ANY)


@generator
def slicing(g):
    shape = g.shape(low=0, high=6)
    named = g.chance(0.7)
    axes = g.axes(len(shape)) if named else range(g.int(1, len(shape)))
    starts, ends = ([g.pick(_ENDS) if g.chance(0.3) else g.int(-7, 7) for _ in axes] for _ in range(2))
    steps = g.maybe([g.pick([1, 1, 2, 3, -1, -1, -2, 2**40, -(2**40)]) for _ in axes])
    if steps and g.chance(0.3):
        ends = [g.pick(_ENDS[::2]) for _ in axes]
    if g.chance(0.2):
        starts = g.input("int64", [len(axes)], between(-7, 7))
    return g.Slice(_any_input(g, shape), starts, ends, axes if named else None, steps)


@generator
def padding(g):
    shape, dtype = g.shape(low=4, high=6), g.pick([*FLOATS, *INDICES, "uint8", "int8", "bool"])
    axes, mode = g.maybe(g.axes(len(shape)), 0.4), g.pick([None, "constant", "edge", "reflect", "wrap"])
    pads = g.ints(2 * len(axes or shape), g.pick([0, -1]), 1 if mode == "reflect" else 2 if mode == "wrap" else 7)
    fill = g.maybe(g.operand(dtype, []))
    return g.Pad(g.input(dtype, shape, ANY), pads, fill, axes, mode=mode)


@generator
def reshaping(g):
    shape = g.shape(1, 4, low=0, high=3)
    x, rank = _any_input(g, shape), len(shape)
    match g.pick("Flatten Reshape Tile Expand Split Concat Unsqueeze Shape"):
        case "Flatten":
            return g.Flatten(x, axis=g.int(-rank, rank))
        case "Reshape":
            target = g.Concat(g.Shape(x, start=g.int(1, rank)), [-1], axis=0)
            return g.Reshape(g.Transpose(x), g.pick([target, g.Shape(x)]), allowzero=g.flag())
        case "Tile":
            return g.Tile(x, g.sizes(g.shape(rank, rank, low=0, high=2)))
        case "Expand":
            return g.Expand(g.Unsqueeze(x, [0]), g.sizes([g.size(0), *[g.pick([1, size]) for size in shape]]))
        case "Split":
            count = g.int(1, 3)
            return g.Split(x, axis=g.axis(rank), num_outputs=count, outputs=count)
        case "Concat":
            return g.Concat(x, x, axis=g.axis(rank))
        case "Unsqueeze":
            axes = g.axes(rank + 2)[:2]
            return g.Squeeze(g.Unsqueeze(x, axes), axes[:1])
    return g.Shape(x, start=g.maybe(g.int(-5, 5)), end=g.maybe(g.int(-5, 5)))


@generator
def bare_squeeze(g):
    shape = [g.pick([1, g.size(2, 4)]) for _ in range(g.int(1, 4))]
    return g.Squeeze(g.input("float32", shape))


@generator
def blocks_of_pixels(g):
    block, (batch, channels, height, width) = g.int(1, 3), g.shape(4, 4, high=2)
    if g.chance():
        x = _any_input(g, [batch, channels * block**2, height, width])
        return g.DepthToSpace(x, blocksize=block, mode=g.maybe(g.pick("DCR CRD")))
    x = _any_input(g, [batch, channels, height * block, width * block])
    return g.SpaceToDepth(x, blocksize=block, mode=g.pick("DCR CRD") if g.opset > 27 else None)


@generator
def triangles(g):
    if g.chance():
        return g.Trilu(_any_input(g, g.shape(2, low=0)), g.maybe(g.operand("int64", [])), upper=g.flag())
    dtype = g.maybe(g.element_type(g.pick([*FLOATS, *INDICES])))
    return g.EyeLike(g.input("float32", g.shape(2, 2, low=0)), k=g.maybe(g.int(-6, 6)), dtype=dtype)


@generator
def one_hot(g):
    shape, depth = g.shape(1, 3), g.int(1, 5)
    indices = g.input(g.pick([*INDICES, "float32"]), shape, one_of(*range(-7, 7)))
    values = g.operand(g.pick(["float32", "float16", *INDICES]), [2])
    count = g.constant(depth, g.pick([*INDICES, "float32"]))
    return g.OneHot(indices, count, values, axis=g.maybe(g.axis(len(shape) + 1)))


@generator
def gathering(g):
    shape, kind = g.shape(), g.pick(INDICES)
    x, axis = _any_input(g, shape), g.axis(len(shape))
    match g.pick("Gather GatherElements GatherND"):
        case "Gather":
            return g.Gather(x, g.indices(g.shape(0, 2, low=0), shape[axis], kind), axis=axis)
        case "GatherElements":
            wanted = list(shape)
            wanted[axis] = g.size(0)
            return g.GatherElements(x, g.indices(wanted, shape[axis], kind), axis=axis)
    batch = g.int(0, len(shape) - 1)
    depth = g.int(1, len(shape) - batch)
    indices = g.indices([*shape[:batch], *g.shape(0, 2), depth], min(map(least, shape)), kind)
    return g.GatherND(x, indices, batch_dims=batch)


@generator
def sizes_from_data(g):
    x, mask = g.input("float32", [1, 2, g.size(3, 6)]), g.input("bool", [g.size(1, 6)])
    count = g.ReduceSum(g.cast(mask, "int64"))
    match g.pick("range float_range fill given resize convolve"):
        case "range":
            return g.Range(g.int(-2, 2), g.Squeeze(count, [0]), g.pick([1, 2, -1]))
        case "float_range":
            start, end = (g.operand("float32", [], one_of(-1.2, 0, 0.3, 0.9, 1.2, 2)) for _ in range(2))
            return g.Range(start, g.Add(end, g.input("float32", [], one_of(0, 1))), g.pick([0.1, 0.3, -0.2, 1.0]))
        case "fill":
            return g.ConstantOfShape(g.Concat(count, [2], axis=0), value=np.float32([2]))
        case "given":
            g.options = g.pick([{}, {"size_limit": 8}])
            return g.Tile(x, g.input("int64", [3], between(0, 1)))
        case "resize":
            return g.Resize(x, None, None, g.Concat([1, 2], g.Add(count, [1]), axis=0), mode=g.pick("nearest linear"))
    signal = g.Slice(x, [0], g.Add(count, [2]), [2])
    op, weights = g.pick("Conv ConvTranspose"), g.weight("float32", [2, 2, 2])
    return g.node(op, signal, weights, g.weight("float32", [2]), strides=[g.int(1, 2)], pads=[g.int(0, 1), 0])


@generator
def draws_without_spread(g):
    """Random numbers can be compared only where all are the same."""
    g.opset, x = 21, g.operand("float32", g.shape(0, 2))
    drawn = g.RandomUniformLike(x, low=2.0, high=2.0) if g.chance() else g.RandomNormalLike(x, mean=2.0, scale=1e-9)
    return g.Add(drawn, g.input("float32", []))
