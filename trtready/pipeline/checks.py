"""What the three comparisons share: the inputs, the reference, and how a mismatch is traced and recorded."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from trtready.backends.onnxruntime import Provider, RunError
from trtready.checks import variants
from trtready.checks.compare import Tolerance, compare_all, is_float
from trtready.checks.excuses import Judge, Ruling
from trtready.checks.inputs import Arrays, Feed
from trtready.checks.locate import Search
from trtready.checks.runnable import Runnable, on_runtime
from trtready.checks.samples import Sampler
from trtready.graph import Model, Node, dtypes
from trtready.graph.naming import assign_names
from trtready.pipeline import repro
from trtready.pipeline.graph_stage import Work
from trtready.pipeline.job import Job
from trtready.pipeline.references import NUDGE, References
from trtready.pipeline.trials import arithmetic_of, sizes_at
from trtready.report.findings import Divergence, Stage
from trtready.serialised import SerialisedModel

_KEPT_BYTES = 1 << 28


@dataclass
class Trial:
    """Inputs that the prepared model has run, with its outputs where they were small enough to keep."""

    feed: Feed
    outputs: Arrays | None


class Checks:
    """`file` is the saved model, once there is one. `emulated` are the types that run as float32 that rounds."""

    def __init__(self, job: Job, work: Work) -> None:
        self.job, self.work = job, work
        self.sampler = Sampler(work.model, work.plan, work.original_types, work.declared.values)
        self.references = References(job, work, min(self.sampler.cost.work(points[0]) for points in work.plan.points))
        self.trials: list[Trial] = []
        self.file: Path | None = None
        self.emulated = frozenset({dtypes.BFLOAT16})

    @cached_property
    def tolerance(self) -> Tolerance:
        return Tolerance.of(self.job.options, self.work.model.output_names, arithmetic_of(self.work.model))

    @cached_property
    def prepared(self) -> Runnable:
        """The delivered file itself, unless its draws must be fixed or a type emulated."""
        model = self.work.model
        assign_names(model)
        if any(variants.uses_type(model, dtype) for dtype in self.emulated):
            model = variants.in_float32(model, self.emulated)
        model = variants.with_fixed_draws(model, variants.draw_keys(model))
        file = SerialisedModel.read(self.file) if self.file and model is self.work.model else None
        return self.subject("the prepared model", model, file=file)

    def subject(
        self, what: str, model: Model, provider: Provider = "cpu", file: SerialisedModel | None = None
    ) -> Runnable:
        return on_runtime(what, model, self.job.workers.runtime, self.job.scratch, provider, file)

    def model_changed(self) -> None:
        """Keep the inputs, and forget what the earlier model gave for them."""
        for name in ("prepared", "tolerance"):
            vars(self).pop(name, None)
        self.trials = [Trial(trial.feed, None) for trial in self.trials]

    def keep(self, feed: Feed, outputs: Arrays) -> None:
        held = [array for trial in self.trials for array in (trial.outputs or {}).values()]
        size = sum(array.nbytes for array in (*held, *outputs.values()))
        self.trials.append(Trial(feed, outputs if size <= _KEPT_BYTES else None))

    def nudged(self, feed: Arrays, step: float = NUDGE) -> Arrays:
        """The prepared model's outputs under another kernel's rounding."""
        with self.subject("", variants.with_other_rounding(self.prepared.model, step)).loaded() as run:
            return run(feed)

    def by_the_book(self, subject: Callable[[], Runnable], feed: Feed, others: Arrays) -> Arrays | None:
        """A small model's outputs on onnx.reference, if they agree with `others`: ONNX Runtime has faults too."""
        with suppress(RunError):
            if self.references.is_small:
                with subject().loaded() as run:
                    outputs = run(feed.arrays)
                if all(error.passed for error in compare_all(others, outputs, self.tolerance)):
                    return outputs
        return None

    def prepared_by_the_book(self) -> Runnable:
        return self.subject("the prepared model", self.prepared.model, "reference")

    def judge(
        self, subject: Runnable, reference: Runnable, feed: Feed, nudged: Callable[[Arrays], Arrays] | None
    ) -> Judge:
        sizes = sizes_at(self.work.model, self.work.plan.sizing, feed)
        return Judge(Search(subject, reference, Tolerance(self.tolerance.arithmetic), sizes), nudged, self.tolerance)

    def passes_the_limit(self, feed: Feed, got: Arrays, want: Arrays) -> bool:
        """Whether the outputs are the NaN by which a model says that a size went past `--size-limit`."""
        floats = [name for name, array in want.items() if is_float(array) and name in got and got[name].size]
        if self.job.options.size_limit is None or not floats or any(np.isnan(want[name]).all() for name in floats):
            return False
        if passes := all(np.isnan(got[name]).all() for name in floats):
            self.job.note(f"A size passes --size-limit on {feed.label}, so the outputs there are NaN.")
        return passes

    def in_profile(self, feed: Feed) -> bool:
        point = self.work.plan.sizing.point_of(feed.shapes)
        return any(all(low[s] <= n <= high[s] for s, n in point.items()) for low, _, high in self.work.plan.points)

    def fail(self, stage: Stage, ruling: Ruling, feed: Feed, reference: Runnable) -> Node | None:
        """Record a mismatch, and return the prepared model's node at which it starts."""
        report, error = self.job.report, next(error for error in ruling.errors if not error.passed)
        how = error.note or f"by up to {error.max_abs:.3g}, in {error.outside:.1%} of its elements"
        stage.status, stage.reason = "failed", f"output {error.name!r} differs ({how}) on {feed.label}"
        tensor = ruling.parting.tensor if ruling.parting else error.name
        node = next((n for n in self.work.model.graph.nodes if any(v.name == tensor for v in n.outputs)), None)
        rules = repro.rules_behind(self.work, node, ruling.parting) if node else []
        report.status, report.divergence = "mismatch", Divergence(tensor, *(node.origin if node else ("", "")), rules)
        if ruling.parting:
            repro.of_mismatch(self.job, stage.name, ruling.parting, reference, self.prepared)
        return node
