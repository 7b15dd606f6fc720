"""The precision stage: measure, convert, check with arithmetic that really rounds, and search if that fails."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trtready.backends.onnxruntime import RunError, RunTimeout
from trtready.checks import failures, variants
from trtready.checks.excuses import Excuse, Pair
from trtready.checks.run import Check, Findings, Policy, run_check
from trtready.checks.runnable import Runnable
from trtready.checks.setup import CheckSetup, Trial
from trtready.checks.tolerance import Arithmetic, coarsest
from trtready.graph import Model, dtypes
from trtready.graph.dtypes import HALVES
from trtready.graph.naming import assign_names
from trtready.inputs import Feed
from trtready.option_values import split_io_precision
from trtready.outcome import Outcome
from trtready.precision import TYPES, ranges
from trtready.precision.boundary import cache_notes, chosen_ports
from trtready.precision.needs import Reasons
from trtready.precision.plan import Conversion, boundary_types, widened
from trtready.precision.retype import retyped
from trtready.precision.screen import Screen
from trtready.precision.search import Search
from trtready.precision.summary import completed, has_products, worded
from trtready.precision.trials import Trials, trials_for, unseen
from trtready.precision.units import Unit, units_of
from trtready.report.precision import Kept, Precision

_ARITHMETIC: dict[str | None, Arithmetic] = {"fp16": "float16", "bf16": "bfloat16"}
_ROUNDS = 3
_MARGIN = 0.8
"""The search aims this far inside the tolerance, so that its result also holds on other inputs."""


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
        self._search = Search()
        self._failed: list[Trial] = []
        """The trials on which some conversion has failed, the latest first."""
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
            kept, model, outcome = self._mended(conversion, trials.checked)
            self._rests_on_guesses = not trials.are_real and bool(conversion.is_out_of_range or self._search.returned)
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
        assign_names(model)  # The search knows nodes by name, from one plan to the next.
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

    def _written(self, conversion: Conversion, kept: Reasons, only: Collection[str] | None = None) -> Model:
        return conversion.result(kept, boundary_types(conversion.model, self._io, self._ports), only)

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

    def _mended(self, conversion: Conversion, trials: Sequence[Trial]) -> tuple[Reasons, Model, Outcome[Any]]:
        """Return nodes to float32 until the check passes, or none is left."""
        while True:
            kept = _kept(conversion, self._search.returned)
            model = self._written(conversion, kept)
            units = units_of(conversion.groups, kept, self._setup.prepared.plan.points[0][1])
            outcome = self._check(model, trials, locates=not units)
            if outcome.result != "mismatch" or not units:
                return kept, model, outcome
            assert outcome.product
            index = next(i for i, trial in enumerate(trials) if trial.feed is outcome.product.trials[-1].feed)
            try:
                self._mend(conversion, model, units, outcome, trials[index])
            except RunTimeout as error:
                return kept, model, failures.timeout(error)
            trials = [*trials[index + 1 :], *trials[: index + 1]]  # Those that may still fail come first.

    def _mend(
        self, conversion: Conversion, model: Model, units: Mapping[str, Unit], failure: Outcome[Findings], trial: Trial
    ) -> None:
        """Return enough units to float32 for the trial on which `model` failed, and for those that failed before."""
        self._setup.listener("Searching for the nodes that need float32", None)
        assert failure.product
        prepared, feed = replace(self._setup.prepared, model=model), failure.product.evidence.feeds[-1]
        pair = Pair(self._emulated(model), self._reference, lambda: self._reference, prepared, feed)
        wrong = [error.name for error in failure.comparisons[-1].outputs if not error.passed]
        screen = Screen.of(pair, wrong, replace(self._tolerance, margin=_MARGIN))
        earlier = [other for other in self._failed if other.feed is not trial.feed]
        is_screened = bool(screen and screen.shows_the_fault) and len(earlier) == len(self._failed)
        self._failed = [trial, *earlier]

        def holds(kept: Reasons, trials: Sequence[Trial], margin: float) -> bool:
            return not self._check(self._written(conversion, kept), trials, False, margin).stops_the_run

        def passes(more: list[str]) -> bool:
            kept = _kept(conversion, [*self._search.returned, *more])
            if screen and is_screened:
                is_mended = screen.passes(self._emulated(self._written(conversion, kept, screen.tensors)))
            else:
                is_mended = holds(kept, [trial], _MARGIN)
            return is_mended and (not earlier or holds(kept, earlier, 1))

        def harm(halves: Collection[str]) -> float:
            if screen is None:
                return len(halves)
            others = _nodes(conversion, {group[0].name for group in conversion.groups}.difference(halves))
            return screen.harm(self._emulated(conversion.result(others, {}, screen.tensors)))

        self._search.mend(units, passes, harm, screen.whole if screen else len(units))


def _nodes(conversion: Conversion, units: set[str]) -> Reasons:
    groups = (group for group in conversion.groups if group[0].name in units)
    return {node: "the error was too large without it" for group in groups for node in group}


def _kept(conversion: Conversion, returned: Collection[str]) -> Reasons:
    return conversion.kept(_nodes(conversion, set(returned)))
