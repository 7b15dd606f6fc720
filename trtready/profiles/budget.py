"""Keep the largest proposed sizes within a fixed amount of memory, the same on every machine."""

from collections import Counter
from collections.abc import Collection

from trtready.graph import Model, Shape, Value, dtypes
from trtready.graph.dims import Symbol
from trtready.profiles import axes
from trtready.profiles.conditions import Point
from trtready.profiles.cost import volume
from trtready.profiles.sizing import Sizing
from trtready.profiles.wishes import Wish, Wishes

GIB = 3
"""What a run at a proposal's max may take beyond one at its min."""
_LEAST_SAVING = 0.02
"""A dimension is cut only if one step saves this share of the memory."""
_STAGES = ("usual", "two rows", "opt", "one row", "least")
"""How far the sizes give way, in order: lengths to their usual max, then the batch to two rows, and so on."""


class Memory:
    """An estimate of a run's bytes: the inputs, the outputs, and twice the largest tensor between them."""

    def __init__(self, model: Model) -> None:
        boundary = {*model.graph.inputs, *model.graph.outputs}
        inner = (value for node in model.graph.walk() for value in node.outputs if value not in boundary)
        self._boundary = Counter(_layout(value) for value in boundary if value.shape)
        self._inner = {_layout(value) for value in inner if value.shape}

    def at(self, point: Point) -> int:
        held = sum(count * width * volume(shape, point) for (shape, width), count in self._boundary.items())
        return held + 2 * max((width * volume(shape, point) for shape, width in self._inner), default=0)


def _layout(value: Value) -> tuple[Shape, int]:
    return value.shape or (), 2 if value.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) else 4


def within_budget(memory: Memory, sizing: Sizing, low: Point, high: Point, wishes: Wishes, given: Point) -> Point:
    """Return the sizes to which proposed dimensions must be cut. `given` holds the user's own sizes for the max."""
    budget, point = memory.at(low) + GIB * 2**30, dict(high)
    free = [symbol for symbol in high if symbol not in given and symbol not in sizing.follows]
    groups: dict[axes.Role, list[Symbol]] = {}
    for symbol in free:
        role = wishes[symbol].role
        groups.setdefault(axes.HEIGHT if role is axes.WIDTH else role, []).append(symbol)

    def cut(group: Collection[Symbol], stage: str) -> Point:
        floors = {symbol: max(_floor(wishes[symbol], stage), wishes[symbol].kept, low[symbol]) for symbol in group}
        smaller = {symbol: min(point[symbol], max(_next_below(point[symbol]), floors[symbol])) for symbol in group}
        return sizing.completed(point | smaller, given)

    taken = memory.at(point)
    for stage in _STAGES:
        while taken > budget and groups:
            trials = [cut(group, stage) for group in groups.values()]
            left, trial = min(((memory.at(trial), trial) for trial in trials), key=lambda pair: pair[0])
            if left > taken * (1 - _LEAST_SAVING):
                break
            taken, point = left, trial
    return {symbol: point[symbol] for symbol in free if point[symbol] < high[symbol]}


def _floor(wish: Wish, stage: str) -> int:
    index = _STAGES.index(stage)
    if wish.role is axes.BATCH:
        return (wish.high, 2, 2, 1, 1)[index]
    opt = wish.opt or wish.role.opt
    return (wish.usual, wish.usual, opt, opt, 1)[index]


def _next_below(size: int) -> int:
    """Return the next round number down, with four to each doubling: 1024, 896, 768, 640, 512."""
    step = 1 << max((size - 1).bit_length() - 3, 0)
    return (size - 1) // step * step
