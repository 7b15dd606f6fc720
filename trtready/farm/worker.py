"""Run jobs in a child process, here or on a Ray node."""

import socket
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from trtready.backends import machine
from trtready.backends.child import Child, ChildCancelled, ChildError
from trtready.errors import MachineError, TrtreadyError
from trtready.farm.plan import PlannedBuild
from trtready.options import Options
from trtready.report import Report
from trtready.report.builds import Build


def unfinished(job: PlannedBuild, folder: Path, message: str = "") -> Build:
    gpu = str(job.gpu) if job.gpu else None
    return Build(job.name, str(job.model), job.options.precision, gpu, str(folder / job.name), "error", message)


class Worker:
    """Its process serves again after a hit in the cache. After real work, a new one gives the memory back."""

    def __init__(self, device: int = 0, environment: Mapping[str, str] | None = None) -> None:
        self._device, self._environment = device, environment
        self._child: Child | None = None

    def run(self, job: PlannedBuild, folder: Path) -> Build:
        """Whatever goes wrong is that build's result, and stops no other."""
        build, began = unfinished(job, folder), time.perf_counter()
        self._child = self._child or Child(environment=self._environment)
        options = replace(job.options, output=build.folder, device=self._device)
        try:
            _describe(build, self._child.call(_prepare, job, options))
        except (TrtreadyError, ChildError, ChildCancelled) as error:
            build.message = " ".join(str(error).split())
        if not build.cached or options.surgery:
            self.close()
        build.seconds, build.node = time.perf_counter() - began, socket.gethostname()
        return build

    def stop(self) -> None:
        """From another thread."""
        if child := self._child:
            child.kill()

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()


def _prepare(job: PlannedBuild, options: Options) -> Report:
    """The head delivers to Triton, so that a model's plans for all GPU types meet in one entry."""
    from trtready.api.prepare import run_prepare
    from trtready.output.triton import check_triton

    check_triton(machine.choose_target(options.target), options)
    return run_prepare(job.model, for_gpu(job, replace(options, triton=None)))


def for_gpu(job: PlannedBuild, options: Options) -> Options:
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
