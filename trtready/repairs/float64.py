"""float64, which TensorRT lacks. Constants were folded in float64 before these rules run."""

from typing import NamedTuple

import numpy as np

from trtready.graph import Model, Node, Value, dtypes
from trtready.graph.operators import MOVERS, names
from trtready.repairs.shared import derived, floor_divide
from trtready.repairs.shared.cancellation import COMPARING, needs_every_digit
from trtready.repairs.shared.retyping import may_retype, replace_ports, retyped
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, model_rule, rule
from trtready.target import types

_SELECTING = MOVERS | names("Abs ArgMax ArgMin Clip Max Min Neg ReduceMax ReduceMin TopK Where")
_ON_INTEGERS = COMPARING | _SELECTING | names("Add Mod Sub")
_WIDE_INTEGERS = frozenset({dtypes.INT32, dtypes.INT64, dtypes.UINT32})
_LARGEST = 2.0**62
_DEEPEST = 8


class _Scaled(NamedTuple):
    """A float64 that is an integer tensor divided by `divisor`."""

    whole: Value
    divisor: float


@rule(" ".join(_ON_INTEGERS | {"Cast", "Ceil", "Cos", "Floor", "Sin"}), kind="rounding", phase=Phase.PATTERN)
def integers_in_float64(node: Node, op: Ops) -> Value | list[Value] | None:
    """Large integers, such as timestamps, are cast to float64 and then subtracted, compared or divided.

    In float32 the difference of two close values would vanish. So sums, differences, remainders, comparisons, whole
    quotients and whole turns of a sine are taken in int64, where they are exact, and only the result becomes a float.
    """
    doubles = [value for value in node if value.dtype == dtypes.DOUBLE]
    if not doubles:
        return None
    if node.op == "Sub" and (mean := node[1].made_by("ReduceMean")) and _scaled(node[0]) and _scaled(mean[0]):
        return _about_the_least(op, node[0], mean)
    terms = {value: term for value in doubles if (term := _scaled(value))}
    if not terms or any(value.tensor is None and value not in terms for value in doubles):
        return None
    if node.op in _ON_INTEGERS:
        return _on_integers(node, op, terms)
    whole, divisor = terms[node[0]]
    if node.op in ("Cos", "Sin"):
        period = _snapped(2 * np.pi * divisor)
        if period % 1 or whole.made_by("Mod"):
            return None
        return op.redo(node, [op.Div(op.cast(op.Mod(op.cast(whole, dtypes.INT64), period), dtypes.DOUBLE), divisor)])
    if divisor == 1 and node.op != "Cast":
        return node[0]
    if divisor <= 1 or divisor % 1 or node.output.dtype not in dtypes.INTEGERS | {dtypes.DOUBLE}:
        return None
    whole = op.cast(whole, dtypes.INT64)
    if node.op == "Ceil":
        if not node[0].made_by("Div"):  # A product with an inverse, such as 70 * 0.1, may lie above a whole number.
            return None
        return op.cast(op.Neg(floor_divide(op, op.Neg(whole), divisor)), dtypes.DOUBLE)
    return op.cast(op.Div(whole, divisor) if node.op == "Cast" else floor_divide(op, whole, divisor), node.output.dtype)


def _about_the_least(op: Ops, x: Value, mean: Node) -> Value:
    """Return `x` less the mean, with both measured from the least element, so that float32 can hold them."""
    least = op.ReduceMin(*mean.inputs, **(mean.attrs | {"keepdims": 1}))
    rest = op.ReduceMean(op.Sub(mean[0], least), mean.optional(1), **mean.attrs)
    above = op.Sub(x, op.ReduceMin(*mean.inputs, **mean.attrs))
    return op.Add(above, op.Neg(rest))  # A Sub of this mean would be repaired in the same way, without end.


def _on_integers(node: Node, op: Ops, terms: dict[Value, _Scaled]) -> list[Value] | None:
    divisor = max(term.divisor for term in terms.values())
    factors = {value: _snapped(divisor / term.divisor) for value, term in terms.items()}
    if any(factor % 1 or (factor > 1 and node.op not in COMPARING | {"Sub"}) for factor in factors.values()):
        return None
    constants = {v: v.const * divisor for v in node if v.dtype == dtypes.DOUBLE and v.const is not None}
    if not all((np.abs(numbers) < _LARGEST).all() for numbers in constants.values()):
        return None
    fractions = {value: (numbers - np.rint(numbers)) / divisor for value, numbers in constants.items()}
    inexact = [value for value, fraction in fractions.items() if fraction.any()]
    if inexact and (node.op not in ("Add", "Sub") or np.abs(constants[inexact[0]]).max() < dtypes.EXACT_IN_FLOAT):
        return None

    def lift(value: Value) -> Value:
        if value in terms:
            return op.Mul(op.cast(terms[value].whole, dtypes.INT64), int(factors[value]))
        return op.constant(np.rint(constants[value]), dtypes.INT64)

    results = retyped(op, node, {dtypes.DOUBLE: dtypes.INT64}, lift, lambda v, to: op.Div(op.cast(v, to), divisor))
    for value in inexact:
        sign = -1 if node.op == "Sub" and value is node[1] else 1
        results = [op.Add(results[0], np.asarray(fractions[value] * sign))]
    return results


def _scaled(x: Value, steps: int = _DEEPEST) -> _Scaled | None:
    if node := x.made_by("Cast"):
        return _Scaled(node[0], 1.0) if node[0].dtype in _WIDE_INTEGERS and node[0].from_data else None
    node = x.made_by("Mul", "Div")
    if node is None or not steps:
        return None
    other, factor = (node[1], node[0].const) if node.op == "Mul" and node[0].tensor else (node[0], node[1].const)
    if factor is None or factor.size != 1 or other.shape != x.shape or not 1 / _LARGEST < factor.item() < _LARGEST:
        return None
    inner = _scaled(other, steps - 1)
    return inner and _Scaled(inner.whole, _snapped(inner.divisor * factor.item() ** (1 if node.op == "Div" else -1)))


def _snapped(number: float) -> float:
    """Return the whole number that this is but for rounding, as the inverse of 0.001 is."""
    return float(round(number)) if abs(number - round(number)) < 1e-15 * number else number


@model_rule(kind="narrowing", phase=Phase.TYPES)
def float64_boundary(model: Model, op: Ops) -> None:
    """An input or output is float64, which an engine cannot take, and becomes float32."""
    replace_ports(op, lambda value: dtypes.FLOAT if value.dtype == dtypes.DOUBLE else None)


@rule(types.float64, kind="narrowing", phase=Phase.TYPES)
def float64_arithmetic(node: Node, op: Ops) -> Value | list[Value] | None:
    """Arithmetic in float64, which TensorRT lacks and ONNX Runtime often has no kernel for, is done in float32.

    The checks compare the result with the original's. Made-up inputs cannot show what happens to large inputs of
    which only the last digits matter, such as timestamps and map coordinates. So a model needs `--inputs` if it takes
    their difference, remainder, phase or variance, or removes a large offset from them. A lone constant that float32
    would turn into zero or infinity blocks the model.
    """
    if not may_retype(node):
        return None
    if not op.settings.narrowing_allowed and (what := needs_every_digit(node, op.model)):
        raise Decline(
            f"it {what}, and made-up inputs cannot show that float32 is enough for that",
            "Give real inputs with --inputs, or do this step before the engine.",
        )
    if node.op == "Cast":
        inner = node[0].made_by("Cast")
        if inner and inner[0].dtype not in dtypes.FLOATS and node.output.dtype not in dtypes.FLOATS:
            return op.cast(inner[0], node.output.dtype)
        return op.cast(_single(op, node[0]), node.output.dtype) if inner or node[0].tensor else None
    for value in node:
        if value.dtype == dtypes.DOUBLE and value.tensor and value.tensor.size == 1:
            number, single = abs(value.tensor.numpy().item()), np.finfo(np.float32)
            overflows = float(single.max) < number < np.inf and node.op not in COMPARING | _SELECTING
            if overflows or 0 < number < float(single.smallest_subnormal):
                raise Decline(f"float32 cannot hold its constant {number:g}")
    return retyped(op, node, {dtypes.DOUBLE: dtypes.FLOAT}, lambda value: _single(op, value), op.cast)


def _single(op: Ops, x: Value) -> Value:
    if x.tensor is not None:
        return derived(op, x, dtypes.FLOAT, x.tensor.shape, lambda numbers: numbers)
    cast = x.made_by("Cast")
    return op.cast(cast[0] if cast else x, dtypes.FLOAT)
