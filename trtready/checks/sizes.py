"""The battery's sizes: points inside a profile that its ends leave out."""

from collections.abc import Iterator

from trtready.graph import Model, Node, dims, dtypes
from trtready.graph.dims import Symbol
from trtready.graph.walk import reach
from trtready.profiles.plan import ProfilePlan
from trtready.profiles.sizing import Point

_RATIOS = (3 / 2, 3 / 4)
"""At such ratios, a resized pixel's centre falls exactly between two of the source."""
_MOST_OWN_SIZES = 2


def unequal(plan: ProfilePlan, low: Point, high: Point, odd: bool = False) -> Point | None:
    """Return sizes just above `low` that all differ. The odd ones also come in the opposite order, but for a batch."""
    free = [symbol for symbol in low if symbol not in plan.sizing.follows and low[symbol] < high[symbol]]
    if odd:
        batches = {dims.as_symbol(shape[0]) for shape in plan.sizing.inputs.values() if len(shape) > 1}
        free = [s for s in free if s in batches] + [s for s in reversed(free) if s not in batches]
    chosen: Point = {}
    for index, symbol in enumerate(free):
        start = low[symbol] + 1 + 2 * index + (low[symbol] // 8 if low[symbol] >= 32 else 0)
        start = start | 1 if odd else start
        above = range(start, high[symbol] + 1, 2)
        below = range(min(start, high[symbol]), low[symbol], -1)
        unused = (size for sizes in (above, below) for size in sizes if size not in chosen.values())
        chosen[symbol] = next(unused, high[symbol])
    return _within(plan, low | chosen, low, high)


def in_ratio(model: Model, plan: ProfilePlan, low: Point, high: Point) -> Iterator[Point]:
    """Yield sizes in simple ratios to those that the graph resizes to, such as 48 for 32."""
    targets: dict[int, set[Symbol]] = {}
    for node in model.graph.walk():
        if node.op == "Resize" and node[0].shape:
            symbols = {symbol for dim in node[0].dims[1:] if (symbol := dims.as_symbol(dim)) and symbol in low}
            for size in _own_sizes(node) if symbols else ():
                targets.setdefault(size, set()).update(symbols)
    for size in sorted(targets)[:_MOST_OWN_SIZES]:
        for ratio in _RATIOS:
            wish = {symbol: round(size * ratio) for symbol in targets[size]}
            wish = {symbol: wanted for symbol, wanted in wish.items() if low[symbol] < wanted < high[symbol]}
            if wish and (point := _within(plan, plan.least_telling(low, high) | wish, low, high)):
                yield point


def _own_sizes(resize: Node) -> set[int]:
    """Return the fixed sizes that a Resize gives its dynamic axes, and the constants behind its computed scales."""
    pairs = zip(resize[0].dims, resize.output.shape or (), strict=False)
    sizes = {after for before, after in pairs if isinstance(after, int) and not isinstance(before, int)}
    makers = (value.node for value in resize.inputs[2:] if value)
    for node in reach(makers, lambda node: (value.node for value in node), lambda node: node.op != "Shape"):
        if node.op in ("Div", "Mul"):
            small = (value.const for value in node if value.tensor and value.tensor.size <= 4)
            sizes |= {int(n) for array in small if array is not None for n in array.flat if _is_size(float(n))}
    return sizes


def _is_size(number: float) -> bool:
    return 4 <= number < dtypes.EXACT_IN_FLOAT and number.is_integer()


def _within(plan: ProfilePlan, wish: Point, low: Point, high: Point) -> Point | None:
    return plan.sizing.nearest(wish, (), {symbol: (low[symbol], high[symbol]) for symbol in low})
