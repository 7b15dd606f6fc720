"""The benchmark stage: the engine on the GPU, or else the original against the prepared model on the CPU."""

from collections.abc import Mapping
from pathlib import Path

from google.protobuf.message import EncodeError

from trtready.backends.tensorrt.engine import EngineRunner
from trtready.backends.tensorrt.loaded import Interface
from trtready.benchmark import Baselines, NotTimed, benchmark_cpu, benchmark_engine
from trtready.benchmark.sweep import feed_like, step_feeds
from trtready.checks.runnable import fit
from trtready.checks.setup import CheckSetup
from trtready.graph.save import serialise
from trtready.graph.verbatim import verbatim
from trtready.inputs import Arrays
from trtready.outcome import Outcome
from trtready.output.folder import ENGINE, MODEL
from trtready.pipeline.context import Context
from trtready.report.state import Stateful
from trtready.report.timing import Benchmark
from trtready.serialised import SerialisedModel

_MOST_CPU_WORK = 2 * 10**9


def time_result(context: Context, setup: CheckSetup, has_engine: bool) -> Outcome[Benchmark]:
    if not (has_engine and context.workers.machine.result().gpu):
        if context.options.quantises:
            return Outcome("skipped", "the CPU only imitates quantised arithmetic", skip="not_needed")
        return _time_on_cpu(context, setup)
    return _time_engine(context, feeds_to_time(context, setup))


def feeds_to_time(context: Context, setup: CheckSetup) -> dict[str, Arrays]:
    """Return a decoder's two kinds of step, or else each profile's opt shapes, by label."""
    if (state := setup.stepper.describe()) and state.steps:
        return step_feeds(_interface(context), state)
    feeds = [setup.sampler.feed("opt", best) for _, best, _ in setup.prepared.plan.points]
    return {feed.label: fit(feed.arrays, setup.prepared.model) for feed in feeds}


def time_cached_engine(context: Context, state: Stateful | None) -> Outcome[Benchmark]:
    """Time an engine from the cache, where there is no graph to make inputs from."""
    if not (context.options.build and context.workers.machine.result().gpu):
        return Outcome("skipped", "timings are never cached, and the CPU's is not repeated", skip="not_needed")
    interface = _interface(context)
    if state and state.steps:
        return _time_engine(context, step_feeds(interface, state))
    feeds = {
        f"profile {index}, opt": feed_like(interface, {name: ranges.opt for name, ranges in profile.items()})
        for index, profile in enumerate(interface.profiles)
    }
    return _time_engine(context, feeds)


def _interface(context: Context) -> Interface:
    workers = context.workers
    with EngineRunner(workers.target, context.staging / ENGINE, context.options, workers.card) as runner:
        return runner.interface


def timed_alone(
    context: Context, engine: Path, feeds: Mapping[str, Arrays], baselines: Baselines | None = None
) -> Benchmark:
    """Time an engine while no other process of ours holds the card."""
    context.workers.free_card()
    return benchmark_engine(context.workers.machine.result(), engine, baselines, feeds, context.options)


def _baselines(context: Context) -> Baselines:
    prepared = SerialisedModel.read(context.staging / MODEL)
    if context.options.outputs:
        return Baselines(prepared, None, "the original computes other outputs")
    try:
        return Baselines(prepared, verbatim(context.source, context.scratch))
    except EncodeError:
        return Baselines(prepared, None, "the original is too large for one protobuf message")


def _time_engine(context: Context, feeds: Mapping[str, Arrays]) -> Outcome[Benchmark]:
    try:
        benchmark = timed_alone(context, context.staging / ENGINE, feeds, _baselines(context))
    except NotTimed as error:
        if context.options.require_gpu:
            return Outcome("fault", f"--require-gpu was given, but {error}")
        return Outcome("skipped", str(error), skip="cannot_run")
    return Outcome("passed", product=benchmark)


def _time_on_cpu(context: Context, setup: CheckSetup) -> Outcome[Benchmark]:
    sampler = setup.sampler
    feeds = [trial.feed for trial in setup.trials] or [sampler.feed(*point) for point in sampler.affordable()]
    if not feeds:
        return Outcome("skipped", "the model's tensors are too large to run here", skip="cannot_run")
    feed = min(feeds, key=setup.work_of)
    if setup.work_of(feed) > _MOST_CPU_WORK:
        return Outcome("skipped", "a run on the CPU is slow, and says nothing about the engine", skip="not_needed")
    original = serialise(setup.originals.untouched, context.scratch)
    prepared = SerialisedModel.read(context.staging / MODEL)
    try:
        benchmark = benchmark_cpu(
            context.workers.runtime, original, prepared, fit(feed.arrays, setup.prepared.model), feed.arrays
        )
    except NotTimed as error:
        return Outcome("skipped", str(error), skip="cannot_run")
    return Outcome("passed", "on the CPU: this says nothing about the engine", benchmark)
