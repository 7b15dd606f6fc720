"""The repair check: the prepared model against the original, on the CPU."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from trtready.checks.batch import check_batch
from trtready.checks.evidence import Evidence
from trtready.checks.excuses import ON_CPU
from trtready.checks.failures import GIVE_INPUTS
from trtready.checks.feeds import feeds_to_try
from trtready.checks.inputs import Arrays, Feed
from trtready.checks.references import references, second_opinion, typed_reference
from trtready.checks.run import Check, Policy, run_check
from trtready.checks.setup import CheckSetup, Trial
from trtready.checks.upgrade import check_upgrade
from trtready.graph.dims import evaluate
from trtready.outcome import Outcome
from trtready.report.findings import Blocker, OutputError, Repair
from trtready.rewrite.prepared import Prepared


def check_repairs(setup: CheckSetup) -> Outcome[CheckSetup]:
    """The product is the setup with the inputs that the prepared model ran."""
    prepared = setup.prepared
    check = Check(
        "repair_check",
        setup.runnable,
        references(setup),
        partial(typed_reference, setup),
        Policy(setup.tolerance, ON_CPU, on_crash="blocked"),
        partial(second_opinion, setup),
        partial(_false_shapes, prepared),
    )
    checked = run_check(setup, check, partial(_feeds, setup))
    assert checked.product
    outcome: Outcome[Any] = checked
    if (not checked.product.loaded or checked.product.crashed_on) and (foreign := prepared.foreign_nodes):
        reason = f"ONNX Runtime has no {foreign[0].op}, so nothing can be compared"
        outcome = Outcome("skipped", reason, skip="cannot_run")
    if outcome.passed and not any(reference.is_untouched for reference in checked.product.served):
        outcome = check_upgrade(setup, checked.product.trials[0].feed) or outcome
    if not outcome.stops_the_run:
        outcome = check_batch(setup, outcome)
    if outcome.result == "skipped" and _narrowing(prepared):
        outcome = replace(outcome, result="blocked", skip=None, blockers=_unproven(prepared, outcome.reason))
    return replace(outcome, product=replace(setup, trials=checked.product.trials))


def _narrowing(prepared: Prepared) -> list[Repair]:
    return [repair for repair in prepared.repairs if repair.kind == "narrowing"]


def _feeds(setup: CheckSetup, evidence: Evidence) -> Iterator[Trial]:
    """Ordinary made-up values cannot show what narrowing does to a timestamp."""
    sampler = setup.sampler
    points = sampler.affordable()
    yield from feeds_to_try(setup, points, evidence)
    if _narrowing(setup.prepared) and not setup.feeds and sampler.can_probe():
        yield from (Trial(sampler.feed(*point, "large")) for point in points[:1])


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


def _unproven(prepared: Prepared, reason: str) -> list[Blocker]:
    ops = dict(node.origin for node in prepared.model.graph.walk())
    blockers = []
    for repair in _narrowing(prepared):
        text = f"The repair {repair.rule} can change results, and no check showed that it does not: {reason}."
        blockers.append(Blocker(repair.nodes[0], ops.get(repair.nodes[0], ""), text, GIVE_INPUTS))
    return blockers
