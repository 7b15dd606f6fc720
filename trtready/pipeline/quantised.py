"""The pipeline's part in `--int8`, `--fp8` and `--int4`."""

from dataclasses import replace

from trtready.benchmark import NotTimed
from trtready.checks.setup import CheckSetup
from trtready.outcome import Outcome
from trtready.pipeline.attempt_model import graph_stage
from trtready.pipeline.benchmark import feeds_to_time, timed_alone
from trtready.pipeline.blame import build_part
from trtready.pipeline.check_setup import check_setup
from trtready.pipeline.context import Context
from trtready.pipeline.retry import Avoid
from trtready.quantisation.stage import Quantised, Task, quantise
from trtready.repairs.catalogue import all_rules
from trtready.report.findings import Profile
from trtready.report.timing import Benchmark
from trtready.rewrite.prepared import Prepared


def quantise_model(context: Context, setup: CheckSetup, avoid: Avoid) -> Outcome[Quantised]:
    """A model that came quantised is taken back to floating point first, and held to the one that was just checked."""
    assert context.calibration
    has_gpu = context.options.build and context.workers.machine.result().gpu is not None
    task = Task(context.calibration, has_gpu, None, avoid.keep_float32, avoid.unquantised)
    if _came_quantised(setup.prepared) and not (floats := graph_stage(context, avoid, dequantises=True)).blockers:
        task = replace(task, given=setup.prepared.model)
        floats = _with_sizes_of(setup.prepared, floats)
        setup = replace(check_setup(context, floats), trials=setup.trials, coverage=setup.coverage)
    return quantise(setup, task)


def _came_quantised(prepared: Prepared) -> bool:
    families = {all_rules()[repair.rule].family for repair in prepared.repairs}
    has_repairs = not families.isdisjoint(("quantisation", "quantised_layers", "blocks"))
    return has_repairs or any(node.op == "DequantizeLinear" for node in prepared.model.graph.walk())


def _with_sizes_of(checked: Prepared, floats: Prepared) -> Prepared:
    """Give a model's float form the profiles that the repair check covered. Its own may have been guessed otherwise."""
    by_name = {symbol.name: symbol for symbol in floats.plan.sizing.symbols}
    if by_name.keys() != {symbol.name for symbol in checked.plan.sizing.symbols}:
        return floats
    points = [
        [{by_name[symbol.name]: end[symbol] for symbol in checked.plan.sizing.symbols} for end in ends]
        for ends in checked.plan.points
    ]
    return replace(floats, plan=replace(floats.plan, points=points))


def beside_float16(
    context: Context, quantised: Quantised, profiles: list[Profile], timed: Benchmark
) -> Outcome[Benchmark]:
    """Build the same model in float16 and time it on the same inputs, since a quantised engine may be the slower."""
    kind, engine = quantised.draft.kind.name, context.scratch / "float16.engine"
    context.listener("Building the float16 engine, to time it too", None)
    try:
        if faults := build_part(context, quantised.draft.in_float16(), profiles, engine):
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
