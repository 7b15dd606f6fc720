"""`prepare` and `check`: around the stages, the source, the output folder and the report's files."""

import dataclasses
import importlib.metadata
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx

from trtready.api.keywords import with_keywords_of
from trtready.backends import machine
from trtready.backends.tensorrt.trtexec import trtexec_line
from trtready.errors import InputError
from trtready.graph.files import Source
from trtready.options import Options
from trtready.output.folder import REPORT, check_folder, publish, route, staging_for
from trtready.output.store import digest_of, source_digest
from trtready.output.triton import check_triton, deliver, model_name
from trtready.pipeline.describe import verdict
from trtready.pipeline.graph_stage import make_target
from trtready.pipeline.job import ENGINE, Job, Listener, silent
from trtready.pipeline.source import ModelLike, open_source, run_surgery, user_feeds, weight_files
from trtready.pipeline.stages import graph_work, run_stages
from trtready.pipeline.workers import Workers
from trtready.render.html import to_html
from trtready.report import Report
from trtready.report.codec import to_json

if TYPE_CHECKING:
    from trtready.pipeline.cache import Cache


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
    model: ModelLike, options: Options, listener: Listener = silent, workers: Workers | None = None
) -> Report:
    """`workers` lets many runs with equal options share their child processes."""
    target = machine.choose_target(options.target)
    machine.check_options(target, options)
    check_triton(target, options)
    if options.require_gpu and not options.build:
        raise InputError("--require-gpu needs an engine to run: drop it, or drop --no-build")
    listener("Reading the model", None)
    source = open_source(model)
    folder = Path(options.output or f"{source.path.stem if source.path else 'model'}.trtready")
    files = weight_files(source)
    given = [Path(path) for path in (*options.inputs, *filter(None, [options.surgery]))]
    check_folder(folder, [*files, *given], source.path, chosen=options.output is not None)
    with ExitStack() as stack:
        staging = stack.enter_context(staging_for(folder))
        workers = workers or stack.enter_context(Workers(target, options))
        if not options.cache:
            workers.start()
        job = _job(source, options, workers, staging, listener)
        report = job.report
        report.folder, report.source.from_folder = str(folder), route(folder, source.path)
        cache = _cache(job, files) if options.cache else None
        hashing = cache or options.build or options.verify or options.benchmark
        named = _by_name("source", files) | _by_name("given", [*given, *map(Path, options.plugin)]) if hashing else {}
        digests = {name: workers.threads.submit(source_digest, path) for name, path in named.items()}
        logged = len(workers.log)
        if not (cache and cache.restore([digests[name].result() for name in _by_name("source", files)])):
            workers.start()
            run_stages(job)
        known = cache.digests if cache and not report.exit_status else {}
        digests |= {
            name: workers.threads.submit(digest_of, staging / name)
            for name in report.files
            if hashing and "/" not in name and name not in known
        }
        if log := workers.log[logged:]:
            (staging / "tensorrt.log").write_text(log, encoding="utf-8", errors="backslashreplace")
            job.keep(staging / "tensorrt.log")
        hashes = {name: digest.result() for name, digest in digests.items()}
        report.hashes = dict(sorted((hashes | {name: known[name] for name in report.files if name in known}).items()))
        if cache:
            cache.keep()
        report.trtexec = trtexec_line(target, options, report.profiles, [output.name for output in report.outputs])
        report.verdict = verdict(report)
        write_reports(job)
        publish(staging, folder, report.files)
    if options.triton and report.status == "ready":
        deliver(report, folder / ENGINE, Path(options.triton), model_name(source.path))
    return report


def run_check(model: ModelLike, options: Options, listener: Listener = silent) -> Report:
    target = machine.choose_target(options.target)
    options = dataclasses.replace(options, build=False, verify=False, benchmark=False)
    with Workers(target, options) as workers:
        job = _job(open_source(model), options, workers, Path(), listener)
        report = job.report
        report.blockers = graph_work(job, make_target(target, options)).blockers
    if report.blockers and (stage := report.stage("repair")):
        report.status, stage.status, stage.reason = "blocked", "failed", report.blockers[0].reason
    report.verdict = verdict(report)
    return report


def write_reports(job: Job) -> None:
    job.keep(job.staging / "report.html")
    job.keep(job.staging / REPORT)
    (job.staging / "report.html").write_text(to_html(job.report), encoding="utf-8", errors="backslashreplace")
    (job.staging / REPORT).write_text(to_json(job.report), encoding="utf-8")


def _cache(job: Job, sources: list[Path]) -> "Cache":
    from trtready.pipeline.cache import Cache

    cache = Cache(job, sources)
    job.cached_engine = cache.engine
    return cache


def _by_name(kind: str, paths: list[Path]) -> dict[str, Path]:
    """The names under which files, and the files in folders, are listed among the report's hashes."""
    named: dict[str, Path] = {}
    for path in paths:
        for file in sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]:
            name = f"{kind}/{file.relative_to(path.parent).as_posix()}"
            named[f"{name} ({len(named) + 1})" if name in named else name] = file
    return named


def _job(source: Source, options: Options, workers: Workers, staging: Path, listener: Listener) -> Job:
    report = Report(target=workers.target, options=options.changed())
    report.source.path = str(source.path or "")
    report.versions |= {"onnx": onnx.__version__, "numpy": np.__version__}
    if options.verify:
        report.versions["onnxruntime"] = _runtime_version()
    if options.surgery:
        source = run_surgery(source, Path(options.surgery))
    return Job(source, options, user_feeds(source, options), workers, staging, listener, report)


def _runtime_version() -> str:
    found = (d for name in ("onnxruntime-gpu", "onnxruntime") for d in importlib.metadata.distributions(name=name))
    return next((distribution.version for distribution in found), "")
