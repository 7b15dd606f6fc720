"""The shapes to time an engine at, and made-up inputs of those shapes."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from trtready.backends.tensorrt.loaded import Feed, Interface
from trtready.errors import InputError, choices
from trtready.profiles.request import Shapes, parse_shapes
from trtready.report.findings import ShapeRange
from trtready.report.state import FIRST_TOKEN, Stateful

Names = Mapping[str, Sequence[int | str]]
"""The shape of each input, with its dynamic dimensions by name."""

MOST_POINTS = 256
_BEFORE_NEXT_NAME = re.compile(r"(?<=[0-9])[,;\s]+(?=[^,=\s]*[^0-9,=\s][^,=]*=)")
_NAME_AND_SIZES = re.compile(r"(.+?)\s*=\s*([0-9]{1,9}(?:\s*,\s*[0-9]{1,9})*),?")


def read_sweep(texts: Sequence[str]) -> list[dict[str, int]]:
    """Every combination of the sizes in `--dim` options such as `batch=1,2,4` and `sequence=8,64`."""
    axes: dict[str, list[int]] = {}
    for text in texts:
        for part in _BEFORE_NEXT_NAME.split(text.strip()):
            match = _NAME_AND_SIZES.fullmatch(part)
            if match is None:
                raise InputError(f"--dim {text!r}: write the sizes to time as name=1,2,4,8")
            name, sizes = match[1], map(int, match[2].split(","))
            axes[name] = list(dict.fromkeys([*axes.get(name, []), *sizes]))
    if math.prod(map(len, axes.values())) > MOST_POINTS:
        raise InputError(f"--dim asks for more than {MOST_POINTS} points: name fewer sizes")
    return [dict(zip(axes, sizes, strict=True)) for sizes in itertools.product(*axes.values())]


def read_points(texts: Sequence[str], interface: Interface) -> list[Shapes]:
    """The points that `--shapes` asks for. Its repeats add up to one point, until an input is named again."""
    points: list[Shapes] = [{}]
    for text in texts:
        # An input that the engine renamed may be given by either name.
        renamed = [name for name in interface.renamed if name in text]
        shapes = interface.named(parse_shapes([text], [*interface.types, *renamed], "--shapes"))
        if shapes.keys() & points[-1].keys():
            points.append({})
        points[-1] |= shapes
    return points


def leading_batch(interface: Interface) -> Names:
    """Dimension names for a bare engine, which keeps none: a first axis that varies is called `batch`."""
    return {name: ["batch"] for name, shape in interface.shapes.items() if shape[:1] == [-1]}


def feeds_for(interface: Interface, names: Names, points: list[Shapes], sweep: list[dict[str, int]]) -> dict[str, Feed]:
    """A labelled feed for each combination of a point and the sweep's sizes."""
    known = dict.fromkeys(size for shape in names.values() for size in shape if isinstance(size, str))
    for name in sweep[0]:
        if name not in known:
            raise InputError(f"--dim: the engine has no dynamic dimension {name!r}: {choices(name, known)}")
    feeds = {}
    for shapes, sizes in itertools.product(points, sweep):
        label = [f"{name}:{'x'.join(map(str, shape)) or 'scalar'}" for name, shape in shapes.items()]
        label += [f"{name}={size}" for name, size in sizes.items()]
        feeds[" ".join(label)] = _feed(interface, names, shapes, sizes)
    return feeds


def feed_like(interface: Interface, shapes: Shapes) -> Feed:
    """A feed with a stored point's shapes. A point does not hold a shape input's values: those are the profile's."""
    tensors = {name for name, ranges in interface.profiles[0].items() if not ranges.values}
    return _feed(interface, {}, {name: shape for name, shape in shapes.items() if name in tensors}, {})


def step_feeds(interface: Interface, state: Stateful) -> dict[str, Feed]:
    """A feed for a decoder's first token and one for the next, with a merged decoder's switch set to suit each."""
    feeds = {label: feed_like(interface, interface.named(shapes)) for label, shapes in state.steps.items()}
    for label, feed in feeds.items():
        for array in feed.values():
            if array.dtype == bool and array.size == 1:
                array[...] = label != FIRST_TOKEN
    return feeds


def _feed(interface: Interface, names: Names, shapes: Shapes, sizes: dict[str, int]) -> Feed:
    """A feed in the first profile that admits it. A size holds for all dimensions of its name; the rest are `opt`."""
    by_dimension: dict[int | str, int] = {}
    for name, shape in shapes.items():
        named_sizes = zip(names.get(name, ()), shape, strict=False)
        by_dimension |= {key: size for key, size in named_sizes if isinstance(key, str)}
    by_dimension |= sizes.items()
    misfits = []
    for profile in interface.profiles:
        feed: Feed = {}
        for name, ranges in profile.items():
            numbers = list(shapes.get(name, ranges.opt))
            if not ranges.values:
                for axis, key in enumerate(names.get(name, ())[: len(numbers)]):
                    numbers[axis] = by_dimension.get(key, numbers[axis])
            feed[name] = _placeholder(interface, name, numbers, ranges)
        try:
            interface.profile_for(feed)
        except InputError as error:
            misfits.append(error)
            continue
        return {name: value if profile[name].values else _made_up(value) for name, value in feed.items()}
    raise misfits[0]


def _placeholder(interface: Interface, name: str, numbers: list[int], ranges: ShapeRange) -> np.ndarray:
    """A shape input with these values, or any other as ones of this shape, which take no memory."""
    if ranges.values:
        if len(numbers) != len(ranges.opt):
            raise InputError(f"--shapes: the shape input {name!r} takes {len(ranges.opt)} values")
        return np.array(numbers, interface.types[name]).reshape(interface.shapes[name])
    if min(numbers, default=0) < 0 or math.prod(numbers) > 2**48 or len(numbers) > 32:
        raise InputError(f"{name!r} cannot have the shape {numbers}: it may be {ranges.min} to {ranges.max}")
    return np.broadcast_to(np.ones((), interface.types[name]), numbers)


def _made_up(ones: np.ndarray) -> np.ndarray:
    """Ones for integers, which suit indices and masks. Random real numbers, since constant data runs faster."""
    if ones.dtype.kind in "biu":
        return ones.copy()
    return np.asarray(np.random.default_rng(0).random(ones.shape, np.float32)).astype(ones.dtype)
