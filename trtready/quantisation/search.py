"""Find the layers whose return to float16 saves the most loss for the least work."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


def sensitivities(
    units: Sequence[T], guess: Callable[[T], float], harm: Callable[[Sequence[T]], float], trials: int
) -> dict[T, float]:
    """Return each unit's part of the loss, given that `harm` measures that of any run of neighbours.

    The most harmful run is halved until the trials are spent. Within a run, the units share by `guess`.
    """
    runs = [(-float("inf"), 0, len(units))]
    singles = []
    while runs and trials >= 2:
        run = _, start, end = heapq.heappop(runs)
        if end - start < 2:
            singles.append(run)
            continue
        middle, trials = (start + end) // 2, trials - 2
        for first, last in ((start, middle), (middle, end)):
            heapq.heappush(runs, (-harm(units[first:last]), first, last))
    parts: dict[T, float] = {}
    for negated, start, end in (*singles, *runs):
        guesses = {unit: guess(unit) + 1e-12 for unit in units[start:end]}
        parts |= {unit: -negated * own / sum(guesses.values()) for unit, own in guesses.items()}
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
