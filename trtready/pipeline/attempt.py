"""The order of the stages after the graph work. Those of precision are imported only when they are asked for."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from trtready.checks.engine import check_engine
from trtready.checks.parse import check_parse
from trtready.checks.repair import check_repairs
from trtready.checks.setup import CheckSetup
from trtready.graph.save import WEIGHTS_SUFFIX
from trtready.outcome import Outcome
from trtready.output.folder import ENGINE, MODEL
from trtready.pipeline.assemble import Result, describe
from trtready.pipeline.attempt_model import release_saved_weights, save_model
from trtready.pipeline.benchmark import time_result
from trtready.pipeline.blame import refused_by_tables
from trtready.pipeline.build import Build
from trtready.pipeline.card_limits import naming_what_fits
from trtready.pipeline.check_setup import check_setup
from trtready.pipeline.context import Context
from trtready.pipeline.engines import engines_of, load_engine
from trtready.pipeline.retry import Avoid, lesson
from trtready.pipeline.speed import cache_notes, kept_or_dropped, tuned, without_waste
from trtready.pipeline.stages import Stages
from trtready.rewrite.prepared import Prepared
from trtready.speed.catalogue import has_work

if TYPE_CHECKING:
    from trtready.quantisation.stage import Quantised


def attempt(context: Context, prepared: Prepared, avoid: Avoid, stages: Stages) -> tuple[Result, Avoid | None]:
    """Take a prepared graph through every later stage. Also return what another attempt should avoid, if anything."""
    options = context.options
    setup = check_setup(context, prepared)
    converts = bool(options.precision or options.io_precision)
    checks_first = converts or (options.tune and avoid.speeds_up)
    if checks_first:  # Ranges are measured, and trades are checked, on the inputs that the repair check finds.
        setup = stages.run("repair_check", check_repairs, setup).product or setup
    quantised = None
    if options.quantises:
        from trtready.pipeline.quantised import quantise_model

        quantised = stages.run("precision", quantise_model, context, setup, avoid).product
        setup = quantised.setup if quantised else setup
    elif converts:
        from trtready.precision.convert import convert

        setup = stages.run("precision", convert, setup, avoid.keep_float32).product or setup
    faster = None
    if avoid.speeds_up and not stages.stopped and has_work(options, setup.prepared):
        if options.tune:
            setup = stages.run("speed", tuned, context, setup).product or setup
        else:
            faster = without_waste(context, setup.prepared)

    with ExitStack() as building:
        files, build = _save_and_start(context, stages, faster or setup.prepared, building)
        if not checks_first:  # The build goes on meanwhile.
            setup = replace(setup, file=None if faster else context.staging / MODEL)
            setup = stages.run("repair_check", check_repairs, setup).product or setup
        if faster:
            setup = stages.run("speed", kept_or_dropped, setup, faster).product or setup
            if setup.prepared.model is not faster.model:
                building.close()
                release_saved_weights(context, setup.prepared)
                files, build = _save_and_start(context, stages, setup.prepared, building)
        setup = replace(setup, file=context.staging / MODEL)
        if build.reads_back_first():
            stages.run("parse_check", check_parse, setup, build.parsed_network)
            stages.run("benchmark", time_result, context, setup, False)  # There is no GPU, and the builder is busy.
        if build.started and not stages.ended_in("mismatch", "fault") and not stages.found_other_profiles:
            stages.run_anyway("build", build.finish, setup.precision)
        if quantised and stages.passed("build"):
            from trtready.quantisation.engine import confirmed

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
        from trtready.pipeline.quantised import beside_float16

        stages.run("benchmark", beside_float16, context, quantised, build.profiles, timed)
    if not stages.stopped and (notes := cache_notes(options, setup.prepared)):
        setup = replace(setup, prepared=replace(setup.prepared, notes=[*setup.prepared.notes, *notes]))
    description = describe(
        setup.prepared, setup.precision, setup.coverage, build.profiles, build.versions, setup.stepper.describe()
    )
    narrowed = options.precision not in (None, "fp32")
    following = lesson(stages.outcomes.values(), setup.prepared, narrowed, avoid)
    return Result(description, stages.completed(), files), following


def _save_and_start(context: Context, stages: Stages, prepared: Prepared, stack: ExitStack) -> tuple[list[str], Build]:
    """Return the model's files, and its build, which closing the stack cancels."""
    files = save_model(context, prepared)
    build = stack.enter_context(Build(context, prepared))
    if context.options.build and not stages.stopped:
        build.start(read_back=stages.is_asked_for("parse_check"))
        if MODEL + WEIGHTS_SUFFIX in files:  # For the report, and done by the time that the builder is.
            context.workers.digest(context.staging / (MODEL + WEIGHTS_SUFFIX))
    return files, build


def _run_engine(
    context: Context, stages: Stages, setup: CheckSetup, build: Build, quantised: "Quantised | None"
) -> None:
    """Check the engine if there is a GPU. Unless that passes, the parse check looks for the cause or stands in."""
    machine, engine = context.workers.machine.result(), context.staging / ENGINE
    if machine.gpu is None:
        stages.run("engine_check", lambda: Outcome("skipped", machine.why_not, skip="no_gpu"))
    elif not context.options.verify:
        stages.run_anyway("engine_check", load_engine, context, engine)
    else:
        from trtready.quantisation.engine import check_quantised_engine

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
