"""Find the units whose return to a wider type saves the most error for the least work."""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

_LEAST_REST = 0.5
"""Harms add up only roughly, so the rest of a run's harm stands for its other half only if it is this large."""


def sensitivities(
    units: Sequence[T],
    guess: Callable[[T], float],
    harm: Callable[[Sequence[T]], float],
    trials: int,
    whole: float = math.inf,
) -> dict[T, float]:
    """Return each unit's part of the error, given that `harm` measures that of any run of neighbours.

    The most harmful run is halved until the trials are spent. Within a run, the units share by `guess`.
    `whole` is the harm of all units, if that is known.
    """
    runs = [(-whole, 0, len(units))]
    singles = []
    while runs and trials >= 2:
        run = negated, start, end = heapq.heappop(runs)
        if end - start < 2:
            singles.append(run)
            continue
        middle = (start + end) // 2
        later, trials = harm(units[middle:end]), trials - 1
        earlier = -negated - later
        if not _LEAST_REST * -negated <= earlier < math.inf:
            earlier, trials = harm(units[start:middle]), trials - 1
        heapq.heappush(runs, (-earlier, start, middle))
        heapq.heappush(runs, (-later, middle, end))
    parts: dict[T, float] = {}
    for negated, start, end in (*singles, *runs):
        guesses = {unit: guess(unit) + 1e-12 for unit in units[start:end]}
        total = sum(guesses.values())
        parts |= {unit: -negated * own / total for unit, own in guesses.items()}
    return parts


def in_order_of_return(
    harms: Mapping[T, float], cost: Callable[[T], float], share: Callable[[T], float], spare: float
) -> list[T]:
    """Return the units by their harm for their cost, as far as their shares add up to no more than `spare`."""
    chosen = []
    for unit in sorted(harms, key=lambda unit: -harms[unit] / cost(unit)):
        if share(unit) <= spare:
            spare -= share(unit)
            chosen.append(unit)
    return chosen
