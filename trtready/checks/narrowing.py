"""What the trial runs share: which sizes of a profile may move, and the search for the last size that works."""

from collections.abc import Callable

from trtready.checks.setup import CheckSetup
from trtready.graph import dims
from trtready.graph.dims import Symbol
from trtready.profiles.request import read_request
from trtready.profiles.sizing import Point, Sizing


def last_that_works(good: int, bad: int, works: Callable[[int], bool]) -> int:
    """Bisect from a size that works toward one that does not, in either direction.

    Each step tries the roundest size in between, so that a model which needs a multiple of 32 is not given up early.
    """
    while abs(good - bad) > 1:
        low, high = min(good, bad), max(good, bad) - 1
        shift = (low ^ high).bit_length() - 1
        middle = high >> shift << shift
        good, bad = (middle, bad) if works(middle) else (good, middle)
    return good


def proposed_at(setup: CheckSetup, end: int) -> list[Symbol]:
    """Return the dimensions whose min, opt or max (0, 1 or 2) the user left to us."""
    prepared = setup.prepared
    plan, declared = prepared.plan, prepared.declared
    request = read_request(setup.options, list(prepared.model.input_dims))
    shapes = {name: shape for name, shape in request.shapes[end].items() if name not in declared.values}
    given = set(plan.sizing.point_of(shapes))
    given |= {symbol for ranges in request.profiles for name in ranges for symbol in declared.named.get(name, ())}
    given |= {leader for symbol in given if (leader := _leader(plan.sizing, symbol))}
    return [symbol for symbol in plan.sizing.symbols if symbol.name in plan.proposed and symbol not in given]


def moved(sizing: Sizing, point: Point, sizes: Point) -> Point | None:
    """Return the point with these sizes and those that follow from them, or None if an operator refuses that."""
    wish = point | sizes
    return sizing.nearest(wish, [symbol for symbol in wish if symbol not in sizing.follows], {})


def _leader(sizing: Sizing, symbol: Symbol) -> Symbol | None:
    return dims.as_symbol(sizing.follows.get(symbol))
