"""Gauss-Jordan elimination, unrolled over a batch of small matrices."""

import numpy as np

from trtready.graph import Value, dtypes
from trtready.repairs.shared import fixed, part, single, trailing
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline

MOST_ROWS = 32


def eliminate(op: Ops, x: Value) -> tuple[Value, Value]:
    """The determinant of the square matrix at the left of `x`, and `x` with that matrix reduced to the identity."""
    count = fixed(x, -2, "number of rows")
    if count > MOST_ROWS:
        raise Decline(f"the matrix has more than {MOST_ROWS} rows")
    rows = op.constant(np.arange(count)[:, None])
    determinant = op.constant(1, x.dtype)
    for step in range(count):
        here = op.Equal(rows, step)
        candidates = op.Where(op.Less(rows, step), -1, op.Abs(part(op, x, -1, step, step + 1)))
        best = op.ArgMax(candidates, axis=-2)
        chosen = op.Equal(rows, best)
        row = op.ReduceSum(op.Where(chosen, x, 0), [-2])
        x = op.Where(chosen, part(op, x, -2, step, step + 1), x)
        pivot = part(op, row, -1, step, step + 1)
        determinant = op.Mul(determinant, op.Where(op.Equal(best, step), pivot, op.Neg(pivot)))
        row = op.Div(row, op.Where(op.Equal(pivot, 0), 1, pivot))
        x = op.Where(here, row, op.Sub(x, op.Mul(part(op, x, -1, step, step + 1), row)))
    return op.Squeeze(determinant, [-2, -1]), x


def inverse(op: Ops, x: Value) -> Value:
    """Return the inverse of each matrix, and NaN for a singular one."""
    count, wide = fixed(x, -1, "number of columns"), single(op, x)
    identity = op.Expand(np.eye(count, dtype=dtypes.to_numpy(wide.dtype)), op.Shape(x))
    determinant, reduced = eliminate(op, op.Concat(wide, identity, axis=-1))
    singular = trailing(op, op.Equal(determinant, 0), 2)
    return op.cast(op.Where(singular, np.nan, part(op, reduced, -1, count)), x.dtype)
