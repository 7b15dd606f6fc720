"""A quick measure of a conversion's error, for the search: one run, on the inputs on which the check failed.

Thresholds and selections are held at the reference's values, so that a near tie neither hides an error nor feigns one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trtready.backends.onnxruntime import RunError, RunTimeout
from trtready.checks.bounds import as_real, bounds_of
from trtready.checks.compare import gaps_between, is_float
from trtready.checks.excuses import Pair, holding
from trtready.checks.runnable import Runnable
from trtready.checks.tolerance import Tolerance
from trtready.graph.dtypes import Array
from trtready.inputs import Arrays

_FARTHEST = 1e6
"""An element that is more bounds off than this, or is no number, counts as this many."""


@dataclass(frozen=True)
class Screen:
    """The tensors that one conversion got wrong, with the values of the model in its own precision."""

    piece: holding.Piece
    bounds: Arrays
    whole: float
    """The harm of that conversion."""
    shows_the_fault: bool
    """Whether it turns that conversion down. An error that builds up over several steps may not show in one run."""

    @staticmethod
    def of(pair: Pair, wrong: Sequence[str], tolerance: Tolerance) -> "Screen | None":
        """`pair.subject` got these outputs wrong. Return None if it cannot be run in parts."""
        if not all(name in side.tensors for name in wrong for side in (pair.subject, pair.reference)):
            return None
        try:
            for piece in holding.pieces(pair, holding.at_decisions(pair, tolerance), wrong, tolerance):
                got = piece.holding(pair.subject).run(piece.feed)
                if failed := piece.assess(got).wrong:
                    break
        except RunError:
            return None
        piece = replace(piece, want={name: piece.want[name] for name in failed or piece.want})
        bounds = {
            name: bounds_of(name, array, piece.tolerances[name])[0] if array.size and is_float(array) else np.ones(1)
            for name, array in piece.want.items()
        }
        return Screen(piece, bounds, _harm(got, piece.want, bounds), bool(failed))

    @property
    def tensors(self) -> list[str]:
        return list(self.piece.want)

    def passes(self, converted: Runnable) -> bool:
        return self.piece.assess(_run(self.piece, converted)).passed

    def harm(self, converted: Runnable) -> float:
        """Return the error as a square, in which those of separate causes add up."""
        return _harm(_run(self.piece, converted), self.piece.want, self.bounds)


def _run(piece: holding.Piece, converted: Runnable) -> Arrays:
    """Return nothing for a conversion that does not run. Raises RunTimeout."""
    if not piece.want.keys() <= converted.tensors.keys():
        return {}
    try:
        return piece.holding(converted).run(piece.feed)
    except RunTimeout:
        raise
    except RunError:
        return {}


def _harm(got: Arrays, want: Arrays, bounds: Arrays) -> float:
    return sum(_squared_error(got.get(name), want[name], bound) for name, bound in bounds.items())


def _squared_error(got: Array | None, want: Array, bounds: Array) -> float:
    """The elements count in their fourth powers, since a check fails on the worst few."""
    if got is None or got.shape != want.shape:
        return _FARTHEST**2
    if not (want.size and is_float(want)):
        return float(np.count_nonzero(got != want))
    with np.errstate(all="ignore"):
        ratios = np.nan_to_num(gaps_between(as_real(got), as_real(want)) / bounds).clip(max=_FARTHEST)
    return float(np.sqrt(np.square(np.square(ratios)).mean(dtype=np.float64)))
