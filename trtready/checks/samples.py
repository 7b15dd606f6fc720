"""Make up inputs that the model accepts: seeded, with ids inside their tables and plausible masks and lengths."""

import zlib
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import zip_longest
from typing import Literal

import numpy as np
from numpy.random import Generator

from trtready.checks import sizes, values
from trtready.checks.guesses import GROUPS, Group, Guess, guesses_for
from trtready.checks.roles import Role, roles_of
from trtready.graph import Model, dims, dtypes
from trtready.graph.dims import evaluate
from trtready.graph.dtypes import Array
from trtready.inputs import Feed
from trtready.profiles.cost import Cost
from trtready.profiles.plan import ProfilePlan
from trtready.profiles.readings import Reading, readings_of
from trtready.profiles.request import ENDS
from trtready.profiles.sizing import Point

Style = Literal["normal", "picture", "pixels", "mild", "ones"]
STYLES: tuple[Style, ...] = ("normal", "picture", "pixels", "mild", "ones")
"""The order in which they are tried, until one shows something."""

Guesses = Mapping[str, Guess]
"""One feed of the battery: a guess for some of the inputs, by name."""

CPU_WORK = 5 * 10**9
"""Multiply-adds that one CPU run may take beyond the smallest sizes: about a tenth of a second."""
MOST_ELEMENTS = 2**30
_SMALL_WORK = CPU_WORK // 2
"""The battery runs at sizes that take no more than this, or else at the least."""
_FREE_WORK = 10**6
_GIVEN_SIZES = 12, 48
"""The range of an input that gives sizes."""


class Sampler:
    def __init__(
        self,
        model: Model,
        plan: ProfilePlan,
        types: Mapping[str, int],
        values: Mapping[str, list[list[int]]],
        readings: Mapping[str, Reading] | None = None,
    ) -> None:
        """`types` and `readings` are those of the original's inputs, and `values` the ranges of shape inputs."""
        self.plan, self.model, self._types, self._values, self._readings = plan, model, types, values, readings

    @cached_property
    def cost(self) -> Cost:
        return Cost(self.model)

    @cached_property
    def roles(self) -> dict[str, Role]:
        return roles_of(self.model, self._types, readings_of(self.model, self._readings))

    def ends(self) -> list[tuple[str, Point]]:
        """Each profile's min, opt and max."""
        return self._distinct([pair for points in self.plan.points for pair in zip(ENDS, points, strict=True)])

    def affordable(self) -> list[tuple[str, Point]]:
        """Small sizes that all differ, the min, and the opt and max or the nearest to them that the budget allows."""
        chosen = []
        for low, best, high in self.plan.points:
            limits = {symbol: (low[symbol], high[symbol]) for symbol in low}
            least = self.plan.least_telling(low, high)
            small = sizes.unequal(self.plan, least, high) or least
            chosen += [("small", small), ("min", low)]
            if self.cost.work(small) > _SMALL_WORK:
                chosen.append(("least usual", least))
            chosen += [
                (end, point) for end, point in (("opt", best), ("max", high)) if self.cost.work(point) <= CPU_WORK
            ]
            for share in (0.75, 0.5, 0.25) if chosen[-1][0] != "max" else ():
                wish = {s: round(max(least[s], 1) ** (1 - share) * high[s] ** share) for s in low}
                between = self.plan.sizing.nearest(wish, (), limits)
                if between and self.cost.work(small) < self.cost.work(between) <= CPU_WORK:
                    chosen.append(("medium", between))
                    break
        return [(label, point) for label, point in self._distinct(chosen) if self.cost.largest(point) <= MOST_ELEMENTS]

    def smallest(self) -> list[tuple[str, Point]]:
        """Return the affordable points in the order in which the battery tries them.

        First comes the largest that costs next to nothing, since some kernels go wrong only on many elements.
        Last comes a min that shows little, such as one pixel.
        """
        points = self.affordable()
        tiny = [low for low, _, high in self.plan.points if self.plan.least_telling(low, high) != low]
        by_work = sorted(points, key=lambda pair: (pair[1] in tiny, self.cost.work(pair[1])))
        free = [pair for pair in by_work if self.cost.work(pair[1]) <= _FREE_WORK and pair[1] not in tiny]
        small = [pair for pair in points[:1] if self.cost.work(pair[1]) <= _SMALL_WORK]
        first = free[-1:] if small and small[0] in free else []
        return self._distinct([*first, *small, *by_work])

    def awkward(self) -> list[tuple[str, Point]]:
        """Return odd sizes and sizes in ratio to the graph's own, where they are cheap and not yet among the others."""
        chosen = []
        for low, _, high in self.plan.points:
            least = self.plan.least_telling(low, high)
            chosen += [("odd", point) for point in [sizes.unequal(self.plan, least, high, odd=True)] if point]
            chosen += [("in ratio", point) for point in sizes.in_ratio(self.model, self.plan, low, high)]
        known = [point for _, point in self.affordable()]
        return [pair for pair in self._distinct(chosen) if pair[1] not in known and self.cost.work(pair[1]) <= CPU_WORK]

    def battery(self, groups: Collection[Group] = GROUPS, magnitudes: bool = True) -> list[Guesses]:
        """Return the guesses for the inputs' roles. Each feed varies as many inputs as have a guess left."""
        known = {name: list(guesses_for(role)) for name, role in self.roles.items() if name not in self._values}
        feeds: list[Guesses] = []
        for group in groups:
            columns = [
                [(name, guess) for guess in guesses if guess.group == group and (magnitudes or not guess.is_magnitude)]
                for name, guesses in known.items()
            ]
            feeds += [dict(filter(None, row)) for row in zip_longest(*columns)]
        return feeds

    def feed(
        self, label: str, point: Point, style: Style = "normal", seed: int = 0, guesses: Guesses | None = None
    ) -> Feed:
        """Return made-up inputs of these sizes. Those named in `guesses` are filled as their guess says."""
        arrays, guesses = {}, guesses or {}
        for name, shape in self.plan.sizing.shapes(point).items():
            random = np.random.default_rng([seed, zlib.crc32(f"{name}/{style}/{label}".encode()), *shape])
            if name in self._values:
                array = np.array(self._values[name][ENDS.index(label) if label in ENDS else 1]).reshape(shape)
            else:
                array = np.asarray(self._ordinary(name, shape, point, random, style))
            if name in guesses:
                array = guesses[name].make(array, random)
            arrays[name] = np.asarray(array).astype(dtypes.to_numpy(self._types[name]), order="C")
        words = [] if style == "normal" else [str(style)]
        words += dict.fromkeys(guess.name for guess in guesses.values())
        kind = f"made-up inputs ({', '.join(words)})" if words else "made-up inputs"
        unusual = any(guess.group != "usual" for guess in guesses.values())
        return Feed(_named(kind, label, point), arrays, unusual=unusual)

    def stretched(self, real: Feed, label: str, point: Point) -> Feed:
        """Return real inputs tiled or cropped to other sizes. What has to fit those sizes is made up."""
        arrays = self.feed(label, point).arrays
        for name, made_up in arrays.items():
            array, role = real.arrays[name], self.roles[name]
            fits_sizes = role.kind in ("mask", "additive mask", "length", "count") or name in self._values
            if fits_sizes or not array.size or not all(isinstance(dim, int) for dim in role.reading.below):
                continue
            for axis, size in enumerate(made_up.shape):
                array = array.take(np.arange(size), axis, mode="wrap")
            arrays[name] = array
        return Feed(_named(f"{real.label} tiled or cropped", label, point), arrays)

    def _ordinary(self, name: str, shape: list[int], point: Point, random: Generator, style: Style) -> Array:
        role = self.roles[name]
        if style == "ones":
            return np.ones(shape)
        if role.kind == "mask":
            return values.mask(shape, random)
        if role.dtype == dtypes.BOOL:
            return random.random(shape) < 0.6
        if role.kind == "size" and style != "mild":
            return random.integers(*_GIVEN_SIZES, shape)
        if role.kind in ("length", "count") and role.dtype in dtypes.INTEGERS:
            whole = self._longest(name, point, style)
            lengths = random.integers((whole + 1) // 2, whole + 1, shape)
            lengths.flat[:1] = whole
            return lengths
        if role.dtype in dtypes.INTEGERS:
            return _integers(shape, role, point, random, style)
        if role.scales and style == "normal":
            return values.at_scale(role.scales[0], shape, random)
        return _floats(shape, random, style)

    def _longest(self, name: str, point: Point, style: Style) -> int:
        """Return the size of the axis that a length measures. If that is unknown, it is the shortest candidate."""
        role, inputs = self.roles[name], self.plan.sizing.inputs
        if role.reading.length_of is not None and (size := evaluate(role.reading.length_of, point)) is not None:
            return max(size, 0)
        if style != "normal":
            return 2
        if role.kind == "count":
            return max(point.values(), default=3)
        own = {dims.as_symbol(dim) for dim in inputs[name]}
        axes = {dims.as_symbol(dim) for shape in inputs.values() if len(shape) > 1 for dim in shape} - own
        batches = {dims.as_symbol(shape[0]) for shape in inputs.values() if shape}
        return min((point[axis] for axis in axes - batches or axes if axis and axis in point), default=3)

    def _distinct(self, points: list[tuple[str, Point]]) -> list[tuple[str, Point]]:
        """Of equal points the one that is a profile's end keeps its label, so that reports can say it was run."""
        labels: dict[object, tuple[str, Point]] = {}
        for label, point in points:
            key = tuple(point.values()), label if self._values else ""
            labels[key] = labels[key] if key in labels and labels[key][0] in ENDS else (label, point)
        return list(labels.values())


def _named(kind: str, label: str, point: Point) -> str:
    shown = ", ".join(f"{symbol.name}={size}" for symbol, size in point.items() if symbol.value is None)
    return f"{kind} at {shown} ({label})" if shown else kind


def _integers(shape: list[int], role: Role, point: Point, random: Generator, style: Style) -> Array:
    limits = np.iinfo(dtypes.to_numpy(role.dtype))
    tables = [size for dim in role.reading.below if (size := evaluate(dim, point)) is not None]
    if tables or style == "mild":
        return random.integers(0, max(min(*tables, limits.max + 1) if tables else 2, 1), shape)
    if limits.bits <= 16:
        return random.integers(limits.min, limits.max + 1, shape)
    return random.integers(0, 100 if style == "normal" else 8, shape) + (style == "picture")


def _floats(shape: list[int], random: Generator, style: Style) -> Array:
    if len(shape) < 2 and sum(shape) <= 3 and style != "pixels":  # A scale, a speed or a threshold.
        return random.uniform(0.5, 1.5, shape) if style == "normal" else random.uniform(0.05, 0.5, shape)
    if style == "normal":
        return random.standard_normal(shape, np.float32)
    if style == "mild":
        return random.uniform(1, 2, shape)
    return values.at_scale("0..255" if style == "pixels" else "0..1", shape, random)
