"""From a symbolic size to a tensor that holds it, and to a bound on it."""

import operator
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial, reduce

from trtready.graph import Value, dims, dtypes
from trtready.graph.dims import Atom, Dim, Symbol
from trtready.graph.walk import reads
from trtready.repairs.shared import floor_divide, size
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline


class Ruler:
    """Computes sizes from the model's inputs, from the values given, and from what those are computed from."""

    def __init__(self, op: Ops, values: Iterable[Value]) -> None:
        self.op = op
        self._readings: dict[Dim, Callable[[], Value]] = {}
        self._unread = deque(dict.fromkeys([*op.model.graph.inputs, *values]))
        self._seen = set(self._unread)
        for _ in range(len(self._unread)):
            self._read_next()

    def __call__(self, dim: Dim) -> Value:
        """The size as an int64 scalar."""
        dim, op = dims.resolve(dim), self.op
        if isinstance(dim, int):
            return op.constant(dim)
        if dim in self._readings:
            return self._readings[dim]()
        terms = [reduce(op.Mul, map(self._atom, atoms), op.constant(factor)) for atoms, factor in dim.terms.items()]
        return reduce(op.Add, terms)

    def shape(self, sizes: Iterable[Dim]) -> Value:
        return self.op.pack(*map(self, sizes))

    def learn(self, dim: Dim, holder: Value) -> None:
        self._readings.setdefault(dims.resolve(dim), lambda: holder)

    def read(self, facts: Value, holder: Value) -> None:
        """Take sizes from `holder`, which has the shape and the elements that are known of `facts`."""
        for axis, dim in enumerate(facts.shape or ()):
            self._readings.setdefault(dims.resolve(dim), partial(size, self.op, holder, axis))
        for index, item in enumerate(facts.items or ()):
            self._readings.setdefault(dims.resolve(item), partial(self._element, holder, index))

    def _element(self, holder: Value, index: int) -> Value:
        op = self.op
        return op.cast(op.Gather(op.Reshape(holder, [-1]), index) if holder.rank else holder, dtypes.INT64)

    def _read_next(self) -> None:
        value = self._unread.popleft()
        self.read(value, value)
        for earlier in reads(value.node) if value.node else ():
            if earlier not in self._seen:
                self._seen.add(earlier)
                self._unread.append(earlier)

    def _atom(self, atom: Atom) -> Value:
        op, alone = self.op, dims.lifted(atom)
        while isinstance(atom, Symbol) and alone not in self._readings:
            if not self._unread:
                raise Decline("one of its sizes cannot be computed before it runs")
            self._read_next()
        if alone in self._readings:
            return self._readings[alone]()
        combine: dict[str, Callable[[Value, Value], Value]] = {
            "//": lambda a, b: op.Div(a, b) if dims.at_least(atom.args[0], 0) else floor_divide(op, a, b),
            "min": op.Min,
            "max": op.Max,
            "broadcast": lambda a, b: op.Where(op.Equal(a, 1), b, a),
            "or": lambda a, b: op.Where(op.Equal(a, 0), b, a),
        }
        return reduce(combine[atom.kind], map(self, atom.args))


def within_profiles(op: Ops, dim: Dim) -> Dim:
    """Return a stand-in for a size, whose bounds hold for the ranges that the user gave. It serves for proofs only."""
    dim = dims.resolve(dim)
    ranges = {symbol: op.settings.ranges[symbol] for symbol in dims.symbols_of(dim) if symbol in op.settings.ranges}
    try:
        return dims.substitute(dim, {symbol: op.solver.fresh("shape", *ends) for symbol, ends in ranges.items()})
    except ZeroDivisionError:
        return dim


def upper_bound(dim: Dim, is_loose: Callable[[Symbol], bool], known: dict[Dim, Dim]) -> Dim | None:
    """A size that `dim` never exceeds and that has no loose symbol, if there is one. `known` holds some already."""

    def of(dim: Dim) -> Dim | None:
        dim = dims.resolve(dim)
        if isinstance(dim, int) or not any(map(is_loose, dim.symbols)):
            return dim
        if dim in known:
            return known[dim]
        total: Dim = 0
        for atoms, factor in dim.terms.items():
            parts = list(map(dims.lifted, atoms))
            if any(is_loose(symbol) for atom in atoms for symbol in atom.symbols):
                if factor < 0 or (len(atoms) > 1 and not all(dims.at_least(part, 0) for part in parts)):
                    high = dims.bounds(dims.product(parts) * factor)[1]
                    if high == dims.INFINITY:
                        return None
                    total = total + int(high)
                    continue
                highs = list(map(of_atom, atoms))
                if None in highs:
                    return None
                total = total + dims.product(high or 0 for high in highs) * factor
            else:
                total = total + dims.product(parts) * factor
        return total

    def of_atom(atom: Atom) -> Dim | None:
        if not any(map(is_loose, atom.symbols)) or dims.lifted(atom) in known:
            return of(dims.lifted(atom))
        if isinstance(atom, Symbol):
            if atom.ceiling is not None:
                return of(atom.ceiling)
            return None if atom.high == dims.INFINITY else int(atom.high)
        highs = [high for high in map(of, atom.args) if high is not None]
        if atom.kind == "min":
            return reduce(dims.minimum, highs) if highs else None
        if atom.kind == "//":
            top, divisor = of(atom.args[0]), atom.args[1]
            return top // divisor if top is not None and isinstance(divisor, int) else top
        return reduce(dims.maximum, highs) if len(highs) == len(atom.args) else None

    return of(dim)


def unbounded_symbols(values: Iterable[Value], known: dict[Dim, Dim]) -> set[Symbol]:
    """Return the sizes from data that, each on its own, can make one of these tensors arbitrarily large."""
    sizes = {dims.resolve(dim) for value in values for dim in value.shape or ()}
    return {
        symbol
        for dim in filter(dims.from_data, sizes)
        for symbol in dims.symbols_of(dim)
        if symbol.origin == "data" and upper_bound(dim, partial(operator.is_, symbol), known) is None
    }
