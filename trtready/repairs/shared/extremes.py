"""The range of a tensor's elements, as far as the operators that made it limit them."""

import math
from collections.abc import Callable
from functools import reduce

from trtready.graph import Node, Value, dims, dtypes
from trtready.graph.operators import names

Interval = tuple[float, float]

_ANY: Interval = (-math.inf, math.inf)
_DEEPEST = 24
_LARGEST_CONSTANT = 1 << 16
_FIXED: dict[str, Interval] = {
    **dict.fromkeys(names("HardSigmoid Sigmoid Softmax"), (0, 1)),
    **dict.fromkeys(names("Cos Erf Sign Sin Tanh"), (-1, 1)),
}
_SOME_OF_THEM = names(
    "Expand Flatten Gather GatherElements GatherND ReduceMax ReduceMean ReduceMin Reshape Slice Split Squeeze Tile "
    "Transpose Unsqueeze"
)


def greatest(value: Value) -> tuple[float, Value | None]:
    """A bound on the elements. For a sum over a dynamic axis, it is to be multiplied by the given tensor's size."""
    high, inner = extremes(value)[1], value
    if math.isfinite(high) or value.dtype != dtypes.INT64 or value.sizes not in ((), (1,)):
        return high, None
    while node := inner.made_by("Cast", *_SOME_OF_THEM):
        inner = node[0]
    total = inner.made_by("CumSum", "ReduceSum")
    return (max(extremes(total[0])[1], 0), total[0]) if total else (high, None)


def extremes(value: Value, depth: int = _DEEPEST, seen: dict[Value, Interval] | None = None) -> Interval:
    seen = {} if seen is None else seen
    if value not in seen:
        seen[value] = _ANY
        if value.dtype == dtypes.BOOL:
            seen[value] = 0, 1
        elif value.tensor and 0 < value.tensor.size <= _LARGEST_CONSTANT:
            seen[value] = float(value.tensor.numpy().min()), float(value.tensor.numpy().max())
        elif value.node and depth and (value.dtype in dtypes.FLOATS or value.dtype in (dtypes.INT32, dtypes.INT64)):
            seen[value] = _of_node(value.node, lambda operand: extremes(operand, depth - 1, seen))
    return _ANY if any(map(math.isnan, seen[value])) else seen[value]


def _of_node(node: Node, of: Callable[[Value], Interval]) -> Interval:
    if node.op in _FIXED:
        return _FIXED[node.op]
    if node.op in _SOME_OF_THEM:
        return of(node[0])
    match node.op:
        case "Cast" | "Ceil" | "Floor" | "Round":
            low, high = of(node[0])
            return low if math.isinf(low) else math.floor(low), high if math.isinf(high) else math.ceil(high)
        case "Relu":
            return _pairwise(max, of(node[0]), (0, 0))
        case "Min" | "Max":
            return reduce(lambda a, b: _pairwise(min if node.op == "Min" else max, a, b), map(of, node))
        case "Clip":
            low_limit, high_limit = node.optional(1), node.optional(2)
            raised = _pairwise(max, of(node[0]), of(low_limit)) if low_limit else of(node[0])
            return _pairwise(min, raised, of(high_limit)) if high_limit else raised
        case "Concat" | "Where":
            ends = [end for operand in list(node)[node.op == "Where" :] for end in of(operand)]
            return min(ends), max(ends)
        case "Add":
            return _pairwise(lambda a, b: a + b, of(node[0]), of(node[1]))
        case "Mul":
            return _product(of(node[0]), of(node[1]))
        case "ReduceSum" | "CumSum" if node[0].shape is not None:
            return _product(of(node[0]), (0, dims.bounds(dims.product(node[0].dims))[1]))
    return _ANY


def _pairwise(function: Callable[[float, float], float], a: Interval, b: Interval) -> Interval:
    return function(a[0], b[0]), function(a[1], b[1])


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)
