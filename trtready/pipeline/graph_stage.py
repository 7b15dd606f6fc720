"""The work on the graph alone: load, infer, fold, repair, and plan the profiles."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from trtready.checks.dummies import vouching
from trtready.checks.originals import Originals
from trtready.checks.tolerance import by_output, given_tolerances
from trtready.checks.variants import has_own_draws
from trtready.errors import InputError, choices
from trtready.graph import Model, Value, dims
from trtready.graph.collector import collector_paused
from trtready.graph.files import Source
from trtready.graph.load import load
from trtready.inputs import Feed
from trtready.option_values import product_of
from trtready.options import Options
from trtready.pipeline.batch import fold_with_the_right_batch
from trtready.pipeline.folding import Folded, fold_graph, is_faulty, unfixed_if_to_blame
from trtready.pipeline.names import survey_names, with_one_batch
from trtready.profiles.hints import hints_of
from trtready.profiles.plan import ProfilePlan
from trtready.profiles.proposal import plan_of_stored, plan_profiles
from trtready.profiles.readings import readings_of
from trtready.profiles.request import ENDS, Shapes
from trtready.profiles.sizing import Sizing
from trtready.repairs.catalogue import all_rules
from trtready.report.findings import Profile
from trtready.rewrite.findings import blockers_in_profiles, blockers_of, repairs_of
from trtready.rewrite.opsets import opset_to_save
from trtready.rewrite.prepared import Prepared
from trtready.rewrite.rule import Phase
from trtready.rewrite.settings import Settings
from trtready.speed.catalogue import RULES as SPEED_RULES
from trtready.target import Target
from trtready.target.builder_faults import ERRATIC
from trtready.target.operators import NEED_A_PLUGIN

_REPAIR_PHASES = [phase for phase in Phase if phase != Phase.MEND]


def make_target(
    name: str, options: Options, misread: Collection[tuple[str, str]] = (), heeded: Collection[str] = ()
) -> Target:
    """A rule that is switched off takes its silent limits with it, so that the parse check gets to see the node.

    Of the erratic limits, only those in `heeded` apply.
    """
    rules = all_rules() | SPEED_RULES
    for skipped in options.skip_rule:
        if skipped not in rules:
            raise InputError(f"--skip-rule: no rule {skipped!r}: {choices(skipped, rules)}")
    ignored = {limit.name for skipped in options.skip_rule for limit in rules[skipped].limits if limit.silent}
    ignored |= {entry.name for entry in ERRATIC if entry.name not in heeded}
    name = options.target if product_of(options.target) == name else name  # The option may name a release.
    target = Target(name, ignored | NEED_A_PLUGIN if options.plugin else ignored)
    target.misread.update(misread)
    return target


def prepare_graph(
    source: Source,
    options: Options,
    target: Target,
    feeds: Sequence[Feed] = (),
    left_out: Sequence[Shapes] = (),
    dequantises: bool = False,
) -> Prepared:
    """`feeds` are the user's inputs, and `left_out` the shapes of further ones.

    With `dequantises`, a quantised model goes back to floating point.
    """
    examples = [*(feed.shapes for feed in feeds), *left_out]
    rules = [rule for rule in all_rules().values() if rule.name not in options.skip_rule]
    rules = [rule for rule in rules if dequantises or rule.family != "dequantising"]

    def fold(free_every_batch: bool, symbolic_batch: bool) -> Folded:
        settings = Settings(target, rules=rules, free_every_batch=free_every_batch, symbolic_batch=symbolic_batch)
        settings.owners = with_one_batch(owners, source) if free_every_batch else owners
        return fold_graph(source, options, examples, settings)

    with collector_paused():
        owners = survey_names(source, options, examples, Settings(target, rules=rules))
        folded = fold_with_the_right_batch(fold, options.dynamic_batch)
        if folded.request.fixed and is_faulty(folded):
            folded = (
                unfixed_if_to_blame(source, options, examples, Settings(target, rules=rules, owners=owners)) or folded
            )
        model, driver, started = folded.model, folded.driver, time.perf_counter()
        # A wrong name in --rtol, --atol or --max-error is refused before the long work.
        given_tolerances(options, model.output_names)
        by_output(options.max_error, model.output_names, "--max-error")
        if stale := [value.name for node in model.graph.walk() for value in node.outputs if _is_stale(value, model)]:
            model.mended["stale_value_info"] = stale
        readings = readings_of(model)
        driver.settings.narrowing_allowed = bool(vouching(feeds, readings)) or not options.verify
        driver.run(_REPAIR_PHASES)
        _finish(model)
        _name_carriers(model, driver.op.carriers)
        repairs, blockers = repairs_of(model, driver.uses, all_rules()), blockers_of(model, target)
        sizing, hints = Sizing(model, driver.solver), hints_of(source)
        plan = plan_profiles(model, sizing, folded.request, folded.declared, examples, readings, hints)
        return replace(
            _as_prepared(source, folded, plan),
            readings=readings,
            uses=driver.uses,
            repairs=repairs,
            blockers=[*blockers, *plan.blockers, *blockers_in_profiles(model, plan.points)],
            notes=[*folded.declared.notes, *driver.solver.namesakes.notes(), *driver.notes],
            seconds=folded.seconds | {"repair": time.perf_counter() - started},
        )


def analyse(source: Source, target: str, profiles: Sequence[Profile], examples: Sequence[Shapes]) -> Prepared:
    """Return a model that was prepared earlier, with its shapes and these profiles. Nothing is repaired."""
    with collector_paused():
        folded = fold_graph(source, Options(), examples, Settings(Target(target), constants_only=True))
    readings = readings_of(folded.model)
    plan = plan_of_stored(folded.model, Sizing(folded.model, folded.driver.solver), folded.declared, readings)
    for profile in profiles:
        ends = [{name: getattr(ranges, end) for name, ranges in profile.items() if not ranges.values} for end in ENDS]
        plan.points.append(list(map(plan.sizing.point_of, ends)))
        folded.declared.values |= {name: [r.min, r.opt, r.max] for name, r in profile.items() if r.values}
    return replace(_as_prepared(source, folded, plan), readings=readings)


def originals_of(source: Source, options: Options, prepared: Prepared, examples: Sequence[Shapes]) -> Originals:
    def untouched() -> Model:
        with collector_paused():
            return load(source, options.outputs)

    def with_repairs(names: Collection[str]) -> Model:
        rules = [rule for rule in prepared.settings.rules if rule.name in names]
        with collector_paused():
            folded = fold_graph(source, options, examples, replace(prepared.settings, rules=rules, constants_only=True))
            folded.driver.run(_REPAIR_PHASES if rules else [])
            _finish(folded.model)
        return folded.model

    used = [all_rules()[repair.rule] for repair in prepared.repairs]
    drawing = {use.rule for use in prepared.uses if use.before and has_own_draws(use.before)}
    overruled = prepared.overrules_original or options.dynamic_batch
    return Originals(source, untouched, with_repairs, used, overruled, drawing)


def _as_prepared(source: Source, folded: Folded, plan: ProfilePlan) -> Prepared:
    return Prepared(
        folded.model,
        plan,
        folded.declared,
        folded.driver.settings,
        folded.original_types,
        len(source.proto.graph.node),
        folded.source_opset,
        overrules_original=folded.driver.op.overrules_original,
    )


def _finish(model: Model) -> None:
    model.opsets[""] = opset_to_save(model)
    if model.functions:
        used = {node.op for node in model.graph.walk()}
        model.functions = model.functions if used & set(model.functions) else {}


def _name_carriers(model: Model, carriers: Mapping[str, Value]) -> None:
    """Give a quantised tensor's name to the float one that took its place, so that the checks can compare the two."""
    if carriers:
        taken = {*model.output_names, *(value.name for node in model.graph.walk() for value in node.outputs)}
        for name, value in carriers.items():
            if not value.name and name not in taken:
                value.name = name


def _is_stale(value: Value, model: Model) -> bool:
    """Whether the file states a type or a shape for the value that inference contradicts."""
    claim = model.claims.get(value.name)
    if claim is None or value.container:
        return False
    if claim.dtype and value.dtype and claim.dtype != value.dtype:
        return True
    if claim.shape is None or value.shape is None:
        return False
    return len(claim.shape) != value.rank or any(
        isinstance(stated, int) and stated != dim and all(s.origin == "input" for s in dims.symbols_of(dim))
        for stated, dim in zip(claim.shape, map(dims.resolve, value.dims), strict=True)
    )
