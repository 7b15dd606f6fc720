"""Find a small set of nodes whose return to float32 brings the error within the tolerance."""

import heapq
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

_PATIENCE = 32
"""Halving fails about 2n times before it gets between n culprits that are spread evenly."""


def fewest(
    cheap: Sequence[T], costly: Sequence[T], worth: Callable[[T], float], passes: Callable[[list[T]], bool], trials: int
) -> list[T]:
    """Return items to keep, given that keeping all of them passes and keeping none does not.

    Runs of neighbours are given up, the most valuable first, and a run that cannot be spared is halved.
    The set in hand always passes, so the search can stop after any trial. It gives up after many failures in a row,
    which suggest an error that is spread over all the rest.
    """
    items = [*costly, *cheap]
    kept = set(range(len(items)))
    queue: list[tuple[float, int, int]] = []

    def add(start: int, end: int) -> None:
        if start < end:
            heapq.heappush(queue, (-sum(map(worth, items[start:end])), start, end))

    add(0, len(costly))
    add(len(costly), len(items))
    failures = 0
    while queue and trials and failures < _PATIENCE:
        _, start, end = heapq.heappop(queue)
        rest = kept.difference(range(start, end))
        trials -= bool(rest)
        if rest and passes([items[index] for index in sorted(rest)]):
            kept, failures = rest, 0
            continue
        failures += 1
        if end - start > 1:
            add(start, (start + end) // 2)
            add((start + end) // 2, end)
    return [items[index] for index in sorted(kept)]
