"""Axes of different inputs that share a name. Runtimes do not hold them to one size: only operators do."""

from collections.abc import Iterable

from trtready.graph import dims
from trtready.graph.dims import Dim, Expr, Symbol


class AllJoined(Exception):
    """Every name has turned out to mean one size, so a survey of the model need go no further."""


class Namesakes:
    """The symbols that stand for one declared name, and which of them the operators have joined."""

    def __init__(self) -> None:
        self.by_name: dict[str, list[Symbol]] = {}
        self.names: dict[Symbol, str] = {}
        self.batches: set[str] = set()
        """The names that stand for a batch, which are believed wherever their sizes meet."""
        self.followers: set[Symbol] = set()
        """The symbols of masks, which take the size of their namesakes once those have one size."""
        self.stops_when_joined = False
        """Whether `check_done` raises `AllJoined`."""

    def add(self, name: str, symbols: Iterable[Symbol]) -> None:
        self.by_name[name] = list(symbols)
        self.names |= dict.fromkeys(self.by_name[name], name)

    def pairs(self, a: Dim, b: Dim) -> list[tuple[Symbol, Symbol]]:
        """Return the namesakes, elder first, in which alone two sizes differ. There are none if they differ in more."""
        if not self.names:
            return []
        found = []
        for one in _broadcast_operands(a):
            for other in _broadcast_operands(b):
                found += self._pairs(one, other)
        return found

    def is_joined(self, name: str) -> bool:
        """Whether the name has been found to mean one size."""
        return _are_one(symbol for symbol in self.by_name.get(name, ()) if symbol not in self.followers)

    def notes(self) -> list[str]:
        """Return a sentence for each name that still means several sizes."""
        return [
            f"No operator holds the inputs to one size for {name!r}, so it became "
            f"{', '.join(repr(symbol.name) for symbol in symbols if symbol.value is None)}. --dim takes each name."
            for name, symbols in self.by_name.items()
            if sum(symbol.value is None for symbol in symbols) > 1
        ]

    def check_done(self) -> None:
        if self.stops_when_joined and all(map(self.is_joined, self.by_name)):
            raise AllJoined

    def _pairs(self, a: Dim, b: Dim) -> list[tuple[Symbol, Symbol]]:
        eldest: dict[str, Symbol] = {}
        found = []
        for symbol in sorted({*dims.symbols_of(a), *dims.symbols_of(b)} & self.names.keys(), key=lambda s: s.order):
            elder = eldest.setdefault(self.names[symbol], symbol)
            if elder is not symbol:
                found.append((elder, symbol))
        if not found or a == b:
            return []
        renamed = {younger: dims.lifted(elder) for elder, younger in found}
        return found if dims.substitute(a, renamed) == dims.substitute(b, renamed) else []


def is_forced(elder: Symbol, younger: Symbol, a: Dim, b: Dim) -> bool:
    """Whether two sizes that meet are equal only if the two symbols are. `m // 2 == n // 2` leaves them free."""
    gap = dims.lifted(elder) - dims.lifted(younger)
    for one in _broadcast_operands(a):
        for other in _broadcast_operands(b):
            if one != other and dims.exact_quotient(one - other, gap) is not None:
                return True
    return False


def _are_one(symbols: Iterable[Symbol]) -> bool:
    return len({dims.resolve(dims.lifted(symbol)) for symbol in symbols}) <= 1


def _broadcast_operands(dim: Dim) -> tuple[Dim, ...]:
    dim = dims.resolve(dim)
    atom = dim.atom if isinstance(dim, Expr) else None
    return atom.args if atom is not None and atom.kind == "broadcast" else (dim,)
