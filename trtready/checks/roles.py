"""What each input is for: by the operators that read it first, then by its shape, the metadata and its name."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from trtready.graph import Model, Shape, dtypes
from trtready.profiles.readings import Reading

Kind = Literal["plain", "index", "length", "count", "size", "mask", "additive mask", "picture", "audio", "timestep"]
Scale = Literal["normalised", "0..1", "0..255", "-1..1", "16-bit"]

# Guesses from names. These are the only ones, and they count only where the operators leave the role open.
_NAMES = {
    "mask": r"mask",
    "length": r"len(gth)?s?($|[^a-z])",
    "size": r"(size|shape)s?$|(^|_)(hw|height|width)$",
    "picture": r"image|img|pixel|photo|picture|frame|rgb|bgr",
    "audio": r"audio|wav|pcm|speech|sound|signal|samples",
    "timestep": r"time_?steps?|^t$",
    "timestamp": r"time(?!_?step)|stamp|epoch|(^|_)(date|ts)($|_)",
}

_LEAST_SIDE, _LEAST_SAMPLES = 16, 128
_WIDE_INTEGERS = frozenset({dtypes.INT32, dtypes.INT64, dtypes.UINT32, dtypes.UINT64})


@dataclass(frozen=True)
class Role:
    """What an input is taken to be."""

    kind: Kind
    dtype: int
    """The element type in the original model."""
    reading: Reading
    scales: tuple[Scale, ...] = ()
    """For a picture or audio, the usual scales that nothing rules out. Ordinary made-up inputs have the first."""
    may_be_time: bool = False
    """Whether it could hold timestamps, of which a narrower type would lose the digits that matter."""


def roles_of(model: Model, types: Mapping[str, int], readings: Mapping[str, Reading]) -> dict[str, Role]:
    """`types` are those of the original's inputs."""
    roles = {}
    for value in model.graph.inputs:
        reading, dtype = readings[value.name], types[value.name]
        named = {word for word, pattern in _NAMES.items() if re.search(pattern, value.name.lower())}
        shape = value.shape or ()
        kind = _by_operators(reading, dtype, shape, named) or _by_shape_and_name(dtype, shape, named)
        scales = _picture_scales(reading, model) if kind == "picture" else ()
        scales = _audio_scales(reading) if kind == "audio" else scales
        may_be_time = kind in ("plain", "timestep") and _may_be_time(reading, dtype, named)
        roles[value.name] = Role(kind, dtype, reading, scales, may_be_time)
    return roles


def _by_operators(reading: Reading, dtype: int, shape: Shape, named: set[str]) -> Kind | None:
    is_float = dtype in dtypes.FLOATS
    if reading.keeps:
        return "mask"
    if reading.added_to_scores and is_float:
        return "additive mask"
    if "mask" in named:  # The operators that read a mask of ones and zeros suit an index or a picture as well.
        return "mask"
    if reading.below:
        return "index"
    if reading.length_of is not None and not is_float:
        return "length"
    if reading.counts:
        return "count"
    if reading.sizes and len(shape) < 3:
        return "size"
    if reading.frequency and _is_one_per_row(shape):
        return "timestep"
    if is_float and reading.window_rank == 2 and _is_plane(shape, channels=(1, 3)):
        return "picture"
    return "audio" if is_float and reading.window_rank == 1 and _is_signal(shape) else None


def _by_shape_and_name(dtype: int, shape: Shape, named: set[str]) -> Kind:
    if dtype in dtypes.FLOATS:
        if _is_plane(shape, (1, 3, 4)) if "picture" in named else len(shape) > 3 and _is_plane(shape, (3,)):
            return "picture"
        if "audio" in named and _is_signal(shape):
            return "audio"
    elif dtype not in dtypes.INTEGERS:
        return "plain"
    elif "length" in named:
        return "length"
    if "size" in named and len(shape) < 3 and shape[-1:] in ((), (1,), (2,)):
        return "size"
    return "timestep" if "timestep" in named and _is_one_per_row(shape) else "plain"


def _is_one_per_row(shape: Shape) -> bool:
    return all(dim == 1 for dim in shape[1:])


def _is_plane(shape: Shape, channels: tuple[int, ...]) -> bool:
    """Whether the last three axes are channels, height and width, with the channels first or last."""
    layouts = [(shape[-3], shape[-2:]), (shape[-1], shape[-3:-1])] if len(shape) > 2 else []
    return any(
        (depth in channels or not isinstance(depth, int)) and all(_may_reach(side, _LEAST_SIDE) for side in sides)
        for depth, sides in layouts
        if isinstance(depth, int) or (1 in channels and len(shape) == 4 and sides == shape[-2:])
    )


def _is_signal(shape: Shape) -> bool:
    """Whether the shape is that of samples, perhaps in a batch and in one or two channels."""
    shape = shape[:-1] if len(shape) == 3 and shape[-1] == 1 else shape
    return 0 < len(shape) <= 3 and shape[1:-1] in ((), (1,), (2,)) and _may_reach(shape[-1], _LEAST_SAMPLES)


def _may_reach(dim: object, size: int) -> bool:
    return not isinstance(dim, int) or dim >= size


def _picture_scales(reading: Reading, model: Model) -> tuple[Scale, ...]:
    """A graph that normalises its input shows by its constants what it expects."""
    means = [float(offset.mean()) for offset in reading.offsets if offset.size <= 4 and offset.min() > 0]
    if any(32 <= mean <= 255 for mean in means) or any(1 / 257 < gain < 1 / 126 for gain in reading.gains):
        return ("0..255",)
    if any(0.1 < mean < 0.9 for mean in means) or any(254 < gain < 257 for gain in reading.gains):
        return ("0..1",)
    header = {entry.key: entry.value for entry in model.header.metadata_props}
    if "ultralytics" in f"{header.get('author')} {header.get('description')}".lower():
        return ("0..1",)
    return "normalised", "0..255", "0..1"


def _audio_scales(reading: Reading) -> tuple[Scale, ...]:
    if any(math.isclose(gain, 2**-15, rel_tol=1e-3) for gain in reading.gains):
        return ("16-bit",)
    if any(math.isclose(gain, 2**15, rel_tol=1e-3) for gain in reading.gains):
        return ("-1..1",)
    return "normalised", "16-bit", "-1..1"


def _may_be_time(reading: Reading, dtype: int, named: set[str]) -> bool:
    if dtype in _WIDE_INTEGERS:
        return reading.to_float or reading.cancels
    is_angle = any(math.isclose(reading.frequency, unit, rel_tol=1e-6) for unit in (0, 1, math.pi / 180, math.pi / 360))
    return dtype == dtypes.DOUBLE and (reading.cancels or "timestamp" in named or (reading.in_float64 and not is_angle))
