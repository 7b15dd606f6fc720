"""Say why the model cannot run at the sizes that were asked for, and which would do."""

from collections.abc import Mapping, Sequence

from trtready.graph import dims
from trtready.graph.dims import Symbol
from trtready.profiles.conditions import Point
from trtready.profiles.request import ENDS
from trtready.profiles.sizing import Sizing
from trtready.profiles.ties import TIE
from trtready.profiles.wishes import Wishes
from trtready.report.findings import Blocker


def refusal(sizing: Sizing, given: Point, wishes: Wishes, multiples: Mapping[Symbol, int], end: int) -> Blocker:
    point = sizing.completed({symbol: wish.opt for symbol, wish in wishes.items()} | given, given)
    broken = sizing.broken(point)
    if not broken:
        reason = "The sizes that were given do not rise from min to max once the related ones are filled in."
        return Blocker("", "", reason, "Give a range for each related dimension with --dim.")
    condition = next((c for c in broken if all(symbol in given for symbol in c.symbols)), broken[0])
    involved = {s for c in broken for s in c.symbols}
    steps = {s: step for s, step in multiples.items() if s in involved and point[s] % step}
    kept = set(given) - involved
    works = sizing.in_multiples(steps).nearest(point, kept, {}) or sizing.nearest(point, kept, {})

    if works is None:
        hint = "No nearby sizes work. Give an example with --inputs, or the sizes with --dim."
    else:
        shown = [s for s in works if s in condition.symbols or (s in given and works[s] != given[s])]
        advice = [_as_multiple(symbol, point[symbol], step) for symbol, step in steps.items()]
        hint = " ".join([*advice, f"The nearest sizes that work are {_listed(works, shown)}."])
    sizes = f"the profile's {ENDS[end]} sizes ({_listed(point, condition.symbols)})"
    if condition.origin[1] == TIE:
        return Blocker("", "", f"--dim {condition.origin[0]} does not hold at {sizes}.", hint)
    name = next(
        (name for name, shape in sizing.inputs.items() if condition.symbols[0] in map(dims.as_symbol, shape)), None
    )
    return Blocker(*condition.origin, f"The node cannot run at {sizes}.", hint, name)


def _as_multiple(symbol: Symbol, size: int, step: int) -> str:
    below = size // step * step
    return f"Make {symbol.name} a multiple of {step}, such as {f'{below} or ' if below else ''}{below + step}."


def _listed(sizes: Point, symbols: Sequence[Symbol]) -> str:
    return ", ".join(f"{symbol.name}={sizes[symbol]}" for symbol in symbols)
