"""Optimisation profiles: what the user gave, completed from each dimension's role and from what the model can run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from trtready.errors import InputError
from trtready.graph import Model, Value, dims, dtypes
from trtready.graph.dims import Symbol
from trtready.profiles.declared import Declared
from trtready.profiles.request import ENDS, LARGEST, Range, Request, Shapes
from trtready.profiles.sizing import Point, Sizing
from trtready.report.findings import Blocker, Profile, ShapeRange

BATCH: Range = (1, 1, 8)
IMAGE: Range = (64, 224, 640)
VOLUME: Range = (16, 64, 128)
SEQUENCE: Range = (1, 128, 512)
AUDIO: Range = (4000, 16000, 160000)
CHANNELS: Range = (1, 3, 4)

_BY_WORD = (
    (r"batch|^bs?$", BATCH),
    (r"height|width|^[hw]$", IMAGE),
    (r"chan|^c$", CHANNELS),
    (r"samples|audio|wave", AUDIO),
    (r"seq|len|token|past|time|frames", SEQUENCE),
)


@dataclass
class ProfilePlan:
    """The optimisation profiles, as sizes of the input dimensions."""

    sizing: Sizing
    points: list[list[Point]] = field(default_factory=list)
    """Each profile's min, opt and max."""
    proposed: list[str] = field(default_factory=list)
    """The dimensions that the user left to us."""
    blockers: list[Blocker] = field(default_factory=list)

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

    def capped(self, symbol: Symbol, most: int, why: str = "") -> "ProfilePlan | None":
        """Return the plan with one dimension at `most` or below, or None if the model runs at no such sizes.

        The related dimensions follow, and a profile that starts above `most` is dropped. `why` goes into the report.
        """
        symbol = dims.as_symbol(self.sizing.follows.get(symbol)) or symbol
        kept = []
        for low, best, high in (points for points in self.points if points[0][symbol] <= most):
            limits = {s: (low[s], high[s]) for s in low} | {symbol: (low[symbol], min(most, high[symbol]))}
            top = self.sizing.nearest(high | {symbol: limits[symbol][1]}, (), limits)
            if top is None:
                return None
            wish = {s: min(best[s], top[s]) for s in best}
            kept.append([low, self.sizing.nearest(wish, (), {s: (low[s], top[s]) for s in low}) or top, top])
        return replace(self, points=kept) if kept else None


def _is_free(dim: dims.Dim) -> bool:
    return not isinstance(dims.resolve(dim), int)


def plan_profiles(
    model: Model, sizing: Sizing, request: Request, declared: Declared, examples: Sequence[Shapes]
) -> ProfilePlan:
    plan = ProfilePlan(sizing)
    seen = [sizing.point_of(shapes) for shapes in examples]
    stated = {size: name for (name, _), size in declared.shared.items()}
    roles: dict[Symbol, Range] = {}
    for value in model.graph.inputs:
        for axis, dim in enumerate(model.input_dims.get(value.name, ())):
            if (symbol := dims.as_symbol(dim)) and symbol not in roles:
                role = _role(stated.get(dim, symbol.name), value, axis)
                roles[symbol] = _widen(role, [point[symbol] for point in seen if symbol in point])
    for ranges in request.profiles:
        given = [_given(sizing, request, declared, ranges, end) for end in range(3)]
        plan.proposed += [s.name for s in sizing.symbols if s not in sizing.follows and not all(s in p for p in given)]
        points = _complete(sizing, given, roles)
        if isinstance(points, int):
            plan.blockers.append(_refusal(sizing, given[points], roles, points))
        else:
            plan.points.append(points)
    return plan


def _role(name: str, value: Value, axis: int) -> Range:
    """A guess at a dimension's usual range, from its name or else from its place in the input."""
    name = name.removeprefix(f"{value.name}_").lower()
    for pattern, sizes in _BY_WORD:
        if re.search(pattern, name):
            return sizes
    if axis == 0:
        return BATCH if value.rank > 1 else SEQUENCE
    if value.rank < 4 or value.dtype in (dtypes.INT64, dtypes.INT32, dtypes.BOOL):
        return IMAGE if value.rank == 3 and {value.dims[0], value.dims[2]} & {3} else SEQUENCE
    if axis == 1 and value.dims[-1] not in (1, 3, 4):
        return CHANNELS
    return IMAGE if value.rank == 4 else VOLUME


def _widen(role: Range, seen: list[int]) -> Range:
    """The range stretched over the sizes of the real inputs, and tuned for the first."""
    return (min(role[0], *seen), seen[0], max(role[2], *seen)) if seen else role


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


def _complete(sizing: Sizing, given: list[Point], roles: dict[Symbol, Range]) -> list[Point] | int:
    """The three points, or the index of the one that cannot be had. Opt is settled first, and bounds the others."""
    limits = {
        s: (given[0].get(s, min(1, *roles[s], *(p.get(s, 1) for p in given))), given[2].get(s, LARGEST)) for s in roles
    }
    wish = {s: min(max(roles[s][1], limits[s][0]), limits[s][1]) for s in roles}
    best = sizing.nearest(wish | given[1], given[1], limits)
    for end in (2, 0):
        if best is None and given[end] and not given[1]:
            best = sizing.nearest(wish | given[end], given[end], limits)
    if best is None:
        return 1 if given[1] else 2 if given[2] else 0
    points = [best] * 3
    for end in (0, 2):
        if end == 0:
            wish = {s: min(roles[s][0], best[s]) for s in roles}
        else:
            wish = {s: roles[s][2] if roles[s][2] >= best[s] or s in given[1] else 2 * best[s] for s in roles}
            wish = {s: max(size, best[s]) for s, size in wish.items()}
        within = {s: (limits[s][0], best[s]) if end == 0 else (best[s], LARGEST) for s in roles}
        found = sizing.nearest(wish | given[end], given[end], within)
        if found is None:
            stuck = {s for condition in sizing.broken(wish | given[end]) for s in condition.symbols}
            found = sizing.nearest(wish | {s: best[s] for s in stuck} | given[end], given[end], within)
        found = found or sizing.nearest(best | given[end], given[end], within)
        if found is None:
            return end
        points[end] = found
    return points


def _refusal(sizing: Sizing, given: Point, roles: dict[Symbol, Range], end: int) -> Blocker:
    point = {symbol: sizes[end] for symbol, sizes in roles.items()} | given
    broken = sizing.broken(point)
    if not broken:
        reason = "The sizes that were given do not rise from min to max once the related ones are filled in."
        return Blocker("", "", reason, "Give a range for each related dimension with --dim.")
    condition = next((c for c in broken if all(symbol in given for symbol in c.symbols)), broken[0])
    involved = {s for c in broken for s in c.symbols}
    works = sizing.nearest(point, set(given) - involved, {})

    def listed(sizes: Point, symbols: Sequence[Symbol]) -> str:
        return ", ".join(f"{symbol.name}={sizes[symbol]}" for symbol in symbols)

    if works is None:
        hint = "No nearby sizes work. Give an example with --inputs, or the sizes with --dim."
    else:
        shown = [s for s in works if s in condition.symbols or (s in given and works[s] != given[s])]
        hint = f"The nearest sizes that work are {listed(works, shown)}."
    reason = f"The node cannot run at the profile's {ENDS[end]} sizes ({listed(point, condition.symbols)})."
    name = next(
        (name for name, shape in sizing.inputs.items() if condition.symbols[0] in map(dims.as_symbol, shape)), None
    )
    return Blocker(*condition.origin, reason, hint, name)
