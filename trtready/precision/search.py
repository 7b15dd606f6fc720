"""Find a small set of nodes whose return to float32 brings the error within the tolerance."""

import bisect
import heapq
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from trtready.precision.sensitivity import sensitivities
from trtready.precision.units import Unit

Passes = Callable[[list[str]], bool]
"""Judges the model with some more units in float32."""
Harm = Callable[[Collection[str]], float]
"""Measures the error with only some units in half precision."""

_BY_KIND, _BY_PLACE, _AGAIN = 8, 16, 8
"""The trials that share out the harm: for the first failure, and for each later one."""
_BISECTIONS, _RELEASES = 3, 16
"""The trials that find enough units, and that then give up those which are not needed."""
_PATIENCE = 10
"""This many failed releases in a row suggest an error that is spread over all the rest."""


@dataclass
class Search:
    """The units that have gone back to float32, by name. Each failure adds to them."""

    returned: list[str] = field(default_factory=list)
    _harms: dict[str, float] = field(default_factory=dict)

    def mend(self, units: Mapping[str, Unit], passes: Passes, harm: Harm, whole: float) -> None:
        """Return one or more of the `units`, which are in running order, or all of them if nothing less passes.

        `whole` is the harm of all.
        """
        is_known = units.keys() <= self._harms.keys()
        guesses = self._harms if is_known else _harms_by_kind(units, harm, whole)
        self._harms = sensitivities(list(units), guesses.__getitem__, harm, _AGAIN if is_known else _BY_PLACE, whole)
        order = sorted(units, key=lambda name: -self._harms[name] / units[name].worth)
        enough = set(_passing_start(order, units, passes))
        self.returned += _thinned({name: unit for name, unit in units.items() if name in enough}, passes)


def _harms_by_kind(units: Mapping[str, Unit], harm: Harm, whole: float) -> dict[str, float]:
    """Share the harm out by kind, which finds a culprit that each block repeats."""
    kinds: dict[Hashable, list[str]] = {}
    for name, unit in sorted(units.items(), key=lambda item: item[1].roundings):
        kinds.setdefault(unit.kind, []).append(name)

    def roundings(kind: Hashable) -> float:
        return sum(units[name].roundings for name in kinds[kind])

    def harm_of_kinds(some: Sequence[Hashable]) -> float:
        return harm([name for kind in some for name in kinds[kind]])

    by_kind = sensitivities(list(kinds), roundings, harm_of_kinds, _BY_KIND, whole)
    return {name: by_kind[unit.kind] / len(kinds[unit.kind]) for name, unit in units.items()}


def _passing_start(order: list[str], units: Mapping[str, Unit], passes: Passes) -> list[str]:
    """Return a short start of the order that passes. Each trial halves the worth that is in doubt."""
    low, high = 0, len(order)
    for _ in range(_BISECTIONS):
        if high - low < 2:
            break
        middle = low + _middle([units[name].worth for name in order[low:high]])
        low, high = (low, middle) if passes(order[:middle]) else (middle, high)
    return order[:high]


def _middle(worths: list[float]) -> int:
    """Return where to cut two or more items into two parts of about equal worth."""
    sums = list(itertools.accumulate(worths))
    return max(bisect.bisect_right(sums, sums[-1] / 2), 1)


def _thinned(units: Mapping[str, Unit], passes: Passes) -> list[str]:
    """Return the units to keep, given that keeping all of them passes and keeping none does not.

    Runs of neighbours are given up, the most valuable first, and a run that cannot be spared is halved.
    """
    costly = [name for name, unit in units.items() if unit.is_costly]
    names = [*costly, *(name for name, unit in units.items() if not unit.is_costly)]
    kept = set(range(len(names)))
    queue: list[tuple[float, int, int]] = []

    def add(start: int, end: int) -> None:
        if start < end:
            heapq.heappush(queue, (-sum(units[name].worth for name in names[start:end]), start, end))

    add(0, len(costly))
    add(len(costly), len(names))
    trials, failures = _RELEASES, 0
    while queue and trials and failures < _PATIENCE:
        _, start, end = heapq.heappop(queue)
        rest = kept.difference(range(start, end))
        trials -= bool(rest)
        if rest and passes([names[index] for index in sorted(rest)]):
            kept, failures = rest, 0
            continue
        failures += 1
        if end - start > 1:
            add(start, (start + end) // 2)
            add((start + end) // 2, end)
    return [names[index] for index in sorted(kept)]
