"""Small formulas that rules of several families share. A size is an int64 scalar."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trtready.graph import Node, Value, dtypes
from trtready.graph.dtypes import HALVES, Array
from trtready.graph.tensor import Tensor
from trtready.rewrite.ops import Operand, Ops
from trtready.rewrite.rule import Decline
from trtready.shapes.registry import axis_of

END = 2**63 - 1
_MOST_UNROLLED = 1024
"""TensorRT's build time doubles with each unrolled step that gathers from the step before."""


def operands(node: Node, count: int) -> list[Value | None]:
    """Return the first inputs, with None for those that are left out."""
    return [node.optional(index) for index in range(count)]


def known(op: Ops, value: Value, what: str) -> Array:
    """Return the contents of an operand that must be a constant, or decline."""
    content = op.force(value).const
    if content is None:
        raise Decline(f"its {what} must be a constant", f"Make the {what} a constant in the export.")
    return content


def fixed(x: Value, axis: int, what: str) -> int:
    """Return the size of an axis that must be a fixed number, or decline."""
    dim = x.dims[axis_of(axis, x.rank)]
    if not isinstance(dim, int):
        raise Decline(f"its {what} must be a fixed size", f"Fix the {what} with --dim or --shapes.")
    return dim


def derived(op: Ops, x: Value, dtype: int, shape: Sequence[int], function: Callable[[Array], Any]) -> Value:
    """Return a constant that is computed from the constant `x` whenever it is needed, and not kept in memory."""
    source = x.tensor
    assert source is not None

    def compute() -> Array:
        with np.errstate(over="ignore"):
            return np.asarray(function(source.numpy())).astype(dtypes.to_numpy(dtype)).reshape(shape)

    return op.constant(Tensor(dtype, tuple(shape), compute))


def size(op: Ops, x: Value, axis: int) -> Value:
    """Return the size of an axis, as a scalar."""
    dim = x.dims[axis_of(axis, x.rank)]
    return op.constant(dim) if isinstance(dim, int) else op.Gather(op.Shape(x), axis % x.rank)


def reshaped(op: Ops, x: Value, *sizes: int | Value) -> Value:
    """Return a Reshape in which a size of 0 means 0, and does not copy the operand's size."""
    return op.Reshape(x, op.pack(*sizes), allowzero=1)


def part(op: Ops, x: Value, axis: int, start: int | Value, end: int | Value = END) -> Value:
    """Return a slice along one axis."""
    return op.Slice(x, [start], [end], [axis])


def moved(op: Ops, x: Value, source: int, destination: int) -> Value:
    """Return `x` with one axis moved, as `numpy.moveaxis` does."""
    order = list(range(x.rank))
    order.insert(axis_of(destination, x.rank), order.pop(axis_of(source, x.rank)))
    return op.Transpose(x, perm=order)


def trailing(op: Ops, x: Value, count: int) -> Value:
    """Append axes of size 1, so that `x` broadcasts against earlier axes."""
    return op.Unsqueeze(x, range(-count, 0)) if count > 0 and x.rank else x


def plus(op: Ops, x: Value, *terms: Value | None) -> Value:
    """Return `x` plus the terms that are given."""
    for term in terms:
        x = x if term is None else op.Add(x, term)
    return x


def clamped(op: Ops, x: Value, low: Operand, high: Operand) -> Value:
    return op.Min(op.Max(x, low), high)


def any_in_row(op: Ops, mask: Value, true: bool = True) -> Value:
    """Return whether any element along a boolean tensor's last axis is `true`. That axis stays, with size 1."""
    flags = op.Cast(mask if true else op.Not(mask), to=dtypes.INT32)
    return op.Greater(op.ReduceMax(flags, [-1]), 0)


def single(op: Ops, x: Value) -> Value:
    """Return a half type as float32, for a formula whose steps would lose too much."""
    return op.cast(x, dtypes.FLOAT) if x.dtype in HALVES else x


def lowest(dtype: int) -> float:
    """Return the value that no other of the type is below."""
    if dtype == dtypes.BOOL:
        return False
    return int(np.iinfo(dtypes.to_numpy(dtype)).min) if dtype in dtypes.INTEGERS else -math.inf


def highest(dtype: int) -> float:
    """Return the value that no other of the type is above."""
    return int(np.iinfo(dtypes.to_numpy(dtype)).max) if dtype in dtypes.INTEGERS else math.inf


def floor_divide(op: Ops, a: Value, b: Operand) -> Value:
    """Return the quotient of integers rounded down, where Div rounds towards zero."""
    return op.Div(op.Sub(a, op.Mod(a, b)), b)


def doubling(op: Ops, count: Value, state: Sequence[Value], step: Callable[..., Sequence[Value]]) -> list[Value]:
    """Apply `step(offset, *state)` for each offset 1, 2, 4... below `count`: in a Loop, unless they are few."""
    if count.ints is not None and count.ints[0] <= _MOST_UNROLLED:
        for power in range(max(count.ints[0] - 1, 0).bit_length()):
            state = step(op.constant(1 << power), *state)
        return list(state)
    powers = op.constant(1 << np.arange(32))
    trips = op.ReduceSum(op.cast(op.Less(powers, count), dtypes.INT64), keepdims=0)
    going = op.constant(True)
    return op.loop(trips, None, state, lambda index, _, *now: [going, *step(op.Gather(powers, index), *now)])
