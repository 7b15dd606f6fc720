"""The pipeline's part in `--int8`, `--fp8` and `--int4`, and what it says of a model that came quantised."""

from dataclasses import replace

from trtready.benchmark import NotTimed
from trtready.graph import Node
from trtready.outcome import Outcome
from trtready.pipeline.benchmark import feeds_to_time, timed_alone
from trtready.pipeline.blame import build_part
from trtready.pipeline.context import Context
from trtready.precision.summary import work_of
from trtready.profiles.cost import multiply_adds
from trtready.quantisation.stage import Quantised
from trtready.repairs.catalogue import all_rules
from trtready.repairs.shared.quantised import EMULATED
from trtready.report.findings import Profile
from trtready.report.precision import percent
from trtready.report.timing import Benchmark
from trtready.rewrite.prepared import Prepared


def came_quantised(prepared: Prepared) -> bool:
    families = {all_rules()[repair.rule].family for repair in prepared.repairs}
    has_repairs = not families.isdisjoint(("quantisation", "quantised_layers", "blocks"))
    return has_repairs or any(node.op == "DequantizeLinear" for node in prepared.model.graph.walk())


def with_emulation_figure(prepared: Prepared) -> Prepared:
    """Add to the note that quantised layers are emulated how much of the work that concerns."""
    if EMULATED not in prepared.notes or not prepared.plan.points:
        return prepared
    point = prepared.plan.points[0][1]
    work = {node: work_of(node, point) for node in filter(multiply_adds, prepared.model.graph.walk())}
    floats = [node for node in work if not _is_eight_bit(node)]
    if not floats:
        return prepared
    share = percent(sum(work[node] for node in floats) / (sum(work.values()) or 1))
    note = (
        f"TensorRT does not take this model's form of quantisation, so {len(floats)} of its {len(work)} products "
        f"({share} of the multiply-adds) run in floating point, with further kernels to imitate the rounding. "
        "--int8 with --calibration quantises it again in TensorRT's form, best from the float model."
    )
    return replace(prepared, notes=[note if text == EMULATED else text for text in prepared.notes])


def _is_eight_bit(product: Node) -> bool:
    return all(value.made_by("DequantizeLinear") for value in list(product)[:2])


def beside_float16(
    context: Context, quantised: Quantised, profiles: list[Profile], timed: Benchmark
) -> Outcome[Benchmark]:
    """Build the same model in float16 and time it on the same inputs, since a quantised engine may be the slower."""
    kind, engine = quantised.draft.kind.name, context.scratch / "float16.engine"
    context.listener("Building the float16 engine, to time it too", None)
    try:
        if faults := build_part(context, quantised.draft.written([]), profiles, engine):
            raise NotTimed(faults[0].message)
        other = timed_alone(context, engine, feeds_to_time(context, quantised.setup))
    except NotTimed as error:
        return Outcome("passed", product=timed, notes=[f"The float16 engine was not timed beside this one: {error}."])
    pairs = zip(timed.points, other.points, strict=True)
    points = [replace(own, float16=replace(half.subject, label="float16 engine")) for own, half in pairs]
    gaps = [
        f"the {kind} engine is slower than float16{' on ' * bool(own.label)}{own.label}: "
        f"{own.subject.median:.3g} ms against {own.float16.median:.3g} ms, so use --fp16 unless size matters more"
        for own in points
        if own.float16 and own.subject.median > own.float16.median
    ]
    return Outcome("passed", product=replace(timed, points=points), gaps=gaps)
