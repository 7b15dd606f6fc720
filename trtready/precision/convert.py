"""The precision stage: measure, convert, check with arithmetic that really rounds, and search if that fails."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from trtready.backends.onnxruntime import RunError, RunTimeout
from trtready.checks import variants
from trtready.checks.excuses import Excuse
from trtready.checks.run import Check, Policy, run_check
from trtready.checks.runnable import Runnable
from trtready.checks.setup import CheckSetup, Trial
from trtready.checks.tolerance import Arithmetic, coarsest
from trtready.graph import Model, Node, dtypes
from trtready.graph.dtypes import HALVES
from trtready.graph.naming import assign_names
from trtready.graph.operators import MOVERS
from trtready.inputs import Feed
from trtready.option_values import split_io_precision
from trtready.outcome import Outcome
from trtready.precision import TYPES, benefits_from_half, ranges
from trtready.precision.boundary import cache_notes, chosen_ports
from trtready.precision.needs import Reasons
from trtready.precision.plan import Conversion, boundary_types, widened
from trtready.precision.retype import retyped
from trtready.precision.screen import Screen
from trtready.precision.search import fewest
from trtready.precision.summary import completed, has_products, worded, work_of
from trtready.precision.trials import Trials, trials_for, unseen
from trtready.profiles.cost import volume
from trtready.report.precision import Kept, Precision

_ARITHMETIC: dict[str | None, Arithmetic] = {"fp16": "float16", "bf16": "bfloat16"}
_ROUNDS = 3
_MARGIN = 0.8
"""The search aims this far inside the tolerance, so that its result also holds on other inputs."""
_SEARCH_WORK = 2 * 10**12
"""In multiply-adds: about a minute. Counting work and not time gives the same model on every machine."""
_FEWEST_TRIALS, _MOST_TRIALS = 24, 100
_SEARCH_SECONDS = 600
_ROUNDED_RUN, _WEIGHT_COST, _GROUP_COST = 3, 30, 10**7
"""A trial's cost in multiply-adds: a run with rounding against a plain one, loading a weight, and writing a group."""
_ELEMENT_COST = 20
"""Writing one element takes about as long as this many multiply-adds."""


def convert(setup: CheckSetup, keep_float32: Collection[str] = ()) -> Outcome[CheckSetup]:
    """The product is the setup with the converted model. `keep_float32` names nodes that TensorRT failed on."""
    return _Converter(setup, keep_float32).run()


class _Converter:
    def __init__(self, setup: CheckSetup, keep_float32: Collection[str]) -> None:
        options = setup.options
        self._setup, self._options, self._keep_float32 = setup, options, keep_float32
        self._target = setup.prepared.settings.target
        io_type = split_io_precision(options.io_precision)[1] or None
        self._io, self._ports = TYPES.get(io_type or ""), chosen_ports(setup.prepared.model, options.io_precision)
        asked = (_ARITHMETIC.get(name, "float32") for name in (options.precision, io_type))
        arithmetic = coarsest(setup.tolerance.arithmetic, *asked)
        self._tolerance = replace(setup.tolerance, arithmetic=arithmetic)
        self._reference = replace(setup.runnable, what="the model in its own precision")
        self._summary = Precision(options.precision or "", io_type)
        self._notes: list[str] = []
        self._rests_on_guesses = False
        """Whether made-up inputs are why some nodes stay in float32."""

    def run(self) -> Outcome[CheckSetup]:
        setup, precision = self._setup, self._options.precision
        if precision in _ARITHMETIC:
            model, outcome = self._narrow(trials_for(setup))
        else:
            model = widened(setup.prepared.model, self._target) if precision else setup.prepared.model
            model = retyped(model, {}, boundary_types(model, self._io, self._ports))
            outcome = self._check(model, trials_for(setup).checked if self._io in HALVES else setup.trials)
        summary = completed(self._summary, model, setup.prepared.plan, outcome)
        prepared = replace(setup.prepared, model=model)
        converted = replace(setup, prepared=prepared, precision=summary, trials=[Trial(t.feed) for t in setup.trials])
        outcome = worded(outcome, summary, self._options, has_products(model), self._rests_on_guesses)
        if precision in _ARITHMETIC and precision and summary.half_share:
            self._notes += cache_notes(model, precision)
        return replace(outcome, product=converted, notes=[*outcome.notes, *self._notes])

    def _narrow(self, trials: Trials) -> tuple[Model, Outcome[Any]]:
        """With made-up inputs, each round ends on some that it has not seen. If those fail, the next knows them."""
        for seed in range(1, _ROUNDS + 1):
            conversion = self._plan(trials)
            kept = conversion.kept({})
            model = self._written(conversion, kept)
            outcome = self._check(model, trials.checked, locates=False)
            needs_search = outcome.result == "mismatch"
            self._rests_on_guesses = not trials.are_real and (conversion.is_out_of_range or needs_search)
            if needs_search:
                kept = self._search(conversion, kept, _failing_first(trials.checked, outcome))
                model = self._written(conversion, kept)
                outcome = self._check(model, trials.checked)
            if not outcome.passed or trials.are_real or not (new := unseen(self._setup, seed)):
                break
            trials = trials.and_also(new)
            last = self._check(model, [new], locates=seed == _ROUNDS)
            outcome = replace(
                last if last.stops_the_run else outcome, comparisons=[*outcome.comparisons, *last.comparisons]
            )
            if outcome.result != "mismatch":
                break
        listed = {(*node.origin, kept[node]): None for node in conversion.model.graph.walk() if node in kept}
        self._summary = replace(self._summary, kept=[Kept(*entry) for entry in listed], masks=conversion.masks)
        self._notes += [f"--keep-fp32 {text} matches no node's name or operator." for text in conversion.unmatched]
        return model, outcome

    def _plan(self, trials: Trials) -> Conversion:
        model = widened(self._setup.prepared.model, self._target)
        measured = self._measure(model, trials.measured)
        inputs = "none" if measured is None else "real" if trials.are_real else "made-up"
        self._summary = replace(self._summary, inputs=inputs)
        conversion = Conversion(model, TYPES[self._summary.type], measured, self._target, self._options.keep_fp32)
        conversion.exclude(self._keep_float32, "TensorRT failed on it in half precision")
        return conversion

    def _measure(self, model: Model, feeds: Sequence[Feed]) -> ranges.Ranges | None:
        self._setup.listener("Measuring the range of each tensor", None)
        probe = ranges.Probe(model)
        runnable = probe.model
        if variants.uses_type(runnable, dtypes.BFLOAT16):
            runnable = variants.in_float32(runnable, frozenset({dtypes.BFLOAT16}))
        runnable = variants.with_fixed_draws(runnable, variants.draw_keys(runnable))
        results = []
        try:
            with self._setup.open("", runnable).loaded() as runner:
                for feed in feeds:
                    try:
                        results.append(runner.run(feed.arrays)[ranges.OUTPUT])
                    except RunTimeout:
                        raise
                    except RunError as error:
                        self._notes.append(f"No ranges were measured on {feed.label}: {error}")
        except RunError as error:
            self._notes.append(f"The measuring of ranges stopped: {error}")
        return probe.read(results) if results else None

    def _written(self, conversion: Conversion, kept: Reasons) -> Model:
        return conversion.result(kept, boundary_types(conversion.model, self._io, self._ports))

    def _check(self, model: Model, trials: Sequence[Trial], locates: bool = True, margin: float = 1) -> Outcome[Any]:
        """Compare the model, with every result really rounded, to the model in its own precision."""
        if not trials:
            return Outcome("skipped", "no valid inputs were found: give some with --inputs", skip="cannot_run")
        self._setup.listener("Checking the new precision", None)
        tolerance = replace(self._tolerance, margin=margin)
        policy = Policy(tolerance, frozenset({Excuse.HELD}), on_crash="blocked")
        policy = policy if locates else replace(policy, probes=0)
        check = Check("precision", self._emulated(model), [self._reference], lambda: self._reference, policy)
        setup = replace(self._setup, prepared=replace(self._setup.prepared, model=model), precision=self._summary)
        return run_check(setup, check, lambda _: trials)

    def _emulated(self, model: Model) -> Runnable:
        assign_names(model)
        if any(variants.uses_type(model, dtype) for dtype in HALVES):
            model = variants.in_float32(model, HALVES)
        return self._setup.open("the converted model", variants.with_fixed_draws(model, variants.draw_keys(model)))

    def _search(self, conversion: Conversion, kept: Reasons, trials: Sequence[Trial]) -> Reasons:
        """Return the nodes to keep in float32 so that the check passes."""
        self._setup.listener("Searching for the nodes that need float32", None)
        deadline = time.monotonic() + _SEARCH_SECONDS
        screen = Screen.of(self._reference, trials[0].feed, replace(self._tolerance, margin=_MARGIN))

        def with_these(groups: list[list[Node]]) -> Reasons:
            return conversion.kept({node: "the error was too large without it" for group in groups for node in group})

        def passes(groups: list[list[Node]]) -> bool:
            if time.monotonic() > deadline:
                return False
            model = self._written(conversion, with_these(groups))
            if screen and not screen.passes(self._emulated(model)):
                return False
            return not self._check(model, trials, locates=False, margin=_MARGIN).stops_the_run

        free = [group for group in conversion.groups if group[0] not in kept]
        free = [group for group in free if group[0].op not in MOVERS or benefits_from_half(group[0])]
        costly = [group for group in free if any(map(benefits_from_half, group))]
        cheap = [group for group in free if not any(map(benefits_from_half, group))]
        weights = sum(value.tensor.size for node in conversion.model.graph.walk() for value in node if value.tensor)
        runs = sum(_ROUNDED_RUN * self._setup.work_of(trial.feed) + _WEIGHT_COST * weights for trial in trials)
        affordable = _SEARCH_WORK // (runs + _GROUP_COST * len(free) + 1)
        return with_these(
            fewest(cheap, costly, self._worth, passes, min(max(affordable, _FEWEST_TRIALS), _MOST_TRIALS))
        )

    def _worth(self, group: list[Node]) -> int:
        """Return what half precision can save here, in multiply-adds."""
        point = self._setup.prepared.plan.points[0][1]
        return sum(work_of(node, point) + _ELEMENT_COST * volume(node.output.shape or (), point) for node in group)


def _failing_first(trials: Sequence[Trial], outcome: Outcome[Any]) -> list[Trial]:
    """A check stops at the first difference, so this order makes a search's failed trials short."""
    failing = outcome.comparisons[-1].inputs if outcome.comparisons else None
    return sorted(trials, key=lambda trial: trial.feed.label != failing)
