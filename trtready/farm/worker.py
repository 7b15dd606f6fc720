"""Run one job, here or on a Ray node, in a process of its own."""

import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from trtready.backends import machine
from trtready.backends.child import Child, ChildError
from trtready.errors import MachineError, TrtreadyError
from trtready.farm.plan import Job
from trtready.options import Options
from trtready.report import Report
from trtready.report.builds import Build


def unfinished(job: Job, folder: Path, message: str = "") -> Build:
    gpu = str(job.gpu) if job.gpu else None
    return Build(job.name, str(job.model), job.options.precision, gpu, str(folder / job.name), "error", message)


def run_job(
    job: Job,
    folder: Path,
    device: int = 0,
    environment: Mapping[str, str] | None = None,
    started: Callable[[Child], None] | None = None,
) -> Build:
    """Whatever goes wrong is that build's result, and stops no other."""
    build, began = unfinished(job, folder), time.perf_counter()
    with Child(environment=environment) as child:
        if started:
            started(child)
        try:
            _describe(build, child.call(_prepare, job, replace(job.options, output=build.folder, device=device)))
        except (TrtreadyError, ChildError) as error:
            build.message = " ".join(str(error).split())
    build.seconds, build.node = time.perf_counter() - began, socket.gethostname()
    return build


def _prepare(job: Job, options: Options) -> Report:
    """The head delivers to Triton, so that a model's plans for all GPU types meet in one entry."""
    from trtready.pipeline.prepare import run_prepare
    from trtready.pipeline.triton import check_triton

    check_triton(machine.choose_target(options.target), options)
    return run_prepare(job.model, for_gpu(job, replace(options, triton=None)))


def for_gpu(job: Job, options: Options) -> Options:
    """RTX is told the type. Classic TensorRT builds for the card that it finds, which must be the right one."""
    if job.gpu is None or not options.build:
        return options
    target = machine.choose_target(options.target)
    if target == "rtx" and job.gpu.capability:
        return replace(options, compute_capability=[job.gpu.capability])
    card = machine.probe(target, options).gpu
    if card is None or not job.gpu.matches(card):
        raise MachineError(f"the build for {job.gpu} landed on {card or 'no GPU'}: check the node's declared type")
    return options


def _describe(build: Build, report: Report) -> None:
    build.status = "error" if report.exit_status == 3 else report.status
    build.message, build.cached = report.machine_fault or report.verdict, report.cached
    if report.blockers:
        first, others = report.blockers[0], len(report.blockers) - 1
        place = first.node or first.tensor or first.op
        build.message = f"{place + ': ' if place else ''}{first.reason}" + (f" (and {others} more)" if others else "")
    build.engine_checked = any(stage.name == "engine_check" and stage.status == "passed" for stage in report.stages)
    build.engine_bytes = report.engine.bytes if report.engine else None
    if report.benchmark and report.benchmark.on_gpu:
        build.median_ms = report.benchmark.points[0].subject.median
