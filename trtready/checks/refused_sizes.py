"""Narrow a proposed profile to the sizes at which the original runs, where shapes alone did not show them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from trtready.backends.onnxruntime import RunError, RunTimeout
from trtready.checks.narrowing import last_that_works, moved, proposed_at
from trtready.checks.references import references
from trtready.checks.run import Findings
from trtready.checks.runnable import FirstThatRuns
from trtready.checks.samples import CPU_WORK, MOST_ELEMENTS, STYLES
from trtready.checks.setup import CheckSetup
from trtready.graph.dims import Symbol
from trtready.inputs import Arrays
from trtready.outcome import Narrowing
from trtready.profiles.plan import rises
from trtready.profiles.sizing import Point

_MOST_RUNS = 200
"""The search ends, with no result, after the work of this many of its largest runs."""
_USUAL_SIZES = sorted({factor << shift for factor in (1, 3, 5, 7) for shift in range(13)})
"""What is tried where the original runs at no size so far."""


class _Undecided(Exception):
    """The search ran out of work, time or memory, which says nothing about the model."""


def narrow_to_what_runs(setup: CheckSetup, findings: Findings) -> Narrowing | None:
    """Return other profiles if the original refuses a proposed size. Nothing is run unless it has refused some size."""
    plan, compared = setup.prepared.plan, [feed.shapes for feed in findings.evidence.feeds]
    has_refused = not compared or any(not feed.real and feed.shapes not in compared for feed in findings.refused)
    if not has_refused or not plan.proposed or setup.prepared.foreign_nodes:
        return None
    with ExitStack() as stack:
        # onnx.reference takes sizes that no operator allows, so it has no say here.
        native = (reference for reference in references(setup) if reference.provider != "reference")
        search = _Search(setup, FirstThatRuns(native, stack, skips_out_of_memory=True), findings)
        try:
            profiles = plan.with_given_sizes([search.narrowed(points) or points for points in plan.points])
        except _Undecided:
            return None
    if profiles is None or profiles == plan.points:
        return None
    changes = dict.fromkeys(
        f"{symbol.name} is {_spelled(new, symbol)} and not {_spelled(old, symbol)}"
        for old, new in zip(plan.points, profiles, strict=True)
        for symbol in old[0]
        if symbol.name in plan.proposed and _spelled(old, symbol) != _spelled(new, symbol)
    )
    note = f"In trial runs the original refused sizes that were proposed, so {', '.join(changes)}."
    return Narrowing.of(profiles, note)


def _spelled(points: Sequence[Point], symbol: Symbol) -> str:
    return ":".join(str(point[symbol]) for point in points)


def _groups(symbols: Sequence[Symbol], *points: Point) -> list[tuple[Symbol, ...]]:
    """Return the dimensions that are equal at all these points as groups, and then each dimension alone."""
    equals = (tuple(s for s in symbols if all(point[s] == point[symbol] for point in points)) for symbol in symbols)
    return list(dict.fromkeys([*equals, *((symbol,) for symbol in symbols)]))


class _Search:
    def __init__(self, setup: CheckSetup, original: FirstThatRuns, findings: Findings) -> None:
        self._setup, self._original, self._sizing = setup, original, setup.prepared.plan.sizing
        self._cost, self._free = setup.sampler.cost, [proposed_at(setup, end) for end in range(3)]
        self._tried = [point for _, point in setup.sampler.affordable()]
        self._real = [self._sizing.point_of(feed.shapes) for feed in findings.evidence.feeds if feed.real]
        self._known = {str(feed.shapes): True for feed in findings.evidence.feeds}
        self._most_work = max([CPU_WORK, *map(self._cost.work, self._tried)])
        self._work_left = _MOST_RUNS * self._most_work

    def narrowed(self, points: Sequence[Point]) -> list[Point] | None:
        """Return one profile's min, opt and max as they run, or None if no such profile is found."""
        low, best, high = points
        within = [point for point in self._tried if rises([low, point, high])]
        if not within:
            return None
        largest = high if self._is_affordable(high) else max(within, key=self._cost.work)
        start = self._start(best, within)
        if start is None:
            return None
        ends = [self._toward(start, low, 0), self._toward(start, largest, 2)]
        # Where a size ran as far as the budget let it be tried, the rest of its range stays.
        untried = {
            s: max(high[s], ends[1][s]) for s in high if ends[1][s] >= largest[s] and s not in self._sizing.follows
        }
        top = moved(self._sizing, ends[1], untried)
        if top is None:
            return None
        inside = {s: min(max(best[s], ends[0][s]), top[s]) for s in self._free[1]}
        middle = start if self._is_affordable(best) else moved(self._sizing, best, inside)
        if middle is None or not rises([ends[0], middle, top]):
            return None
        loses_real = any(rises([low, real, high]) and not rises([ends[0], real, top]) for real in self._whole_real())
        return None if loses_real else [ends[0], middle, top]

    def _whole_real(self) -> Iterator[Point]:
        return (point for point in self._real if point.keys() == set(self._sizing.symbols))

    def _start(self, best: Point, within: Sequence[Point]) -> Point | None:
        """Return a point that runs: the opt, or the nearest to it. If the opt costs too much, it is a smaller one."""
        if not self._is_affordable(best):
            return next(filter(self._runs, sorted(within, key=self._cost.work, reverse=True)), None)
        if self._runs(best):
            return best
        others = (point for point in self._others(best, within) if point and self._is_affordable(point))
        found = next(filter(self._runs, others), None)
        return found and self._toward(found, best, 1)

    def _others(self, best: Point, within: Sequence[Point]) -> Iterator[Point | None]:
        """Yield the points that were tried anyway, then usual sizes for equal dimensions together, and for each."""
        free = self._free[1]
        for point in (*self._whole_real(), *within):
            yield moved(self._sizing, best, {symbol: point[symbol] for symbol in free})
        for group in sorted(_groups(free, best), key=lambda group: -best[group[0]]):
            for size in sorted(_USUAL_SIZES, key=lambda size: abs(size - best[group[0]])):
                yield moved(self._sizing, best, dict.fromkeys(group, size))

    def _toward(self, start: Point, goal: Point, end: int) -> Point:
        """Return the goal if it runs, or else how far each proposed size gets in turn, from a start that does.

        Where even the sizes that the user gave do not run, no proposal is at fault, and the goal stays.
        """
        if rises([goal, start] if end == 0 else [start, goal]) and self._runs(goal):
            return goal
        free = self._free[end]
        point = moved(self._sizing, goal, {symbol: start[symbol] for symbol in free})
        if point is None or not self._runs(point):
            return goal
        ahead = [symbol for symbol in free if (goal[symbol] - start[symbol]) * (end - 1) >= 0]
        for group in _groups(ahead, start, goal):
            # Dimensions that must be equal can only move together, so they go first. Each then goes on alone.
            point = self._along(point, group, goal[group[0]])
        return point

    def _along(self, point: Point, group: Sequence[Symbol], goal: int) -> Point:
        def works(size: int) -> bool:
            return self._runs(moved(self._sizing, point, dict.fromkeys(group, size)))

        size = goal if works(goal) else last_that_works(point[group[0]], goal, works)
        return moved(self._sizing, point, dict.fromkeys(group, size)) or point

    def _is_affordable(self, point: Point) -> bool:
        return self._cost.work(point) <= self._most_work and self._cost.largest(point) <= MOST_ELEMENTS

    def _runs(self, point: Point | None) -> bool:
        """Whether the original takes some values of these sizes."""
        if point is None:
            return False
        key = str(self._sizing.shapes(point))
        if key not in self._known:
            if self._cost.work(point) > self._work_left or self._cost.largest(point) > MOST_ELEMENTS:
                raise _Undecided
            self._known[key] = any(self._takes(arrays, point) for arrays in self._fillings(point))
        return self._known[key]

    def _fillings(self, point: Point) -> Iterator[Arrays]:
        """Yield many kinds of values, with every flag on and off, since a refusal of values says nothing of a size."""
        sampler = self._setup.sampler
        yield from (sampler.stretched(real, "trial", point).arrays for real in self._setup.feeds[:1])
        yield from (sampler.feed("trial", point, style).arrays for style in STYLES)
        ones = sampler.feed("trial", point, "ones").arrays
        yield ones | {name: np.zeros_like(array) for name, array in ones.items() if array.dtype.kind in "biu"}

    def _takes(self, arrays: Arrays, point: Point) -> bool:
        self._work_left -= self._cost.work(point)
        try:
            self._original.run(arrays)
        except RunError as error:
            if isinstance(error, RunTimeout) or self._original.out_of_memory or not self._original.refused_last_feed:
                raise _Undecided from None
            return False
        return True
