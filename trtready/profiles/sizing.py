"""Concrete sizes for the inputs: whether the model can run at them, and the nearest ones at which it can."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from copy import copy

from trtready.graph import Model, dims
from trtready.graph.dims import Dim, Expr, Symbol, evaluate
from trtready.profiles.conditions import Condition, Demands, broken_among, condition_on, leaves
from trtready.profiles.conditions import Point as Point
from trtready.profiles.request import LARGEST, Shapes
from trtready.shapes.solver import Solver

Limits = Mapping[Symbol, tuple[int, int]]

_REACH = 2048
"""How far to each side of a wished size the search tries every number."""
_LARGEST_STEP, _STEPS_TRIED = 256, 8


class Sizing:
    """The constraints on the input sizes of one model, and a search for sizes that meet them."""

    def __init__(self, model: Model, solver: Solver) -> None:
        self.inputs = model.input_dims
        self.symbols = list(dict.fromkeys(s for shape in self.inputs.values() for d in shape for s in leaves(d)))
        demands = Demands(model.graph, solver, self.symbols)
        self.conditions, self.optional = demands.needed, demands.optional
        self.multiples: dict[Symbol, int] = {}
        """The steps that `in_multiples` holds dimensions to."""
        self.follows: dict[Symbol, Dim] = {s: dims.resolve(s.value) for s in self.symbols if s.value is not None}
        """Each dimension that equals an expression of the others, or is meant to, with that expression."""
        for condition in (*self.conditions, *self.optional):
            if isinstance(condition, Condition):
                self._tie_to_sum(condition)
        for pair in solver.ties:
            # The dimension that was named later follows the earlier one, if it can.
            a, b = sorted(map(dims.resolve, pair), key=lambda dim: -dim.order if isinstance(dim, Expr) else 0)
            self.tie(dims.as_symbol(a), b)
            self.tie(dims.as_symbol(b), a)

    def __copy__(self) -> "Sizing":
        twin = object.__new__(Sizing)
        vars(twin).update(vars(self), conditions=list(self.conditions), follows=dict(self.follows))
        return twin

    def in_all_branches(self) -> "Sizing":
        """Return these constraints, and those of every branch and loop body that the data may lead into."""
        twin = copy(self)
        twin.conditions = [c for c in (*self.conditions, *self.optional) if isinstance(c, Condition)]
        return twin

    def in_multiples(self, steps: Mapping[Symbol, int]) -> "Sizing":
        """Return these constraints, with some dimensions held to multiples of a step."""
        twin = copy(self)
        twin.multiples = dict(steps)
        twin.conditions[:0] = [condition_on(dims.lifted(symbol) % step, True) for symbol, step in steps.items()]
        return twin

    def find_multiples(self, wish: Point) -> dict[Symbol, int]:
        """Return, for each dimension at which only some sizes run, the least step whose multiples all do."""
        equations = [c for c in self.conditions if isinstance(c, Condition) and c.equal]
        start = self.nearest(wish, (), {}) if equations else None
        steps = {}
        for symbol in (symbol for symbol in start or () if symbol not in self.follows):
            own = [condition for condition in equations if symbol in condition.symbols]
            if start and own and (step := self._step(own, start, symbol)) > 1:
                steps[symbol] = step
        return steps

    def _step(self, equations: list[Condition], start: Point, symbol: Symbol) -> int:
        for step in range(1, _LARGEST_STEP + 1):
            first = -(-start[symbol] // step) * step
            sizes = range(first, first + max(step * _STEPS_TRIED, _LARGEST_STEP // 2) + step, step)
            points = (self.completed(start | {symbol: size}, ()) for size in sizes)
            if all(equation.holds(point) for point in points for equation in equations):
                return step
        return 1

    def shapes(self, point: Point) -> Shapes:
        return {name: [dims.size_at(dim, point) for dim in shape] for name, shape in self.inputs.items()}

    def point_of(self, shapes: Shapes) -> Point:
        pairs = (pair for name, shape in self.inputs.items() for pair in zip(shape, shapes.get(name, ()), strict=False))
        return {symbol: size for dim, size in pairs if (symbol := dims.as_symbol(dim))}

    def broken(self, point: Point) -> list[Condition]:
        """Return the conditions that do not hold at these sizes."""
        return broken_among(self.conditions, point)

    def nearest(self, wish: Point, given: Collection[Symbol], limits: Limits) -> Point | None:
        """Move the sizes that were not given, as little as possible, until the model can run."""
        point = self.completed(wish, given)
        for _ in range(4 * len(self.symbols) + 1):
            broken = self.broken(point)
            if not broken:
                within = all(low <= point[s] <= high for s, (low, high) in limits.items())
                return point if within and all(0 <= size <= LARGEST for size in point.values()) else None
            better = self._improve(point, broken, given, limits)
            if better is None:
                return None
            point = better
        return None

    def completed(self, point: Point, given: Collection[Symbol]) -> Point:
        """Return the point with each tied dimension that was not given computed from the others."""
        point = dict(point)
        for _ in range(2):
            for symbol, expression in self.follows.items():
                if symbol not in given and (size := evaluate(expression, point)) is not None:
                    point[symbol] = size
        return point

    def _improve(
        self, point: Point, broken: list[Condition], given: Collection[Symbol], limits: Limits
    ) -> Point | None:
        """Mend the first broken condition by moving one size, or several together, and break no other for it."""
        first = broken[0]
        movable: set[Symbol] = set()
        for symbol in first.symbols:
            is_tied = symbol in self.follows and symbol not in given
            sources = leaves(self.follows[symbol]) if is_tied else [symbol]
            movable.update(leaf for leaf in sources if leaf not in given and leaf in point)
        order = sorted(movable, key=lambda symbol: (-point[symbol], symbol.order))
        groups = [[symbol] for symbol in order]
        if len(order) > 1:
            # Two equal sizes are likely a height and a width, and are best moved together.
            groups.insert(0 if point[order[0]] == point[order[1]] else len(groups), order[:2])
        fallback = None
        for group in groups:
            for size in self._candidates(group[0], point[group[0]], first, limits):
                trial = self.completed(point | dict.fromkeys(group, size), given)
                if first.holds(trial):
                    still = self.broken(trial)
                    if not any(symbol in condition.symbols for condition in still for symbol in group):
                        return trial
                    if fallback is None and len(still) < len(broken):
                        fallback = trial
        return fallback

    def _candidates(self, symbol: Symbol, start: int, condition: Condition, limits: Limits) -> Iterator[int]:
        """Return sizes to try: those nearest to `start` first, then the condition's own number and powers of two."""
        low, high = limits.get(symbol, (1, LARGEST))
        low, high = int(max(low, symbol.low)), int(min(high, symbol.high))
        start = min(max(start, low), high)
        near = (start + sign * step for step in range(_REACH) for sign in (1, -1))
        stated = [abs(condition.expression.terms.get((), 0))] if isinstance(condition.expression, Expr) else []
        far = [*stated, *(start << shift for shift in range(1, 16)), *(start >> shift for shift in range(1, 16))]
        return (size for size in itertools.chain(near, far) if low <= size <= high)

    def _tie_to_sum(self, condition: Condition) -> None:
        """Tie a dimension to the sum that bounds it: `mask >= past + new` is meant to hold with equality."""
        expression = condition.expression
        if condition.equal or condition.guards or isinstance(expression, int) or expression.terms.get((), 0):
            return
        for symbol in condition.symbols if len(condition.symbols) > 1 else ():
            split = dims.linear_in(expression, symbol)
            if split and split[0] == 1 and dims.at_least(0, split[1]):
                self.tie(symbol, dims.resolve(-split[1]))

    def tie(self, symbol: Symbol | None, expression: Dim) -> None:
        """Let a dimension follow an expression of the others, unless it follows one already."""
        if symbol is None or symbol not in self.symbols or symbol in self.follows:
            return
        expression = dims.substitute(expression, self.follows)
        if all(leaf in self.symbols and leaf is not symbol and leaf not in self.follows for leaf in leaves(expression)):
            self.follows[symbol] = expression
