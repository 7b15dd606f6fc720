"""Turn wished ranges into a min, an opt and a max at which the model runs."""

from trtready.graph.dims import Symbol
from trtready.profiles.conditions import Point
from trtready.profiles.request import LARGEST
from trtready.profiles.sizing import Sizing
from trtready.profiles.wishes import Wishes


def complete(sizing: Sizing, given: list[Point], wishes: Wishes) -> list[Point] | int:
    """Return the three points, or the index of one that cannot be had. Opt is settled first, and bounds the others."""
    least = {s: min(wish.low, *(point.get(s, 1) for point in given)) for s, wish in wishes.items()}
    limits = {s: (given[0].get(s, least[s]), given[2].get(s, LARGEST)) for s in wishes}
    aim = {s: min(max(wishes[s].opt, limits[s][0]), limits[s][1]) for s in wishes}
    best = sizing.nearest(aim | given[1], given[1], limits)
    for end in (2, 0):
        if best is None and given[end] and not given[1]:
            best = sizing.nearest(aim | given[end], given[end], limits)
    if best is None:
        return 1 if given[1] else 2 if given[2] else 0
    points = [best] * 3
    for end in (0, 2):
        if end == 0:
            aim = {s: min(wishes[s].low, best[s]) for s in wishes}
        else:
            aim = {s: wish.high if wish.high >= best[s] or s in given[1] else 2 * best[s] for s, wish in wishes.items()}
            aim = {s: max(size, best[s]) for s, size in aim.items()}
        aim |= given[end]
        within = {s: (limits[s][0], best[s]) if end == 0 else (best[s], LARGEST) for s in wishes}
        found = sizing.nearest(aim, given[end], within)
        if found is None:
            stuck = {s for condition in sizing.broken(aim) for s in condition.symbols}
            found = sizing.nearest(aim | {s: best[s] for s in stuck} | given[end], given[end], within)
        found = found or sizing.nearest(best | given[end], given[end], within)
        if found is None:
            return end
        for symbol in (s for s in wishes if s not in given[end] and s not in sizing.follows):
            found = _pushed(sizing, found, symbol, aim[symbol], given[end])
        points[end] = found
    return points


def _pushed(sizing: Sizing, point: Point, symbol: Symbol, aim: int, given: Point) -> Point:
    """Return the point with one size bisected towards its aim, as far as the model still runs."""
    step = sizing.multiples.get(symbol, 1) * (1 if aim > point[symbol] else -1)
    start, good, bad = point[symbol], 0, (aim - point[symbol]) // step + 1
    while bad - good > 1:
        middle = (good + bad) // 2
        trial = sizing.completed(point | {symbol: start + middle * step}, given)
        if sizing.broken(trial) or not all(0 <= size <= LARGEST for size in trial.values()):
            bad = middle
        else:
            good, point = middle, trial
    return point
