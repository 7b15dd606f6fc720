"""What the operators demand of the inputs' sizes, in the main graph and inside its branches and loops."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from trtready.graph import Graph, Node, Value, dims
from trtready.graph.dims import Dim, Symbol, evaluate
from trtready.shapes.solver import Demand, Solver

Point = dict[Symbol, int]
"""A size for each dimension of the inputs."""
Guards = tuple[tuple[Dim, bool], ...]
"""The tests of sizes that lead into a branch, each with the outcome that does."""
_COMPARISONS = {
    "Equal": (0, False),
    "Greater": (1, True),
    "LessOrEqual": (1, False),
    "Less": (-1, True),
    "GreaterOrEqual": (-1, False),
}
"""The sign of a difference that each looks for, or 0 for either, and the result where it is found."""


class Condition(NamedTuple):
    """A constraint that the model puts on the sizes of its inputs."""

    expression: Dim
    equal: bool
    """Whether the expression must be 0. Otherwise it must be at least 0."""
    origin: tuple[str, str]
    """The name and operator of the node that demands it."""
    symbols: tuple[Symbol, ...]
    guards: Guards = ()

    def holds(self, point: Point) -> bool:
        if self.guards and any(bool(evaluate(test, point)) != outcome for test, outcome in self.guards):
            return True
        result = evaluate(self.expression, point)
        return result is not None and (result == 0 if self.equal else result >= 0)

    def broken(self, point: Point) -> list["Condition"]:
        return [] if self.holds(point) else [self]


class Either(NamedTuple):
    """The demands of an If that the data decides. The model cannot run at sizes that neither branch takes."""

    branches: tuple[list["Condition | Either"], ...]

    def broken(self, point: Point) -> list[Condition]:
        """Return the broken conditions of the branch that is nearest to running."""
        return min((broken_among(branch, point) for branch in self.branches), key=len)


def broken_among(demands: Iterable[Condition | Either], point: Point) -> list[Condition]:
    return [condition for demand in demands for condition in demand.broken(point)]


def leaves(dim: Dim) -> Iterator[Symbol]:
    """Yield the input dimensions, and the unknown ones, that a dimension is computed from."""
    for symbol in dims.symbols_of(dim):
        yield from [symbol] if symbol.origin == "input" or symbol.value is None else leaves(symbol.value)


def condition_on(expression: Dim, equal: bool, origin: tuple[str, str] = ("", ""), guards: Guards = ()) -> Condition:
    parts = (expression, *(test for test, _ in guards))
    return Condition(expression, equal, origin, tuple(dict.fromkeys(s for p in parts for s in leaves(p))), guards)


def _test_of(condition: Value) -> tuple[Dim, bool] | None:
    """For a comparison of sizes, return an expression, and whether the comparison holds where that is not 0."""
    if condition.items:
        return condition.items[0], True
    node = condition.node
    if node is not None and node.op in ("Not", "Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
        inner = _test_of(node[0])
        return inner and (inner[0], inner[1] != (node.op == "Not"))
    if node is None or node.op not in _COMPARISONS or not (node[0].items and node[1].items):
        return None
    sign, outcome = _COMPARISONS[node.op]
    gap = node[0].items[0] - node[1].items[0]
    return dims.maximum(gap * sign, 0) if sign else gap, outcome


class Demands:
    """The conditions on one model's input dimensions."""

    def __init__(self, graph: Graph, solver: Solver, symbols: Collection[Symbol]) -> None:
        self._solver, self._symbols = solver, set(symbols)
        self._optional: dict[object, Condition] = {}
        self.needed: list[Condition | Either] = [*self._on_inputs(solver.demands, ())]
        """Those without which no run succeeds."""
        if solver.inner_demands:
            self.needed += [demand for node in graph.nodes if node.attrs for demand in self._inside(node, ())]
        self.optional = list(self._optional.values())
        """Those of each branch and loop body that only some data leads into."""

    def _on_inputs(self, demands: Mapping[Demand, tuple[str, str]], guards: Guards) -> list[Condition]:
        found = (condition_on(expression, equal, origin, guards) for (expression, equal), origin in demands.items())
        return [condition for condition in found if self._is_settled(condition.expression)]

    def _is_settled(self, dim: Dim) -> bool:
        """Whether the inputs' sizes, and nothing else, decide the value."""
        symbols = set(leaves(dim))
        return bool(symbols) and symbols <= self._symbols

    def _of_graph(self, graph: Graph, guards: Guards) -> list[Condition | Either]:
        own: dict[Demand, tuple[str, str]] = {}
        for node in graph.nodes:
            for demand in self._solver.inner_demands.get(node, ()):
                own.setdefault(demand, node.origin)
        nested = [demand for node in graph.nodes if node.attrs for demand in self._inside(node, guards)]
        return [*self._on_inputs(own, guards), *nested]

    def _inside(self, node: Node, guards: Guards) -> list[Condition | Either]:
        """Return what a node's subgraphs need in every run, and note what they need in some."""
        if node.fault:
            return []
        if node.op == "If" and (test := _test_of(node[0])) and self._is_settled(test[0]):
            then = self._of_graph(node.attrs["then_branch"], (*guards, test))
            return then + self._of_graph(node.attrs["else_branch"], (*guards, (test[0], not test[1])))
        sides = tuple(self._of_graph(graph, guards) for graph in node.subgraphs)
        for demand in (demand for side in sides for demand in side if isinstance(demand, Condition)):
            self._optional.setdefault((demand.expression, demand.equal, demand.guards), demand)
        return [Either(sides)] if node.op == "If" and all(sides) else []
