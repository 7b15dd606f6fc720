"""Sizes that an exporter computes in floating point, such as `ceil(height / 2)` for "same" padding.

Only steps that float32 makes exactly are followed, for sizes below 2^24.
"""

from fractions import Fraction
from typing import NamedTuple

from trtready.graph import Value, dims, dtypes
from trtready.graph.dims import Dim

_DEEPEST = 14
_LARGEST_FACTOR = 4096


class _Ratio(NamedTuple):
    """`top / bottom`. Unless `bottom` is a power of two the float is rounded, and only its floor and ceiling hold."""

    top: Dim
    bottom: int = 1

    @property
    def is_exact(self) -> bool:
        return self.bottom.bit_count() == 1


def whole_number(value: Value) -> Dim | None:
    """A float of one element that is a whole number."""
    ratio = _ratio(value, _DEEPEST)
    return dims.exact_quotient(ratio.top, ratio.bottom) if ratio else None


def truncated(value: Value) -> list[Dim] | None:
    """What a cast to an integer makes of a float of one element, or of several that were joined."""
    joined = value.made_by("Concat")
    sizes = []
    for part in joined or [value]:
        ratio = _ratio(part, _DEEPEST)
        if ratio is None or not (ratio.bottom == 1 or dims.at_least(ratio.top, 0)):
            return None
        sizes.append(ratio.top // ratio.bottom)
    return sizes


def _ratio(value: Value, depth: int) -> _Ratio | None:
    node = value.node
    if (
        value.from_data
        or not depth
        or value.shape not in ((), (1,))
        or value.dtype not in (dtypes.FLOAT, dtypes.DOUBLE)
    ):
        return None
    if value.const is not None:
        number = float(value.const.reshape(()))
        exact = Fraction(number) if abs(number) <= _LARGEST_FACTOR else None
        return _Ratio(exact.numerator, exact.denominator) if exact is not None and exact.denominator <= 256 else None
    if node is None or node.fault:
        return None
    if node.op == "Cast" and node[0].dtype in dtypes.INTEGERS:
        size = node[0].items[0] if node[0].items else None
        is_plain = isinstance(size, dims.Expr) and all(len(term) < 2 for term in size.terms)
        return _Ratio(size) if size is not None and is_plain else None
    if node.op == "Clip":
        result = _ratio(node[0], depth - 1)
        for limit, op in ((node.optional(1), "Max"), (node.optional(2), "Min")):
            if limit is not None:
                result = _combine(op, result, _ratio(limit, 1))
        return result
    unary = node.op in ("Floor", "Ceil", "Squeeze", "Unsqueeze")
    if not unary and (node.op not in ("Add", "Sub", "Mul", "Div", "Max", "Min") or len(node.inputs) != 2):
        return None
    a = _ratio(node[0], depth - 1)
    if a is None or node.op in ("Squeeze", "Unsqueeze"):
        return a
    if unary:
        return _Ratio(a.top // a.bottom if node.op == "Floor" else dims.ceil_divide(a.top, a.bottom))
    return _combine(node.op, a, _ratio(node[1], depth - 1))


def _combine(op: str, a: _Ratio | None, b: _Ratio | None) -> _Ratio | None:
    if not (a and b and a.is_exact and b.is_exact and a.bottom * b.bottom <= 256):
        return None
    left, right, bottom = a.top * b.bottom, b.top * a.bottom, a.bottom * b.bottom
    match op:
        case "Add" | "Sub":
            return _Ratio(left + right if op == "Add" else left - right, bottom)
        case "Max" | "Min":
            return _Ratio((dims.maximum if op == "Max" else dims.minimum)(left, right), bottom)
        case "Mul" if isinstance(a.top, int) or isinstance(b.top, int):
            return _Ratio(a.top * b.top, bottom)
        case "Div" if isinstance(right, int) and right > 0:
            return _Ratio(left, right)
    return None
