"""Complete the profiles that the user gave from all the evidence that needs no run."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property

from trtready.errors import InputError
from trtready.graph import Model, dims
from trtready.graph.dims import Symbol
from trtready.profiles import axes, budget, ties
from trtready.profiles.conditions import Point
from trtready.profiles.declared import Declared
from trtready.profiles.decoder import ENCODER, decoder_of, tie_decoder
from trtready.profiles.hints import Hints
from trtready.profiles.plan import ProfilePlan
from trtready.profiles.readings import Reading
from trtready.profiles.refusal import refusal
from trtready.profiles.request import ENDS, Range, Request, Shapes
from trtready.profiles.search import complete
from trtready.profiles.sizing import Sizing
from trtready.profiles.wishes import Wishes, above_the_tiniest, for_decoder, wishes_for, with_examples
from trtready.report.findings import Basis


def plan_profiles(
    model: Model,
    sizing: Sizing,
    request: Request,
    declared: Declared,
    examples: Sequence[Shapes],
    readings: Mapping[str, Reading],
    hints: Hints,
) -> ProfilePlan:
    """`examples` are the shapes of the user's inputs."""
    decoder = decoder_of(model, declared.states)
    ties.tie_as_asked(sizing, request, declared)
    if decoder:
        tie_decoder(sizing, decoder)
    ties.tie_by_names(sizing, request, declared)
    if decoder:
        ties.tie_namesakes(sizing, declared)
    encoded = [s for name, shape in sizing.inputs.items() if ENCODER.search(name) for s in map(dims.as_symbol, shape)]
    wishes = wishes_for(axes.roles_of_axes(model, declared, readings), list(filter(None, encoded)), hints)
    wishes = above_the_tiniest(wishes) if _resizes_opaquely(model) else wishes
    seen = [sizing.point_of(shapes) for shapes in examples]
    planner = _Planner(model, sizing, declared, wishes, hints, seen)
    for ranges in request.profiles:
        given = [_given(sizing, request, declared, ranges, end) for end in range(3)]
        kinds = [wishes]
        if decoder:
            is_open = not any(decoder.counts(sizing, symbol) for point in given for symbol in point)
            kinds = for_decoder(wishes, decoder, hints.get("context"), is_open and len(request.profiles) == 1)
        planner.add(given, with_examples(kinds[0], seen))
        if decoder and len(kinds) > 1 and not planner.plan.blockers:
            new = dims.as_symbol(decoder.new)
            steps = [point for point in seen if new and point.get(new) == 1]
            planner.add(given, with_examples(kinds[1], steps), is_extra=True)
    return planner.finish()


def _resizes_opaquely(model: Model) -> bool:
    """Whether the graph resizes to a size that follows from the inputs' sizes in a way that is not known."""
    sizes = (dim for node in model.graph.walk() if node.op == "Resize" for dim in node.output.shape or ())
    return any(symbol.origin == "shape" for dim in sizes for symbol in dims.symbols_of(dims.resolve(dim)))


def plan_of_stored(model: Model, sizing: Sizing, declared: Declared, readings: Mapping[str, Reading]) -> ProfilePlan:
    """Return a plan with no profiles yet, for a model whose engine has them already."""
    if decoder := decoder_of(model, declared.states):
        tie_decoder(sizing, decoder)
    roles = axes.roles_of_axes(model, declared, readings)
    return ProfilePlan(sizing, small={symbol: role.small for symbol, role in roles.items()})


class _Planner:
    """Adds profiles to a plan, and notes what each range rests on."""

    def __init__(
        self, model: Model, sizing: Sizing, declared: Declared, wishes: Wishes, hints: Hints, seen: Sequence[Point]
    ) -> None:
        self._model, self._sizing, self._declared, self._seen = model, sizing, declared, seen
        self.plan = ProfilePlan(sizing)
        self._in_all_branches = sizing.in_all_branches()
        self._multiples = self._in_all_branches.find_multiples({symbol: wish.opt for symbol, wish in wishes.items()})
        if stride := hints.get("stride"):
            sides = (symbol for symbol, wish in wishes.items() if wish.role in (axes.HEIGHT, axes.WIDTH))
            self._multiples = dict.fromkeys(sides, stride.size) | self._multiples

    @cached_property
    def _memory(self) -> budget.Memory:
        return budget.Memory(self._model)

    def add(self, given: list[Point], wishes: Wishes, is_extra: bool = False) -> None:
        """Add a profile, or the blocker that says why there is none. An extra one may be left out in silence."""
        for sizing in self._attempts(given):
            if not isinstance(points := complete(sizing, given, wishes), int):
                break
        if isinstance(points, int):
            if not is_extra:
                self.plan.blockers.append(refusal(self._sizing, given[points], wishes, self._multiples, points))
            return
        proposed = [s for s in wishes if s not in self._sizing.follows and not all(s in point for point in given)]
        cuts = budget.within_budget(self._memory, sizing, points[0], points[2], wishes, given[2]) if proposed else {}
        if cuts:
            smaller = complete(sizing, given, wishes | {s: wishes[s].at_most(size) for s, size in cuts.items()})
            points, cuts = (points, {}) if isinstance(smaller, int) else (smaller, cuts)
        self.plan.points.append(points)
        self.plan.given.append(given)
        self.plan.proposed += [symbol.name for symbol in proposed]
        for symbol in proposed:
            leader = dims.as_symbol(sizing.follows.get(symbol)) or symbol
            self._explain(symbol, wishes, points, leader in cuts, symbol in given[2])
        self.plan.small |= {symbol: wishes[symbol].role.small for symbol in proposed if symbol not in given[0]}

    def finish(self) -> ProfilePlan:
        plan = self.plan
        for symbol, step in self._multiples.items():
            plan.bases.setdefault(symbol.name, Basis()).multiple_of = step
        if not any(self._in_all_branches.broken(point) for points in plan.points for point in points):
            plan.sizing = self._in_all_branches
        return plan

    def _attempts(self, given: list[Point]) -> list[Sizing]:
        """Return the constraints to try: all that is desirable first, and last only what the model needs."""
        known = [*given, *self._seen]
        steps = {s: step for s, step in self._multiples.items() if not any(point.get(s, 0) % step for point in known)}
        runs_examples = self._in_all_branches if all(map(self._takes, self._seen)) else self._sizing
        attempts = [runs_examples.in_multiples(steps), copy(self._sizing)]
        if not self._seen:
            for sizing in attempts:
                ties.tie_namesakes(sizing, self._declared)
        return [*attempts, self._sizing]

    def _takes(self, example: Point) -> bool:
        return not self._in_all_branches.broken(example)

    def _explain(self, symbol: Symbol, wishes: Wishes, points: list[Point], is_cut: bool, has_max: bool) -> None:
        wish, (low, _, high) = wishes[symbol], (point[symbol] for point in points)
        step = self._multiples.get(symbol, 1)
        evidence = list(wish.sources)
        is_limited = not is_cut and not has_max and high + step <= wish.high
        if is_limited:
            evidence.append("the operators, which limit the max")
        basis = self.plan.bases.setdefault(symbol.name, Basis(wish.role.name))
        basis.guess |= not (is_limited or has_max or wish.is_stated or wish.high == wish.low)
        if low > max(wish.low, step) and self._in_all_branches.broken(points[0] | {symbol: low - step}):
            evidence.append("the operators, which set the min")
        if is_cut:
            evidence.append(f"the memory budget of {budget.GIB} GiB")
        basis.evidence = list(dict.fromkeys([*basis.evidence, *evidence]))


def _given(sizing: Sizing, request: Request, declared: Declared, ranges: dict[str, Range], end: int) -> Point:
    """The sizes that the user gave for one end of a profile, as shapes or by name."""
    shapes = {name: sizes for name, sizes in request.shapes[end].items() if name not in declared.values}
    point = sizing.point_of(shapes)
    for name, sizes in ranges.items():
        for symbol in declared.named[name]:
            if symbol in sizing.symbols and point.setdefault(symbol, sizes[end]) != sizes[end]:
                raise InputError(f"{name!r} is {sizes[end]} by name, and {point[symbol]} in the {ENDS[end]} shapes")
    for symbol, size in list(point.items()):
        if other := dims.as_symbol(sizing.follows.get(symbol)):
            point.setdefault(other, size)
    return _for_namesakes(point, declared) | point


def _for_namesakes(point: Point, declared: Declared) -> Point:
    """Return the sizes that the inputs get from the first input that uses the same name and has a size."""
    named = [(name, symbol) for (name, _), dim in declared.shared.items() if (symbol := dims.as_symbol(dim))]
    by_name = {name: point[symbol] for name, symbol in reversed(named) if symbol in point}
    return {symbol: by_name[name] for name, symbol in named if name in by_name}
