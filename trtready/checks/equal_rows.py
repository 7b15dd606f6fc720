"""The check of an axis that is called a batch: equal rows must give equal results, up to the profile's max.

An export that unrolled a loop over its example's rows has a dynamic batch in name only.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trtready.backends.onnxruntime import RunError, RunTimeout
from trtready.checks.batch_axes import Batch, batch_of, has_a_batch, node_that_picks_rows
from trtready.checks.compare import compare, shows_nothing
from trtready.checks.narrowing import last_that_works, moved, proposed_at
from trtready.checks.references import references
from trtready.checks.runnable import FirstThatRuns
from trtready.checks.samples import CPU_WORK, STYLES
from trtready.checks.setup import CheckSetup
from trtready.checks.variants import random_tensors
from trtready.graph import Node
from trtready.graph.dtypes import Array
from trtready.inputs import Arrays
from trtready.outcome import Narrowing, Outcome
from trtready.rewrite.findings import blocker_at

_MOST_WORK = 4 * CPU_WORK
"""Multiply-adds that the largest batch may take."""
_SMALL_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16)
_MOST_ROWS = 8
"""How many of the repair check's inputs are tried for a row on which every output shows something."""


def check_equal_rows(setup: CheckSetup, so_far: Outcome[Any]) -> Outcome[Any]:
    """Return the repair check's outcome with that of the rows added. Most models give no cause to run anything."""
    batch = batch_of(setup.prepared)
    if batch is None or so_far.stops_the_run:
        return so_far
    plan = setup.prepared.plan
    shapes = [plan.sizing.shapes(high) for _, _, high in plan.points]
    most = max((shape[name][axis] for shape in shapes for name, axis in batch.axes.items()), default=1)
    node = node_that_picks_rows(setup.prepared.model, batch) if most > 1 else None
    if node is None:
        return so_far
    with ExitStack() as stack:
        rows = _Rows(setup, batch, FirstThatRuns(references(setup), stack, skips_out_of_memory=True))
        try:
            limit = rows.limit(most)
        except RunTimeout as error:
            limit = None
            rows.gaps.append(f"equal rows of {batch.name!r} were not compared, since a run gave {error}")
    if limit is None:
        return replace(so_far, gaps=[*so_far.gaps, *rows.gaps])
    return _stopped_at(limit, setup, batch, node, so_far)


def _stopped_at(limit: int, setup: CheckSetup, batch: Batch, node: Node, so_far: Outcome[Any]) -> Outcome[Any]:
    """Return the blocked outcome. It has narrower profiles to try, if only proposed sizes are too large."""
    trouble = f"{batch.name!r} is a batch only up to {limit}: past that, equal rows give unequal results"
    sizes = f"1:1:{limit}" if limit > 1 else "1"
    hint = (
        f"Keep to --dim {batch.name}={sizes}. The export most likely unrolled a loop over its example's rows: "
        "export the model with the largest batch that you need."
    )
    blocked = replace(
        so_far, result="blocked", reason=trouble, skip=None, blockers=[blocker_at(node, f"{trouble}.", hint)]
    )
    plan, profiles = setup.prepared.plan, []
    for points in plan.points:
        capped = []
        for end, point in enumerate(points):
            lower = {symbol: min(point[symbol], limit) for symbol in proposed_at(setup, end) if symbol in batch.symbols}
            found = moved(plan.sizing, point, lower)
            if found is None or not batch.symbols or any(found[symbol] > limit for symbol in batch.symbols):
                return blocked
            capped.append(found)
        profiles.append(capped)
    kept = plan.with_given_sizes(profiles)
    if kept is None or any(high[symbol] > limit for _, _, high in kept for symbol in batch.symbols):
        return blocked
    return replace(blocked, narrowing=Narrowing.of(kept, f"{trouble}. The proposed range stops there."))


@dataclass(frozen=True, eq=False)
class _Row:
    """Inputs with a batch of one."""

    arrays: Arrays
    work: int


class _Rows:
    """Runs the original on batches that are put together from single rows."""

    def __init__(self, setup: CheckSetup, batch: Batch, original: FirstThatRuns) -> None:
        self._setup, self._batch, self._original = setup, batch, original
        self._axes: dict[str, int] = {}
        """The axis of the rows, in each output that is compared."""
        self._by_place: set[str] = set()
        """The outputs whose rows differ even in the smallest batch, which an index of the row does by design."""
        self.gaps: list[str] = []

    def limit(self, most: int) -> int | None:
        """Return the largest size that behaves as a batch, or None if none up to `most` is shown not to."""
        name = self._batch.name
        row, runs = self._telling_row()
        if row is None:
            self.gaps.append(f"the original ran no two batches of equal rows, so {name!r} was not tested as a batch")
            return None
        least, second = runs
        pair = least if least > 1 else second
        self._by_place = self._unequal(runs[pair], pair)
        if least == 1 and any(self._ignores_last_row(output, row, pair) for output in sorted(self._by_place)):
            return 1
        top = min(most, max(pair, _MOST_WORK // max(row.work, 1)))
        found = self._run([row] * top) if top > pair else runs[pair]
        if found is None:
            top = pair
        elif suspects := self._unequal(found, top) - self._by_place:
            good = last_that_works(pair, top, lambda size: self._is_equal(row, size, suspects))
            if self._recurs(row, top, suspects):
                return good
            self.gaps.append(f"equal rows of {name!r} gave unequal results past {good}, which may be rounding")
        if top < most:
            self.gaps.append(f"a node picks rows of {name!r}, and equal rows were compared only up to {top} of {most}")
        for output in sorted(self._by_place):
            self.gaps.append(f"equal rows of {name!r} differ in {output!r}, which was taken to be by design")
        for output in self._silent(runs[least]):
            self.gaps.append(f"{output!r} was constant on equal rows, so {name!r} was not tested as a batch for it")
        return None

    def _candidates(self) -> Iterator[_Row]:
        """Yield the first row of the inputs that the repair check ran: first those that showed most, and cost least."""
        setup, axes = self._setup, self._batch.axes
        trials = sorted(
            setup.trials,
            key=lambda trial: (sum(map(_is_silent, (trial.outputs or {}).values())), setup.work_of(trial.feed)),
        )
        for feed in (trial.feed for trial in trials[:_MOST_ROWS]):
            if size := min(feed.arrays[name].shape[axis] for name, axis in axes.items()):
                first = {name: feed.arrays[name].take([0], axis) for name, axis in axes.items()}
                yield _Row(feed.arrays | first, setup.work_of(feed) // size)

    def _telling_row(self) -> tuple[_Row | None, dict[int, Arrays]]:
        """Return the row on which most outputs vary, with the outputs of the two smallest batches of it that run."""
        model = self._setup.prepared.model
        drawn, outputs = random_tensors(model), zip(model.output_names, model.graph.outputs, strict=True)
        fixed = {name for name, value in outputs if value.name not in drawn}
        best: tuple[int, _Row, dict[int, Arrays]] | None = None
        for row in self._candidates():
            runs = self._smallest_runs(row)
            if len(runs) == 2:
                self._axes = {name: axis for name, axis in _row_axes(runs).items() if name in fixed}
                silent = len(self._silent(runs[min(runs)]))
                best = best if best and best[0] <= silent else (silent, row, runs)
                if not silent:
                    break
        if best is None:
            return None, {}
        self._axes = {name: axis for name, axis in _row_axes(best[2]).items() if name in fixed}
        return best[1:]

    def _smallest_runs(self, row: _Row) -> dict[int, Arrays]:
        runs: dict[int, Arrays] = {}
        for size in _SMALL_BATCHES:
            if len(runs) < 2 and (size <= 2 or size * row.work <= _MOST_WORK) and (found := self._run([row] * size)):
                runs[size] = found
        return runs

    def _silent(self, outputs: Arrays) -> list[str]:
        return [name for name, axis in self._axes.items() if _is_silent(outputs[name].take([0], axis))]

    def _unequal(self, outputs: Arrays, size: int) -> set[str]:
        """Return the outputs in which a row differs from the first by more than the tolerance, or is missing."""
        rows = {name: axis for name, axis in self._axes.items() if outputs[name].shape[axis : axis + 1] == (size,)}
        model = self._setup.prepared.model
        short = {name for name, axis in self._axes.items() if name not in rows and has_a_batch(model, name, axis)}
        return short | {
            name
            for name, axis in rows.items()
            if not self._agree(name, outputs[name], outputs[name].take([0] * size, axis))
        }

    def _is_equal(self, row: _Row, size: int, names: set[str]) -> bool:
        outputs = self._run([row] * size)
        return outputs is not None and names.isdisjoint(self._unequal(outputs, size))

    def _recurs(self, row: _Row, size: int, names: set[str]) -> bool:
        """Whether a difference is more than a near tie: another row shows it too, or the last row is not even read."""
        if any(self._ignores_last_row(name, row, size) for name in sorted(names)):
            return True
        others = (self._run([other] * size) for other in self._others(row))
        return any(outputs and names & self._unequal(outputs, size) for outputs in others)

    def _ignores_last_row(self, name: str, row: _Row, size: int) -> bool:
        """Whether the output's last row stays the same whatever the inputs are, while its first one does not."""
        axis = self._axes[name]
        for other in self._others(row):
            batches = [[first] * (size - 1) + [last] for first in (row, other) for last in (row, other)]
            found = [outputs[name] for outputs in map(self._run, batches) if outputs]
            if len(found) < len(batches) or len({array.shape for array in found}) > 1:
                continue
            if not self._agree(name, found[0].take([0], axis), found[-1].take([0], axis)):
                return all(self._agree(name, array.take([-1], axis), found[0].take([-1], axis)) for array in found)
        return False

    def _others(self, row: _Row) -> Iterator[_Row]:
        """Yield rows of the same shapes with other values. The inputs that have no batch stay."""
        sizing, shapes = self._setup.prepared.plan.sizing, {name: list(a.shape) for name, a in row.arrays.items()}
        for style in STYLES[:2]:
            made_up = self._setup.sampler.feed("rows", sizing.point_of(shapes), style).arrays
            first = {name: made_up[name].take([0], axis) for name, axis in self._batch.axes.items()}
            yield replace(row, arrays=row.arrays | first)

    def _agree(self, name: str, got: Array, want: Array) -> bool:
        return compare(name, got, want, self._setup.tolerance).passed

    def _run(self, rows: Sequence[_Row]) -> Arrays | None:
        axes = self._batch.axes
        joined = {name: np.concatenate([row.arrays[name] for row in rows], axis) for name, axis in axes.items()}
        try:
            return self._original.run(rows[0].arrays | joined)[1]
        except RunTimeout:
            raise
        except RunError:
            return None


def _row_axes(runs: dict[int, Arrays]) -> dict[str, int]:
    """Return the axis of each output that has the batch's size in both runs, where there is just one."""
    (few, small), (more, large) = runs.items()
    found = {}
    for name in small:
        sizes = zip(small[name].shape, large[name].shape, strict=False)
        changing = [(axis, pair) for axis, pair in enumerate(sizes) if pair[0] != pair[1]]
        if len(changing) == 1 and changing[0][1] == (few, more):
            found[name] = changing[0][0]
    return found


def _is_silent(array: Array) -> bool:
    """Whether rows that were never written could look the same."""
    return bool(shows_nothing(array)) or not array.any()
