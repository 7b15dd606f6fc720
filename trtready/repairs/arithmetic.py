"""Element-wise functions, reductions and matrix algebra."""

import math
import string
from functools import reduce

import ml_dtypes
import numpy as np

from trtready.graph import Node, Value, dtypes
from trtready.repairs.shared import clamped, doubling, known, moved, reshaped, single, size
from trtready.repairs.shared.matrices import eliminate
from trtready.repairs.shared.windows import taps
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, rule
from trtready.shapes.operators.linear import einsum_labels
from trtready.target import classic_parser, layers, types

_NEAR_ZERO = 0.25
_MOST_EXPONENT = 126
"""Powers of two up to this, and their inverses, are normal numbers in float32."""


@rule("Log1p Expm1", kind="rounding")
def near_zero_function(node: Node, op: Ops) -> Value:
    """TensorRT lacks Log1p and Expm1. Near zero, where the plain formula loses every digit, a series is used."""
    return op.cast((_log1p if node.op == "Log1p" else _expm1)(op, single(op, node[0])), node[0].dtype)


def _log1p(op: Ops, x: Value) -> Value:
    ratio = op.Div(x, op.Add(op.Mul(x, 0.5), 1))  # log(1 + x) is 2 atanh(ratio / 2).
    near = op.Mul(ratio, _polynomial(op, op.Mul(ratio, ratio), [4.0**-k / (2 * k + 1) for k in range(5)]))
    return op.Where(op.Less(op.Abs(x), _NEAR_ZERO), near, op.Log(op.Add(x, 1)))


def _expm1(op: Ops, x: Value) -> Value:
    near = op.Mul(x, _polynomial(op, x, [1 / math.factorial(k + 1) for k in range(7)]))
    return op.Where(op.Less(op.Abs(x), _NEAR_ZERO), near, op.Sub(op.Exp(x), 1))


def _polynomial(op: Ops, x: Value, coefficients: list[float]) -> Value:
    highest = op.constant(coefficients[-1], x.dtype)
    return reduce(lambda total, coefficient: op.Add(op.Mul(total, x), coefficient), coefficients[-2::-1], highest)


@rule(layers.unguarded_exponential, layers.unshifted_exponential, kind="rounding", general=True)
def unguarded_exponential(node: Node, op: Ops) -> Value:
    """TensorRT may take LogSoftmax or ReduceLogSumExp from exponentials that overflow or vanish.

    The largest element is subtracted first, and the sum is kept in float32. For LogSoftmax that element's own term
    stays out of the sum, so that a result near zero, such as a small loss, keeps its digits.
    """
    x = single(op, node[0]) if node[0].dtype in dtypes.FLOATS else op.cast(node[0], dtypes.FLOAT)
    axes = op.constant([node.attrs.get("axis", -1)]) if node.op == "LogSoftmax" else node.optional(1)
    if node.attrs.get("noop_with_empty_axes") and (axes is None or axes.sizes == (0,)):
        return node[0]
    top = op.ReduceMax(x, axes)
    if node.op == "LogSoftmax":
        shifted = op.Sub(x, top)
        terms = op.Exp(shifted)
        ones = op.Floor(terms)
        rest = op.Add(op.Sub(op.ReduceSum(ones, axes), 1), op.ReduceSum(op.Sub(terms, ones), axes))
        return op.cast(op.Sub(shifted, _log1p(op, rest)), node[0].dtype)
    top = op.Where(op.IsInf(top), 0, top)
    total = op.Add(op.Log(op.ReduceSum(op.Exp(op.Sub(x, top)), axes)), top)
    if not node.attrs.get("keepdims", 1) and x.rank:
        total = op.Squeeze(total, range(x.rank) if axes is None or axes.sizes == (0,) else axes)
    return op.cast(total, node[0].dtype)


@rule(layers.reduced_scalar, kind="exact")
def reduced_scalar(node: Node, op: Ops) -> list[Value]:
    """A scalar is reduced, which TensorRT's parser refuses. It becomes a vector of one element first."""
    return op.redo(node, [op.Unsqueeze(node[0], [0]), [0]], keepdims=0)


@rule(layers.reduction_over_nothing, kind="rounding")
def reduction_over_nothing(node: Node, op: Ops) -> Value:
    """A norm or log-sum over no axes, which TensorRT would skip, becomes the absolute value, square or logarithm."""
    x = node[0]
    return op.Mul(x, x) if node.op == "ReduceSumSquare" else op.Log(x) if node.op == "ReduceLogSum" else op.Abs(x)


@rule(layers.float_modulo, kind="rounding")
def float_modulo(node: Node, op: Ops) -> Value:
    """A Mod of floats should take the divisor's sign. TensorRT's takes the dividend's, so the divisor is added."""
    a, b = single(op, node[0]), single(op, node[1])
    rest = op.Where(op.And(op.IsInf(b), op.Not(op.IsInf(a))), a, op.Mod(a, b, fmod=1))
    opposed = op.Less(op.Mul(op.Sign(rest), op.Sign(b)), 0)
    return op.cast(op.Where(opposed, op.Add(rest, b), rest), node[0].dtype)


@rule(layers.crossed_bounds, kind="exact", general=True)
def crossed_bounds(node: Node, op: Ops) -> Value:
    """A Clip has `min` above `max`, where TensorRT gives the wrong one. It becomes Max and then Min."""
    x, low, high = node[0], node.optional(1), node.optional(2)
    if x.dtype in dtypes.FLOATS:  # A bound that is left out is the type's last finite number.
        largest = float(ml_dtypes.finfo(dtypes.to_numpy(x.dtype)).max)  # type: ignore[no-untyped-call]
        low, high = low or op.constant(-largest, x.dtype), high or op.constant(largest, x.dtype)
    x = op.Max(x, low) if low else x
    return op.Min(x, high) if high else x


@rule(layers.vector_times_batch, kind="exact")
def vector_times_batch(node: Node, op: Ops) -> Value:
    """A vector is multiplied by a batch of matrices, which TensorRT refuses. It becomes a matrix of one row."""
    return op.Squeeze(op.MatMul(op.Unsqueeze(node[0], [0]), node[1]), [-2])


@rule(layers.einsum_labels, classic_parser.ellipsis, classic_parser.diagonal_or_broadcast, kind="exact", general=True)
def unusual_einsum_labels(node: Node, op: Ops) -> list[Value] | None:
    """An Einsum has capitals, ellipses, diagonals or axes that broadcast, in a form that TensorRT refuses.

    Every axis gets a lower-case label. Diagonals are gathered, and axes of length 1 dropped, before the node.
    """
    values, operands, result = _plain_operands(node, op)
    used = dict.fromkeys(label for labels in operands for label in labels)
    if len(used) > len(string.ascii_lowercase):
        raise Decline("it has more than 26 labels")
    letters = str.maketrans(dict(zip(used, string.ascii_lowercase, strict=False)))
    equation = f"{','.join(map(''.join, operands))}->{''.join(result)}".translate(letters)
    return None if equation == node.attrs["equation"] else op.redo(node, values, equation=equation)


def _plain_operands(node: Node, op: Ops) -> tuple[list[Value], list[list[str]], list[str]]:
    """Return an Einsum's operands with no diagonal and no axis that broadcasts, their labels, and the result's."""
    given, result = einsum_labels(node.attrs["equation"], [value.rank for value in node])
    values, operands = list(node), list(map(list, given))
    pairs = zip(operands, values, strict=True)
    longer = {label for labels, x in pairs for label, dim in zip(labels, x.dims, strict=True) if dim != 1}
    for index, labels in enumerate(operands):
        x = values[index]
        for axis in reversed(range(x.rank)):
            if x.dims[axis] == 1 and labels[axis] in longer and x.rank > 1:
                x = op.Squeeze(x, [axis])
                del labels[axis]
            elif (first := labels.index(labels[axis])) < axis:
                x = _diagonal(op, x, first, axis)
                del labels[axis]
        values[index] = x
    return values, operands, list(result)


def _diagonal(op: Ops, x: Value, first: int, second: int) -> Value:
    """Return the elements that have the same position along two axes. The first axis stays."""
    length, paired = size(op, x, first), moved(op, moved(op, x, second, -1), first, -2)
    flat = reshaped(op, paired, op.Shape(paired, end=-2), op.Mul(length, length))
    return moved(op, op.Gather(flat, op.Mul(op.arange(length), op.Add(length, 1)), axis=-1), -1, first)


@rule(types.operand_type, kind="exact", phase=Phase.TYPES)
def integer_einsum(node: Node, op: Ops) -> Value | None:
    """TensorRT has no Einsum of integers. The operands are lined up, multiplied and summed."""
    if node.op != "Einsum":
        return None
    values, operands, result = _plain_operands(node, op)
    order = list(dict.fromkeys([*result, *(label for labels in operands for label in labels)]))
    factors = []
    for value, labels in zip(values, operands, strict=True):
        lined = (
            op.Transpose(value, perm=[labels.index(label) for label in order if label in labels]) if labels else value
        )
        missing = [axis for axis, label in enumerate(order) if label not in labels]
        factors.append(op.Unsqueeze(lined, missing) if missing else lined)
    product = reduce(op.Mul, factors)
    return op.ReduceSum(product, range(len(result), len(order)), keepdims=0) if len(order) > len(result) else product


@rule("CumProd", kind="rounding")
def running_product(node: Node, op: Ops) -> Value:
    """TensorRT lacks CumProd. Each element is multiplied by the partial product 1, 2, 4... places before it.

    A partial product may overflow where the running product does not. So floats are scaled by powers of two that keep
    the running product near 1, and the result is scaled back.
    """
    x, reverse = single(op, node[0]), node.attrs.get("reverse", 0)
    axis = known(op, node[1], "axis").item() % x.rank
    length = size(op, x, axis)

    def earlier(values: Value, offset: Value | int, fill: int = 1) -> Value:
        positions = op.Add(op.arange(length), offset) if reverse else op.Sub(op.arange(length), offset)
        return taps(op, values, axis, positions, fill)

    def products(factors: Value) -> Value:
        return doubling(op, length, [factors], lambda offset, now: [op.Mul(now, earlier(now, offset))])[0]

    if node.attrs.get("exclusive"):
        x = earlier(x, 1)
    if x.dtype not in dtypes.FLOATS:
        return products(x)
    logarithms = op.Div(op.Log(op.Abs(x)), math.log(2))
    logarithms = op.Where(op.Less(op.Abs(logarithms), math.inf), logarithms, 0)
    exponents = op.cast(op.CumSum(logarithms, axis, reverse=reverse), dtypes.INT32)
    scaled = _times_power_of_two(op, x, op.Sub(earlier(exponents, 1, fill=0), exponents))
    return op.cast(_times_power_of_two(op, products(scaled), exponents), node[0].dtype)


def _times_power_of_two(op: Ops, x: Value, exponents: Value) -> Value:
    """Return `x * 2**exponents` exactly, in two steps, since the power itself may be beyond float32."""
    powers = op.constant(2.0 ** np.arange(-_MOST_EXPONENT, _MOST_EXPONENT + 1), x.dtype)
    exponents = clamped(op, exponents, -2 * _MOST_EXPONENT, 2 * _MOST_EXPONENT)
    half = op.Div(exponents, 2)
    for step in (half, op.Sub(exponents, half)):
        x = op.Mul(x, op.Gather(powers, op.Add(step, _MOST_EXPONENT)))
    return x


@rule("Det", kind="rounding")
def determinant(node: Node, op: Ops) -> Value:
    """TensorRT lacks Det. Matrices of up to 32 rows are reduced by Gaussian elimination with partial pivoting."""
    return op.cast(eliminate(op, single(op, node[0])).determinant, node[0].dtype)
