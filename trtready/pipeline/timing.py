"""The benchmark stage: the engine on the GPU, or else the original against the prepared model on the CPU."""

from trtready.backends.machine import Machine
from trtready.backends.tensorrt.engine import EngineDoesNotLoad, EngineRunner
from trtready.benchmark import NotTimed, benchmark_cpu, benchmark_engine
from trtready.benchmark.sweep import feed_like
from trtready.checks.runnable import fit
from trtready.graph.save import serialise
from trtready.pipeline.checks import Checks
from trtready.pipeline.job import ENGINE, MODEL, Job
from trtready.report.findings import Stage
from trtready.serialised import SerialisedModel


def time_again(job: Job, machine: Machine) -> None:
    """For an engine from the cache, where there is no graph to make inputs from."""
    with job.stage("benchmark", "Timing") as stage:
        engine = job.staging / ENGINE
        try:
            with EngineRunner(machine.target, engine, job.options) as runner:
                interface = runner.interface
            feeds = {
                f"profile {index}, opt": feed_like(interface, {name: ranges.opt for name, ranges in profile.items()})
                for index, profile in enumerate(interface.profiles)
            }
            job.report.benchmark = benchmark_engine(
                machine, engine, SerialisedModel.read(job.staging / MODEL), feeds, job.options
            )
        except EngineDoesNotLoad as error:
            job.report.status, job.report.machine_fault, job.report.engine = "prepared", str(error), None
            job.report.files.remove(ENGINE)
            stage.status, stage.reason = "skipped", str(error)
        except NotTimed as error:
            _not_timed(job, stage, error)


def _not_timed(job: Job, stage: Stage, error: NotTimed) -> None:
    stage.status, stage.reason = "skipped", str(error)
    if job.options.require_gpu:
        job.report.machine_fault = f"--require-gpu was given, but {error}"


def time_result(checks: Checks, machine: Machine | None) -> None:
    """`machine` is given where there is an engine."""
    job, model, sampler = checks.job, checks.work.model, checks.sampler
    with job.stage("benchmark", "Timing") as stage:
        prepared = SerialisedModel.read(job.staging / MODEL)
        try:
            if machine and machine.gpu:
                feeds = [sampler.feed("opt", best) for _, best, _ in checks.work.plan.points]
                given = {feed.label: fit(feed.arrays, model) for feed in feeds}
                job.report.benchmark = benchmark_engine(machine, job.staging / ENGINE, prepared, given, job.options)
                return
            tried = [trial.feed for trial in checks.trials] or [sampler.feed(*p) for p in sampler.affordable()]
            if not tried:
                raise NotTimed("the model's tensors are too large to run here")
            feed = min(tried, key=lambda feed: sampler.cost.work(checks.work.plan.sizing.point_of(feed.shapes)))
            original = serialise(checks.references.original, job.scratch)
            job.report.benchmark = benchmark_cpu(
                job.workers.runtime, original, prepared, fit(feed.arrays, model), feed.arrays
            )
            stage.reason = "on the CPU: this says nothing about the engine"
        except NotTimed as error:
            _not_timed(job, stage, error)
