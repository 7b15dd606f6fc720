"""The first check: the prepared model against the reference, on the CPU."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from trtready.backends.onnxruntime import RunError
from trtready.checks.compare import compare_all
from trtready.checks.inputs import Arrays, Feed
from trtready.graph import Node
from trtready.graph.dims import evaluate
from trtready.pipeline.checks import Checks
from trtready.pipeline.rows import check_rows
from trtready.pipeline.trials import Evidence, Running, feeds_to_try
from trtready.report.findings import Blocker, OutputError, Repair, Stage
from trtready.rewrite.findings import blocker_at

GIVE_INPUTS = "Give real inputs with --inputs, or accept the risk with --no-verify."
_BAD_VALUE = re.compile(r"out of (data )?(bounds|range)|invalid indice|by zero", re.IGNORECASE)


def check_repairs(checks: Checks) -> None:
    with checks.job.stage("repair_check", "Checking the repairs") as stage, ExitStack() as stack:
        evidence = Evidence(checks.job, stage.name)
        ours, theirs = Running([checks.prepared], stack), Running(checks.references.candidates(), stack)
        if not ours.loads:
            _does_not_run(checks, stage, ours.refusals[0])
        elif all(_try(checks, stage, evidence, feed, ours, theirs) for feed in _feeds(checks, evidence)):
            evidence.conclude(stage, "the prepared model")
            if any(repair.rule == "baked_batch" for repair in checks.work.repairs) or checks.job.options.dynamic_batch:
                check_rows(checks, stage, ours, Running(checks.references.with_the_batch_as_exported(), stack))
        if stage.status == "skipped":
            _unproven(checks, stage.reason)


def _narrowing(checks: Checks) -> list[Repair]:
    return [repair for repair in checks.work.repairs if repair.kind == "narrowing"]


def _feeds(checks: Checks, evidence: Evidence) -> Iterator[Feed]:
    """Ordinary made-up values cannot show what narrowing does to a timestamp."""
    sampler = checks.sampler
    yield from feeds_to_try(checks.job, sampler, evidence)
    if _narrowing(checks) and not checks.job.feeds and sampler.can_probe():
        yield from (sampler.feed(*point, "large") for point in sampler.affordable()[:1])


def _try(checks: Checks, stage: Stage, evidence: Evidence, feed: Feed, ours: Running, theirs: Running) -> bool:
    """Return whether to go on."""
    try:
        reference, want = theirs.run(feed.arrays)
    except RunError as error:
        evidence.trouble = f"no runtime runs the original ({error}): give valid --inputs"
        if feed.real:
            checks.job.note(f"The original does not run on {feed.label}: {error}")
        with suppress(RunError):
            checks.keep(feed, ours.run(feed.arrays)[1])
        return True
    try:
        got = ours.run(feed.arrays)[1]
    except RunError as error:
        # NumPy lets values pass that ONNX Runtime refuses.
        if not feed.real and reference.label.endswith("onnx.reference") and _BAD_VALUE.search(str(error)):
            return True
        _does_not_run(checks, stage, f"on {feed.label}: {error}")
        return False
    if checks.passes_the_limit(feed, got, want):
        if feed.real or not evidence.count:
            stage.status, stage.reason = "failed", f"a size passes --size-limit on {feed.label}"
            checks.job.report.blockers.append(
                Blocker("", "", f"The prepared model gives NaN: {stage.reason}.", "Raise --size-limit.")
            )
        return stage.status != "failed"
    checks.keep(feed, got)
    label = reference.label
    if not all(error.passed for error in compare_all(got, want, checks.tolerance)):
        if label.endswith("onnx.reference"):
            if meant := checks.by_the_book(checks.prepared_by_the_book, feed, want):
                got = meant
                checks.job.note("ONNX Runtime gives other values for the prepared model than onnx.reference does.")
        elif not checks.work.driver.constants.leaned_on_evaluator and (
            meant := checks.by_the_book(checks.references.second_opinion, feed, got)
        ):
            label, want = checks.references.second_opinion().label, meant
            checks.job.note("ONNX Runtime misreads the original: the prepared model follows onnx.reference.")
    nudged = None if _narrowing(checks) else checks.references.nudged
    ruling = checks.judge(checks.prepared, reference, feed, nudged).rule(feed.arrays, got, want)
    ruling.errors += _false_shapes(checks, feed, got)
    evidence.add(feed, label, ruling, want)
    if not ruling.passed:
        checks.fail(stage, ruling, feed, reference)
    return ruling.passed


def _false_shapes(checks: Checks, feed: Feed, got: Arrays) -> list[OutputError]:
    model, point = checks.work.model, checks.work.plan.sizing.point_of(feed.shapes)
    wrong = []
    for name, value in zip(model.output_names, model.graph.outputs, strict=True):
        if value.shape is not None and name in got:
            real, stated = got[name].shape, [evaluate(dim, point) for dim in value.dims]
            if len(real) != len(stated) or any(size not in (None, n) for size, n in zip(stated, real, strict=True)):
                wrong.append(OutputError(name, False, note=f"its shape is {list(real)}, and was inferred as {stated}"))
    return wrong


def _does_not_run(checks: Checks, stage: Stage, reason: str) -> None:
    if foreign := checks.work.foreign_nodes:
        stage.status, stage.reason = "skipped", f"ONNX Runtime has no {foreign[0].op}, so nothing can be compared"
        return
    stage.status, stage.reason = "failed", f"the prepared model does not run on ONNX Runtime: {reason}"
    text = f"ONNX Runtime cannot run the prepared model: {reason}"
    hint = "Export the node in another form, or replace it with --surgery."
    node = _named_in(reason, list(checks.work.model.graph.walk()))
    checks.job.report.blockers.append(blocker_at(node, text, hint) if node else Blocker("", "", text, hint))


def _unproven(checks: Checks, reason: str) -> None:
    ops = dict(node.origin for node in checks.work.model.graph.walk())
    for repair in _narrowing(checks):
        text = f"The repair {repair.rule} can change results, and no check showed that it does not: {reason}."
        checks.job.report.blockers.append(Blocker(repair.nodes[0], ops.get(repair.nodes[0], ""), text, GIVE_INPUTS))


def _named_in(message: str, nodes: list[Node]) -> Node | None:
    """The node with the longest name that the message quotes."""
    quoted = (node for node in nodes if any(f"{a}{node.name}{b}" in message for a, b in ("''", '""', "()")))
    return max(quoted, key=lambda node: len(node.name), default=None)
