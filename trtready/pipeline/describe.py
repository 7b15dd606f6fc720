"""Fill the report from the work on the graph, and word the verdict."""

from trtready.backends.machine import TITLES
from trtready.graph import Value, dtypes, schemas
from trtready.graph.naming import DimNames
from trtready.pipeline.graph_stage import Work
from trtready.pipeline.job import Job
from trtready.pipeline.source import STARTER
from trtready.report import Report
from trtready.report.findings import Boundary, Stage


def describe_work(job: Job, work: Work) -> None:
    report = job.report
    report.source.nodes, report.source.opset = work.source_nodes, work.source_opset
    report.repairs, report.notes = work.repairs, list(work.notes)
    report.profiles, report.dims = work.plan.profiles(), work.plan.ranges()
    report.proposed_dims = [name for name in dict.fromkeys(work.plan.proposed) if any(name in d for d in report.dims)]
    describe_model(job, work)
    count = len(work.repairs)
    reasons = {"load": "", "fold": "", "repair": f"{count} kind{'s' * (count != 1)} of repair"}
    for name, reason in reasons.items():
        job.record(Stage(name, "passed", reason, round(work.seconds[name], 3)))
    foreign = {node.origin[0]: node for node in work.foreign_nodes} if work.blockers else {}
    for blocker in work.blockers:
        if (node := foreign.get(blocker.node)) and "\n" not in blocker.hint:
            script = STARTER.format(op=schemas.split(node.op)[1], name=node.origin[0])
            blocker.hint += f"\nA start for --surgery edit.py:\n{script}"


def describe_model(job: Job, work: Work) -> None:
    report, model, names = job.report, work.model, DimNames(work.model)

    def boundary(name: str, value: Value, shape: list[int | str] | None) -> Boundary:
        before = work.original_types.get(name)
        return Boundary(
            name,
            dtypes.name(value.dtype),
            shape,
            dtypes.name(before) if before and value.dtype not in (before, dtypes.UNKNOWN) else None,
        )

    report.source.prepared_nodes, report.source.prepared_opset = len(model.graph.nodes), model.opsets[""]
    report.inputs = [
        boundary(
            v.name, v, None if v.shape is None else list(map(names.of_input, model.input_dims.get(v.name, v.shape)))
        )
        for v in model.graph.inputs
    ]
    report.outputs = [
        boundary(name, value, None if value.shape is None else list(map(names, value.shape)))
        for name, value in zip(model.output_names, model.graph.outputs, strict=True)
    ]


def verdict(report: Report) -> str:
    """One line. It never lets a check that did not run pass for one that did."""
    title = TITLES["tensorrt" if report.target == "tensorrt" else "rtx"]
    if report.status == "blocked":
        count = len(report.blockers)
        return f"Blocked: {count} thing{'s stand' if count > 1 else ' stands'} in the way of an engine for {title}."
    if report.status == "mismatch":
        failed = next(stage for stage in report.stages if stage.status == "failed")
        return f"Mismatch: {failed.reason}."
    repairs, engine = report.stage("repair_check"), report.stage("engine_check")
    unchecked = "" if repairs and repairs.status == "passed" else " Its outputs were not compared with the original's."
    if report.status == "prepared" and report.folder is None:
        return f"No known blocker for {title}. Nothing was built or run: `trtready prepare` does that."
    if report.status == "prepared":
        fault = f": {report.machine_fault}" if report.machine_fault else ""
        return f"Prepared for {title}, with no engine{fault}.{unchecked}"
    if engine and engine.status == "passed":
        return f"Ready: built with {title}, run on this GPU, and it matches the reference."
    why = f" ({engine.reason})" if engine and engine.reason else ""
    missed = "checked" if report.engine and report.engine.gpu else "run"
    return f"Ready: built with {title}. The engine itself was not {missed}{why}.{unchecked}"
