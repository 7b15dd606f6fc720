"""Dimensions as integer polynomials over symbols, in a canonical form.

Expressions are interned, so `==` is identity and proves equality. Inequality proves nothing: ask `differ`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Literal, TypeAlias

Bound: TypeAlias = int | float
Monomial: TypeAlias = "tuple[Atom, ...]"
Origin = Literal["input", "shape", "data"]

INFINITY = math.inf
_PROOF_DEPTH = 3


class Space:
    """The symbols of one model. `version` rises whenever something is learned about one of them."""

    def __init__(self) -> None:
        self.version = 0
        self.count = 0
        self.atoms: dict[tuple[str, tuple[Dim, ...]], Atom] = {}
        self.expressions: dict[frozenset[tuple[Monomial, int]], Expr] = {}
        self.memo: dict[tuple[object, ...], Dim] = {}

    def symbol(self, origin: Origin, name: str = "", low: Bound = 0, high: Bound = INFINITY, depth: int = 0) -> Expr:
        return lifted(Symbol(self, origin, name, low, high, depth))

    def learned(self) -> None:
        self.version += 1
        self.memo.clear()


class Atom:
    """What a polynomial cannot say: `//`, `min`, `max`, `broadcast`, or `or` (the first argument unless it is 0)."""

    __slots__ = ("args", "kind", "order", "space", "symbols", "weight")

    def __init__(self, space: Space, kind: str, args: tuple[Dim, ...]) -> None:
        space.count += 1
        self.space, self.kind, self.args, self.order = space, kind, args, space.count
        self.symbols: frozenset[Symbol] = frozenset().union(*(a.symbols for a in args if isinstance(a, Expr)))
        self.weight: int = 1 + sum(arg.weight for arg in args if isinstance(arg, Expr))


class Symbol(Atom):
    """An input's dimension, or an opaque size computed from shapes or from data.

    `value` is what it was found to equal. `depth` is how deep in subgraphs it has a meaning.
    `ceiling` is an expression that it never exceeds.
    """

    __slots__ = ("ceiling", "depth", "high", "low", "name", "origin", "value")

    def __init__(self, space: Space, origin: Origin, name: str, low: Bound, high: Bound, depth: int) -> None:
        super().__init__(space, "symbol", ())
        self.symbols = frozenset([self])
        self.origin, self.name, self.low, self.high, self.depth = origin, name, low, high, depth
        self.value: Dim | None = None
        self.ceiling: Dim | None = None


class Expr:
    """A sum of products of atoms. It is never a plain number: those stay `int`."""

    __slots__ = ("_bounds", "_stamp", "order", "space", "symbols", "terms", "weight")

    def __init__(self, space: Space, terms: dict[Monomial, int]) -> None:
        space.count += 1
        self.space, self.terms, self.order = space, terms, space.count
        atoms = [atom for monomial in terms for atom in monomial]
        self.symbols: frozenset[Symbol] = frozenset().union(*(atom.symbols for atom in atoms))
        self.weight: int = sum(atom.weight for atom in atoms)
        self._stamp = -1
        self._bounds: tuple[Bound, Bound] = (0, 0)

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _cached(_add, self, other)

    def __mul__(self, other: Dim) -> Dim:
        return self if other == 1 else _cached(_multiply, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _cached(_floor_divide, self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _cached(_floor_divide, other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * (other // self)

    def __repr__(self) -> str:
        return spell(self, lambda symbol: symbol.name or f"n{symbol.order}")

    @property
    def atom(self) -> Atom | None:
        """The atom that this is, if it is nothing more."""
        if len(self.terms) == 1:
            ((monomial, factor),) = self.terms.items()
            if factor == 1 and len(monomial) == 1:
                return monomial[0]
        return None


Dim: TypeAlias = int | Expr


def as_symbol(dim: Dim | None) -> Symbol | None:
    atom = dim.atom if isinstance(dim, Expr) else None
    return atom if isinstance(atom, Symbol) else None


def symbols_of(dim: Dim) -> list[Symbol]:
    """Oldest first."""
    return [] if isinstance(dim, int) else sorted(dim.symbols, key=_order)


def from_data(dim: Dim) -> bool:
    """Whether the size depends on the contents of an input, and not only on input shapes."""
    return isinstance(dim, Expr) and any(symbol.origin == "data" for symbol in dim.symbols)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def ceil_divide(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def minimum(a: Dim, b: Dim) -> Dim:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else _cached(_minimum, a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else _cached(_maximum, a, b)


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two sizes broadcast to, given that they do."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    return a if isinstance(a, int) else b if isinstance(b, int) else _cached(_broadcast, a, b)


def unless_zero(a: Dim, b: Dim) -> Dim:
    """`a`, or `b` where `a` is 0."""
    if a == b or b == 0 or differ(a, 0):
        return a
    if isinstance(a, int):
        return b
    return a if exact_quotient(b, a) is not None else _apply("or", a, b)


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b` where `b` divides `a` as a polynomial."""
    if b == 0:
        return None
    if isinstance(a, int):
        return 0 if a == 0 else a // b if isinstance(b, int) and a % b == 0 else None
    head, factor = max(_terms(b).items(), key=_degree)
    quotient: Dim = 0
    space = a.space
    while a != 0:
        monomial, count = max(_terms(a).items(), key=_degree)
        rest = list(monomial)
        if count % factor:
            return None
        for atom in head:
            if atom not in rest:
                return None
            rest.remove(atom)
        step = _make(space, {tuple(rest): count // factor})
        quotient, a = quotient + step, a - step * b
    return quotient


def bounds(dim: Dim) -> tuple[Bound, Bound]:
    if isinstance(dim, int):
        return dim, dim
    if dim._stamp != dim.space.version:
        low: Bound = 0
        high: Bound = 0
        for monomial, factor in dim.terms.items():
            interval: tuple[Bound, Bound] = (factor, factor)
            for atom in monomial:
                corners = [x * y if x and y else 0 for x in interval for y in _atom_bounds(atom)]
                interval = min(corners), max(corners)
            low, high = low + interval[0], high + interval[1]
        dim._bounds, dim._stamp = (low, high), dim.space.version
    return dim._bounds


def at_least(a: Dim, b: Dim) -> bool:
    """Whether `a >= b` is proven."""
    return _not_negative(a - b, _PROOF_DEPTH)


def differ(a: Dim, b: Dim) -> bool:
    """Whether `a != b` is proven."""
    gap = a - b
    if isinstance(gap, int):
        return gap != 0
    if gap.terms.get((), 0) % math.gcd(*(factor for monomial, factor in gap.terms.items() if monomial)):
        return True
    return at_least(gap, 1) or at_least(-1, gap)


def resolve(dim: Dim) -> Dim:
    """Rewrite with everything that has been learned."""
    return dim if isinstance(dim, int) else _cached(_resolve, dim, 0)


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """Put values for symbols. Raises ZeroDivisionError where the expression does."""
    if isinstance(dim, int):
        return dim
    return _rebuild(dim, lambda s: values[s] if s in values else lifted(s), lambda arg: substitute(arg, values))


def linear_in(dim: Expr, symbol: Symbol) -> tuple[int, Dim] | None:
    """Split into `factor * symbol + rest`, where the rest is free of the symbol."""
    factor = dim.terms.get((symbol,))
    if factor is None:
        return None
    rest = dim - lifted(symbol) * factor
    return None if isinstance(rest, Expr) and symbol in rest.symbols else (factor, rest)


def spell(dim: Dim, name: Callable[[Symbol], str]) -> str:
    """The same text for the same expression, whatever order it was made in."""

    def tight(arg: Dim) -> str:
        plain = isinstance(arg, int) or (arg.atom is not None and arg.atom.kind not in ("//", "or"))
        return spell(arg, name) if plain else f"({spell(arg, name)})"

    def word(atom: Atom, alone: bool) -> str:
        if isinstance(atom, Symbol):
            return name(atom)
        if atom.kind not in ("//", "or"):
            return f"{atom.kind}({', '.join(sorted(spell(arg, name) for arg in atom.args))})"
        text = f" {atom.kind} ".join(map(tight, atom.args))
        return text if alone and atom.kind == "//" else f"({text})"

    parts = []
    for monomial, factor in _terms(dim).items():
        words = sorted(word(atom, factor == 1 and len(monomial) == 1) for atom in monomial)
        if abs(factor) != 1 or not words:
            words.insert(0, str(abs(factor)))
        parts.append((factor < 0, not monomial, "*".join(words)))
    text = "".join(f" {'-' if negative else '+'} {term}" for negative, _, term in sorted(parts))
    return text[3:] if text.startswith(" +") else "-" + text[3:] if text else "0"


def _order(item: Atom) -> int:
    return item.order


def _degree(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
    return len(term[0]), [atom.order for atom in reversed(term[0])]


def _terms(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): dim} if dim else {}


def _space(a: Dim, b: Dim) -> Space:
    either = a if isinstance(a, Expr) else b
    assert isinstance(either, Expr)
    return either.space


def _cached(function: Callable[[Dim, Dim], Dim], a: Dim, b: Dim) -> Dim:
    memo = _space(a, b).memo
    result = memo.get((function, a, b))
    if result is None:
        result = memo[function, a, b] = function(a, b)
    return result


def _make(space: Space, terms: dict[Monomial, int]) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if not any(terms):
        return terms.get((), 0)
    key = frozenset(terms.items())
    if key not in space.expressions:
        space.expressions[key] = Expr(space, terms)
    return space.expressions[key]


def lifted(atom: Atom) -> Expr:
    """The atom alone, as an expression."""
    result = _make(atom.space, {(atom,): 1})
    assert isinstance(result, Expr)
    return result


def _apply(kind: str, *args: Dim) -> Dim:
    space = next(arg.space for arg in args if isinstance(arg, Expr))
    if (kind, args) not in space.atoms:
        space.atoms[kind, args] = Atom(space, kind, args)
    atom = space.atoms[kind, args]
    low, high = _atom_bounds(atom)
    return int(low) if low == high else lifted(atom)


def _add(a: Dim, b: Dim) -> Dim:
    terms = dict(_terms(a))
    for monomial, factor in _terms(b).items():
        terms[monomial] = terms.get(monomial, 0) + factor
    return _make(_space(a, b), terms)


def _multiply(a: Dim, b: Dim) -> Dim:
    terms: dict[Monomial, int] = {}
    for left, x in _terms(a).items():
        for right, y in _terms(b).items():
            monomial = tuple(sorted(left + right, key=_order))
            terms[monomial] = terms.get(monomial, 0) + x * y
    return _make(_space(a, b), terms)


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, Expr):
        return _apply("//", a, b)
    if b <= 0:
        return -a // -b if b else 0 // b
    space = _space(a, b)
    whole = _make(space, {m: f // b for m, f in _terms(a).items() if f % b == 0 or not m})
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    common = math.gcd(b, *(factor for monomial, factor in rest.terms.items() if monomial))
    if common > 1:
        return whole + _make(space, {m: f // common for m, f in rest.terms.items()}) // (b // common)
    for monomial, factor in rest.terms.items():  # (x // c + y) // b is (x + c*y) // (b*c).
        if factor == 1 and len(monomial) == 1 and monomial[0].kind == "//":
            inner, divisor = monomial[0].args
            if isinstance(divisor, int):
                return whole + (inner + (rest - lifted(monomial[0])) * divisor) // (divisor * b)
    return whole + _apply("//", rest, b)


def _operands(kind: str, a: Dim, b: Dim) -> list[Dim]:
    """The operands of a commutative, associative and idempotent function, flattened and in order."""
    found: set[Dim] = set()
    for dim in (a, b):
        atom = dim.atom if isinstance(dim, Expr) else None
        found.update(atom.args if atom and atom.kind == kind else [dim])
    return sorted(found, key=lambda dim: (0, dim) if isinstance(dim, int) else (1, dim.order))


def _extreme(kind: str, a: Dim, b: Dim, beats: Callable[[Dim, Dim], bool]) -> Dim:
    if beats(a, b):
        return a
    if beats(b, a):
        return b
    kept: list[Dim] = []
    for dim in _operands(kind, a, b):
        if not any(beats(other, dim) for other in kept):
            kept = [*(other for other in kept if not beats(dim, other)), dim]
    return kept[0] if len(kept) == 1 else _apply(kind, *kept)


def _minimum(a: Dim, b: Dim) -> Dim:
    return _extreme("min", a, b, lambda x, y: at_least(y, x))


def _maximum(a: Dim, b: Dim) -> Dim:
    return _extreme("max", a, b, at_least)


def _broadcast(a: Dim, b: Dim) -> Dim:
    if a == maximum(b, 0):  # Both are sizes, so neither is negative.
        return b
    if b == maximum(a, 0):
        return a
    operands = _operands("broadcast", a, b)
    for dim in operands:
        if differ(dim, 1):
            return dim
    return _apply("broadcast", *operands)


_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "//": lambda a, b: a // b,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
    "or": unless_zero,
}


_ON_NUMBERS: dict[str, Callable[[int, int], int]] = {
    "//": operator.floordiv,
    "min": min,
    "max": max,
    "broadcast": lambda a, b: b if a == 1 else a,
    "or": lambda a, b: a or b,
}


def evaluate(dim: Dim, sizes: Mapping[Symbol, int]) -> int | None:
    """Return a dimension's value at the given sizes of its symbols, or None if they do not settle it."""
    try:
        return size_at(dim, sizes)
    except (KeyError, ZeroDivisionError):
        return None


def size_at(dim: Dim, sizes: Mapping[Symbol, int]) -> int:
    """Return the value of a dimension that the given sizes are known to settle."""
    if isinstance(dim, int):
        return dim
    total = 0
    for monomial, factor in dim.terms.items():
        for atom in monomial:
            factor *= _atom_at(atom, sizes)
        total += factor
    return total


def _atom_at(atom: Atom, sizes: Mapping[Symbol, int]) -> int:
    if not isinstance(atom, Symbol):
        return reduce(_ON_NUMBERS[atom.kind], [size_at(arg, sizes) for arg in atom.args])
    return sizes[atom] if atom in sizes or atom.value is None else size_at(atom.value, sizes)


def _rebuild(dim: Expr, leaf: Callable[[Symbol], Dim], inner: Callable[[Dim], Dim]) -> Dim:
    total: Dim = 0
    for monomial, factor in dim.terms.items():
        term: Dim = factor
        for atom in monomial:
            if isinstance(atom, Symbol):
                value = leaf(atom)
            else:
                value = inner(atom.args[0])
                for arg in atom.args[1:]:
                    value = _FUNCTIONS[atom.kind](value, inner(arg))
            term = term * value
        total = total + term
    return total


def _resolve(dim: Dim, _: Dim) -> Dim:
    assert isinstance(dim, Expr)
    try:
        return _rebuild(dim, lambda s: lifted(s) if s.value is None else resolve(s.value), resolve)
    except ZeroDivisionError:
        return dim


def _atom_bounds(atom: Atom) -> tuple[Bound, Bound]:
    if isinstance(atom, Symbol):
        return atom.low, atom.high if atom.ceiling is None else min(atom.high, bounds(atom.ceiling)[1])
    lows, highs = zip(*map(bounds, atom.args), strict=True)
    if atom.kind == "min":
        return min(lows), min(highs)
    if atom.kind == "max":
        return max(lows), max(highs)
    if atom.kind != "//":
        return min(lows), max(highs)
    divisor = atom.args[1]
    if isinstance(divisor, int):
        low, high = (x if math.isinf(x) else x // divisor for x in (lows[0], highs[0]))
        return low, high
    return (0, highs[0]) if min(lows) >= 0 else (-INFINITY, INFINITY)


def _not_negative(dim: Dim, depth: int) -> bool:
    """Try intervals, then put for one atom something that bounds it on the unfavourable side."""
    low, high = bounds(dim)
    if low >= 0 or high < 0 or not depth or isinstance(dim, int):
        return low >= 0
    for monomial, factor in dim.terms.items():
        if len(monomial) != 1:
            continue
        (atom,) = monomial
        if isinstance(atom, Symbol) and (atom.ceiling is None or factor > 0):
            continue
        rest = dim - lifted(atom) * factor
        if isinstance(atom, Symbol):
            assert atom.ceiling is not None
            proven = _not_negative(rest + atom.ceiling * factor, depth - 1)
        elif atom.kind == "//":
            top, divisor = atom.args
            slack = 0 if factor < 0 else divisor - 1
            proven = isinstance(divisor, int) and _not_negative(rest * divisor + (top - slack) * factor, depth - 1)
        else:
            cases = (_not_negative(rest + arg * factor, depth - 1) for arg in atom.args)
            proven = any(cases) if atom.kind == ("min" if factor < 0 else "max") else all(cases)
        if proven:
            return True
    return False
