"""The rounding errors of float32 arithmetic, for results that must match a runtime which computes in float64."""

import itertools

from trtready.graph import Value
from trtready.rewrite.ops import Ops


def minus_product(op: Ops, x: Value, a: Value, b: Value) -> Value:
    """Return `x - a * b` without rounding the product, where that is close to `x`."""
    for left, right in itertools.product(_halves(op, a), _halves(op, b)):
        x = op.Sub(x, op.Mul(left, right))
    return x


def lost_in_sum(op: Ops, a: Value, b: Value, total: Value) -> Value:
    """Return what rounding lost from `total`, the sum of `a` and `b` (Knuth's two-sum)."""
    taken = op.Sub(total, a)
    return op.Add(op.Sub(a, op.Sub(total, taken)), op.Sub(b, taken))


def _halves(op: Ops, x: Value) -> tuple[Value, Value]:
    """Split a float32 into two of 12 bits each, whose products are exact (Veltkamp's splitting)."""
    spread = op.Mul(x, 2**12 + 1)
    high = op.Sub(spread, op.Sub(spread, x))
    return high, op.Sub(x, high)
