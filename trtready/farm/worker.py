"""Run jobs in a child process, here or on a Ray node."""

import socket
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from trtready.backends import machine
from trtready.backends.child import ChildCancelled, ChildError, Service
from trtready.errors import MachineError, TrtreadyError
from trtready.farm.plan import PlannedBuild
from trtready.options import Options
from trtready.output.scratch import clear_abandoned
from trtready.report import Report
from trtready.report.builds import Build
from trtready.report.verdict import caveats


def unfinished(job: PlannedBuild, folder: Path, message: str = "") -> Build:
    """The result of a build that gave no report."""
    gpu = str(job.gpu) if job.gpu else None
    return Build(job.name, str(job.model), job.options.precision, gpu, str(folder / job.name), "error", message)


class Worker:
    """Runs builds one at a time in a child process, which is replaced after real work to give its memory back."""

    def __init__(self, device: int = 0, environment: Mapping[str, str] | None = None) -> None:
        self._device = device
        self._service = Service(environment=environment)
        self._folder: Path | None = None
        """The output folder of the latest build."""

    def run(self, job: PlannedBuild, folder: Path) -> Build:
        """Return the build's result. Whatever goes wrong is that result, and stops no other build."""
        build, began = unfinished(job, folder), time.perf_counter()
        self._folder = Path(build.folder)
        options = replace(job.options, output=build.folder, device=self._device)
        try:
            _describe(build, self._service.call(_prepare, job, options))
        except (TrtreadyError, ChildError, ChildCancelled) as error:
            build.message = " ".join(str(error).split())
            self._clear_staging()
        if not build.cached or options.surgery or options.data_loader_script:
            self._service.restart()
        build.seconds, build.node = time.perf_counter() - began, socket.gethostname()
        return build

    def close(self) -> None:
        """End the child and any build that it is running. Any thread may call it."""
        self._service.close()
        self._clear_staging()

    def _clear_staging(self) -> None:
        """Remove the staging folder, which a child that was killed could not."""
        if self._folder:
            clear_abandoned(self._folder)
            clear_abandoned(self._folder.parent)


def _prepare(job: PlannedBuild, options: Options) -> Report:
    """One build, in the child. Triton is left to the head, so that the plans for all GPU types meet in one entry."""
    from trtready.api.prepare import run_prepare

    return run_prepare(job.model, for_gpu(job, options), delivers=False)


def for_gpu(job: PlannedBuild, options: Options) -> Options:
    """The options for the job's GPU type. RTX is told it; classic TensorRT must find such a card here."""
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
    if report.blockers and not report.machine_fault:
        first, others = report.blockers[0], len(report.blockers) - 1
        place = first.node or first.tensor or first.op
        build.message = f"{place}: {first.reason}" if place else first.reason
        if others:
            build.message += f" (and {others} more)"
    build.gaps = caveats(report) if build.passed else []
    build.engine_checked = any(stage.name == "engine_check" and stage.status == "passed" for stage in report.stages)
    build.engine_bytes = report.engine.bytes if report.engine else None
    if report.benchmark and report.benchmark.on_gpu:
        build.median_ms = report.benchmark.points[0].subject.median
