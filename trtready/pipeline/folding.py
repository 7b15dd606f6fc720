"""The first sweep over a model: load it, mend invalid nodes, infer shapes and fold constants."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trtready.graph import Model
from trtready.graph.files import Source
from trtready.graph.load import claim_of, load
from trtready.options import Options
from trtready.profiles.declared import Declared, declare_inputs, given_ranges
from trtready.profiles.decoder import pasts_of
from trtready.profiles.request import Request, Shapes, read_request
from trtready.profiles.sizing import Sizing
from trtready.profiles.state import states_of
from trtready.rewrite.driver import Driver
from trtready.rewrite.rule import Phase
from trtready.rewrite.settings import Settings
from trtready.shapes.solver import Solver


@dataclass(frozen=True)
class Folded:
    """A model after its first sweep, with the driver that can go on to the later phases."""

    model: Model
    driver: Driver
    request: Request
    declared: Declared
    original_types: dict[str, int]
    source_opset: int
    seconds: dict[str, float]


def fold_graph(
    source: Source,
    options: Options,
    examples: Sequence[Shapes],
    settings: Settings,
    is_survey: bool = False,
    fixes: bool = True,
) -> Folded:
    """`examples` are the shapes of the user's inputs. A survey raises `AllJoined` once every shared name is proven.

    Without `fixes`, a dimension that --dim gives one size stays dynamic.
    """
    started = time.perf_counter()
    model = load(source, options.outputs)
    loaded, opset = time.perf_counter(), model.opsets[""]
    solver = Solver(model.space)
    request = read_request(options, list(model.declared))
    request.fixed = request.fixed if fixes else {}
    states = states_of(model)
    declared = declare_inputs(
        model, solver, request, examples, options.dynamic_batch, settings.symbolic_batch, settings.owners
    )
    declared.states, ranges = states, given_ranges(model, request, declared)
    # A cache starts empty, unless the user's own range says otherwise.
    solver.may_be_empty.update(past for past in pasts_of(model, states) if past not in ranges)
    if is_survey:
        solver.namesakes.stops_when_joined = True
        solver.namesakes.check_done()
    settings = replace(
        settings,
        ranges=ranges,
        size_limit=options.size_limit,
        in_place_cache=options.in_place_cache,
        batch=declared.batch,
        shape_inputs=declared.values,
    )
    types = {name: claim_of(info.type).dtype for name, info in (model.declared_outputs | model.declared).items()}
    driver = Driver(model, solver, settings)
    driver.run([Phase.MEND])
    seconds = {"load": loaded - started, "fold": time.perf_counter() - loaded}
    return Folded(model, driver, request, declared, types, opset, seconds)


def is_faulty(folded: Folded) -> bool:
    return any(node.fault for node in folded.model.graph.walk())


def unfixed_if_to_blame(
    source: Source, options: Options, examples: Sequence[Shapes], settings: Settings
) -> Folded | None:
    """Return the model with no size fixed, if it is sound then and cannot run at the sizes that --dim fixes.

    Its profile is refused with the sizes that would do, where the fixed model only has an invalid node to show.
    """
    folded = fold_graph(source, options, examples, settings, fixes=False)
    ranges = folded.driver.settings.ranges
    fixed = {symbol: least for symbol, (least, most) in ranges.items() if least == most}
    broken = Sizing(folded.model, folded.driver.solver).broken(fixed)
    is_to_blame = any(all(symbol in fixed for symbol in condition.symbols) for condition in broken)
    return folded if is_to_blame and not is_faulty(folded) else None
