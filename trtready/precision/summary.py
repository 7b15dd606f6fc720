"""What a change of precision did, in figures and in words."""

from dataclasses import replace
from typing import Any

from trtready.checks.failures import GIVE_INPUTS
from trtready.graph import Model, Node
from trtready.graph.dtypes import HALVES
from trtready.options import Options
from trtready.outcome import Outcome
from trtready.precision import TYPES, is_real
from trtready.profiles.cost import multiply_adds, volume
from trtready.profiles.plan import ProfilePlan
from trtready.profiles.sizing import Point
from trtready.report.findings import Blocker
from trtready.report.precision import Precision, percent

_EXPECTED_SHARE = 0.5
"""The verdict names a share of multiply-adds in half precision that is less than this."""


def work_of(node: Node, point: Point) -> int:
    """Return the node's multiply-adds at these sizes."""
    factors = multiply_adds(node)
    return volume(factors, point) if factors else 0


def has_products(model: Model) -> bool:
    return any(map(multiply_adds, model.graph.walk()))


def completed(summary: Precision, model: Model, plan: ProfilePlan, outcome: Outcome[Any]) -> Precision:
    """Return the summary with the converted model's figures, at the sizes that the engine is tuned for."""
    nodes, point = list(model.graph.walk()), plan.points[0][1]
    in_half = sum(work_of(node, point) for node in nodes if node.output.dtype in HALVES)
    errors = [error for comparison in outcome.comparisons for error in comparison.outputs if outcome.passed]
    return replace(
        summary,
        half_share=in_half / (sum(work_of(node, point) for node in nodes) or 1),
        casts=sum(node.op == "Cast" and is_real(node[0]) and is_real(node.output) for node in nodes),
        max_abs=max((error.max_abs for error in errors), default=None),
        cosine=min((error.cosine for error in errors if error.cosine is not None), default=None),
    )


def worded(
    outcome: Outcome[Any], summary: Precision, options: Options, multiplies: bool, rests_on_guesses: bool
) -> Outcome[Any]:
    """Return the stage's outcome from its check's. A narrower type that no check has shown to be safe is a blocker."""
    gaps = []
    if _is_half(summary.type) and multiplies and summary.half_share < _EXPECTED_SHARE:
        gap = f"only {percent(summary.half_share)} of the multiply-adds are in {summary.type}"
        gaps = [f"{gap}, to suit every usual scale of input: real --inputs may help" if rests_on_guesses else gap]
    if summary.inputs == "made-up":
        note = "Ranges were measured on made-up inputs. Real ones may be larger: give some with --inputs."
        outcome = replace(outcome, notes=[*outcome.notes, note])
    if not options.verify:
        reason = f"{_describe(summary)}; not checked, because of --no-verify"
        return Outcome("skipped", reason, skip="not_asked", gaps=gaps, notes=outcome.notes)
    if outcome.passed:
        cosine = "" if summary.cosine is None else f", cosine {summary.cosine:.6f}"
        reason = f"{_describe(summary)}; largest error {summary.max_abs:.2g}{cosine}"
        return replace(outcome, reason=reason, gaps=[*outcome.gaps, *gaps])
    if outcome.result == "blocked":
        hint = "Keep the node in float32 with --keep-fp32, or leave the precision as it is."
        return replace(outcome, blockers=[replace(blocker, hint=hint) for blocker in outcome.blockers])
    if outcome.result == "skipped" and (_is_half(summary.type) or _is_half(summary.io_type)):
        text = f"Half precision can change results, and no check showed that it does not: {outcome.reason}."
        return replace(outcome, result="blocked", skip=None, blockers=[Blocker("", "", text, GIVE_INPUTS)])
    return outcome


def _is_half(name: str | None) -> bool:
    return TYPES.get(name or "") in HALVES


def _describe(summary: Precision) -> str:
    if not _is_half(summary.type):
        changes = [summary.type and "float32 inside", summary.io_type and f"{summary.io_type} inputs and outputs"]
        return " and ".join(filter(None, changes))
    measured = "no ranges could be measured" if summary.inputs == "none" else f"ranges from {summary.inputs} inputs"
    kept = f"{len(summary.kept)} node{'s' * (len(summary.kept) != 1)} kept in float32"
    return f"{percent(summary.half_share)} of multiply-adds in {summary.type}, {kept}, {measured}"
