"""The work on the graph alone: load, infer, fold, repair, and plan the profiles."""

import gc
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from trtready.errors import InputError, choices
from trtready.graph import Model, Node, Value, dims, schemas
from trtready.graph.files import Source
from trtready.graph.load import claim_of, load
from trtready.options import Options
from trtready.profiles.declared import Declared, declare_inputs, given_ranges
from trtready.profiles.plan import ProfilePlan, plan_profiles
from trtready.profiles.request import ENDS, LARGEST, Request, Shapes, read_request
from trtready.profiles.sizing import Sizing
from trtready.repairs.catalogue import all_rules
from trtready.report.findings import Blocker, Profile, Repair
from trtready.rewrite.driver import Driver
from trtready.rewrite.findings import blockers_of, repairs_of
from trtready.rewrite.opsets import opset_to_save
from trtready.rewrite.rule import Phase
from trtready.rewrite.settings import Settings
from trtready.shapes.solver import Solver
from trtready.target import Target


@dataclass
class Work:
    """A prepared graph, and what was found on the way. `original_types` holds those of the inputs and outputs."""

    model: Model
    driver: Driver
    request: Request
    declared: Declared
    source_nodes: int
    source_opset: int
    original_types: dict[str, int]
    seconds: dict[str, float] = field(default_factory=dict)
    repairs: list[Repair] = field(default_factory=list)
    blockers: list[Blocker] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    plan: ProfilePlan = field(init=False)

    @property
    def foreign_nodes(self) -> list[Node]:
        """Those whose operator ONNX does not define: plugins, at best."""
        return [node for node in self.model.graph.walk() if schemas.signature(node.op) is None]


@contextmanager
def collector_paused() -> Iterator[None]:
    """A graph is many small objects and no garbage, which the cycle collector would scan again and again."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


def make_target(name: str, options: Options) -> Target:
    """A rule that is switched off takes its silent limits with it, so that the parse check gets to see the node."""
    rules = all_rules()
    for skipped in options.skip_rule:
        if skipped not in rules:
            raise InputError(f"--skip-rule: no rule {skipped!r}: {choices(skipped, rules)}")
    ignored = {limit.name for s in options.skip_rule for limit in rules[s].limits if limit.silent}
    return Target(name, ignored | {"unknown_operator"} if options.plugin else ignored)


def prepare_graph(source: Source, options: Options, target: Target, examples: Sequence[Shapes] = ()) -> Work:
    with collector_paused():
        work = _fold_with_the_right_batch(source, options, target, examples)
        model, started = work.model, time.perf_counter()
        if stale := [value.name for node in model.graph.walk() for value in node.outputs if _is_stale(value, model)]:
            model.mended["stale_value_info"] = stale
        work.driver.run(phase for phase in Phase if phase != Phase.MEND)
        _finish(model)
        work.repairs = repairs_of(model, work.driver.uses, all_rules())
        work.blockers = blockers_of(model, target)
        work.notes = [*work.declared.notes, *work.driver.notes]
        work.plan = plan_profiles(model, Sizing(model, work.driver.solver), work.request, work.declared, examples)
        work.blockers += work.plan.blockers
        work.seconds["repair"] = time.perf_counter() - started
    return work


def _fold_with_the_right_batch(source: Source, options: Options, target: Target, examples: Sequence[Shapes]) -> Work:
    """Take the model at its word first. Only if that goes wrong is more of it put down to a baked batch."""
    rules = [rule for rule in all_rules().values() if rule.name not in options.skip_rule]

    def attempt(free: bool, symbolic: bool) -> Work:
        settings = Settings(target, rules=rules, free_every_batch=free, symbolic_batch=symbolic)
        return fold_graph(source, options, examples, settings)

    def is_faulty(work: Work) -> bool:
        return any(node.fault for node in work.model.graph.walk())

    work = attempt(options.dynamic_batch, options.dynamic_batch)
    if options.dynamic_batch:
        return work
    if work.request.fixed and is_faulty(work):
        other = attempt(False, True)
        work = other if any(use.rule == "baked_batch" for use in other.driver.uses) else work
    if _loses_batch(work):
        other = attempt(True, work.driver.settings.symbolic_batch)
        work = work if _loses_batch(other) or is_faulty(other) else other
    return work


def reinterpret(
    source: Source, options: Options, work: Work, examples: Sequence[Shapes], rules: Collection[str]
) -> Model:
    """The original with only these repairs, and nothing folded but its constants."""
    used = work.driver.settings
    settings = replace(used, rules=[rule for rule in used.rules if rule.name in rules], constants_only=True)
    with collector_paused():
        twin = fold_graph(source, options, examples, settings)
        twin.driver.run(phase for phase in Phase if phase != Phase.MEND and rules)
        _finish(twin.model)
    return twin.model


def analyse(source: Source, target: str, profiles: Sequence[Profile], examples: Sequence[Shapes]) -> Work:
    """Shapes and profiles for a model that was prepared earlier. Nothing is repaired."""
    with collector_paused():
        work = fold_graph(source, Options(), examples, Settings(Target(target), rules=(), constants_only=True))
    sizing = Sizing(work.model, work.driver.solver)
    work.plan = ProfilePlan(sizing)
    for profile in profiles:
        ends = [{name: getattr(ranges, end) for name, ranges in profile.items() if not ranges.values} for end in ENDS]
        work.plan.points.append(list(map(sizing.point_of, ends)))
        work.declared.values |= {name: [r.min, r.opt, r.max] for name, r in profile.items() if r.values}
    return work


def fold_graph(source: Source, options: Options, examples: Sequence[Shapes], settings: Settings) -> Work:
    started = time.perf_counter()
    model = load(source, options.outputs)
    loaded = time.perf_counter()
    solver = Solver(model.space)
    request = read_request(options, list(model.declared))
    declared = declare_inputs(model, solver, request, examples, options.dynamic_batch, settings.symbolic_batch)
    settings.ranges = given_ranges(model, request, declared)
    settings.size_limit, settings.batch, settings.shape_inputs = options.size_limit, declared.batch, declared.values
    settings.narrowing_allowed = bool(examples) or not options.verify
    types = {name: claim_of(info.type).dtype for name, info in (model.declared_outputs | model.declared).items()}
    work = Work(
        model, Driver(model, solver, settings), request, declared, len(source.proto.graph.node), model.opsets[""], types
    )
    work.driver.run([Phase.MEND])
    work.seconds = {"load": loaded - started, "fold": time.perf_counter() - loaded}
    return work


def _finish(model: Model) -> None:
    model.opsets[""] = opset_to_save(model)
    if model.functions:
        used = {node.op for node in model.graph.walk()}
        model.functions = model.functions if used & set(model.functions) else {}


def _loses_batch(work: Work) -> bool:
    """Whether the model runs at one batch size only, or an output declared with the batch starts with a number."""
    batch = dims.as_symbol(work.declared.batch[0]) if work.declared.batch else None
    model = work.model
    if batch is None or not work.driver.settings.may_hide_a_batch:
        return False
    sizing = Sizing(model, work.driver.solver)
    if (
        sizing.nearest(
            dict.fromkeys(sizing.symbols, 64) | {batch: 6}, [batch], dict.fromkeys(sizing.symbols, (2, LARGEST))
        )
        is None
    ):
        return True
    for name, value in zip(model.output_names, model.graph.outputs, strict=True):
        stated = claim_of(model.declared_outputs[name].type).shape if name in model.declared_outputs else None
        if stated and stated[0] == batch.name and value.shape and isinstance(dims.resolve(value.dims[0]), int):
            return True
    return False


def _is_stale(value: Value, model: Model) -> bool:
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
