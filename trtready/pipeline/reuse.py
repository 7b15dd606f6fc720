"""A run that finds its prepared model and checks in the cache. At most a build and the timing are left to do."""

import time
from dataclasses import replace

from trtready.outcome import Outcome
from trtready.output.cache import Cache
from trtready.output.folder import ENGINE, MODEL, MODEL_FILES
from trtready.pipeline.assemble import Result
from trtready.pipeline.benchmark import time_cached_engine
from trtready.pipeline.context import Context
from trtready.pipeline.stages import Stages
from trtready.quantisation.engine import unconfirmed
from trtready.report import Engine, Report


def reuse(context: Context, cache: Cache) -> Result | None:
    """Fill the staging folder from the cache, or return None and leave it empty."""
    context.listener("Looking in the cache", None)
    stored = cache.fetch_model()
    if stored is None:
        return None
    options, stages = context.options, Stages(context.options, context.listener)
    if options.build:
        built = _engine_for(context, cache, stored)
        if built is None or any(unconfirmed(built.product, stored.precision).values()):
            cache.discard_fetched()
            return None
        stages.record("build", built)
        machine = context.workers.machine.result()
        if machine.gpu is None:
            stages.run("engine_check", lambda: Outcome("skipped", machine.why_not, skip="no_gpu"))
    stages.run("benchmark", time_cached_engine, context, stored.state)
    note = f"The prepared model{', the engine' * cache.reused_engine} and the checks came from the cache."
    known = replace(
        stored, stages=[replace(stage, seconds=0.0) for stage in stored.stages], notes=[*stored.notes, note]
    )
    files = [name for name in MODEL_FILES if name in stored.files]
    return Result(known, stages.outcomes, files, cached=cache.reused_engine or not options.build)


def _engine_for(context: Context, cache: Cache, stored: Report) -> Outcome[Engine] | None:
    """An engine that was checked on a GPU must be that very engine. Any other can be built now."""
    engine, seconds = cache.fetch_engine(stored.profiles), 0.0
    if context.workers.machine.result().gpu:
        if engine is None or cache.digests[ENGINE] != stored.hashes[ENGINE]:
            return None
    elif engine is None:
        context.listener("Building the engine", None)
        builder, started = context.workers.builder, time.perf_counter()
        builder.gpu = context.workers.machine.result().built_for
        if not builder.parse(context.staging / MODEL).faults:
            engine = builder.build(stored.profiles, context.staging / ENGINE).engine
        seconds = time.perf_counter() - started
        if engine and stored.engine:
            engine = _explained_as(engine, stored.engine)
    return Outcome("passed", f"for {engine.runs_on}", engine, seconds=seconds) if engine else None


def _coverage(engine: Engine) -> list[tuple[str | None, list[str]]]:
    return [(kernel.runs_in, kernel.nodes) for kernel in engine.layers or ()]


def _explained_as(engine: Engine, twin: Engine) -> Engine:
    """Return the engine with what the graph showed of an earlier one. Most of that holds only for the same kernels."""
    engine = replace(engine, shared_buffers=twin.shared_buffers)
    if _coverage(engine) != _coverage(twin):
        return engine
    return replace(
        engine, layers=twin.layers, attentions=twin.attentions, largest_tensors=twin.largest_tensors, misses=twin.misses
    )
