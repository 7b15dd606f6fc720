"""The check that needs a GPU: the engine itself, against the reference on the CUDA provider."""

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from trtready.backends.child import ChildError
from trtready.backends.onnxruntime import RunError
from trtready.backends.tensorrt.engine import EngineRunner
from trtready.checks import variants
from trtready.checks.compare import coarsest
from trtready.checks.excuses import Ruling
from trtready.checks.inputs import Arrays, Feed
from trtready.checks.runnable import Runnable, Runner
from trtready.graph import Model
from trtready.graph.save import serialise
from trtready.pipeline.checks import Checks
from trtready.pipeline.references import NUDGE, References
from trtready.pipeline.trials import Evidence, Running, feeds_to_try
from trtready.report.findings import Stage

_TF32_STEP = 2.0**-11


class _Engine:
    def __init__(self, runner: EngineRunner) -> None:
        self._runner = runner

    def run(self, feed: Arrays) -> Arrays:
        try:
            return self._runner.run(feed)
        except ChildError as error:
            raise RunError(str(error)) from None


def check_engine(checks: Checks, engine: Path) -> None:
    """Raises EngineDoesNotLoad. The reference runs without TF32, and the tolerance allows for the engine's."""
    job, model = checks.job, checks.work.model
    arithmetic = coarsest(checks.tolerance.arithmetic, "tf32" if job.options.tf32 else "float32")
    checks.tolerance = dataclasses.replace(checks.tolerance, arithmetic=arithmetic, as_a_whole=arithmetic != "float32")
    subject = Runnable("the engine", model, lambda part: _built(checks, part), lambda: _loaded(checks, engine))
    random = variants.random_tensors(model)
    with job.stage("engine_check", "Comparing the engine") as stage, ExitStack() as stack:
        evidence = Evidence(job, stage.name)
        run = stack.enter_context(subject.loaded())
        theirs = Running(_references(checks), stack)
        for feed in feeds_to_try(job, checks.sampler, evidence, on_gpu=True):
            if not checks.in_profile(feed):
                job.note(f"{feed.label} lies outside the engine's profile, so the engine did not run it.")
                continue
            try:
                reference, want = theirs.run(feed.arrays)
            except RunError as error:
                evidence.trouble = f"no runtime runs the reference ({error})"
                job.note(f"The engine was not compared on {feed.label}: {evidence.trouble}.")
                continue
            try:
                got = run(feed.arrays)
            except RunError as error:
                stage.status, stage.reason = "failed", f"the engine fails on {feed.label}: {error}"
                job.report.status = "mismatch"
                return
            if not feed.real and checks.passes_the_limit(feed, got, want):
                continue
            if random:
                want = _repeatable(checks, want, theirs.run(feed.arrays)[1], random)
            ruling = _rule(checks, subject, reference, feed, got, want)
            evidence.add(feed, reference.label, ruling, want)
            _note_provider(checks, stage, reference, theirs)
            if not ruling.passed:
                checks.fail(stage, ruling, feed, reference)
                return
        evidence.conclude(stage, "the engine")


def _references(checks: Checks) -> Iterator[Runnable]:
    """The original on the CUDA provider; else the prepared model there, which was checked against it; else the CPU."""
    originals = References(checks.job, checks.work, 0 if checks.references.is_small else 2**62, fix_draws=False)
    prepared = checks.subject("the prepared model", checks.work.model, "cuda")
    return itertools.chain(originals.candidates("cuda"), [prepared], originals.candidates("cpu"))


def _rule(checks: Checks, subject: Runnable, reference: Runnable, feed: Feed, got: Arrays, want: Arrays) -> Ruling:
    step = _TF32_STEP if checks.job.options.tf32 else NUDGE
    repeatable = not variants.draw_keys(checks.work.model)
    judge = checks.judge(subject, reference, feed, (lambda arrays: checks.nudged(arrays, step)) if repeatable else None)
    judge.free_order = True
    return judge.rule(feed.arrays, got, want)


def _repeatable(checks: Checks, first: Arrays, second: Arrays, random: set[str]) -> Arrays:
    """An engine's draws cannot be fixed, so only the outputs that two runs of the reference agree on are compared."""
    varying = [n for n in first if n in random and (first[n].shape != second[n].shape or (first[n] != second[n]).any())]
    if varying:
        checks.job.note(f"The engine's {', '.join(map(repr, varying))} depends on random draws, and was not compared.")
    return {name: array for name, array in first.items() if name not in varying}


def _note_provider(checks: Checks, stage: Stage, reference: Runnable, theirs: Running) -> None:
    if reference.on_cpu:
        shown = ", ".join(reference.on_cpu[:5])
        checks.job.note(f"The CUDA provider left {len(reference.on_cpu)} nodes to the CPU: {shown}.")
    if theirs.refusals:
        checks.job.note(
            f"The CUDA provider does not run the original ({theirs.refusals[0]}): {reference.label} served."
        )


@contextmanager
def _loaded(checks: Checks, engine: Path) -> Iterator[Runner]:
    with EngineRunner(checks.job.workers.target, engine, checks.job.options) as runner:
        yield _Engine(runner)


def _built(checks: Checks, part: Model) -> AbstractContextManager[Runner]:
    """An engine for a part of the model, to trace a mismatch."""
    job = checks.job
    source = serialise(part, job.scratch)
    if not source.folder.is_relative_to(job.staging):
        raise RunError("tracing it takes new engines: run `trtready prepare` on this machine")
    path, engine = source.folder / "part.onnx", job.scratch / "part.engine"
    path.write_bytes(source.content)
    builder = job.workers.builder
    if faults := builder.parse(path).faults or builder.build(job.report.profiles, engine).faults:
        raise RunError(faults[0].message)
    return _loaded(checks, engine)
