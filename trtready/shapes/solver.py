"""What the operators demand of sizes. A demand in the main graph holds in every run, so it is learned."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from trtready.graph import Node, Value, dims
from trtready.graph.dims import INFINITY, Bound, Dim, Expr, Origin, Space, Symbol
from trtready.shapes.namesakes import Namesakes, is_forced


class ShapeError(Exception):
    """The node cannot run at any size."""


class Demand(NamedTuple):
    """`expression == 0` if `equal`, else `expression >= 0`."""

    expression: Expr
    equal: bool


class Solver:
    """`depth` is the nesting of the graph in hand: in a subgraph only its own symbols can be learned about.

    `may_be_empty` holds the input dimensions that the user runs at size 0.
    `ties` are sizes that broadcast against each other, and so are most likely meant to be equal.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        self.depth = 0
        self.node: Node | None = None
        self.demands: dict[Demand, tuple[str, str]] = {}
        self.inner_demands: dict[Node, dict[Demand, None]] = {}
        """Those of the nodes in subgraphs. They are not learned, but profiles heed them."""
        self.ties: dict[tuple[Dim, Dim], None] = {}
        self.may_be_empty: set[Symbol] = set()
        self.namesakes = Namesakes()
        self._learns = True

    @contextmanager
    def without_learning(self) -> Iterator[None]:
        """Infer nodes that may never run: nothing that they demand becomes a fact, a tie or a limit on profiles."""
        saved = self._learns, self.depth, self.node, self.ties
        self._learns, self.depth, self.ties = False, self.depth + 1, {}
        try:
            yield
        finally:
            self._learns, self.depth, self.node, self.ties = saved

    def fresh(self, origin: Origin, low: Bound = 0, high: "Dim | float" = INFINITY) -> Dim:
        if low == high:
            return int(low)
        dim = self.space.symbol(origin, low=low, high=INFINITY if isinstance(high, Expr) else high, depth=self.depth)
        if isinstance(high, Expr):
            dims.symbols_of(dim)[0].ceiling = high
        return dim

    def refresh(self, value: Value) -> bool:
        """Bring a value's facts up to what has been learned, and say whether they changed."""
        value.stamp = self.space.version
        if value.tensor is not None:
            return False
        before = value.shape, value.items
        if value.shape:
            value.shape = tuple(map(dims.resolve, value.shape))
        if value.items:
            value.items = tuple(map(dims.resolve, value.items))
        return before != (value.shape, value.items)

    def is_local(self, dim: Dim) -> bool:
        """Whether the size means something only inside a subgraph of the graph in hand."""
        return isinstance(dim, Expr) and any(symbol.depth > self.depth for symbol in dim.symbols)

    def equal(self, a: Dim, b: Dim) -> Dim:
        """Demand `a == b`, and return the size."""
        if a == b:
            return a
        self.join_namesakes(a, b)
        a, b = dims.resolve(a), dims.resolve(b)
        gap = a - b
        if gap != 0 and dims.differ(a, b):
            raise ShapeError(f"needs the sizes {a} and {b} to be equal")
        if isinstance(gap, Expr):
            self.note(gap, equal=True)
            self.learn_equal(a, b)
        return min(dims.resolve(a), dims.resolve(b), key=lambda dim: dim.weight if isinstance(dim, Expr) else 0)

    def learn_equal(self, a: Dim, b: Dim) -> None:
        """Solve for the youngest symbol that stands alone in the equation, if there is one."""
        gap = dims.resolve(a - b)
        if isinstance(gap, int) or not self._learns:
            return
        solutions = []
        for symbol in reversed(dims.symbols_of(gap)):
            split = dims.linear_in(gap, symbol) if symbol.depth >= self.depth else None
            value = dims.exact_quotient(-split[1], split[0]) if split else None
            if value is None or (symbol.origin == "input" and not _only_inputs(value)):
                continue
            solutions.append((symbol.origin == "input", dims.bounds(value)[0] < min(symbol.low, 0), symbol, value))
        if solutions:
            *_, symbol, value = min(solutions, key=lambda solution: solution[:2])
            self._assign(symbol, value)
        for one, other in ((a, b), (b, a)):  # x == min(x, 512) bounds x.
            atom = one.atom if isinstance(one, Expr) and not solutions else None
            if atom is not None and atom.kind == "min":
                for arg in atom.args:
                    self._bound(arg - other)

    def at_least(self, a: Dim, b: Dim) -> None:
        """Demand `a >= b`."""
        self.expect_at_least(a, b)
        self._bound(dims.resolve(a - b))

    def expect_at_least(self, a: Dim, b: Dim) -> None:
        """Hold profiles to `a >= b` without relying on it, because runtimes let some violations pass."""
        gap = dims.resolve(a - b)
        if isinstance(gap, int):
            if gap < 0:
                raise ShapeError(f"needs a size of at least {b}, and has {a}")
        elif dims.bounds(gap)[0] < 0:
            self.note(gap, equal=False)

    def note(self, expression: Dim, equal: bool) -> None:
        if not isinstance(expression, Expr) or self.node is None:
            return
        if not self.depth:
            self.demands.setdefault(Demand(expression, equal), self.node.origin)
        elif self._learns:
            self.inner_demands.setdefault(self.node, {})[Demand(expression, equal)] = None

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        if self.join_namesakes(a, b):
            return self.broadcast(dims.resolve(a), dims.resolve(b))
        if dims.differ(a, 1) and dims.differ(b, 1):
            if dims.differ(a, b):
                raise ShapeError(f"cannot broadcast a size of {a} against one of {b}")
            return self.equal(a, b)
        if _is_capped(a, b) or _is_capped(b, a):
            return self.equal(a, b)
        result = dims.broadcast(a, b)
        if all(isinstance(dim, int) or dim.weight < 8 for dim in (a, b)):
            self.note((a - b) * (a - 1) * (b - 1), equal=True)
            self.ties[a, b] = None
        return result

    def never_zero(self, dim: Dim) -> bool:
        """Whether the size is above 0, given that inputs are empty only along the axes where the user said so."""
        if dims.bounds(dim)[0] > 0:
            return True
        found = dims.symbols_of(dim)
        filled = [dims.lifted(s) for s in found if s.origin != "data" and s not in self.may_be_empty]
        # An empty cache plus new tokens is not empty.
        return bool(found) and (len(filled) == len(found) or any(dims.at_least(dim, size) for size in filled))

    def join_namesakes(self, a: Dim, b: Dim) -> bool:
        """Believe a name that two inputs share, now that their sizes meet. Return whether that taught anything.

        In a subgraph, which may not run, only a batch is believed. Other namesakes are tied, for the profiles' sake.
        """
        version = self.space.version
        for elder, younger in self.namesakes.pairs(a, b) if self._learns else ():
            is_batch = self.namesakes.names[elder] in self.namesakes.batches
            both_free = elder.value is None and younger.value is None
            if both_free and (is_batch or (not self.depth and is_forced(elder, younger, a, b))):
                younger.value = dims.lifted(elder)
                elder.low, elder.high = max(elder.low, younger.low), min(elder.high, younger.high)
                if younger in self.may_be_empty:
                    self.may_be_empty.add(elder)
                self.space.learned()
                self.namesakes.check_done()
            else:
                self.ties[dims.lifted(elder), dims.lifted(younger)] = None
        return version != self.space.version

    def _assign(self, symbol: Symbol, value: Dim) -> None:
        symbol.value = value
        if (heir := dims.as_symbol(value)) and heir.depth >= self.depth:
            heir.low, heir.high = max(heir.low, symbol.low), min(heir.high, symbol.high)
            if symbol in self.may_be_empty:
                self.may_be_empty.add(heir)
        self.space.learned()
        for part in dims.symbols_of(value):
            _drop_circular_ceilings(part, ())

    def _bound(self, gap: Dim) -> None:
        """Learn from `gap >= 0`."""
        if isinstance(gap, int) or len(gap.symbols) != 1 or not self._learns:
            return
        (symbol,) = gap.symbols
        split = dims.linear_in(gap, symbol)
        if split is None or symbol.depth < self.depth or not isinstance(split[1], int):
            return
        factor, rest = split[0], split[1]
        low = max(symbol.low, -(rest // factor)) if factor > 0 else symbol.low
        high = min(symbol.high, rest // -factor) if factor < 0 else symbol.high
        if low <= high and (low, high) != (symbol.low, symbol.high):
            symbol.low, symbol.high = low, high
            symbol.value = int(low) if low == high else None
            self.space.learned()


def origin_of(values: Iterable[Value]) -> Origin:
    """Where a size comes from that is computed from the contents of these values."""
    return "data" if any(value.from_data for value in values) else "shape"


def _only_inputs(dim: Dim) -> bool:
    return all(symbol.origin == "input" for symbol in dims.symbols_of(dim))


def _is_capped(capped: Dim, plain: Dim) -> bool:
    """`min(n, 512)` is 1 exactly when `n` is, so the two broadcast only where they are equal."""
    atom = capped.atom if isinstance(capped, Expr) else None
    if atom is None or atom.kind != "min" or plain not in atom.args:
        return False
    return all(arg == plain or dims.bounds(arg)[0] > 1 for arg in atom.args)


def _drop_circular_ceilings(symbol: Symbol, below: tuple[Symbol, ...]) -> None:
    """Forget a ceiling that has come to depend on the size that it bounds, as when that size turns out to reach it."""
    above = () if symbol.ceiling is None else dims.symbols_of(dims.resolve(symbol.ceiling))
    if any(other is symbol or other in below for other in above):
        symbol.ceiling = None
        return
    for other in above:
        _drop_circular_ceilings(other, (*below, symbol))
