"""Make up inputs that the model accepts: seeded, with ids inside their tables and plausible masks and lengths."""

import zlib
from collections.abc import Mapping
from functools import cached_property
from typing import Literal

import numpy as np

from trtready.checks.inputs import Feed
from trtready.checks.roles import Role, roles_of
from trtready.graph import Model, dtypes
from trtready.graph.dims import evaluate
from trtready.graph.dtypes import Array
from trtready.profiles.cost import Cost
from trtready.profiles.plan import ProfilePlan
from trtready.profiles.request import ENDS
from trtready.profiles.sizing import Point

Style = Literal["normal", "picture", "pixels", "mild", "ones", "large"]
STYLES: tuple[Style, ...] = ("normal", "picture", "pixels", "mild", "ones")
"""The order in which they are tried, until one shows something. "large" is for probing narrowed types."""

CPU_WORK = 5 * 10**9
"""Multiply-adds that one CPU run may take beyond the smallest sizes: about a tenth of a second."""
MOST_ELEMENTS = 2**30
_EPOCH = 1_700_000_000


class Sampler:
    def __init__(
        self, model: Model, plan: ProfilePlan, types: Mapping[str, int], values: Mapping[str, list[list[int]]]
    ) -> None:
        """`types` are those of the original's inputs, and `values` the ranges of shape inputs."""
        self.plan, self._model, self._types, self._values = plan, model, types, values

    @cached_property
    def cost(self) -> Cost:
        return Cost(self._model)

    @cached_property
    def _roles(self) -> dict[str, Role]:
        return roles_of(self._model)

    def ends(self) -> list[tuple[str, Point]]:
        """Each profile's min, opt and max."""
        return self._distinct([pair for points in self.plan.points for pair in zip(ENDS, points, strict=True)])

    def affordable(self) -> list[tuple[str, Point]]:
        """Small sizes that all differ, the min, and the opt and max or the nearest to them that the budget allows."""
        chosen = []
        for low, best, high in self.plan.points:
            limits = {symbol: (low[symbol], high[symbol]) for symbol in low}
            free = [s for s in low if s not in self.plan.sizing.follows and low[s] < high[s]]
            steps = {
                s: min(low[s] + 1 + 2 * i + (low[s] // 8 if low[s] >= 32 else 0), high[s]) for i, s in enumerate(free)
            }
            small = self.plan.sizing.nearest(low | steps, (), limits) or low
            chosen += [("small", small), ("min", low)]
            chosen += [
                (end, point) for end, point in (("opt", best), ("max", high)) if self.cost.work(point) <= CPU_WORK
            ]
            for share in (0.75, 0.5, 0.25) if chosen[-1][0] != "max" else ():
                wish = {s: round(max(low[s], 1) ** (1 - share) * high[s] ** share) for s in low}
                between = self.plan.sizing.nearest(wish, (), limits)
                if between and self.cost.work(small) < self.cost.work(between) <= CPU_WORK:
                    chosen.append(("medium", between))
                    break
        return [(label, point) for label, point in self._distinct(chosen) if self.cost.largest(point) <= MOST_ELEMENTS]

    def can_probe(self) -> bool:
        """Whether an input could be a timestamp, whose differences float32 loses."""
        return any(self._may_be_time(name, role) for name, role in self._roles.items())

    def feed(self, label: str, point: Point, style: Style = "normal", seed: int = 0) -> Feed:
        arrays = {}
        for name, shape in self.plan.sizing.shapes(point).items():
            random = np.random.default_rng([seed, zlib.crc32(f"{name}/{style}/{label}".encode()), *shape])
            dtype, role = self._types[name], self._roles[name]
            if name in self._values:
                array = np.array(self._values[name][ENDS.index(label) if label in ENDS else 1]).reshape(shape)
            elif style == "large" and self._may_be_time(name, role):
                array = random.integers(_EPOCH, _EPOCH + 16, shape)
            elif role.mask:
                array = _mask(shape, random, style)
            elif dtype in dtypes.INTEGERS or dtype == dtypes.BOOL:
                array = self._integers(shape, dtype, role, point, random, style)
            else:
                array = _floats(shape, random, style)
            arrays[name] = np.asarray(array).astype(dtypes.to_numpy(dtype))
        sizes = ", ".join(f"{symbol.name}={size}" for symbol, size in point.items() if symbol.value is None)
        kind = "made-up" if style == "normal" else f"made-up ({style})"
        return Feed(f"{kind}, {label}: {sizes}" if sizes else kind, arrays)

    def _may_be_time(self, name: str, role: Role) -> bool:
        if role.mask or role.length or role.below:
            return False
        wide = self._types[name] in (dtypes.INT32, dtypes.INT64, dtypes.UINT32, dtypes.UINT64)
        return (wide and (role.to_float or role.subtracted)) or (self._types[name] == dtypes.DOUBLE and role.subtracted)

    def _integers(
        self, shape: list[int], dtype: int, role: Role, point: Point, random: np.random.Generator, style: Style
    ) -> Array:
        if style == "ones":
            return np.ones(shape)
        if dtype == dtypes.BOOL:
            return random.random(shape) < 0.6
        limits = np.iinfo(dtypes.to_numpy(dtype))
        tables = [size for dim in role.below if (size := evaluate(dim, point)) is not None]
        if role.length and not tables:
            whole = evaluate(role.length_of, point) if role.length_of is not None else None
            whole = whole or (max(point.values(), default=3) if style == "normal" else 2)
            lengths = random.integers((whole + 1) // 2, whole + 1, shape)
            lengths.flat[:1] = whole
            return lengths
        if tables or style == "mild":
            return random.integers(0, max(min(*tables, limits.max + 1) if tables else 2, 1), shape)
        if limits.bits <= 16:
            return random.integers(limits.min, limits.max + 1, shape)
        return random.integers(0, 100 if style == "normal" else 8, shape) + (style == "picture")

    def _distinct(self, points: list[tuple[str, Point]]) -> list[tuple[str, Point]]:
        """Of equal points the one that is a profile's end keeps its label, so that reports can say it was run."""
        labels: dict[object, tuple[str, Point]] = {}
        for label, point in points:
            key = tuple(point.values()), label if self._values else ""
            labels[key] = labels[key] if key in labels and labels[key][0] in ENDS else (label, point)
        return list(labels.values())


def _mask(shape: list[int], random: np.random.Generator, style: Style) -> Array:
    """Ones, with padding at the end of every row but the first."""
    mask = np.ones(shape)
    if len(shape) > 1 and mask.size and style != "ones":
        rows = mask.reshape(-1, shape[-1])
        kept = random.integers((shape[-1] + 1) // 2, max(shape[-1], 2), (len(rows), 1))
        rows[1:] = np.arange(shape[-1]) < kept[1:]
    return mask


def _floats(shape: list[int], random: np.random.Generator, style: Style) -> Array:
    if style == "ones":
        return np.ones(shape)
    if len(shape) < 2 and sum(shape) <= 3 and style != "pixels":  # A scale, a speed or a threshold.
        return random.uniform(0.5, 1.5, shape) if style == "normal" else random.uniform(0.05, 0.5, shape)
    if style in ("normal", "large"):
        return random.standard_normal(shape, np.float32)
    if style == "mild":
        return random.uniform(1, 2, shape)
    picture = random.random(shape, np.float32)
    if len(shape) > 2 and min(shape[-2:]) >= 16:  # Coloured rectangles, which give a detector something to find.
        height, width = shape[-2:]
        flat = np.full(shape, 0.45, np.float32)
        for _ in range(12):
            top, left = random.integers(height), random.integers(width)
            flat[..., top : top + height // 3, left : left + width // 3] = random.random((*shape[:-2], 1, 1))
        picture = 0.9 * flat + 0.1 * picture
    return picture * 255 if style == "pixels" else picture
