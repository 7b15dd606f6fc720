"""Gauss-Jordan elimination, unrolled over a batch of small matrices."""

from typing import NamedTuple

import numpy as np

from trtready.graph import Value, dtypes
from trtready.repairs.shared import fixed, part, single
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline

MOST_ROWS = 32


class Elimination(NamedTuple):
    """What is known of a square matrix once it is reduced to the identity."""

    determinant: Value
    is_singular: Value
    """Whether a pivot was zero, with two last axes of size 1. The determinant cannot tell, since it may underflow."""
    reduced: Value
    """The whole operand, after the same row operations."""


def eliminate(op: Ops, x: Value) -> Elimination:
    """Reduce the square matrix at the left of `x` to the identity, with partial pivoting."""
    count = fixed(x, -2, "number of rows")
    if count > MOST_ROWS:
        raise Decline(f"the matrix has more than {MOST_ROWS} rows")
    rows = op.constant(np.arange(count)[:, None])
    determinant, is_singular = op.constant(1, x.dtype), op.constant(False)
    for step in range(count):
        candidates = op.Where(op.Less(rows, step), -1, op.Abs(part(op, x, -1, step, step + 1)))
        best = op.ArgMax(candidates, axis=-2)
        chosen = op.Equal(rows, best)
        row = op.ReduceSum(op.Where(chosen, x, 0), [-2])
        x = op.Where(chosen, part(op, x, -2, step, step + 1), x)

        pivot = part(op, row, -1, step, step + 1)
        is_zero = op.Equal(pivot, 0)
        is_singular = op.Or(is_singular, is_zero)
        determinant = op.Mul(determinant, op.Where(op.Equal(best, step), pivot, op.Neg(pivot)))

        row = op.Div(row, op.Where(is_zero, 1, pivot))
        cleared = op.Sub(x, op.Mul(part(op, x, -1, step, step + 1), row))
        x = op.Where(op.Equal(rows, step), row, cleared)
    return Elimination(op.Squeeze(determinant, [-2, -1]), is_singular, x)


def inverse(op: Ops, x: Value) -> Value:
    """Return the inverse of each matrix, and NaN for a singular one."""
    count, wide = fixed(x, -1, "number of columns"), single(op, x)
    identity = op.Expand(np.eye(count, dtype=dtypes.to_numpy(wide.dtype)), op.Shape(x))
    _, is_singular, reduced = eliminate(op, op.Concat(wide, identity, axis=-1))
    return op.cast(op.Where(is_singular, np.nan, part(op, reduced, -1, count)), x.dtype)
