"""Operators on tensors of more than 8 axes, between two Reshapes."""

import math

from ..draft import generator
from ..sizes import least
from ..values import eighths


def _split(g, sizes):
    """Return an input that is reshaped to these sizes, of which at most one is dynamic."""
    dynamic = [size for size in sizes if not isinstance(size, int)]
    x = g.input("float32", [*dynamic, math.prod(size for size in sizes if isinstance(size, int))], eighths)
    return g.Reshape(x, [size if isinstance(size, int) else -1 for size in sizes])


@generator
def many_axes(g):
    rank = g.int(9, 11)
    sizes = [g.pick([1, 1, 2, 2, 3 if axis < 3 else 1]) for axis in range(rank)]
    sizes[g.axis(rank)] = g.size(0, 3)
    x, axis = _split(g, sizes), g.axis(rank)
    match g.pick("Transpose Add MatMul Reduce Softmax ArgMax Concat Split Gather CumSum Pad Slice Tile Expand TopK"):
        case "Transpose":
            y = g.Transpose(x, perm=g.maybe(g.random.sample(range(rank), rank), 0.9))
        case "Add":
            y = g.node(g.pick("Add Max Sub"), x, _split(g, g.broadcast(sizes)))
        case "MatMul":
            y = g.MatMul(x, g.weight("float32", [*[1] * g.int(0, 8), least(sizes[-1]), 2], eighths))
        case "Reduce":
            op = g.pick("ReduceL1 ReduceMax ReduceSum")
            y = g.node(op, x, g.maybe(g.axes(rank)), keepdims=g.flag(), noop_with_empty_axes=g.flag())
        case "Softmax" | "ArgMax" as op:
            y = g.node(op, x, axis=g.maybe(axis))
        case "Concat":
            y = g.Concat(x, g.Neg(x), axis=axis)
        case "Split":
            y = g.Split(g.Concat(x, g.Neg(x), axis=axis), axis=axis, num_outputs=2, outputs=2)[1]
        case "Gather":
            y = g.Gather(x, g.indices(g.shape(0, 2, high=2), sizes[axis]), axis=axis)
        case "CumSum":
            y = g.CumSum(x, axis, exclusive=g.flag(), reverse=g.flag())
        case "Pad":
            axes = g.axes(rank)[:2]
            y = g.Pad(x, g.ints(2 * len(axes), 0, 1), g.maybe(1.5), axes, mode=g.maybe(g.pick("edge wrap")))
        case "Slice":
            axes = g.axes(rank)[:3]
            y = g.Slice(
                x,
                [g.pick([0, -1]) for _ in axes],
                [g.pick([1, 9, -9]) for _ in axes],
                axes,
                [g.pick([1, 2, -1]) for _ in axes],
            )
        case "Tile":
            y = g.Tile(x, [g.pick([1, 1, 1, 1, 2]) for _ in sizes])
        case "Expand":
            y = g.Expand(x, [g.pick([1, 1, 2]) if size == 1 else 1 for size in sizes])
        case _:
            y = g.TopK(x, [1], axis=axis, largest=g.flag(), outputs=2)[g.int(0, 1)]
    return g.Reshape(y, [-1])
