"""The shapes to time an engine at, and made-up inputs of those shapes."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from trtready.backends.tensorrt.engine import Feed, Interface
from trtready.errors import InputError, choices
from trtready.profiles.request import Shapes, parse_shapes

Names = Mapping[str, Sequence[int | str]]
"""The shape of each input, with its dynamic dimensions by name."""

MOST_POINTS = 256


def read_sweep(texts: Sequence[str]) -> list[dict[str, int]]:
    """`batch=1,2,4` and `sequence=8,64` give every combination."""
    axes: dict[str, list[int]] = {}
    for text in texts:
        for part in re.split(r"(?<=[0-9])[,;\s]+(?=[^,=\s]*[^0-9,=\s][^,=]*=)", text.strip()):
            match = re.fullmatch(r"(.+?)\s*=\s*([0-9]{1,9}(?:\s*,\s*[0-9]{1,9})*),?", part)
            if match is None:
                raise InputError(f"--dim {text!r}: write the sizes to time as name=1,2,4,8")
            axes[match[1]] = list(dict.fromkeys([*axes.get(match[1], []), *map(int, match[2].split(","))]))
    if math.prod(map(len, axes.values())) > MOST_POINTS:
        raise InputError(f"--dim asks for more than {MOST_POINTS} points: name fewer sizes")
    return [dict(zip(axes, sizes, strict=True)) for sizes in itertools.product(*axes.values())]


def read_points(texts: Sequence[str], interface: Interface) -> list[Shapes]:
    """Repeats of `--shapes` add up to one point, until an input is named again."""
    points: list[Shapes] = [{}]
    for text in texts:
        shapes = parse_shapes([text], interface.types, "--shapes")
        if shapes.keys() & points[-1].keys():
            points.append({})
        points[-1] |= shapes
    return points


def leading_batch(interface: Interface) -> Names:
    """An engine keeps no names, so a first axis that varies is called `batch`."""
    return {name: ["batch"] for name, shape in interface.shapes.items() if shape[:1] == [-1]}


def feeds_for(interface: Interface, names: Names, points: list[Shapes], sweep: list[dict[str, int]]) -> dict[str, Feed]:
    known = dict.fromkeys(size for shape in names.values() for size in shape if isinstance(size, str))
    for name in sweep[0]:
        if name not in known:
            raise InputError(f"--dim: the engine has no dynamic dimension {name!r}: {choices(name, known)}")
    feeds = {}
    for shapes, sizes in itertools.product(points, sweep):
        label = [f"{name}:{'x'.join(map(str, shape)) or 'scalar'}" for name, shape in shapes.items()]
        feeds[" ".join(label + [f"{name}={size}" for name, size in sizes.items()])] = _feed(
            interface, names, shapes, sizes
        )
    return feeds


def feed_like(interface: Interface, shapes: Shapes) -> Feed:
    """A stored point holds the shapes of shape inputs and not their values, so those take the profile's."""
    tensors = {name for name, ranges in interface.profiles[0].items() if not ranges.values}
    return _feed(interface, {}, {name: shape for name, shape in shapes.items() if name in tensors}, {})


def _feed(interface: Interface, names: Names, shapes: Shapes, sizes: dict[str, int]) -> Feed:
    """A size that is given holds for every dimension of its name. The others are a profile's `opt`."""
    given: dict[int | str, int] = {}
    for name, shape in shapes.items():
        given |= {key: size for key, size in zip(names.get(name, ()), shape, strict=False) if isinstance(key, str)}
    given |= sizes.items()
    misfit = None
    for profile in interface.profiles:
        feed: Feed = {}
        for name, ranges in profile.items():
            numbers = list(shapes.get(name, ranges.opt))
            if ranges.values:
                if len(numbers) != len(ranges.opt):
                    raise InputError(f"--shapes: the shape input {name!r} takes {len(ranges.opt)} values")
                feed[name] = np.array(numbers, interface.types[name]).reshape(interface.shapes[name])
                continue
            for axis, key in enumerate(names.get(name, ())[: len(numbers)]):
                numbers[axis] = given.get(key, numbers[axis])
            if min(numbers, default=0) < 0 or math.prod(numbers) > 2**48 or len(numbers) > 32:
                raise InputError(f"{name!r} cannot have the shape {numbers}: it may be {ranges.min} to {ranges.max}")
            feed[name] = np.broadcast_to(np.ones((), interface.types[name]), numbers)
        try:
            interface.profile_for(feed)
        except InputError as error:
            misfit = misfit or error
            continue
        return {name: value if profile[name].values else _made_up(value) for name, value in feed.items()}
    assert misfit
    raise misfit


def _made_up(ones: np.ndarray) -> np.ndarray:
    """Ones are valid as indices and masks. Real numbers are random, since constant data makes a GPU run faster."""
    if ones.dtype.kind in "biu":
        return ones.copy()
    return np.asarray(np.random.default_rng(0).random(ones.shape, np.float32)).astype(ones.dtype)
