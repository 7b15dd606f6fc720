"""How far each element of a float tensor may be off. One large number must hide no small one."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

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
    size, kept = np.abs(want), ordinary(want)
    has_others = not kept.all()
    if has_others:
        size[~np.isfinite(want)] = 0
    given_rtol, given_atol = tolerance.given(name)
    rtol = bar.rtol if given_rtol is None else given_rtol
    bounds = size * rtol
    if given_atol is not None:
        return (bounds + given_atol) * tolerance.margin, rtol, given_atol
    if has_others:
        size[~kept] = 0
    whole, least_atol = functools.cache(lambda: _mean(size) or limits.NO_SCALE), np.inf
    for index in parts(want.shape, meaning.cuts):
        part, magnitudes = bounds[index], size[index]
        atols = (np.maximum(bar.share * scale, bar.least) for scale in _scales(magnitudes, whole))
        atol = functools.reduce(np.minimum, atols)
        least_atol = min(least_atol, float(atol.min()))
        part += atol
        if given_rtol is not None:
            continue
        if meaning.probabilities and _are_probabilities(want[index]):
            part += limits.LOGIT_SPAN * bar.rtol * magnitudes * (1 - magnitudes)
        elif _are_whole(magnitudes) and magnitudes.max() < limits.WHOLE_NUMBERS:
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
    axes = [axis for axis, size in enumerate(array.shape) if size > 1 and array.size // size >= limits.FEW]
    for half in filter(None, (axes[: len(axes) // 2], axes[len(axes) // 2 :])):  # Two passes serve any rank.
        table = _summed_onto(array, half)
        yield from (_summed_onto(table, [axis]) for axis in half)


def _summed_onto(array: Array, axes: Sequence[int]) -> Array:
    sums: Array = array.sum(tuple(axis for axis in range(array.ndim) if axis not in axes), np.float64, keepdims=True)
    return sums


def ordinary(values: Array) -> Array:
    """Return where the values are finite, and no fill value such as a mask's -3.4e38."""
    finite: Array = np.isfinite(values)
    where = True if finite.all() else finite  # A mask makes a reduction several times slower.
    lowest, highest = values.min(where=where, initial=0), values.max(where=where, initial=0)
    rest, fills = finite, []
    if lowest <= -limits.FILL:
        rest, fills = rest & (values > _NEAR_FILL * lowest), [-lowest]
    if highest >= limits.FILL and np.count_nonzero(values == highest) > 1:  # A lone one may be a spectrum's peak.
        rest, fills = rest & (values != highest), [*fills, highest]
    if not fills or not rest.any():
        return finite
    return rest if np.abs(values).max(where=rest, initial=0) < max(fills) / 10 else finite


def _scales(magnitudes: Array, whole: Callable[[], float]) -> Iterator[Array]:
    """Yield the mean magnitude of a part, and those of its slices. An element's scale is the least that it lies in.

    Zeros do not count, since after a Relu or in padding they say nothing about the size of an error.
    """
    live = magnitudes > 0
    count = int(np.count_nonzero(live))
    if count < limits.FEW:
        yield np.asarray(max(_mean(magnitudes), _SHORT_PART * min(whole(), 1)), magnitudes.dtype)
        return
    totals = list(slice_sums(magnitudes))
    own = float((totals[0] if totals else magnitudes).sum(dtype=np.float64)) / count
    yield np.asarray(own, magnitudes.dtype)
    sizes = slice_sums(live) if count < live.size else (np.asarray(count // sums.size) for sums in totals)
    for sums, counts in zip(totals, sizes, strict=True):
        means = np.where(counts >= limits.FEW, sums / np.maximum(counts, 1), own)
        yield np.maximum(means, limits.LEAST_SLICE * own).astype(magnitudes.dtype)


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
