"""Attention in half precision, in the many spellings that the rewrites for speed meet."""

import numpy as np

from ..draft import generator
from ..sizes import is_static
from ..values import between, normal, one_of

_HALF = "float16"
_SMALL = normal(0.5)


def _heads(g, batch, tokens, width):
    """Return queries, keys or values, which may come from a projection with a bias."""
    if g.chance(0.7):
        return g.input(_HALF, [*batch, tokens, width], _SMALL)
    depth = g.pick([3, 8])
    product = g.MatMul(g.input(_HALF, [*batch, tokens, depth], _SMALL), g.weight(_HALF, [depth, width], _SMALL))
    return g.Add(product, g.weight(_HALF, [width], _SMALL))


def _swapped(g, x, rank):
    return g.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _softmax(g, scores, axis):
    if g.chance(0.3):
        scores = g.Sub(scores, g.ReduceMax(scores, [axis]))
    elif g.chance(0.7):
        return g.Softmax(scores, axis=axis)
    if g.chance(0.3):
        return g.Softmax(scores, axis=axis)
    powers = g.Exp(g.Sub(scores, g.ReduceMax(scores, [axis])))
    total = g.ReduceSum(powers, [axis])
    return g.Div(powers, total) if g.chance() else g.Mul(powers, g.Reciprocal(total))


def _on_scores(g, scores, shape):
    """Return the scores after a few steps, and the mask that the last of them applied, if any."""
    for _ in range(g.int(0, 2)):
        match g.pick("scale bias cap"):
            case "scale":
                scores = g.node(g.pick("Mul Div"), scores, np.float16(g.pick([0.5, 2])))
            case "bias":
                scores = g.Add(*[scores, g.operand(_HALF, g.broadcast(shape), _SMALL)][:: g.pick([1, -1])])
            case "cap":
                scores = g.Mul(g.Tanh(scores), np.float16(2))
    if g.chance():
        return scores, None
    mask = g.input("bool", g.broadcast(shape))
    return g.Where(mask, scores, np.float16(g.pick([-np.inf, -1e4, -65504, -3]))), mask


def _on_probabilities(g, weights, shape, mask):
    zero = np.float16(0)
    for _ in range(g.int(0, 2)):
        match g.pick("nan factor factor select" + " again again" * bool(mask)):
            case "nan":
                weights = g.Where(g.IsNaN(weights), zero, weights)
            case "factor":
                factor = g.operand(_HALF, g.broadcast(shape), one_of(0.5, 1, 2))
                weights = g.node(g.pick("Mul Div"), weights, factor)
            case "select":
                weights = g.Where(g.input("bool", g.broadcast(shape)), *[weights, zero][:: g.pick([1, -1])])
            case "again":
                weights = g.Where(mask, weights, zero)
    return weights


@generator
def written_attention(g):
    batch, count, keys = g.shape(0, 3, high=3), g.size(1, 3), g.size(2, 4)
    rank, width, shared = len(batch) + 2, g.pick([2, 4, 16]), g.pick([batch, batch, [g.pick([1, n]) for n in batch]])
    q, k = _heads(g, batch, count, width), _heads(g, shared, keys, width)
    v = _heads(g, shared, keys, g.pick([width, 3]))
    is_turned, merges = g.chance(0.25), len(batch) > 1 and g.chance(0.3)
    shape = [*batch, *[count, keys][:: -1 if is_turned else 1]]
    first, second = (k, q) if is_turned else (q, k)
    if g.chance(0.3):
        scores = g.Einsum(first, second, equation="...id,...jd->...ij")
    else:
        scores = g.MatMul(first, _swapped(g, second, rank))
    whole = g.Shape(scores)
    if merges:
        scores = g.Reshape(scores, g.Concat([-1], g.Shape(scores, start=-2), axis=0))
        shape = [int(np.prod(batch)) if is_static(batch) else 1, *shape[-2:]]
    scores, mask = _on_scores(g, scores, shape)
    weights = _on_probabilities(g, _softmax(g, scores, -2 if is_turned else -1), shape, mask)
    weights = g.Reshape(weights, whole) if merges else weights
    if is_turned and g.chance():
        return g.MatMul(_swapped(g, v, rank), weights)
    return g.MatMul(_swapped(g, weights, rank) if is_turned else weights, v)


@generator
def late_division(g):
    batch, keys = g.shape(0, 2, high=3), g.size(2, 4)
    q, k, v = (_heads(g, batch, tokens, 4) for tokens in (g.size(1, 3), keys, keys))
    powers = g.Exp(g.MatMul(q, _swapped(g, k, len(batch) + 2)))
    return g.Div(g.MatMul(powers, v), g.ReduceSum(powers, [-1]))


@generator
def native_attention(g):
    """The form that TensorRT has a kernel for, in the places where its builder fails."""
    g.opsets(23)
    shape = [g.size(1, 2), g.int(1, 2), g.size(1, 3), 16]
    q, v = (g.input(_HALF, shape, between(-1, 1)) for _ in range(2))
    result = g.Attention(q, g.pick([q, g.input(_HALF, shape, _SMALL)]), v, is_causal=g.flag(), scale=g.maybe(0.3))
    if g.chance():
        return result
    return g.loop(2, True, [(v, (_HALF, shape))], lambda index, going, total: [going, g.Add(total, result)])


@generator
def grouped_heads(g):
    """A decoding step in which each head of the cache is copied for its group of queries."""
    batch, count, keys, shared, copies = g.size(1, 2), g.pick([1, g.size(1, 2)]), g.size(2, 4), g.int(1, 2), g.int(2, 3)
    shape = [batch, shared * copies, count, keys]

    def repeated():
        x = g.input(_HALF, [batch, shared, keys, 16], _SMALL)
        spread = g.Expand(g.Unsqueeze(x, [2]), [1, 1, copies, 1, 1])
        return g.Reshape(spread, g.Concat(g.Shape(x, end=1), [shared * copies], g.Shape(x, start=2), axis=0))

    scores = g.MatMul(g.input(_HALF, [*shape[:3], 16], _SMALL), _swapped(g, repeated(), 4))
    scores = g.node(g.pick("Mul Div"), scores, np.float16(2)) if g.chance() else scores
    mask, fill = g.input("bool", [g.pick([1, batch]), 1, count, keys]), np.float16(g.pick([-np.inf, -65504, -1e4]))
    match g.pick("none fill term floor"):
        case "fill":
            scores = g.Where(mask, scores, fill)
        case "term":
            scores = g.Add(scores, g.Where(mask, np.float16(0), np.float16(-np.inf)))
        case "floor":
            scores = g.Max(g.Add(scores, g.Where(mask, np.float16(0), np.float16(-np.inf))), np.float16(-65504))
    weights = g.Softmax(scores)
    return g.MatMul(g.Where(g.IsNaN(weights), np.float16(0), weights), repeated())


@generator
def cache_in_place(g):
    g.opsets(24)
    g.options = {"in_place_cache": True}
    batch, heads, count, dtype = g.size(1, 3), g.int(1, 2), g.size(1, 3), g.pick(["float32", _HALF])
    cache, update = (g.input(dtype, [batch, heads, length, 2]) for length in (6, count))
    return g.TensorScatter(cache, update, g.maybe(g.operand("int64", [batch], between(0, 3)), 0.8))
