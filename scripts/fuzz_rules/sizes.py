"""Dynamic sizes, which have one value in each run of a model."""

import operator
from dataclasses import dataclass

RUNS = 3


@dataclass(frozen=True, eq=False)
class Size:
    """A dynamic dimension. Arithmetic gives another, which the model declares under a name of its own."""

    by_run: tuple[int, ...]

    def _with(self, function, other):
        return Size(tuple(function(own, at(other, run)) for run, own in enumerate(self.by_run)))

    def __add__(self, other):
        return self._with(operator.add, other)

    def __sub__(self, other):
        return self._with(operator.sub, other)

    def __mul__(self, other):
        return self._with(operator.mul, other)

    def __floordiv__(self, other):
        return self._with(operator.floordiv, other)

    __radd__ = __add__
    __rmul__ = __mul__


def at(size, run):
    """Return a size, or a list of them, as it is in one run."""
    if isinstance(size, list | tuple):
        return [at(part, run) for part in size]
    return size.by_run[run] if isinstance(size, Size) else size


def least(size):
    return min(size.by_run) if isinstance(size, Size) else size


def is_static(shape):
    return not any(isinstance(size, Size) for size in shape)
