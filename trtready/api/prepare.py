"""`prepare` and `check`: around the stages, the source, the output folder and the report's files."""

import dataclasses
import hashlib
import importlib.metadata
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from trtready.api.keywords import with_keywords_of
from trtready.api.preflight import preflight
from trtready.backends import machine
from trtready.backends.tensorrt.provider import provider_options
from trtready.backends.tensorrt.trtexec import trtexec_line
from trtready.errors import MachineError
from trtready.graph.files import Source
from trtready.inputs.folders import list_inputs
from trtready.inputs.reader import given_paths, is_made_by_code
from trtready.inputs.selection import Selection
from trtready.options import Options
from trtready.output.folder import ENGINE, REPORT, check_folder, holds_a_success, publish, route, staging_for
from trtready.output.repro import write_repro
from trtready.output.store import source_digest
from trtready.output.triton import deliver, model_name
from trtready.output.triton_config import server_notes
from trtready.pipeline.assemble import Result, Run, assemble, describe, graph_outcomes
from trtready.pipeline.attempt_model import graph_stage
from trtready.pipeline.blame import refused_by_tables
from trtready.pipeline.context import Context
from trtready.pipeline.defaults import keep_overridden_inputs
from trtready.pipeline.fixed_inputs import fix_inputs, fixed_values
from trtready.pipeline.retry import Avoid
from trtready.pipeline.run import run
from trtready.pipeline.source import (
    ModelLike,
    calibration_samples,
    open_source,
    run_surgery,
    user_feeds,
    watch_sources,
    weight_files,
)
from trtready.pipeline.workers import Workers
from trtready.progress import Listener, silent
from trtready.render.html import to_html
from trtready.report import Report
from trtready.report.codec import to_json
from trtready.report.findings import Profile, ShapeRange
from trtready.version import __version__

if TYPE_CHECKING:
    from trtready.output.cache import Cache

_PAGE, _LOG = "report.html", "tensorrt.log"


@with_keywords_of(Options)
def prepare(model: ModelLike, options: Options) -> Report:
    """Repair the model, build its engine, check it, and write the output folder.

    The model is a path, an `onnx.ModelProto` or an `onnx_graphsurgeon.Graph`, and is not changed.
    A blocked model is a `Report` too. Input that cannot be read raises `InputError`.
    """
    return run_prepare(model, options)


@with_keywords_of(Options)
def check(model: ModelLike, options: Options) -> Report:
    """Say what would be repaired and what blocks. Nothing is written, built or run."""
    return run_check(model, options)


def run_prepare(
    model: ModelLike,
    options: Options,
    listener: Listener = silent,
    workers: Workers | None = None,
    delivers: bool = True,
) -> Report:
    """`workers` lets many runs with equal options share their child processes.

    Without `delivers`, the engine is made fit for `--triton`, and the caller writes it there.
    """
    target = machine.choose_target(options.target)
    preflight(options, target)
    listener("Reading the model", None)
    with ExitStack() as stack:
        watched = stack.enter_context(watch_sources(model, options))
        source = open_source(model)
        folder = Path(options.output or f"{source.path.stem if source.path else 'model'}.trtready")
        files = weight_files(source, watched)
        given = [*given_paths(options), *map(Path, filter(None, [options.surgery]))]
        check_folder(folder, [*files, *given], source.path, chosen=options.output is not None)
        staging = stack.enter_context(staging_for(folder))
        workers = workers or stack.enter_context(Workers(target, options, sum(file.stat().st_size for file in files)))
        if not options.cache:
            workers.start()
        context = _context(source, options, workers, staging, listener)
        context = _with_calibration(context)
        sources = _hash(context, _by_name("source", files))
        others = _hash(context, _by_name("given", [*given, *map(Path, options.plugin)]))
        if _is_hashed(options) and is_made_by_code(options):
            others["given/<arrays>"] = workers.threads.submit(Selection(context.feeds).digest)
        if _is_hashed(options) and context.calibration:
            others["given/<calibration>"] = workers.threads.submit(str, context.calibration.digest)
        if options.cache:
            context = dataclasses.replace(context, cache=_cache(context, sources, folder))
        logged = len(workers.log)
        result = _reused(context) or run(context)
        written = _write_files(context, result, workers.log[logged:])
        about = dataclasses.replace(
            _about(context),
            from_folder=route(folder, source.path),
            folder=str(folder),
            notes=server_notes(options),
            files=[*written, _PAGE, REPORT],
            hashes=_hashes(context, result, written, sources | others),
            trtexec=trtexec_line(target, options, result.known.profiles, [port.name for port in result.known.outputs]),
            provider_options=provider_options(options, result.known.profiles),
        )
        watched.finish()
        report = assemble(about, result)
        if context.cache:
            context.cache.keep(report)
            report = assemble(dataclasses.replace(about, notes=[*about.notes, *context.cache.notes]), result)
        if report.machine_fault and holds_a_success(folder):
            note = f"Nothing was written: the earlier result in {folder} is as it was."
            return assemble(dataclasses.replace(about, files=[], notes=[note]), result)
        (staging / _PAGE).write_text(to_html(report), encoding="utf-8", errors="backslashreplace")
        (staging / REPORT).write_text(to_json(report), encoding="utf-8")
        publish(staging, folder, report.files)
    if delivers and options.triton and report.status == "ready":
        deliver(report, folder / ENGINE, Path(options.triton), model_name(source.path))
    return report


def run_check(model: ModelLike, options: Options, listener: Listener = silent) -> Report:
    target = machine.choose_target(options.target)
    options = dataclasses.replace(options, build=False, verify=False, benchmark=False)
    with watch_sources(model, options) as watched, Workers(target, options) as workers:
        source = open_source(model)
        weight_files(source, watched)
        context = _context(source, options, workers, Path(), listener)
        prepared = graph_stage(context, Avoid())
        watched.finish()
    outcomes = graph_outcomes(prepared) | ({"repair": refused_by_tables(prepared)} if prepared.blockers else {})
    return assemble(_about(context), Result(describe(prepared), outcomes))


def _context(source: Source, options: Options, workers: Workers, staging: Path, listener: Listener) -> Context:
    if options.surgery:
        source = run_surgery(source, Path(options.surgery))
    source = fix_inputs(source, fixed_values(options))
    given = user_feeds(source, options, partial(_profiles_without_inputs, source, options, workers))
    source, given = keep_overridden_inputs(source, options, given)
    notes = [*given.notes, *(["The profile was planned for the shapes of all the sets."] if given.left_out else [])]
    return Context(source, options, given.feeds, workers, staging, listener, left_out=given.left_out, notes=notes)


def _with_calibration(context: Context) -> Context:
    source, options = context.source, context.options
    if not options.quantises:
        return context
    context.listener("Reading the calibration samples", None)
    profiles = partial(_profiles_without_inputs, source, options, context.workers)
    calibration = calibration_samples(source, options, profiles, context.scratch)
    return dataclasses.replace(context, calibration=calibration, notes=[*context.notes, *calibration.notes])


def _profiles_without_inputs(source: Source, options: Options, workers: Workers) -> list[Profile]:
    """Return the profiles that the model and the shape options lead to, which give pictures and audio their size."""
    source, _ = keep_overridden_inputs(source, options, Selection())
    plan = graph_stage(Context(source, options, (), workers, Path()), Avoid()).plan
    ends = [list(map(plan.sizing.shapes, points)) for points in plan.points]
    return [{name: ShapeRange(low[name], best[name], high[name]) for name in best} for low, best, high in ends]


def _about(context: Context) -> Run:
    versions = {"trtready": __version__, "onnx": onnx.__version__, "numpy": np.__version__}
    if context.options.verify:
        found = (d for name in ("onnxruntime-gpu", "onnxruntime") for d in importlib.metadata.distributions(name=name))
        versions["onnxruntime"] = next((distribution.version for distribution in found), "")
    return Run(context.workers.target, context.options.changed(), versions, str(context.source.path or ""))


def _cache(context: Context, sources: Mapping[str, Future[str]], folder: Path) -> "Cache | None":
    """Return None where the run has no key: the machine cannot build, or the model is too large to serialise."""
    from trtready.output.cache import Cache, Ingredients
    from trtready.profiles.hints import hints_of

    options, workers, source = context.options, context.workers, context.source
    digests = [digest.result() for digest in sources.values()]
    digests += [f"{topic}: {hint}" for topic, hint in hints_of(source).items()]
    digests += [context.calibration.digest] if context.calibration else []
    release, gpu, idle = "", None, None
    try:
        if options.surgery or source.path is None:  # A script can read anything, so its result is what counts.
            digests.append(hashlib.sha256(source.proto.SerializeToString(deterministic=True)).hexdigest())
        if options.build:
            gpu, idle = workers.machine.result().gpu, workers.machine.result().idle
            release = machine.installed_version(workers.target) or workers.builder.version
    except (MachineError, EncodeError):
        return None
    inputs = Selection(context.feeds, context.left_out, context.notes)
    ingredients = Ingredients(workers.target, options, digests, inputs, _about(context).versions, release, gpu, idle)
    return Cache(ingredients, context.staging, folder)


def _reused(context: Context) -> Result | None:
    """Return the cached result, or else start the child processes that a full run needs."""
    if context.cache:
        from trtready.pipeline.reuse import reuse

        if result := reuse(context, context.cache):
            return result
    context.workers.start()
    return None


def _write_files(context: Context, result: Result, log: str) -> list[str]:
    """Write what goes beside the model, and return the names of all the result's files but the reports."""
    names = [*result.files, *([ENGINE] if result.status == "ready" else [])]
    if result.repro:
        names += write_repro(result.repro, context.staging, context.workers.target, context.options)
    if log:
        (context.staging / _LOG).write_text(log, encoding="utf-8", errors="backslashreplace")
        names.append(_LOG)
    return names


def _is_hashed(options: Options) -> bool:
    """Hashing would be most of the cost of a run that only works on the graph."""
    return options.cache or options.build or options.verify or options.benchmark


def _hash(context: Context, files: Mapping[str, Path]) -> dict[str, Future[str]]:
    """Start hashing the user's files in the background."""
    if not _is_hashed(context.options):
        return {}
    return {name: context.workers.threads.submit(source_digest, path) for name, path in files.items()}


def _hashes(
    context: Context, result: Result, written: Sequence[str], given: Mapping[str, Future[str]]
) -> dict[str, str]:
    """Return the digests of the user's files, and of the model and the engine."""
    if not _is_hashed(context.options):
        return {}
    delivered = [name for name in written if name in (*result.files, ENGINE)]
    is_current = result.status == "ready" or result.cached
    known = context.cache.digests if context.cache and is_current else {}
    pending = dict(given) | {
        name: context.workers.digest(context.staging / name) for name in delivered if name not in known
    }
    return {name: known[name] for name in delivered if name in known} | {n: d.result() for n, d in pending.items()}


def _by_name(kind: str, paths: list[Path]) -> dict[str, Path]:
    """Return the files, and the inputs in folders, by the names under which the report lists their hashes."""
    named: dict[str, Path] = {}
    for path in paths:
        for file in list_inputs(path).files:
            name = f"{kind}/{file.relative_to(path.parent).as_posix()}"
            named[f"{name} ({len(named) + 1})" if name in named else name] = file
    return named
