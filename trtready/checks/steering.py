"""Make up further inputs for what the usual ones leave unseen: a side of an If, or an output that never varies.

The values come from the graph's own constants, since those are what it compares its inputs with.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

import numpy as np

from trtready.backends.onnxruntime import RunError, RunTimeout
from trtready.checks.branches import TAKEN, Branch, branch_probe, branches_in
from trtready.checks.evidence import Evidence
from trtready.checks.runnable import FirstThatRuns, Runnable
from trtready.checks.samples import CPU_WORK
from trtready.checks.setup import CheckSetup, Trial
from trtready.graph import Node, Value, dtypes
from trtready.graph.dtypes import Array
from trtready.graph.operators import names
from trtready.graph.walk import reach, reads
from trtready.inputs import Feed
from trtready.profiles.cost import Cost

_COMPARISONS = names("Equal Greater GreaterOrEqual Less LessOrEqual")
_OFFSETS = names("Add Clip Max Min Sub")
_WORK = 4 * CPU_WORK
"""The multiply-adds that the search for branches may take, and that for outputs again."""
_MOST_GUESSES = 200
_MOST_CONSTANTS = 6
_NEAREST_NODES = 200
_LOUD, _QUIET = 50, 0.01
_LARGEST = 1e12
"""A larger constant is a fill value or stands for infinity."""


class Steering:
    """Follows which branches of a model the inputs of one check have taken."""

    def __init__(self, setup: CheckSetup, typed: Callable[[], Runnable], has_branches: bool) -> None:
        """`typed` returns the model with inferred types. It is not called for a model that needs no steering."""
        self._setup, self._make_typed, self._has_branches = setup, typed, has_branches
        self._taken: set[Branch] = set()

    @cached_property
    def typed(self) -> Runnable:
        return self._make_typed()

    @cached_property
    def branches(self) -> list[Branch]:
        return list(branches_in(self.typed.model.graph)) if self._has_branches else []

    @property
    def missed(self) -> list[Branch]:
        """The branches that no input has been seen to take."""
        return [branch for branch in self.branches if branch not in self._taken]

    def feeds(self, evidence: Evidence) -> Iterator[Trial]:
        """Yield further inputs, once the usual ones have been compared."""
        if not evidence.feeds:
            yield from self._until_one_runs(evidence)
        if evidence.feeds and evidence.unseen:
            yield from self._for_outputs(evidence)
        if evidence.feeds and self.branches:
            with ExitStack() as stack:
                yield from self._for_branches(evidence, stack)

    def _until_one_runs(self, evidence: Evidence) -> Iterator[Trial]:
        """An input that the reference refuses may be an index with an offset, such as a date."""
        points = self._setup.sampler.affordable()
        if points and not self._setup.feeds:
            base = self._setup.sampler.feed(*points[0])
            guesses = _guesses(self._setup, base, self._setup.prepared.model.graph.outputs, only_integers=True)
            for feed in self._affordable(guesses):
                yield Trial(feed)
                if evidence.feeds:
                    return

    def _for_outputs(self, evidence: Evidence) -> Iterator[Trial]:
        outputs = dict(zip(self.typed.model.output_names, self.typed.model.graph.outputs, strict=True))
        evidence.settle(name for name in evidence.unseen if name in outputs and _cannot_vary(outputs[name]))
        unseen = [outputs[name] for name in evidence.unseen if name in outputs]
        base = min(evidence.feeds, key=self._setup.work_of)
        for feed in self._affordable(_guesses(self._setup, base, unseen)):
            if not evidence.unseen:
                return
            yield Trial(feed)

    def _for_branches(self, evidence: Evidence, stack: ExitStack) -> Iterator[Trial]:
        probe = self.typed.variant(branch_probe(self.typed.model))
        runner, cost, sizing = FirstThatRuns([probe], stack), Cost(probe.model), self._setup.prepared.plan.sizing

        def takes(feed: Feed) -> set[Branch]:
            try:
                counts = runner.run(feed.arrays)[1][TAKEN]
            except RunTimeout:
                raise
            except RunError:
                return set()
            return {branch for branch, count in zip(self.branches, counts, strict=True) if count} - self._taken

        def work(feed: Feed) -> int:
            return cost.work(sizing.point_of(feed.shapes))

        compared = sorted(evidence.feeds, key=work)
        for feed in compared:
            if any(branch.computes for branch in self.missed) or (self.missed and work(feed) <= CPU_WORK):
                self._taken |= takes(feed)
        conditions = list(dict.fromkeys(branch.node[0] for branch in self.missed))
        for feed in self._affordable(_guesses(self._setup, compared[0], conditions), work):
            if not self.missed:
                return
            if new := takes(feed):
                yield Trial(feed)
                self._taken |= new if evidence.feeds[-1] is feed else set()

    def _affordable(self, feeds: Iterable[Feed], work: Callable[[Feed], int] | None = None) -> Iterator[Feed]:
        spent = 0
        for feed in itertools.islice(feeds, _MOST_GUESSES):
            spent += (work or self._setup.work_of)(feed)
            if spent > _WORK:
                return
            yield feed


def _cannot_vary(value: Value) -> bool:
    return not value.from_data or 0 in (value.shape or ())


def _guesses(setup: CheckSetup, base: Feed, goals: Sequence[Value], only_integers: bool = False) -> Iterator[Feed]:
    """Yield the base with one input changed at a time, then with other sizes. Only what reaches the goals changes."""
    nodes = list(reach((goal.node for goal in goals), lambda node: (value.node for value in reads(node))))
    operands = [*goals, *(value for node in nodes for value in reads(node))]
    inputs = dict.fromkeys(value.name for value in operands if value.node is None and value.name in base.arrays)
    numbers = _constants(nodes)
    per_input = [
        _changes(base, name, numbers, only_integers) for name in inputs if name not in setup.prepared.declared.values
    ]
    yield from filter(None, itertools.chain.from_iterable(itertools.zip_longest(*per_input)))
    if not only_integers:
        yield from _other_sizes(setup, base, numbers)


def _changes(base: Feed, name: str, numbers: Sequence[float], only_integers: bool) -> Iterator[Feed]:
    original = base.arrays[name]
    is_float = dtypes.from_numpy(original.dtype) in dtypes.FLOATS
    if is_float and only_integers:
        return
    for how, array in _floats(original, numbers) if is_float else _integers(original, numbers):
        label = f"{base.label}, with {name} {how}"
        yield replace(base, label=label, arrays=base.arrays | {name: array}, real=False, unusual=is_float)


def _floats(base: Array, numbers: Sequence[float]) -> Iterator[tuple[str, Array]]:
    values = base.astype(np.float64)
    changes = {f"around {number:g}": values + number for number in numbers if abs(number) > 1}
    changes |= {"loud": values * _LOUD, "quiet": values * _QUIET, "positive": abs(values), "negative": -abs(values)}
    changes |= {f"around {-number:g}": values - number for number in numbers if abs(number) > 1}
    changes |= {f"beyond {number:g}": abs(values * number) + number * 2 for number in numbers if number > 0}
    changes |= {f"all {number:g}": np.full(base.shape, number) for number in (0, *numbers)}
    with np.errstate(over="ignore"):
        arrays = {how: np.asarray(array).astype(base.dtype) for how, array in changes.items()}
    return ((how, array) for how, array in arrays.items() if np.isfinite(array).all())


def _integers(base: Array, numbers: Sequence[float]) -> Iterator[tuple[str, Array]]:
    if base.dtype.kind not in "biu":
        return
    least, most = (0, 1) if base.dtype == bool else (np.iinfo(base.dtype).min, np.iinfo(base.dtype).max)
    whole = [int(number) for number in numbers]
    steps = np.arange(base.size).reshape(base.shape) % 3
    for number in whole if base.size > 1 else ():
        if least <= number <= most - 2:
            yield f"from {number}", (number + steps).astype(base.dtype)
    for number in dict.fromkeys([*whole, 0, 1, *(n + step for n in whole for step in (1, -1)), *(-n for n in whole)]):
        if least <= number <= most:
            yield f"all {number}", np.full(base.shape, number, base.dtype)


def _constants(nodes: Sequence[Node]) -> list[float]:
    """Return the lone constants that these nodes compare with, add or subtract, those of comparisons first."""
    ranked = [node for ops in (_COMPARISONS, _OFFSETS) for node in nodes if node.op in ops][:_NEAREST_NODES]
    lone = (value.tensor for node in ranked for value in node if value.tensor and value.tensor.size == 1)
    numbers = (float(tensor.numpy().flat[0]) for tensor in lone if tensor.dtype != dtypes.STRING)
    return list(dict.fromkeys(number for number in numbers if abs(number) < _LARGEST))[:_MOST_CONSTANTS]


def _other_sizes(setup: CheckSetup, base: Feed, numbers: Sequence[float]) -> Iterator[Feed]:
    """Yield inputs with one size at or next to a constant, within the profile."""
    plan = setup.prepared.plan
    start = plan.sizing.point_of(base.shapes)
    for low, _, high in plan.points:
        limits = {symbol: (low[symbol], high[symbol]) for symbol in low}
        for symbol, number, step in itertools.product(low, numbers, (0, 1, -1)):
            size = int(number) + step
            if low[symbol] <= size <= high[symbol] and size != start.get(symbol):
                point = plan.sizing.nearest(low | start | {symbol: size}, [symbol], limits)
                if point and setup.sampler.cost.work(point) <= _WORK:
                    yield setup.sampler.feed("steered", point)
