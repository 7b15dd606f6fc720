"""The repair check: the prepared model against the original, on the CPU."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from trtready.checks.batch import check_batch
from trtready.checks.coverage import Survey
from trtready.checks.equal_rows import check_equal_rows
from trtready.checks.evidence import Evidence
from trtready.checks.excuses import ON_CPU
from trtready.checks.failures import node_named_in
from trtready.checks.feeds import battery_to_try, feeds_to_try, is_worth_a_battery, real_feeds
from trtready.checks.references import references, second_opinion, typed_reference
from trtready.checks.refused_sizes import narrow_to_what_runs
from trtready.checks.run import Check, Findings, Policy, run_check
from trtready.checks.setup import CheckSetup, Trial
from trtready.checks.steering import Steering
from trtready.checks.upgrade import check_upgrade
from trtready.graph.dims import evaluate
from trtready.inputs import Arrays, Feed
from trtready.outcome import Outcome
from trtready.report.findings import Blocker, OutputError, Repair
from trtready.rewrite.findings import blocker_at
from trtready.rewrite.prepared import Prepared


def check_repairs(setup: CheckSetup) -> Outcome[CheckSetup]:
    """The product is the setup with the inputs that the prepared model ran, and with their coverage."""
    models = (setup.originals.untouched, setup.prepared.model)
    has_branches = any(node.op == "If" for model in models for node in model.graph.walk())
    steering = Steering(setup, partial(typed_reference, setup), has_branches)
    check = Check(
        "repair_check",
        setup.runnable,
        references(setup),
        lambda: steering.typed,
        Policy(setup.tolerance, ON_CPU, on_crash="blocked"),
        partial(second_opinion, setup),
        partial(_false_shapes, setup.prepared),
    )
    checked: Outcome[Any] = run_check(
        setup, check, lambda evidence: itertools.chain(_feeds(setup, evidence), steering.feeds(evidence))
    )
    assert checked.product
    findings: Findings = checked.product
    setup = replace(setup, trials=findings.trials)
    if checked.result == "mismatch":
        return replace(checked, product=None)
    if not checked.stops_the_run and (narrowing := narrow_to_what_runs(setup, findings)):
        reason = "the original does not run at every size that was proposed"
        blocker = Blocker("", "", narrowing.note, "Give those sizes with --dim.")
        return Outcome("blocked", reason, blockers=[blocker], narrowing=narrowing)
    if not checked.comparisons or checked.stops_the_run:
        return replace(_nothing_compared(setup, checked, findings), product=None)

    survey = Survey(setup, check, findings, steering)
    outcome: Outcome[Any] = checked
    for further in _further_checks(setup, findings, survey):
        outcome = _joined(outcome, further)
        if outcome.stops_the_run:
            return replace(outcome, product=None)
    coverage, gaps, blockers = survey.conclude()
    gaps += [f"the repair {rule} draws random numbers, and was not compared" for rule in setup.originals.drawing]
    outcome = replace(outcome, gaps=[*outcome.gaps, *gaps, *_sizes_not_compared(findings)])
    if blockers:
        outcome = replace(outcome, result="blocked", reason=blockers[0].reason, skip=None, blockers=blockers)
    else:
        outcome = check_equal_rows(setup, check_batch(setup, outcome))
    return replace(outcome, product=replace(setup, coverage=coverage))


def _further_checks(setup: CheckSetup, findings: Findings, survey: Survey) -> Iterator[Outcome[Any]]:
    is_upgraded = not any(reference.is_untouched for reference in findings.served)
    if is_upgraded and (outcome := check_upgrade(setup, findings.evidence.feeds[0])):
        yield outcome
    yield from survey.further_checks()


def _joined(first: Outcome[Any], second: Outcome[Any]) -> Outcome[Any]:
    """Join two comparisons. The second decides if it fails, or passes where the first showed nothing."""
    deciding = second if second.stops_the_run or (second.passed and not first.passed) else first
    return replace(
        deciding,
        comparisons=[*first.comparisons, *second.comparisons],
        notes=[*first.notes, *second.notes],
        gaps=[*first.gaps, *second.gaps],
    )


def _nothing_compared(setup: CheckSetup, checked: Outcome[Any], findings: Findings) -> Outcome[Any]:
    """Return the blocked outcome for a model that does not run, or whose original runs on no input."""
    if foreign := setup.prepared.foreign_nodes:
        reason = f"ONNX Runtime has no {foreign[0].op}, so nothing can be compared"
        hint = "Cut the node off with --outputs, or accept an unchecked engine with --no-verify."
        return Outcome("blocked", reason, blockers=[blocker_at(foreign[0], f"{reason}.", hint)])
    if checked.stops_the_run:
        return checked
    text = f"Nothing was compared: {checked.reason}."
    hint = "Give real inputs with --inputs or other sizes with --dim, or accept an unchecked engine with --no-verify."
    node = node_named_in(findings.reference_error, list(setup.originals.untouched.graph.walk()))
    blocker = blocker_at(node, text, hint) if node else Blocker("", "", text, hint)
    return replace(checked, result="blocked", skip=None, blockers=[blocker])


def _sizes_not_compared(findings: Findings) -> list[str]:
    """Return a gap if the original refused every made-up input of some shape."""
    compared = [feed.shapes for feed in findings.evidence.feeds]
    refused = [feed for feed in findings.refused if not feed.real and feed.shapes not in compared]
    return [f"the original does not run on {refused[0].label}, so that size was not compared"] if refused else []


def _narrowing(prepared: Prepared) -> list[Repair]:
    return [repair for repair in prepared.repairs if repair.kind == "narrowing"]


def _feeds(setup: CheckSetup, evidence: Evidence) -> Iterator[Trial]:
    if setup.feeds and not real_feeds(setup) and (_narrowing(setup.prepared) or setup.options.precision):
        evidence.notes.append("The --inputs look like placeholders, so they do not show how large real ones are.")
    yield from feeds_to_try(setup, setup.sampler.affordable(), evidence)
    if is_worth_a_battery(setup):
        yield from battery_to_try(setup, evidence)


def _false_shapes(prepared: Prepared, feed: Feed, got: Arrays) -> list[OutputError]:
    """Return an error for each output whose inferred shape is not its real one."""
    model, point = prepared.model, prepared.plan.sizing.point_of(feed.shapes)
    wrong = []
    for name, value in zip(model.output_names, model.graph.outputs, strict=True):
        if value.shape is not None and name in got:
            real, stated = got[name].shape, [evaluate(dim, point) for dim in value.dims]
            if len(real) != len(stated) or any(size not in (None, n) for size, n in zip(stated, real, strict=True)):
                wrong.append(OutputError(name, False, note=f"its shape is {list(real)}, and was inferred as {stated}"))
    return wrong
