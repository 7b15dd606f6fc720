"""Made-up arrays of each kind: noise, pictures, sound, masks and matrices."""

from collections.abc import Sequence
from typing import Literal

import ml_dtypes
import numpy as np
from numpy.random import Generator

from trtready.checks.roles import Scale
from trtready.graph import dtypes
from trtready.graph.dtypes import Array

Side = Literal["left", "right"]


def at_scale(scale: Scale, shape: Sequence[int], random: Generator) -> Array:
    """Return a picture or a sound at one of its usual scales."""
    if scale == "normalised":
        return random.standard_normal(shape, np.float32)
    if scale in ("0..1", "0..255"):
        return picture(shape, random) * (255 if scale == "0..255" else 1)
    return _sound(shape, random) * (32767 if scale == "16-bit" else 1)


def picture(shape: Sequence[int], random: Generator) -> Array:
    """Return coloured rectangles in 0..1, which give a detector something to find, or else uniform noise."""
    noise = random.random(shape, np.float32)
    if len(shape) > 2 and shape[-1] <= 4 and min(shape[-3:-1]) >= 16:
        return np.moveaxis(picture([*shape[:-3], shape[-1], *shape[-3:-1]], random), -3, -1)
    if len(shape) < 3 or min(shape[-2:]) < 16:
        return noise
    height, width = shape[-2:]
    flat = np.full(shape, 0.45, np.float32)
    for _ in range(12):
        top, left = random.integers(height), random.integers(width)
        flat[..., top : top + height // 3, left : left + width // 3] = random.random((*shape[:-2], 1, 1))
    return 0.9 * flat + 0.1 * noise


def _sound(shape: Sequence[int], random: Generator) -> Array:
    """Return a tone with noise, in -1..1. A tone puts all its power in one bin of a spectrum."""
    times = np.arange(np.prod(shape)).reshape(shape)
    tone: Array = 0.5 * np.sin(random.uniform(0.05, 0.3) * times)
    return np.asarray(np.clip(tone + random.normal(0, 0.15, shape), -1, 1))


def mask(shape: Sequence[int], random: Generator, side: Side = "right", full_rows: int = 1) -> Array:
    """Return ones, with up to half of each row as padding, except in the first `full_rows`."""
    ones = np.ones(shape)
    if len(shape) > 1 and ones.size:
        rows = ones.reshape(-1, shape[-1])
        kept = random.integers((shape[-1] + 1) // 2, max(shape[-1], 2), (len(rows), 1))
        rows[full_rows:] = np.arange(shape[-1]) < kept[full_rows:]
    return ones[..., ::-1] if side == "left" and ones.ndim else ones


def additive_mask(shape: Sequence[int], random: Generator, dtype: int, side: Side) -> Array:
    """Return zeros with a fill for the padding: -10,000 on the right, or the type's lowest number on the left.

    A square mask with left padding is causal too, as a decoder's is, so that its first rows are all masked.
    In half precision such rows are mere rounding error, so there it is not.
    """
    keep = mask(shape, random, side, full_rows=0)
    if side == "right":
        return np.where(keep, 0, -1e4)
    if len(shape) > 2 and shape[-1] == shape[-2] and dtype not in dtypes.HALVES:
        keep = np.tril(keep)
    lowest = ml_dtypes.finfo(dtypes.to_numpy(dtype)).min  # type: ignore[no-untyped-call]
    return np.where(keep, 0, max(float(lowest), float(np.finfo(np.float32).min)))


def covariance(shape: Sequence[int], random: Generator) -> Array:
    """Return well-conditioned symmetric matrices with a diagonal near 1."""
    samples = random.standard_normal((*shape[:-1], 8 * shape[-1]))
    product: Array = samples @ samples.swapaxes(-1, -2) / max(samples.shape[-1], 1)
    return product
