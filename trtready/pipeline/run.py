"""The order of the stages, from a source to a filled staging folder, and the one retry loop."""

from dataclasses import replace
from functools import partial

from trtready.checks.engine import check_engine
from trtready.checks.parse import check_parse
from trtready.checks.repair import check_repairs
from trtready.checks.samples import Sampler
from trtready.checks.setup import CheckSetup
from trtready.checks.steps import Stepper
from trtready.graph.collector import collector_paused
from trtready.graph.save import WEIGHTS_SUFFIX, save
from trtready.outcome import Outcome
from trtready.output.folder import ENGINE, MODEL, MODEL_FILES
from trtready.output.triton_config import check_boundary
from trtready.pipeline.assemble import Result, describe, graph_outcomes
from trtready.pipeline.benchmark import time_result
from trtready.pipeline.blame import may_build_anyway, refused_by_tables
from trtready.pipeline.build import Build
from trtready.pipeline.card_limits import naming_what_fits
from trtready.pipeline.context import Context
from trtready.pipeline.engines import engines_of, load_engine
from trtready.pipeline.graph_stage import make_target, originals_of, prepare_graph
from trtready.pipeline.quantised import beside_float16, came_quantised, with_emulation_figure
from trtready.pipeline.retry import Avoid, lesson
from trtready.pipeline.speed import cache_notes, has_work, speed_up
from trtready.pipeline.stages import Stages
from trtready.precision.convert import convert
from trtready.profiles.plan import ProfilePlan
from trtready.quantisation.engine import check_quantised_engine, confirmed
from trtready.quantisation.stage import Quantised, Task, quantise
from trtready.rewrite.prepared import Prepared

MOST_RETRIES = 3


def run(context: Context) -> Result:
    """Make attempts until one ends with nothing new to avoid."""
    avoid = Avoid()
    result, following = attempt(context, graph_stage(context, avoid), avoid)
    for _ in range(MOST_RETRIES):
        if following is None:
            break
        prepared = graph_stage(context, following)
        if prepared.blockers and (following.sizes, following.speeds_up) == (avoid.sizes, avoid.speeds_up):
            break  # No rule has another way to write the node, so the mismatch stands.
        avoid = following
        result, following = attempt(context, prepared, avoid)
    return result


def graph_stage(context: Context, avoid: Avoid, dequantises: bool = False) -> Prepared:
    context.listener("Inferring shapes, folding and repairing", None)
    target = make_target(context.workers.target, context.options, avoid.misread, avoid.heeded)
    prepared = prepare_graph(context.source, context.options, target, context.feeds, context.left_out, dequantises)
    plan = avoid.narrowed(prepared.plan)
    notes = [*context.notes, *prepared.notes, *avoid.notes, *_inputs_outside(context, prepared, plan)]
    return with_emulation_figure(replace(prepared, plan=plan, notes=notes))


def _inputs_outside(context: Context, prepared: Prepared, plan: ProfilePlan) -> list[str]:
    """Return a note if the engine would refuse some of the user's own inputs."""
    shapes = (shapes for shapes in context.examples if not plan.holds(shapes))
    values = (prepared.declared.values_outside(feed.arrays) for feed in context.feeds)
    outside = next(shapes, None) or next(filter(None, values), None)
    if outside is None or plan.blockers:
        return []
    shown = ", ".join(f"{name} {shape}" for name, shape in outside.items())
    return [f"No profile holds some of the --inputs, so the engine will refuse them: {shown}."]


def attempt(context: Context, prepared: Prepared, avoid: Avoid) -> tuple[Result, Avoid | None]:
    """Take a prepared graph through every later stage. Also return what another attempt should avoid, if anything."""
    options, stages = context.options, Stages(context.options, context.listener)
    stages.outcomes |= graph_outcomes(prepared)
    if prepared.blockers and not may_build_anyway(context, prepared):
        files = _save(context, prepared)
        stages.record("repair", refused_by_tables(prepared))
        return Result(describe(prepared), stages.completed(), files), None

    if options.triton:
        check_boundary(describe(prepared), options.triton_batching)
    setup = check_setup(context, prepared)
    converts = bool(options.precision or options.io_precision)
    changes = converts or (avoid.speeds_up and has_work(options, prepared))
    if changes:  # Ranges are measured, and changes are checked, on the inputs that the repair check finds.
        setup = stages.run("repair_check", check_repairs, setup).product or setup
    quantised = None
    if options.quantises:
        quantised = stages.run("precision", _quantise, context, setup, avoid).product
        setup = quantised.setup if quantised else setup
    elif converts:
        setup = stages.run("precision", convert, setup, avoid.keep_float32).product or setup
    if changes and avoid.speeds_up and not stages.stopped and has_work(options, setup.prepared):
        setup = stages.run("speed", speed_up, context, setup).product or setup
    files = _save(context, setup.prepared)
    setup = replace(setup, file=context.staging / MODEL)

    with Build(context, setup.prepared) as build:
        if options.build and not stages.stopped:
            build.start(read_back=stages.is_asked_for("parse_check"))
            if MODEL + WEIGHTS_SUFFIX in files:  # For the report, and done by the time that the builder is.
                context.workers.digest(context.staging / (MODEL + WEIGHTS_SUFFIX))
        if not changes:  # The build goes on meanwhile.
            setup = stages.run("repair_check", check_repairs, setup).product or setup
        if build.reads_back_first():
            stages.run("parse_check", check_parse, setup, build.parsed_network)
            stages.run("benchmark", time_result, context, setup, False)  # There is no GPU, and the builder is busy.
        if build.started and not stages.ended_in("mismatch", "fault") and not stages.found_other_profiles:
            stages.run_anyway("build", build.finish, setup.precision)
        if quantised and stages.passed("build"):
            stages.record("precision", confirmed(stages.outcomes["precision"], setup, stages.outcomes["build"].product))
        if stages.passed("build") and not stages.stopped:
            _run_engine(context, stages, setup, build, quantised)

    if prepared.blockers and not _overrules_the_tables(stages) and not stages.found_other_profiles:
        stages.outcomes = {name: outcome for name, outcome in stages.outcomes.items() if not outcome.stops_the_run}
        stages.record("repair", refused_by_tables(prepared))
    if "benchmark" not in stages.outcomes or stages.stopped:
        stages.run("benchmark", time_result, context, setup, stages.passed("build"))
    timed = stages.outcomes["benchmark"].product
    if quantised and timed and timed.on_gpu:
        stages.run("benchmark", beside_float16, context, quantised, build.profiles, timed)
    if not stages.stopped and (notes := cache_notes(options, setup.prepared)):
        setup = replace(setup, prepared=replace(setup.prepared, notes=[*setup.prepared.notes, *notes]))
    description = describe(
        setup.prepared, setup.precision, setup.coverage, build.profiles, build.versions, setup.stepper.describe()
    )
    narrowed = options.precision not in (None, "fp32")
    following = lesson(stages.outcomes.values(), setup.prepared, narrowed, avoid)
    return Result(description, stages.completed(), files), following


def _quantise(context: Context, setup: CheckSetup, avoid: Avoid) -> Outcome[Quantised]:
    """A model that came quantised is taken back to floating point first, and held to the one that was just checked."""
    assert context.calibration
    has_gpu = context.options.build and context.workers.machine.result().gpu is not None
    task = Task(context.calibration, has_gpu, None, avoid.keep_float32, avoid.unquantised)
    if came_quantised(setup.prepared) and not (floats := graph_stage(context, avoid, dequantises=True)).blockers:
        task = replace(task, given=setup.prepared.model)
        setup = replace(check_setup(context, floats), trials=setup.trials, coverage=setup.coverage)
    return quantise(setup, task)


def check_setup(context: Context, prepared: Prepared) -> CheckSetup:
    sampler = Sampler(
        prepared.model, prepared.plan, prepared.original_types, prepared.declared.values, prepared.readings
    )
    stepper = Stepper(sampler)
    return CheckSetup(
        prepared,
        originals_of(context.source, context.options, prepared, context.examples),
        sampler,
        stepper,
        context.options,
        stepper.followed(context.feeds),
        lambda: context.workers.runtime,
        lambda: context.scratch,
        context.listener,
    )


def _run_engine(context: Context, stages: Stages, setup: CheckSetup, build: Build, quantised: Quantised | None) -> None:
    """Check the engine if there is a GPU. Unless that passes, the parse check looks for the cause or stands in."""
    machine, engine = context.workers.machine.result(), context.staging / ENGINE
    if machine.gpu is None:
        stages.run("engine_check", lambda: Outcome("skipped", machine.why_not, skip="no_gpu"))
    elif not context.options.verify:
        stages.run_anyway("engine_check", load_engine, context, engine)
    else:
        compare = partial(check_quantised_engine, judge=quantised.judge) if quantised else check_engine
        check = naming_what_fits(compare, machine.gpu, stages.outcomes["build"].product)
        checked = stages.run("engine_check", check, setup, engines_of(context, engine, build.profiles))
        if checked.passed:
            stages.run("parse_check", lambda: Outcome("skipped", "the engine itself is run instead", skip="not_needed"))
        elif checked.result != "fault" and stages.is_asked_for("parse_check"):
            stages.run_anyway("parse_check", check_parse, setup, build.parsed_network)


def _overrules_the_tables(stages: Stages) -> bool:
    """Whether TensorRT took a model that the tables refuse and got it right, or was kept from saying."""
    compared = stages.passed("parse_check") or stages.passed("engine_check")
    proven = stages.passed("repair_check") and stages.passed("build") and compared and not stages.stopped
    return proven or stages.ended_in("fault")


def _save(context: Context, prepared: Prepared) -> list[str]:
    context.listener("Writing the prepared model", None)
    for name in MODEL_FILES:  # An earlier attempt's.
        (context.staging / name).unlink(missing_ok=True)
    with collector_paused():
        return [path.name for path in save(prepared.model, context.staging / MODEL)]
