"""The precision stage: measure, convert, check with arithmetic that really rounds, and search if that fails."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from trtready.backends.onnxruntime import RunError
from trtready.checks import variants
from trtready.checks.compare import Arithmetic, coarsest, compare_all, is_float
from trtready.checks.excuses import Ruling
from trtready.checks.inputs import Arrays, Feed
from trtready.checks.runnable import Runnable
from trtready.graph import Model, Node, dtypes
from trtready.graph.dtypes import HALVES, Array
from trtready.graph.naming import assign_names
from trtready.graph.operators import MOVERS, names
from trtready.pipeline.checks import Checks
from trtready.pipeline.describe import describe_model
from trtready.pipeline.repair_check import GIVE_INPUTS, check_repairs
from trtready.pipeline.trials import Evidence
from trtready.precision import TYPES, benefits_from_half, is_real, ranges
from trtready.precision.needs import Reasons
from trtready.precision.plan import Conversion, boundary_types, widened
from trtready.precision.retype import retyped
from trtready.precision.search import fewest
from trtready.profiles.cost import multiply_adds, volume
from trtready.report.findings import Blocker, Stage
from trtready.report.precision import Kept, Precision

_ARITHMETIC: dict[str | None, Arithmetic] = {"fp16": "float16", "bf16": "bfloat16"}
_DECIDERS = names("ArgMax ArgMin Greater GreaterOrEqual Hardmax Less LessOrEqual NonMaxSuppression TopK")
_ROUNDS = 3
_MARGIN = 0.8
"""The search aims this far inside the tolerance, so that its result also holds on other inputs."""
_SEARCH_WORK = 2 * 10**12
"""In multiply-adds: about a minute. Counting work and not time gives the same model on every machine."""
_FEWEST_TRIALS, _MOST_TRIALS = 24, 100
_SEARCH_SECONDS = 600

Case = tuple[Feed, Arrays]
"""Inputs, and what the model gave for them in its own precision."""


def convert(checks: Checks) -> None:
    """Replace `checks.work.model`, unless the repairs already fail their own check."""
    job = checks.job
    if job.options.verify:
        check_repairs(checks)
    if not job.report.blockers and job.report.status != "mismatch":
        with job.stage("precision", "Changing the precision") as stage:
            _Converter(checks).run(stage)


class _Converter:
    def __init__(self, checks: Checks) -> None:
        options = checks.job.options
        self.checks, self.job, self.options = checks, checks.job, options
        self.target, self.reference = checks.work.driver.settings.target, checks.prepared
        self.io = TYPES.get(options.io_precision or "")
        self.result = Precision(options.precision or "", options.io_precision)
        asked = (_ARITHMETIC.get(name, "float32") for name in (options.precision, options.io_precision))
        arithmetic = coarsest(checks.tolerance.arithmetic, *asked)
        checks.tolerance = replace(checks.tolerance, arithmetic=arithmetic, as_a_whole=arithmetic != "float32")
        self.decides = any(node.op in _DECIDERS and is_real(node[0]) for node in checks.work.model.graph.walk())

    def run(self, stage: Stage) -> None:
        cases = list(self._cases())
        try:
            if self.options.precision in _ARITHMETIC:
                model, rulings = self._narrow(cases)
            else:
                model = self.checks.work.model
                model = widened(model, self.target) if self.options.precision else model
                model = retyped(model, {}, boundary_types(model, self.io))
                rulings = self._rule(model, cases)
        except RunError as error:
            stage.status, stage.reason = "failed", f"the converted model does not run on ONNX Runtime: {error}"
            hint = "Keep the node in float32 with --keep-fp32, or leave the precision as it is."
            self.job.report.blockers.append(Blocker("", "", f"After the change of precision, {error}", hint))
            return
        self._adopt(model)
        self._conclude(stage, cases, rulings)

    def _cases(self) -> Iterator[Case]:
        if self.options.verify and self.checks.trials:
            with self.reference.loaded() as run:
                yield from ((t.feed, t.outputs or run(t.feed.arrays)) for t in self.checks.trials)

    def _narrow(self, cases: list[Case]) -> tuple[Model, list[Ruling]]:
        """Each round ends on inputs that it has not seen. If those fail, the next round knows them. `cases` grows."""
        sampler = self.checks.sampler
        made_up = [] if self.options.verify else [sampler.feed(*point) for point in sampler.affordable()]
        for seed in range(1, _ROUNDS + 1):
            model = widened(self.checks.work.model, self.target)
            measured = self._measure(model, [feed for feed, _ in cases] or [*self.job.feeds, *made_up])
            dtype = TYPES[self.result.type]
            conversion = Conversion(model, dtype, measured, self.target, self.options.keep_fp32)
            conversion.exclude(self.job.unfit_for_half, "TensorRT failed on it in half precision")
            kept = conversion.kept({})
            rulings = self._rule(model := self._written(conversion, kept), cases, final=False)
            if not all(ruling.passed for ruling in rulings):
                failing = [case for case, ruling in zip(cases, rulings, strict=True) if not ruling.passed]
                kept = self._search(conversion, kept, failing + [c for c in cases if all(c is not f for f in failing)])
                rulings = self._rule(model := self._written(conversion, kept), cases)
            if not all(ruling.passed for ruling in rulings) or not (unseen := self._unseen(cases, seed)):
                break
            cases += unseen
            rulings += self._rule(model, unseen, final=seed == _ROUNDS)
            if rulings[-1].passed:
                break
        self._describe(conversion, kept)
        return model, rulings

    def _measure(self, model: Model, feeds: list[Feed]) -> ranges.Ranges | None:
        self.job.listener("Measuring the range of each tensor", None)
        probe, results, kinds = ranges.Probe(model), [], set()
        runnable = probe.model
        if variants.uses_type(runnable, dtypes.BFLOAT16):
            runnable = variants.in_float32(runnable, frozenset({dtypes.BFLOAT16}))
        runnable = variants.with_fixed_draws(runnable, variants.draw_keys(runnable))
        with suppress(RunError), self.checks.subject("", runnable).loaded() as run:
            for feed in feeds:
                with suppress(RunError):
                    results.append(run(feed.arrays)[ranges.OUTPUT])
                    kinds.add("real" if feed.real else "made-up")
        self.result.inputs = " and ".join(sorted(kinds, reverse=True)) or "none"
        return probe.read(results) if results else None

    def _unseen(self, cases: list[Case], seed: int) -> list[Case]:
        sampler = self.checks.sampler
        if any(not feed.real for feed, _ in cases):
            label, point = max(sampler.affordable(), key=lambda pair: sampler.cost.work(pair[1]))
            feed = sampler.feed(label, point, seed=seed)
            with suppress(RunError), self.reference.loaded() as run:
                return [(replace(feed, label=f"{feed.label}, new values"), run(feed.arrays))]
        return []

    def _written(self, conversion: Conversion, kept: Reasons) -> Model:
        return conversion.result(kept, boundary_types(conversion.model, self.io))

    def _emulated(self, model: Model, every_node: bool = True) -> Runnable:
        assign_names(model)
        twin = (
            variants.in_float32(model, HALVES, every_node)
            if any(variants.uses_type(model, t) for t in HALVES)
            else model
        )
        what = "the converted model with real rounding" if every_node else "the prepared model"
        return self.checks.subject(what, variants.with_fixed_draws(twin, variants.draw_keys(twin)))

    def _rule(self, model: Model, cases: list[Case], final: bool = True) -> list[Ruling]:
        """Only near ties are excused. Where the first tensor differs is looked for only in a `final` ruling."""
        if not cases:
            return []
        self.job.listener("Checking the new precision", None)
        subject = self._emulated(model)
        rulings: list[Ruling] = []
        with subject.loaded() as run:
            for feed, want in cases:
                got = run(feed.arrays)
                ruling = Ruling(compare_all(got, want, self.checks.tolerance))
                if not ruling.passed and (final or self.decides) and all(earlier.passed for earlier in rulings):
                    judge = self.checks.judge(subject, self.reference, feed, _always(want))
                    judge.free_order = True
                    ruling = judge.rule(feed.arrays, got, want)
                rulings.append(ruling)
        return rulings

    def _search(self, conversion: Conversion, kept: Reasons, cases: list[Case]) -> Reasons:
        self.job.listener("Searching for the nodes that need float32", None)
        deadline = time.monotonic() + _SEARCH_SECONDS

        def with_these(groups: list[list[Node]]) -> Reasons:
            return conversion.kept({node: "the error was too large without it" for group in groups for node in group})

        def passes(groups: list[list[Node]]) -> bool:
            if time.monotonic() > deadline:
                return False
            with self._emulated(self._written(conversion, with_these(groups))).loaded() as run:
                return all(self._is_well_within(run(feed.arrays), want) for feed, want in cases)

        free = [
            g for g in conversion.groups if g[0] not in kept and (g[0].op not in MOVERS or benefits_from_half(g[0]))
        ]
        cheap, costly = (
            [group for group in free if any(map(benefits_from_half, group)) == side] for side in (False, True)
        )
        sizing, cost = self.checks.work.plan.sizing, self.checks.sampler.cost
        weights = sum(v.tensor.size for node in conversion.model.graph.walk() for v in node if v.tensor)
        one_trial = sum(3 * cost.work(sizing.point_of(feed.shapes)) + 30 * weights for feed, _ in cases)
        trials = min(max(_SEARCH_WORK // (one_trial + 10**7 * len(free) + 1), _FEWEST_TRIALS), _MOST_TRIALS)
        return with_these(fewest(cheap, costly, self._worth, passes, trials))

    def _is_well_within(self, got: Arrays, want: Arrays) -> bool:
        with np.errstate(all="ignore"):
            worse = {name: _magnified(got[name], want[name]) for name in want if name in got}
        return all(error.passed for error in compare_all(worse, want, self.checks.tolerance))

    def _worth(self, group: list[Node]) -> int:
        """What half precision can save: writing an element costs about as much as 20 multiply-adds."""
        point = self.checks.work.plan.points[0][1]
        return sum(self._work_of(node) + 20 * volume(node.output.shape or (), point) for node in group)

    def _work_of(self, node: Node) -> int:
        """At the sizes that the engine is tuned for."""
        factors = multiply_adds(node)
        return volume(factors, self.checks.work.plan.points[0][1]) if factors else 0

    def _describe(self, conversion: Conversion, kept: Reasons) -> None:
        listed = {(*node.origin, kept[node]): None for node in conversion.model.graph.walk() if node in kept}
        self.result.kept, self.result.masks = [Kept(*entry) for entry in listed], conversion.masks
        for pattern in conversion.unmatched:
            self.job.note(f"--keep-fp32 {pattern} matches no node's name or operator.")

    def _adopt(self, model: Model) -> None:
        """The parse check's network rounds only at casts, so the model that it is held to does the same."""
        checks, tolerance = self.checks, replace(self.checks.tolerance, as_a_whole=False)
        checks.work.model = model
        checks.model_changed()
        checks.prepared, checks.tolerance = self._emulated(model, every_node=False), tolerance
        describe_model(self.job, checks.work)
        nodes = list(model.graph.walk())
        work = [(self._work_of(node), node.output.dtype in HALVES) for node in nodes]
        self.result.half_share = sum(count for count, half in work if half) / (sum(count for count, _ in work) or 1)
        self.result.casts = sum(node.op == "Cast" and is_real(node[0]) and is_real(node.output) for node in nodes)
        self.job.report.precision = self.result

    def _conclude(self, stage: Stage, cases: list[Case], rulings: list[Ruling]) -> None:
        result, evidence = self.result, Evidence(self.job, stage.name)
        for (feed, want), ruling in zip(cases, rulings, strict=True):
            evidence.add(feed, "the model in its own precision", ruling, want)
            if not ruling.passed:
                self.checks.fail(stage, ruling, feed, self.reference)
                return
        errors = [error for ruling in rulings for error in ruling.errors]
        result.max_abs = max((error.max_abs for error in errors), default=None)
        result.cosine = min((error.cosine for error in errors if error.cosine is not None), default=None)
        evidence.conclude(stage, "the converted model")
        narrows = self.options.precision in _ARITHMETIC or self.options.io_precision in _ARITHMETIC
        if not self.options.verify:
            stage.status, stage.reason = "skipped", f"{_summary(result)}; not checked, because of --no-verify"
        elif stage.status == "passed":
            stage.reason = f"{_summary(result)}; largest error {result.max_abs:.2g}"
            stage.reason += f", cosine {result.cosine:.6f}" if result.cosine is not None else ""
        elif narrows:
            text = f"Half precision can change results, and no check showed that it does not: {stage.reason}."
            self.job.report.blockers.append(Blocker("", "", text, GIVE_INPUTS))
        if result.inputs == "made-up":
            self.job.note("Ranges were measured on made-up inputs. Real ones may be larger: give some with --inputs.")


def _magnified(got: Array, want: Array) -> Array:
    if got.shape != want.shape or not is_float(want):
        return got
    got, want = got.astype(np.float32), want.astype(np.float32)
    return np.where(got == want, got, want + (got - want) / _MARGIN)


def _always(outputs: Arrays) -> Callable[[Arrays], Arrays]:
    return lambda _: outputs


def _summary(result: Precision) -> str:
    if result.type not in _ARITHMETIC:
        changes = [result.type and "float32 inside", result.io_type and f"{result.io_type} inputs and outputs"]
        return " and ".join(filter(None, changes))
    measured = "no ranges could be measured" if result.inputs == "none" else f"ranges from {result.inputs} inputs"
    kept = f"{len(result.kept)} node{'s' * (len(result.kept) != 1)} kept in float32"
    return f"{int(result.half_share * 1000) / 10:g}% of multiply-adds in {result.type}, {kept}, {measured}"
