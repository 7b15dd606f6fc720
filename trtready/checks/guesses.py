"""The battery's values: what an input of each role may hold, beyond the ordinary made-up values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from numpy.random import Generator

from trtready.checks import values
from trtready.checks.roles import Role, Scale
from trtready.graph import dtypes
from trtready.graph.dtypes import Array

Group = Literal["usual", "edge", "timestamp"]
"""Half precision must hold for the usual values. A model may refuse the others, so each group has its own feeds."""
GROUPS: tuple[Group, ...] = ("timestamp", "usual", "edge")

_EPOCH = 1_700_000_000
_LAST_TIMESTEP = 999
_LEAST_OFFSET, _MOST_OFFSET = 16, 2.0**62
"""Ordinary values already lie around a smaller offset, and a larger one is a fill."""
_MOST_OFFSETS = _MOST_ROUND_NUMBERS = 3


@dataclass(frozen=True)
class Guess:
    """One way to fill an input."""

    name: str
    group: Group
    make: Callable[[Array, Generator], Array]
    """Returns the values, given the ordinary ones."""
    is_magnitude: bool = False
    """Whether it guesses how large the input is, which real inputs know better."""


def guesses_for(role: Role) -> Iterator[Guess]:
    """Yield the guesses for an input. A float with no role has none."""
    for scale in role.scales[1:]:
        yield Guess(f"{role.kind} {scale}", "usual", partial(_at_scale, scale), is_magnitude=True)
    if role.kind == "mask":
        yield Guess("left padding", "usual", lambda x, random: values.mask(x.shape, random, "left", full_rows=0))
    elif role.kind == "additive mask":
        yield Guess("left padding", "usual", partial(_additive_mask, role.dtype, "left"))
        yield Guess("right padding", "usual", partial(_additive_mask, role.dtype, "right"))
    elif role.kind == "length":
        yield Guess("length 0", "edge", _last_is_zero)
    elif role.kind == "timestep" and role.reading.frequency < _LAST_TIMESTEP / 2:
        yield Guess("late timesteps", "usual", partial(_timesteps, role), is_magnitude=True)
    for start, step in role.reading.steps[:1]:
        for number in _round_numbers(start, step):
            yield Guess(f"{number:g}", "edge", partial(_full, number))
    if role.kind in ("plain", "timestep"):
        yield from _around_offsets(role)
    if role.reading.inverted and role.dtype in (dtypes.FLOAT, dtypes.DOUBLE):
        yield Guess("small covariance", "edge", partial(_covariance, 1e-4), is_magnitude=True)
        yield Guess("large covariance", "edge", partial(_covariance, 1e4), is_magnitude=True)
    if role.may_be_time:
        yield Guess("timestamps", "timestamp", partial(_timestamps, _EPOCH, 16), is_magnitude=True)
        if role.reading.in_float64 and role.dtype not in (dtypes.INT32, dtypes.UINT32):
            milliseconds = partial(_timestamps, 1000 * _EPOCH, 1e10)
            yield Guess("timestamps in milliseconds", "timestamp", milliseconds, is_magnitude=True)


def _at_scale(scale: Scale, ordinary: Array, random: Generator) -> Array:
    return values.at_scale(scale, ordinary.shape, random)


def _additive_mask(dtype: int, side: values.Side, ordinary: Array, random: Generator) -> Array:
    return values.additive_mask(ordinary.shape, random, dtype, side)


def _full(number: float, ordinary: Array, _: Generator) -> Array:
    return np.full(ordinary.shape, number)


def _last_is_zero(lengths: Array, _: Generator) -> Array:
    return np.where(np.arange(lengths.size).reshape(lengths.shape) == lengths.size - 1, 0, lengths)


def _timesteps(role: Role, ordinary: Array, random: Generator) -> Array:
    """A graph that multiplies by more than 1 before its sine expects smaller timesteps."""
    steps = random.uniform(_LAST_TIMESTEP / 2, _LAST_TIMESTEP, ordinary.shape)
    steps.flat[:1] = _LAST_TIMESTEP
    return steps / max(role.reading.frequency, 1)


def _timestamps(start: int, spread: float, ordinary: Array, random: Generator) -> Array:
    return start + random.uniform(0, spread, ordinary.shape)


def _covariance(scale: float, ordinary: Array, random: Generator) -> Array:
    is_square = ordinary.ndim > 1 and ordinary.shape[-1] == ordinary.shape[-2]
    return scale * (values.covariance(ordinary.shape, random) if is_square else ordinary)


def _round_numbers(start: float, step: float) -> list[float]:
    """Return whole steps from the start, as people type them. First come those whose count depends on rounding."""
    if not step or not np.isfinite([start, step]).all():
        return []
    ends = np.array([float(f"{start + count * step:.6g}") for count in range(2, 41)], np.float32)
    single = np.ceil((ends - np.float32(start)) / np.float32(step))
    double = np.ceil((ends.astype(np.float64) - start) / step)
    return [float(end) for end in ends[np.argsort(single == double, kind="stable")[:_MOST_ROUND_NUMBERS]]]


def _around_offsets(role: Role) -> Iterator[Guess]:
    """Values next to an offset show what its subtraction loses, and those within 1% lie well on both sides of it."""
    if role.dtype not in (dtypes.FLOAT, dtypes.DOUBLE, dtypes.INT32, dtypes.INT64):
        return
    most = 2**30 if role.dtype == dtypes.INT32 else _MOST_OFFSET
    large = {size: offset for offset in role.reading.offsets if _LEAST_OFFSET <= (size := np.abs(offset).max()) < most}
    for size in sorted(large, reverse=True)[:_MOST_OFFSETS]:
        yield Guess(f"next to {size:g}", "usual", partial(_around, large[size], 4), is_magnitude=True)
        if size > 1000:
            yield Guess(f"around {size:g}", "usual", partial(_around, large[size], size / 100), is_magnitude=True)


def _around(offset: Array, spread: float, ordinary: Array, random: Generator) -> Array:
    try:
        centre = np.broadcast_to(offset, ordinary.shape)
    except ValueError:  # The input is reshaped before the offset meets it.
        centre = offset.flat[np.abs(offset).argmax()]
    return np.asarray(centre + random.uniform(-spread, spread, ordinary.shape))
