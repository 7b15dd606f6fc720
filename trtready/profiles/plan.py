"""Optimisation profiles, as sizes of the input dimensions."""

from collections.abc import Collection
from dataclasses import dataclass, field

from trtready.graph import dims
from trtready.profiles.request import Shapes
from trtready.profiles.sizing import Point, Sizing
from trtready.report.findings import Basis, Blocker, Profile, ShapeRange


@dataclass
class ProfilePlan:
    """The optimisation profiles, as sizes of the input dimensions."""

    sizing: Sizing
    points: list[list[Point]] = field(default_factory=list)
    """Each profile's min, opt and max."""
    given: list[list[Point]] = field(default_factory=list)
    """The part of each of those points that the user gave."""
    proposed: list[str] = field(default_factory=list)
    """The dimensions that the user left to us."""
    blockers: list[Blocker] = field(default_factory=list)
    bases: dict[str, Basis] = field(default_factory=dict)
    """What each dimension's range rests on, by its name."""
    small: Point = field(default_factory=dict)
    """For each dimension whose min was proposed, the least size that shows much in a check."""

    def profiles(self) -> list[Profile]:
        dynamic = [name for name, shape in self.sizing.inputs.items() if any(map(_is_free, shape))]
        ends = [list(map(self.sizing.shapes, points)) for points in self.points]
        return [{name: ShapeRange(low[name], best[name], high[name]) for name in dynamic} for low, best, high in ends]

    def ranges(self) -> list[dict[str, list[int]]]:
        """Each profile's min, opt and max by dimension name, without constants and aliases of other dimensions."""
        shown = [
            s for s in self.sizing.symbols if s.value is None or (_is_free(s.value) and not dims.as_symbol(s.value))
        ]
        return [{symbol.name: [point[symbol] for point in points] for symbol in shown} for points in self.points]

    def holds(self, shapes: Shapes) -> bool:
        """Whether some profile takes inputs of these shapes."""
        for name, shape in self.sizing.inputs.items():
            pairs = zip(shape, shapes.get(name, ()), strict=False)
            if any(isinstance(dim, int) and dim != size for dim, size in pairs):
                return False
        point = self.sizing.point_of(shapes)
        return any(all(low[s] <= size <= high[s] for s, size in point.items()) for low, _, high in self.points)

    def with_given_sizes(self, profiles: list[list[Point]]) -> list[list[Point]] | None:
        """Return other profiles with the user's own sizes put back, or None if the model then cannot run them."""
        kept = [
            [self.sizing.completed(point | sizes, sizes) for point, sizes in zip(points, given, strict=True)]
            for points, given in zip(profiles, self.given, strict=True)
        ]
        runs = not any(self.sizing.broken(point) for points in kept for point in points)
        return kept if runs and all(map(rises, kept)) else None

    def least_telling(self, low: Point, high: Point) -> Point:
        """Return a profile's min, with sizes such as a picture of one pixel raised until a check shows something."""
        wish = {symbol: min(max(size, self.small.get(symbol, 0)), high[symbol]) for symbol, size in low.items()}
        return low if wish == low else self.sizing.nearest(wish, (), {s: (low[s], high[s]) for s in low}) or low


def rises(points: Collection[Point]) -> bool:
    """Whether every size rises, or stays, from one point to the next."""
    columns = ([point[symbol] for point in points] for symbol in next(iter(points)))
    return all(column == sorted(column) for column in columns)


def _is_free(dim: dims.Dim) -> bool:
    return not isinstance(dims.resolve(dim), int)
