"""The precision stage: measure, convert, check with arithmetic that really rounds, and search if that fails."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from trtready.backends.onnxruntime import RunError, RunTimeout
from trtready.checks import variants
from trtready.checks.excuses import Excuse
from trtready.checks.failures import GIVE_INPUTS
from trtready.checks.inputs import Feed
from trtready.checks.run import Check, Policy, run_check
from trtready.checks.runnable import Runnable
from trtready.checks.setup import CheckSetup, Trial
from trtready.checks.tolerance import Arithmetic, coarsest
from trtready.graph import Model, Node, dtypes
from trtready.graph.dtypes import HALVES
from trtready.graph.naming import assign_names
from trtready.graph.operators import MOVERS
from trtready.outcome import Outcome
from trtready.precision import TYPES, benefits_from_half, is_real, ranges
from trtready.precision.needs import Reasons
from trtready.precision.plan import Conversion, boundary_types, widened
from trtready.precision.retype import retyped
from trtready.precision.search import fewest
from trtready.profiles.cost import multiply_adds, volume
from trtready.report.findings import Blocker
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
        self._io = TYPES.get(options.io_precision or "")
        asked = (_ARITHMETIC.get(name, "float32") for name in (options.precision, options.io_precision))
        arithmetic = coarsest(setup.tolerance.arithmetic, *asked)
        self._tolerance = replace(setup.tolerance, arithmetic=arithmetic)
        self._reference = replace(setup.runnable, what="the model in its own precision")
        self._summary = Precision(options.precision or "", options.io_precision)
        self._notes: list[str] = []

    def run(self) -> Outcome[CheckSetup]:
        setup, precision = self._setup, self._options.precision
        trials = list(setup.trials)
        if precision in _ARITHMETIC:
            model, outcome = self._narrow(trials)
        else:
            model = widened(setup.prepared.model, self._target) if precision else setup.prepared.model
            model = retyped(model, {}, boundary_types(model, self._io))
            outcome = self._check(model, trials)
        summary = self._summarise(model, outcome)
        prepared = replace(setup.prepared, model=model)
        converted = replace(setup, prepared=prepared, precision=summary, trials=[Trial(t.feed) for t in setup.trials])
        if summary.inputs == "made-up":
            self._notes.append(
                "Ranges were measured on made-up inputs. Real ones may be larger: give some with --inputs."
            )
        return replace(self._worded(outcome, summary), product=converted, notes=[*outcome.notes, *self._notes])

    def _narrow(self, trials: list[Trial]) -> tuple[Model, Outcome[Any]]:
        """Each round ends on inputs that it has not seen. If those fail, the next round knows them."""
        for seed in range(1, _ROUNDS + 1):
            conversion = self._plan([trial.feed for trial in trials] or self._unchecked_feeds())
            kept = conversion.kept({})
            model = self._written(conversion, kept)
            outcome = self._check(model, trials, locates=False)
            if outcome.result == "mismatch":
                kept = self._search(conversion, kept, _failing_first(trials, outcome))
                model = self._written(conversion, kept)
                outcome = self._check(model, trials)
            if not outcome.passed or not (unseen := self._unseen(trials, seed)):
                break
            trials = [*trials, unseen]
            last = self._check(model, [unseen], locates=seed == _ROUNDS)
            outcome = replace(
                last if last.stops_the_run else outcome, comparisons=[*outcome.comparisons, *last.comparisons]
            )
            if outcome.result != "mismatch":
                break
        listed = {(*node.origin, kept[node]): None for node in conversion.model.graph.walk() if node in kept}
        self._summary = replace(self._summary, kept=[Kept(*entry) for entry in listed], masks=conversion.masks)
        self._notes += [f"--keep-fp32 {text} matches no node's name or operator." for text in conversion.unmatched]
        return model, outcome

    def _unchecked_feeds(self) -> list[Feed]:
        """Return the inputs to measure ranges on when no repair check has run."""
        sampler = self._setup.sampler
        made_up = [] if self._options.verify else [sampler.feed(*point) for point in sampler.affordable()]
        return [*self._setup.feeds, *made_up]

    def _plan(self, feeds: Sequence[Feed]) -> Conversion:
        model = widened(self._setup.prepared.model, self._target)
        measured = self._measure(model, feeds)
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
        results, kinds = [], set()
        try:
            with self._setup.open("", runnable).loaded() as runner:
                for feed in feeds:
                    try:
                        results.append(runner.run(feed.arrays)[ranges.OUTPUT])
                        kinds.add("real" if feed.real else "made-up")
                    except RunTimeout:
                        raise
                    except RunError as error:
                        self._notes.append(f"No ranges were measured on {feed.label}: {error}")
        except RunError as error:
            self._notes.append(f"The measuring of ranges stopped: {error}")
        self._summary = replace(self._summary, inputs=" and ".join(sorted(kinds, reverse=True)) or "none")
        return probe.read(results) if results else None

    def _unseen(self, trials: Sequence[Trial], seed: int) -> Trial | None:
        """Return new made-up values at the largest affordable size, unless only the user's inputs count."""
        sampler = self._setup.sampler
        if all(trial.feed.real for trial in trials):
            return None
        label, point = max(sampler.affordable(), key=lambda pair: sampler.cost.work(pair[1]))
        feed = sampler.feed(label, point, seed=seed)
        return Trial(replace(feed, label=f"{feed.label}, new values"))

    def _written(self, conversion: Conversion, kept: Reasons) -> Model:
        return conversion.result(kept, boundary_types(conversion.model, self._io))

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

        def with_these(groups: list[list[Node]]) -> Reasons:
            return conversion.kept({node: "the error was too large without it" for group in groups for node in group})

        def passes(groups: list[list[Node]]) -> bool:
            if time.monotonic() > deadline:
                return False
            model = self._written(conversion, with_these(groups))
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
        return sum(self._work_of(node) + _ELEMENT_COST * volume(node.output.shape or (), point) for node in group)

    def _work_of(self, node: Node) -> int:
        """Return the node's multiply-adds at the sizes that the engine is tuned for."""
        factors = multiply_adds(node)
        return volume(factors, self._setup.prepared.plan.points[0][1]) if factors else 0

    def _summarise(self, model: Model, outcome: Outcome[Any]) -> Precision:
        nodes = list(model.graph.walk())
        in_half = sum(self._work_of(node) for node in nodes if node.output.dtype in HALVES)
        errors = [error for comparison in outcome.comparisons for error in comparison.outputs if outcome.passed]
        return replace(
            self._summary,
            half_share=in_half / (sum(map(self._work_of, nodes)) or 1),
            casts=sum(node.op == "Cast" and is_real(node[0]) and is_real(node.output) for node in nodes),
            max_abs=max((error.max_abs for error in errors), default=None),
            cosine=min((error.cosine for error in errors if error.cosine is not None), default=None),
        )

    def _worded(self, outcome: Outcome[Any], summary: Precision) -> Outcome[Any]:
        """A narrower type that no check has shown to be safe is a blocker."""
        narrows = self._options.precision in _ARITHMETIC or self._options.io_precision in _ARITHMETIC
        if not self._options.verify:
            return Outcome("skipped", f"{_describe(summary)}; not checked, because of --no-verify", skip="not_asked")
        if outcome.passed:
            cosine = "" if summary.cosine is None else f", cosine {summary.cosine:.6f}"
            return replace(outcome, reason=f"{_describe(summary)}; largest error {summary.max_abs:.2g}{cosine}")
        if outcome.result == "blocked":
            hint = "Keep the node in float32 with --keep-fp32, or leave the precision as it is."
            return replace(outcome, blockers=[replace(blocker, hint=hint) for blocker in outcome.blockers])
        if outcome.result == "skipped" and narrows:
            text = f"Half precision can change results, and no check showed that it does not: {outcome.reason}."
            return replace(outcome, result="blocked", skip=None, blockers=[Blocker("", "", text, GIVE_INPUTS)])
        return outcome


def _failing_first(trials: Sequence[Trial], outcome: Outcome[Any]) -> list[Trial]:
    """A check stops at the first difference, so this order makes a search's failed trials short."""
    failing = outcome.comparisons[-1].inputs if outcome.comparisons else None
    return sorted(trials, key=lambda trial: trial.feed.label != failing)


def _describe(summary: Precision) -> str:
    if summary.type not in _ARITHMETIC:
        changes = [summary.type and "float32 inside", summary.io_type and f"{summary.io_type} inputs and outputs"]
        return " and ".join(filter(None, changes))
    measured = "no ranges could be measured" if summary.inputs == "none" else f"ranges from {summary.inputs} inputs"
    kept = f"{len(summary.kept)} node{'s' * (len(summary.kept) != 1)} kept in float32"
    return f"{int(summary.half_share * 1000) / 10:g}% of multiply-adds in {summary.type}, {kept}, {measured}"
