"""The contents of tensors. A fill is a function of a NumPy generator, a type, a shape and the number of the run."""

import numpy as np

from .sizes import at

FLOATS = ["float32", "float32", "float32", "float16", "float64"]
SINGLE_OR_HALF = ["float32", "float32", "float32", "float16"]
INDICES = ["int64", "int32"]
NARROW = ["int8", "uint8", "int16", "uint16", "uint32", "uint64"]
INTEGERS = INDICES + NARROW
BYTES = ["int8", "uint8"]
EVERY_TYPE = [*FLOATS, *INTEGERS, "bool"]


def ordinary(random, dtype, shape, run):
    """Small numbers, which often tie and include both zeros."""
    if dtype.kind == "b":
        return random.random(shape) < random.choice([0, 0.5, 0.5, 0.5, 1])
    if dtype.kind != "f":
        return random.integers(0 if dtype.kind == "u" else -6, 7, shape)
    numbers = random.normal(size=shape) * 2
    return np.round(numbers) if random.random() < 0.3 else numbers


def edges(nan=True, infinite=True, limits=True):
    """Return a fill in which half of the runs have NaN, infinities or numbers at the type's limits."""

    def fill(random, dtype, shape, run):
        numbers = np.asarray(ordinary(random, dtype, shape, run)).astype(dtype)
        special = _special(random, dtype, nan, infinite, limits)
        if not special or random.random() < 0.5:
            return numbers
        return np.where(random.random(shape) < 0.3, random.choice(np.array(special, dtype), shape), numbers)

    return fill


def _special(random, dtype, nan, infinite, limits):
    if dtype.kind == "f":
        # float64 is narrowed on purpose, so its own limits are out of reach.
        info = np.finfo(np.float32 if dtype.itemsize == 8 else dtype)
        return [np.nan] * nan + [np.inf, -np.inf] * infinite + [info.max, info.min, info.tiny] * limits
    if dtype.kind == "b" or not limits:
        return []
    info = np.iinfo(dtype)
    words = [number for number in (2**24 + 1, 2**31 - 1, 2**31, 2**32 + 1) if number < info.max]
    anywhere = random.integers(info.min, info.max, 4, dtype, endpoint=True).tolist()
    return [info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1, *words, *anywhere]


ANY = edges()
ORDERED = edges(nan=False)
"""For operators that compare, where ONNX leaves the place of NaN open."""
WIDE = edges(nan=False, infinite=False)
NOT_FINITE = edges(limits=False)
"""For sums, whose order of addition decides whether numbers at the limits overflow."""


def between(low, high):
    """Return a fill from `low` to `high`, both included. Either may be a dynamic size."""

    def fill(random, dtype, shape, run):
        first, last = at(low, run), at(high, run)
        if dtype.kind == "f":
            return random.uniform(first, last, shape)
        return random.integers(first, max(first, last), shape, endpoint=True)

    return fill


def one_of(*choices):
    return lambda random, dtype, shape, run: random.choice(np.array(choices, dtype), shape)


def exactly(content):
    """Return a fill with these numbers or dynamic sizes."""
    return lambda random, dtype, shape, run: np.reshape(at(content, run), shape)


def normal(deviation):
    return lambda random, dtype, shape, run: random.normal(size=shape) * deviation


def whole_range(random, dtype, shape, run):
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def eighths(random, dtype, shape, run):
    """Numbers whose small sums and products are exact, so that the order of the steps cannot flip a later choice."""
    return random.integers(-24, 25, shape) / 8


POWERS_OF_TWO = one_of(0.0625, 0.125, 0.25, 0.5, 1)
"""Scales that divide exactly, so that a tie in quantisation is the same tie on both sides."""


def invertible(random, dtype, shape, run):
    """Well-conditioned matrices, with their rows shuffled so that they need pivoting."""
    matrices = random.uniform(-1, 1, shape) / max(shape[-1], 1) + 2 * np.eye(shape[-1])
    return matrices[..., random.permutation(shape[-1]), :]
