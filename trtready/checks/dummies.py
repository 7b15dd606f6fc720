"""Tell real inputs from the placeholders that people pass to `--inputs`, which vouch for nothing."""

from collections.abc import Mapping, Sequence

import numpy as np

from trtready.graph.dtypes import Array
from trtready.inputs import Feed
from trtready.profiles.readings import Reading

_SMALL = 8
"""Normal and uniform random numbers stay below this."""
_LARGE = 100
"""Constants of this size show that an input is not that small."""


def vouching(feeds: Sequence[Feed], readings: Mapping[str, Reading]) -> list[Feed]:
    """Return the user's inputs that show how large the real ones are."""
    return [feed for feed in feeds if not _is_dummy(feed, readings)]


def _is_dummy(feed: Feed, readings: Mapping[str, Reading]) -> bool:
    """A mask of ones or a state of zeros is real, beside other inputs that are."""
    arrays = {name: array for name, array in feed.arrays.items() if array.size and array.dtype.kind not in "OSU"}
    if all(_is_blank(array) for array in arrays.values()):
        return True
    floats = [array for array in arrays.values() if array.dtype.kind in "fV"]
    if floats and all(map(_is_blank, floats)) and all(a.size == 1 or _is_blank(a) for a in arrays.values()):
        return True
    return any(_is_too_small(array, readings[name]) for name, array in arrays.items() if name in readings)


def _is_blank(array: Array) -> bool:
    return not array.any() or bool((array == 1).all())


def _is_too_small(array: Array, reading: Reading) -> bool:
    if reading.in_float64 and reading.cancels and array.size > 1 and _is_blank(array):
        return True
    is_measurement = array.dtype.kind == "f" or reading.in_float64
    return is_measurement and reading.magnitude >= _LARGE and float(np.abs(array).max()) < _SMALL
