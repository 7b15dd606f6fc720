"""Operators that work element by element, and the arithmetic on sizes that passes through them."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from trtready.graph import MOST_ITEMS, Node, Shape, Value, dims, dtypes
from trtready.graph.dims import Dim
from trtready.shapes import floats
from trtready.shapes.registry import Out, broadcast_shapes, infers
from trtready.shapes.solver import ShapeError, Solver


def _decide(yes: bool, no: bool) -> int | None:
    return 1 if yes else 0 if no else None


def _divide(a: Dim, b: Dim) -> Dim | None:
    """ONNX rounds towards zero."""
    if b == 0:
        return None
    if (exact := dims.exact_quotient(a, b)) is not None:
        return exact
    signs = [1 if dims.at_least(x, 0) else -1 if dims.at_least(0, x) else 0 for x in (a, b)]
    return (a * signs[0] // (b * signs[1])) * signs[0] * signs[1] if all(signs) else None


def _modulo(a: Dim, b: Dim) -> Dim | None:
    return a % b if b != 0 and dims.at_least(a, 0) and dims.at_least(b, 0) else None


_ARITHMETIC: dict[str, Callable[..., Dim | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": _modulo,
    "Min": lambda *items: reduce(dims.minimum, items),
    "Max": lambda *items: reduce(dims.maximum, items),
    "Neg": operator.neg,
    "Abs": lambda a: dims.maximum(a, -a),
    "Relu": lambda a: dims.maximum(a, 0),
    "Equal": lambda a, b: _decide(a == b, dims.differ(a, b)),
    "Less": lambda a, b: _decide(dims.at_least(b, a + 1), dims.at_least(a, b)),
    "Greater": lambda a, b: _decide(dims.at_least(a, b + 1), dims.at_least(b, a)),
    "LessOrEqual": lambda a, b: _decide(dims.at_least(b, a), dims.at_least(a, b + 1)),
    "GreaterOrEqual": lambda a, b: _decide(dims.at_least(a, b), dims.at_least(b, a + 1)),
    "Not": lambda a: 1 - a,
    "And": operator.mul,
    "Or": lambda a, b: a + b - a * b,
    "Where": lambda condition, a, b: a if condition else b,
}


def _spread(value: Value, shape: Shape) -> Sequence[Dim]:
    assert value.items is not None
    if value.shape == shape:
        return value.items
    return list(np.broadcast_to(np.array(value.items, object).reshape(value.sizes), shape).flat)  # type: ignore[arg-type]


def _items(node: Node, shape: Shape) -> list[Dim] | None:
    function = _ARITHMETIC.get(node.op)
    if function is None or any(value.items is None for value in node):
        return None
    count = dims.product(shape)
    if not isinstance(count, int) or count > MOST_ITEMS:
        return None
    items = []
    for operands in zip(*(_spread(value, shape) for value in node), strict=True):
        item = function(*operands)
        if item is None or (node.op in ("Add", "Sub", "Mul") and _may_wrap(item, operands)):
            return None
        items.append(item)
    narrow = node[-1].dtype == dtypes.INT32
    return None if narrow and not _fit_int32(items) else items


def _may_wrap(item: Dim, operands: Sequence[Dim]) -> bool:
    """Whether an unknown meets a number near the end of int64, as when the top bit of a uint64 is flipped."""
    return not isinstance(item, int) and any(isinstance(x, int) and abs(x) >= 2**62 for x in operands)


def _fit_int32(items: Sequence[Dim]) -> bool:
    """Sizes of tensors are taken to fit, as TensorRT takes them to."""
    return all(
        -(2**31) <= dims.bounds(item)[0] <= dims.bounds(item)[1] < 2**31
        or (not isinstance(item, int) and all(symbol.low >= 0 for symbol in item.symbols))
        for item in items
    )


def _span(node: Node) -> tuple[Dim, Dim] | None:
    """The extremes of a sum or product are those of its operands, where these vary along different axes."""
    if node.op not in ("Add", "Sub", "Mul") or not (node[0].span or node[1].span):
        return None
    a, b = (v.span or ((v.items[0],) * 2 if v.items and len(v.items) == 1 else None) for v in (node[0], node[1]))
    if (
        a is None
        or b is None
        or any(1 not in pair for pair in zip(node[0].dims[::-1], node[1].dims[::-1], strict=False))
    ):
        return None
    if node.op == "Mul":
        return (a[0] * b[0], a[1] * b[1]) if dims.at_least(a[0], 0) and dims.at_least(b[0], 0) else None
    return (a[0] + b[0], a[1] + b[1]) if node.op == "Add" else (a[0] - b[1], a[1] - b[0])


@infers(
    "Add Sub Mul Div Mod Pow Min Max Mean Sum And Or Xor BitShift BitwiseAnd BitwiseOr BitwiseXor "
    "Equal Less Greater LessOrEqual GreaterOrEqual Where StringConcat Neg Abs Relu Not"
)
def broadcasting(node: Node, solver: Solver) -> Out:
    shape = broadcast_shapes([value.dims for value in node], solver)
    if node[0].items is None and node[-1].items is None and not (node[0].span or node[-1].span):
        return Out(shape)
    items = _items(node, shape)
    return Out(shape, items=_where_one(node) if items is None and node.op == "Where" else items, span=_span(node))


def _where_one(node: Node) -> list[Dim] | None:
    """`Where(Equal(a, b), x, y)` on sizes, element by element: exporters write `expand` so."""
    test = node[0].made_by("Equal")
    operands = [test[0], test[1], node[1], node[2]] if test else []
    if not operands or any(value.items is None or value.rank > 1 for value in operands):
        return None
    shape = max((value.dims for value in operands), key=lambda shape: (len(shape), shape))
    items = []
    for a, b, x, y in zip(*(_spread(value, shape) for value in operands), strict=True):
        if a != b and x != y and not dims.differ(a, b):
            return None
        items.append(x if a == b else y)
    return items


@infers(
    "Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu HardSigmoid "
    "HardSwish Hardmax IsInf IsNaN LeakyRelu Log Log1p LogSoftmax LpNormalization LRN MeanVarianceNormalization Mish "
    "Reciprocal Round Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu "
    "CumSum CumProd LogCumSumExp Trilu ReverseSequence GroupNormalization RotaryEmbedding RegexFullMatch "
    "ScatterElements ScatterND TensorScatter"
)
def same_shape(node: Node, solver: Solver) -> Out:
    return Out(node[0].shape)


@infers("Identity")
def identity(node: Node, solver: Solver) -> Out:
    x = node[0]
    return Out(x.shape, x.dtype, x.items, x.span, x.container)


@infers("Clip")
def clip(node: Node, solver: Solver) -> Out:
    items: Sequence[Dim] | None = node[0].items
    for limit, function in ((node.optional(1), dims.maximum), (node.optional(2), dims.minimum)):
        if limit is not None and items is not None:
            items = [function(item, limit.items[0]) for item in items] if limit.items else None
    return Out(node[0].shape, items=items)


@infers("PRelu")
def prelu(node: Node, solver: Solver) -> Out:
    if node[1].shape is not None:
        broadcast_shapes([node[0].dims, node[1].dims], solver)
    return Out(node[0].dims)


@infers("Dropout")
def dropout(node: Node, solver: Solver) -> list[Out]:
    return [Out(node[0].shape), Out(node[0].shape)]


@infers("Cast CastLike")
def cast(node: Node, solver: Solver) -> Out:
    x = node[0]
    to = node.attrs["to"] if node.op == "Cast" else node[1].dtype
    if node.op == "Cast" and to not in dtypes.KNOWN:
        raise ShapeError(f"casts to an unknown type ({to})")
    items: Sequence[Dim] | None = None
    if x.items is not None and (to == dtypes.INT64 or (to == dtypes.INT32 and _fit_int32(x.items))):
        items = x.items
    elif to == dtypes.INT64 and not x.from_data and x.dtype in dtypes.FLOATS:
        items = floats.truncated(x)
    elif x.items is not None and to == dtypes.BOOL and all(i == 0 or dims.differ(i, 0) for i in x.items):
        items = [int(item != 0) for item in x.items]
    return Out(x.shape, to, items, x.span if to in (dtypes.INT64, dtypes.INT32) else None)


@infers("BitCast")
def bit_cast(node: Node, solver: Solver) -> Out:
    return Out(node[0].shape, node.attrs["to"])


@infers("QuantizeLinear")
def quantize(node: Node, solver: Solver) -> Out:
    zero = node.optional(2)
    return Out(node[0].shape, zero.dtype if zero else node.attrs.get("output_dtype") or dtypes.UINT8)


@infers("DequantizeLinear")
def dequantize(node: Node, solver: Solver) -> Out:
    return Out(node[0].shape, node.attrs.get("output_dtype") or node[1].dtype)


@infers("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, solver: Solver) -> list[Out]:
    return [Out(node[0].shape), Out(()), Out(())]
