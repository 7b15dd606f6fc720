"""Bring a layer's input to a form that one scale suits: shift and scale each channel, and let the weights undo it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trtready.graph.dtypes import Array
from trtready.quantisation.formats import Format, as_stored
from trtready.quantisation.statistics import Statistics

_MARGIN = 2
"""Later inputs reach further than the samples did, and clipping costs more than a coarser step. So a range goes
this many standard deviations of a sample's extreme beyond the greatest one."""
_LOUD = 0.9
_FLOAT_MARGIN = 2
"""Range costs a floating-point type next to nothing."""
_STRENGTHS = (0.35, 0.5, 0.65, 0.8, 0.9, 1.0)
_LEFT_AFTER_COMPENSATION = 0.5
"""The share of the weights' rounding error that is expected to reach the output."""
_UNIFORM = 1 / 12
"""The variance of a rounding error, in squared steps."""


@dataclass(frozen=True)
class Activation:
    """The quantiser sees `x * factors + shifts`, and rounds it with the scale `step`."""

    factors: Array
    shifts: Array
    step: float

    def moved(self, rows: Array) -> Array:
        return rows * self.factors + self.shifts  # type: ignore[no-any-return]

    def rounding_error(self, rows: Array, kind: Format) -> Array:
        """Return how far rounding moves rows that `moved` has returned."""
        step = np.float32(self.step)
        return kind.rounded(rows / step) * step - rows


def choose_activation(
    seen: Statistics, rows: Array, weights: Array, kind: Format, dtype: int, may_shift: bool
) -> Activation:
    """Return the shift and the smoothing with the least expected error in the layer's output.

    `weights` is a sample of the layer's, as [output channel, input channel, tap], with zeros between groups.
    """
    mean, gains, (above, below) = seen.mean, np.square(weights).sum(axis=(0, 2)), seen.scatter
    low, high = mean - _reach(mean - seen.low, below, gains), mean + _reach(seen.high - mean, above, gains)
    middle = mean if kind.is_float else (low + high) / 2
    offsets = middle if may_shift else np.zeros_like(middle)
    spans = np.maximum(high - offsets, offsets - low)
    spans = np.maximum(spans, spans.max() * 1e-4 or 1)
    peaks = np.abs(weights).max(axis=2)
    if kind.is_float:
        units = _FLOAT_MARGIN * np.sqrt(spans * spans.max()) / kind.top
    else:
        powers = rows.var(axis=0)
        rounded = np.count_nonzero(rows, axis=0) / len(rows)  # A zero is exact.

        def expected_error(units: Array) -> float:
            steps = (peaks * units).max(axis=1) / kind.top
            of_weights = np.square(steps) @ ((peaks > 0) @ (powers / np.square(units))) * weights.shape[2]
            return _UNIFORM * float((gains * rounded) @ np.square(units) + _LEFT_AFTER_COMPENSATION * of_weights)

        units = min(_smoothings(spans / kind.top, peaks.max(axis=0), gains, powers), key=expected_error)
    # The step is a power of two, near the weights' own scales, so that both lie well inside float16.
    step = float(np.exp2(np.rint(np.log2((peaks * units).max(axis=1).mean() / kind.top + 2.0**-24) / 2)))
    factors = as_stored(step / units, dtype)
    # Whole steps keep a zero exact.
    shifts = np.rint(-offsets * factors / step) * step
    return Activation(factors, shifts.astype(np.float32), step)


def _reach(seen: Array, scatter: Array, gains: Array) -> Array:
    """Return how far from its mean each channel is expected to go, given how far it went and how that varied.

    A quiet channel may be loud on other data. Its range grows for as long as that costs the output no more than
    the usual loud channel does, whatever units the channels are in.
    """
    effects = np.sqrt(np.maximum(gains, gains.max() * 1e-6 + 1e-30))
    own = seen + _MARGIN * scatter
    return np.maximum(own, np.quantile(own * effects, _LOUD) / effects).astype(np.float32)  # type: ignore[no-any-return]


def _smoothings(least: Array, peaks: Array, gains: Array, powers: Array) -> Iterator[Array]:
    """Yield choices of what one step is worth in each channel. None is below `least`, so none clips."""
    yield np.full_like(least, least.max())
    peaks, gains, powers = (np.maximum(x, x.max() * 1e-8 + 1e-30) for x in (peaks, gains, powers))
    for strength in _STRENGTHS:
        shape = least**strength / peaks ** (1 - strength)
        yield shape * (least / shape).max()
    # Without the bound, this shape would balance the error of each channel against that of its weights.
    balanced = (powers / gains) ** 0.25
    for level in np.quantile(least / balanced, (0.1, 0.3, 0.5, 0.7, 0.9, 0.97)):
        yield np.maximum(least, balanced * np.float32(level))
