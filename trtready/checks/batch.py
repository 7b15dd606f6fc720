"""The check of a freed batch: a batch through the prepared model must equal its rows through the original."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from trtready.checks.compare import shows_nothing
from trtready.checks.evidence import Evidence
from trtready.checks.excuses import FROM_OUTSIDE
from trtready.checks.references import references
from trtready.checks.run import Check, Policy, run_check
from trtready.checks.runnable import Runnable, Runner
from trtready.checks.samples import STYLES
from trtready.checks.setup import CheckSetup, Trial
from trtready.graph import dims
from trtready.graph.dims import Symbol, evaluate
from trtready.graph.dtypes import Array
from trtready.inputs import Arrays, Feed
from trtready.outcome import Outcome
from trtready.profiles.sizing import Point
from trtready.repairs.batch import baked_batch
from trtready.report.findings import Blocker
from trtready.rewrite.prepared import Prepared

_RULE = baked_batch.__name__
_PARTS = 3
_MOST_EARLIER = 4
_LARGEST_EXPORT = 8
"""Where the batch size of the export is not known, sizes up to this are tried."""


def check_batch(setup: CheckSetup, so_far: Outcome[Any]) -> Outcome[Any]:
    """Return the repair check's outcome with that of the batch added, if one was freed."""
    prepared = setup.prepared
    repair = next((repair for repair in prepared.repairs if repair.rule == _RULE), None)
    if prepared.declared.batch is None or not (repair or setup.options.dynamic_batch):
        return so_far
    dim, exported = prepared.declared.batch
    batch = dims.as_symbol(dim)
    if batch is None or all(low[batch] == high[batch] == (exported or 1) for low, _, high in prepared.plan.points):
        return so_far
    row_by_row = (_row_by_row(original, prepared, batch) for original in references(setup, without=[_RULE]))
    policy = Policy(setup.tolerance, FROM_OUTSIDE, on_crash="mismatch", probes=0)
    check = Check("repair_check", setup.runnable, row_by_row, lambda: setup.runnable, policy)
    rows = run_check(setup, check, lambda evidence: _feeds(setup, batch, exported, evidence))
    both = replace(so_far, comparisons=[*so_far.comparisons, *rows.comparisons], gaps=[*so_far.gaps, *rows.gaps])
    if rows.skip == "showed_nothing":
        gap = f"a batch was not shown to equal its rows run singly, since {rows.reason}"
        return replace(both, gaps=[*both.gaps, gap])
    if rows.comparisons and not rows.stops_the_run:
        return replace(both, reason=f"{so_far.reason}; a batch equals its rows run singly")
    trouble = f"a batch is not its rows run singly: {rows.reason}" if rows.stops_the_run else rows.reason
    node = repair.nodes[0] if repair else ""
    hint = f"Export the model with a dynamic batch, or keep the batch fixed: --dim {batch.name}={exported or 1}."
    kind = next((use.before.origin[1] for use in prepared.uses if use.before and use.place == node), "")
    blocker = Blocker(node, kind, f"The batch cannot be freed: {trouble}.", hint)
    return replace(both, result="blocked", reason=trouble, skip=None, blockers=[blocker])


def _feeds(setup: CheckSetup, batch: Symbol, exported: int, evidence: Evidence) -> Iterator[Trial]:
    """Yield a batch of several times each size that the export may have had, until the original takes one."""
    plan = setup.prepared.plan
    evidence.trouble = "the model's other operators allow only one batch size"
    for size in [exported] if exported else range(1, _LARGEST_EXPORT + 1):
        low, _, high = plan.points[0]
        point = plan.sizing.nearest(plan.least_telling(low, high) | {batch: size * _PARTS}, [batch], {})
        if point is not None and not evidence.count:
            for feed in _fillings(setup, batch, point):
                yield Trial(feed)
                if not evidence.count or evidence.is_enough:
                    break


def _fillings(setup: CheckSetup, batch: Symbol, point: Point) -> Iterator[Feed]:
    """Yield made-up inputs in each style, and then earlier ones on which an output varied.

    Those are tiled, so their first row is made up: equal rows would hide a model that mixes them.
    """
    sampler = setup.sampler
    yield from (sampler.feed("rows", point, style) for style in STYLES)
    made_up = sampler.feed("rows", point).arrays
    telling = (trial for trial in setup.trials if not all(map(shows_nothing, (trial.outputs or {}).values())))
    for trial in itertools.islice(telling, _MOST_EARLIER):
        tiled = sampler.stretched(trial.feed, "rows", point)
        for name, axis in _axes_of(setup.prepared, batch).items():
            parts = made_up[name].take([0], axis), np.delete(tiled.arrays[name], 0, axis)
            tiled.arrays[name] = np.concatenate(parts, axis)
        yield tiled


def _axes_of(prepared: Prepared, batch: Symbol) -> dict[str, int]:
    """Return the batch's first axis in each input that has it."""
    return {
        name: axis
        for name, shape in prepared.model.input_dims.items()
        for axis in reversed(range(len(shape)))
        if dims.as_symbol(shape[axis]) is batch
    }


def _row_by_row(original: Runnable, prepared: Prepared, batch: Symbol) -> Runnable:
    @contextmanager
    def whole() -> Iterator[Runner]:
        with original.loaded() as runner:
            yield _Rows(runner, prepared, batch)

    return replace(original, what=f"{original.what}, row by row,", whole=whole)


class _Rows:
    """Runs a batch in parts, and joins their outputs."""

    def __init__(self, runner: Runner, prepared: Prepared, batch: Symbol) -> None:
        self._runner, self._prepared = runner, prepared
        self._axes = _axes_of(prepared, batch)

    def run(self, feed: Arrays) -> Arrays:
        parts = [self._runner.run(self._part(feed, index)) for index in range(_PARTS)]
        model = self._prepared.model
        point = self._prepared.plan.sizing.point_of({name: list(array.shape) for name, array in feed.items()})
        outputs = dict(zip(model.output_names, model.graph.outputs, strict=True))
        return {
            name: _joined([part[name] for part in parts], [evaluate(dim, point) for dim in value.shape or ()])
            for name, value in outputs.items()
            if name in parts[0]
        }

    def _part(self, feed: Arrays, index: int) -> Arrays:
        split = {name: np.split(feed[name], _PARTS, axis)[index] for name, axis in self._axes.items()}
        return feed | split


def _joined(parts: list[Array], whole: list[int | None]) -> Array:
    """Join the parts along the axis on which the whole is longer. An output without the batch must not depend on it."""
    first = parts[0]
    if list(first.shape) == whole and all(np.array_equal(first, part) for part in parts):
        return first
    axis = next((axis for axis, (a, b) in enumerate(zip(first.shape, whole, strict=False)) if a != b), 0)
    try:
        return np.concatenate(parts, axis)
    except ValueError:
        return np.concatenate([part.reshape(-1) for part in parts])
