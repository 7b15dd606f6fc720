"""How far each element of a float tensor may be off. One large number must hide no small one."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trtready.checks import tolerance as limits
from trtready.checks.tolerance import Tolerance
from trtready.graph.dtypes import Array

Index = tuple[slice, ...]
_MOST_PARTS = 256
_NEAR_FILL = 0.99
"""Scores to which a fill was added lie beyond this share of the lowest."""
_SHORT_PART = 0.1
"""A part with few elements may be near zero by chance. Its scale is at least this share of the output's, or of 1."""


def as_real(array: Array) -> Array:
    """Return the array in a type that NumPy computes quickly, with at least one axis."""
    return np.atleast_1d(array.astype(np.float64 if array.dtype == np.float64 else np.float32, copy=False))


def bounds_of(name: str, want: Array, tolerance: Tolerance) -> tuple[Array, float, float]:
    """Return each element's bound, the rtol in it, and the least atol."""
    bar, meaning = tolerance.bar, tolerance.meaning(name)
    want = as_real(want)
    size = np.abs(want, where=np.isfinite(want), out=np.zeros_like(want))
    given_rtol, given_atol = tolerance.given(name)
    rtol = bar.rtol if given_rtol is None else given_rtol
    bounds = size * rtol
    if given_atol is not None:
        return (bounds + given_atol) * tolerance.margin, rtol, given_atol
    size[~ordinary(want)] = 0
    whole, least_atol = _mean(size) or limits.NO_SCALE, np.inf
    for index in parts(want.shape, meaning.cuts):
        part, magnitudes = bounds[index], size[index]
        atol = np.maximum(bar.share * _scales(magnitudes, whole), bar.least)
        least_atol = min(least_atol, float(atol.min()))
        part += atol
        if given_rtol is not None:
            continue
        if meaning.probabilities and _are_probabilities(want[index]):
            part += limits.LOGIT_SPAN * bar.rtol * magnitudes * (1 - magnitudes)
        elif magnitudes.max() < limits.WHOLE_NUMBERS and _are_whole(magnitudes):
            np.minimum(part, limits.WHOLE_BOUND, out=part)
    bounds *= tolerance.margin
    return bounds, rtol, least_atol


def parts(shape: Sequence[int], cuts: Mapping[int, Sequence[int]]) -> Iterator[Index]:
    """Yield the index of each block into which the cuts divide a tensor."""
    axes, count = [], 1
    for axis, size in enumerate(shape):
        inner = [cut for cut in cuts.get(axis, ()) if 0 < cut < size]
        inner = inner if count * (len(inner) + 1) <= _MOST_PARTS else []
        count *= len(inner) + 1
        axes.append([slice(start, end) for start, end in itertools.pairwise([0, *inner, size])])
    return itertools.product(*axes)


def slice_sums(array: Array) -> Iterator[Array]:
    """Yield, for each axis that has several, the sums of the slices across it. They broadcast against the array."""
    for axis in range(array.ndim):
        if array.shape[axis] > 1 and array.size // array.shape[axis] >= limits.FEW:
            others = tuple(other for other in range(array.ndim) if other != axis)
            yield array.sum(others, np.float64, keepdims=True)


def ordinary(values: Array) -> Array:
    """Return where the values are finite, and no fill value such as a mask's -3.4e38."""
    finite: Array = np.isfinite(values)
    lowest, highest = values.min(where=finite, initial=0), values.max(where=finite, initial=0)
    rest, fills = finite, []
    if lowest <= -limits.FILL:
        rest, fills = rest & (values > _NEAR_FILL * lowest), [-lowest]
    if highest >= limits.FILL and np.count_nonzero(values == highest) > 1:  # A lone one may be a spectrum's peak.
        rest, fills = rest & (values != highest), [*fills, highest]
    if not fills or not rest.any():
        return finite
    return rest if np.abs(values).max(where=rest, initial=0) < max(fills) / 10 else finite


def _scales(magnitudes: Array, whole: float) -> Array:
    """Return each element's scale: the least mean magnitude among its part and the slices that it lies in.

    Zeros do not count, since after a Relu or in padding they say nothing about the size of an error.
    """
    live = magnitudes > 0
    own = _mean(magnitudes)
    if np.count_nonzero(live) < limits.FEW:
        return np.asarray(max(own, _SHORT_PART * min(whole, 1)), magnitudes.dtype)
    scales = np.asarray(own, magnitudes.dtype)
    for sums, counts in zip(slice_sums(magnitudes), slice_sums(live), strict=True):
        means = np.where(counts >= limits.FEW, sums / np.maximum(counts, 1), own)
        scales = np.minimum(scales, np.maximum(means, limits.LEAST_SLICE * own).astype(magnitudes.dtype))
    return scales


def _mean(magnitudes: Array) -> float:
    return float(magnitudes.sum(dtype=np.float64)) / max(int(np.count_nonzero(magnitudes)), 1)


def _are_probabilities(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def _are_whole(magnitudes: Array) -> bool:
    head = magnitudes.flat[: limits.FEW]
    return not (head % 1).any() and not (magnitudes % 1).any()


def most_gap(name: str, want: Array, tolerance: Tolerance) -> Iterator[tuple[Index, float]]:
    """Yield each part that holds probabilities, with the most that one of them may move, long tail or not."""
    meaning = tolerance.meaning(name)
    for index in parts(want.shape, meaning.cuts) if meaning.probabilities else ():
        if _are_probabilities(want[index]):
            yield index, tolerance.margin * (tolerance.bar.share + tolerance.bar.rtol)
