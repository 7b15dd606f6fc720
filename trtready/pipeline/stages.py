"""The order of the stages, from a source to a filled staging folder."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

from trtready.backends.machine import Machine
from trtready.checks.compare import Tolerance
from trtready.errors import MachineError
from trtready.graph import Node, dtypes
from trtready.graph.save import save
from trtready.pipeline.describe import describe_work
from trtready.pipeline.graph_stage import Work, collector_paused, make_target, prepare_graph
from trtready.pipeline.job import ENGINE, MODEL, STAGES, Job
from trtready.report.findings import Stage
from trtready.target import Target, limits

if TYPE_CHECKING:
    from trtready.pipeline.building import Build
    from trtready.pipeline.checks import Checks

_MOST_RETRIES = 3


def run_stages(job: Job) -> None:
    """A node that the parser turns out to misread is lowered by another route, and all is tried again.

    So it is when TensorRT fails on a node that we put in half precision, with that node in float32.
    """
    report, target = job.report, make_target(job.workers.target, job.options)
    work = graph_work(job, target)
    for attempt in range(_MOST_RETRIES + 1):
        misread = _attempt(job, work)
        unfit = _unfit_for_half(job, work, misread)
        if attempt == _MOST_RETRIES or not (unfit or (misread and _distrust(target, work, misread))):
            break
        job.unfit_for_half |= unfit
        work = prepare_graph(job.source, job.options, target, job.examples)
        if work.blockers:
            break
        report.status, report.divergence, report.engine = "prepared", None, None
        report.comparisons, report.stages, report.blockers, report.files = [], [], [], []
        describe_work(job, work)
        if misread and not unfit:
            job.note(
                f"TensorRT's parser misread {misread.origin[0]!r} ({misread.op}), so it was written in other operators."
            )
    conclude(job)


def graph_work(job: Job, target: Target) -> Work:
    job.listener("Inferring shapes, folding and repairing", None)
    work = prepare_graph(job.source, job.options, target, job.examples)
    Tolerance.of(job.options, work.model.output_names)
    describe_work(job, work)
    return work


def conclude(job: Job) -> None:
    """Set the status, and give each stage that did not run its reason."""
    report, options = job.report, job.options
    if report.status != "mismatch":
        built = (stage := report.stage("build")) is not None and stage.status == "passed"
        report.status = "blocked" if report.blockers else "ready" if built and not report.machine_fault else "prepared"
    if report.status == "ready":
        job.keep(job.staging / ENGINE)
    else:
        report.engine = None
    asked = {
        "repair_check": [("verify", options.verify)],
        "build": [("build", options.build)],
        "parse_check": [("verify", options.verify), ("build", options.build), ("parse-check", options.parse_check)],
        "engine_check": [("verify", options.verify), ("build", options.build)],
        "benchmark": [("benchmark", options.benchmark)],
    }
    for name in STAGES:
        if name in asked and report.stage(name) is None:
            flags = [f"--no-{flag} was given" for flag, wanted in asked[name] if not wanted]
            stopped = "an earlier stage failed" if report.status in ("blocked", "mismatch") else report.machine_fault
            job.record(Stage(name, "skipped", flags[0] if flags else stopped or "there is no engine"))


def _attempt(job: Job, work: Work) -> Node | None:
    report, options = job.report, job.options
    machine = _machine(job)
    if work.blockers and not (machine and options.verify and _may_be_wrong(work)):
        _save(job, work)
        _blocked_by_tables(job, work)
        return None
    checks = None
    if options.verify or options.benchmark or options.precision or options.io_precision:
        from trtready.pipeline.checks import Checks

        checks = Checks(job, work)
    if checks and (options.precision or options.io_precision):
        from trtready.pipeline.converting import convert

        convert(checks)
    _save(job, work)
    if checks:
        checks.file = job.staging / MODEL
    misread = None if _stopped(job) else _build_and_check(job, work, machine, checks)
    if work.blockers and not _is_proven(job):
        report.status, report.divergence, report.blockers = "prepared", None, []
        _blocked_by_tables(job, work)
        return None
    if checks and options.benchmark and not _stopped(job):
        from trtready.pipeline.timing import time_result

        time_result(checks, machine if report.engine and not report.machine_fault else None)
    return misread


def _build_and_check(job: Job, work: Work, machine: Machine | None, checks: "Checks | None") -> Node | None:
    if machine is None and not job.options.verify:
        return None
    from trtready.pipeline.building import Build
    from trtready.pipeline.parse_check import check_parse
    from trtready.pipeline.repair_check import check_repairs

    options, parsed, misread = job.options, job.staging / "parsed.onnx", None
    verifying = checks if options.verify else None
    build = Build(job, work, job.staging / MODEL) if machine else None
    try:
        wanted = machine and verifying and options.parse_check and not machine.gpu
        reading = _read_back(job, build, parsed) if build and build.can_start and wanted else None
        if build:
            build.start()
        if verifying and not job.report.stage("repair_check"):
            check_repairs(verifying)
        if verifying and reading is not None and not _stopped(job):
            misread = check_parse(verifying, parsed)
            stage = job.report.stage("parse_check")
            assert stage
            stage.seconds = round(stage.seconds + reading, 3)
        if build and job.report.status != "mismatch":
            build.finish()
    except MachineError as error:
        job.report.machine_fault = str(error)
    finally:
        if build:
            build.cancel()
    if machine and job.report.engine and not _stopped(job):
        _run_engine(job, machine, verifying)
    return misread


def _read_back(job: Job, build: "Build", parsed: Path) -> float | None:
    """Return the seconds that it took, or None where it cannot be done."""
    from trtready.backends.tensorrt.builder import Unreadable

    started = time.perf_counter()
    try:
        job.workers.builder.read_back(parsed, meanwhile=build.start)
    except Unreadable as error:
        job.record(Stage("parse_check", "skipped", str(error)))
        return None
    return time.perf_counter() - started


def _run_engine(job: Job, machine: Machine, checks: "Checks | None") -> None:
    """An engine that does not load on this machine's own GPU is never ready, checked or not."""
    if machine.gpu is None:
        if checks:
            job.record(Stage("engine_check", "skipped", machine.why_not))
        return
    from trtready.backends.tensorrt.engine import EngineRunner
    from trtready.pipeline.engine_check import check_engine

    try:
        if checks is None:
            EngineRunner(machine.target, job.staging / ENGINE, job.options).close()
            return
        job.record(Stage("parse_check", "skipped", "the engine itself is run instead"))
        check_engine(checks, job.staging / ENGINE)
    except MachineError as error:
        job.report.machine_fault = str(error)
    stage = job.report.stage("engine_check")
    if job.options.require_gpu and stage and stage.status == "skipped":
        job.report.machine_fault = f"--require-gpu was given, but the engine was not compared: {stage.reason}"


def _machine(job: Job) -> Machine | None:
    if not job.options.build:
        return None
    try:
        machine = job.workers.machine.result()
        job.workers.builder.gpu = machine.gpu
        job.report.versions[machine.target] = job.workers.builder.version
    except MachineError as error:
        job.report.machine_fault = str(error)
        return None
    return machine


def _save(job: Job, work: Work) -> None:
    job.listener("Writing the prepared model", None)
    with collector_paused():
        for path in save(work.model, job.staging / MODEL):
            job.keep(path)


def _stopped(job: Job) -> bool:
    return bool(job.report.blockers) or job.report.status == "mismatch"


def _blocked_by_tables(job: Job, work: Work) -> None:
    from trtready.pipeline.building import write_repro

    job.report.blockers += work.blockers
    job.record(Stage("repair", "failed", work.blockers[0].reason, round(work.seconds["repair"], 3)))
    first = work.blockers[0].node
    write_repro(job, work, [n for n in work.model.graph.walk() if n.origin[0] == first and (n.refusals or n.fault)][:1])


def _is_proven(job: Job) -> bool:
    passed = {stage.name for stage in job.report.stages if stage.status == "passed"}
    return not _stopped(job) and {"repair_check", "build"} <= passed and bool(passed & {"parse_check", "engine_check"})


def _may_be_wrong(work: Work) -> bool:
    """Whether the blockers are only predictions of a refusal, on which TensorRT itself has the last word."""
    nodes = list(work.model.graph.walk())
    refused = {node.origin[0] for node in nodes if node.refusals}
    values = [value for node in nodes for value in node.outputs]
    return (
        all(blocker.node in refused and blocker.tensor is None for blocker in work.blockers)
        and not any(
            node.fault or node.declined or any(limits()[r].silent for r in node.refusals or ()) for node in nodes
        )
        and all(value.shape is not None and value.dtype not in (dtypes.UNKNOWN, dtypes.DOUBLE) for value in values)
        and not work.foreign_nodes
    )


def _unfit_for_half(job: Job, work: Work, misread: Node | None) -> set[str]:
    """The nodes that TensorRT has just refused or misread, and that we had put in half precision."""
    build = job.report.stage("build")
    if job.options.precision not in ("fp16", "bf16") or not (misread or (build and build.status == "failed")):
        return set()
    blamed = {misread.origin[0]} if misread else {blocker.node for blocker in job.report.blockers}
    named = [node for node in work.model.graph.walk() if node.origin[0] in blamed]
    inside = [inner for node in named for graph in node.subgraphs for inner in graph.walk()]
    halves = (node for node in named + inside if any(v.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) for v in node))
    return {node.origin[0] for node in halves} - job.unfit_for_half


def _distrust(target: Target, work: Work, node: Node) -> bool:
    """Mark the node and every one like it. Return whether that is news."""
    alike = {(n.origin[0], n.op) for n in work.model.graph.walk() if n.op == node.op and n.attrs == node.attrs}
    news = not alike <= target.misread
    target.misread |= alike
    return news
