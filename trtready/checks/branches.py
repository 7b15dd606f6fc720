"""Find out which sides of a model's Ifs a set of inputs takes, and force a side that none does."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trtready.checks.runnable import Runnable
from trtready.graph import Graph, Model, Node, Value, dtypes
from trtready.graph.clone import clone
from trtready.graph.control import branches
from trtready.graph.data_sizes import from_contents
from trtready.graph.edit import Editor
from trtready.graph.walk import with_inner

TAKEN = "trtready::taken"


@dataclass(frozen=True)
class Branch:
    """One side of an If."""

    node: Node
    is_then: bool
    outer: "Branch | None"
    """The side of another If that holds this one."""

    @property
    def graph(self) -> Graph:
        return branches(self.node)[not self.is_then]

    @property
    def computes(self) -> bool:
        """Whether it does more than return tensors that it is given."""
        return any(node.op != "Identity" for node in self.graph.nodes)

    def __str__(self) -> str:
        return f"the {'then' if self.is_then else 'else'} branch of {self.node.origin[0]!r}"

    def conditions(self) -> dict[str, bool]:
        """Return the values that lead here, by the names of the conditions."""
        return (self.outer.conditions() if self.outer else {}) | {self.node[0].name: self.is_then}


def listed(sides: Sequence[Branch]) -> str:
    """Return words that name the first branch and count the others."""
    return str(sides[0]) + (f" and {len(sides) - 1} more" if len(sides) > 1 else "")


def branches_in(graph: Graph, outer: Branch | None = None) -> Iterator[Branch]:
    """Yield every side of every If, each before those inside it."""
    for node in graph.nodes:
        if node.op == "If" and not node.fault:
            for is_then in (True, False):
                yield (branch := Branch(node, is_then, outer))
                yield from branches_in(branch.graph, branch)
        elif node.op in ("Loop", "Scan") and not node.fault:
            yield from branches_in(node.attrs["body"], outer)


def branch_probe(model: Model) -> Model:
    """Return a copy whose one output counts how often each of `branches_in` runs."""
    probe = clone(model).model
    with Editor(probe) as edit:
        counts = _counts(edit, probe.graph)
    probe.graph.exit.set_inputs([counts])
    probe.output_names = [TAKEN]
    probe.graph.prune()
    return probe


def _counts(edit: Editor, graph: Graph, before: Sequence[int] = (), after: Sequence[int] = ()) -> Value:
    """Add a vector with a count for each branch inside the graph, between two runs of given numbers."""
    parts: list[Value] = []
    for node in graph.nodes:
        if not (size := _size(Graph((), [node]))):
            continue
        if node.op == "If":
            then, otherwise = branches(node)
            _add_output(then, _counts(edit, then, [1], [0] * (1 + _size(otherwise))))
            _add_output(otherwise, _counts(edit, otherwise, [0] * (1 + _size(then)) + [1]))
        else:
            _add_output(node.attrs["body"], _counts(edit, node.attrs["body"]))
        for name in ("scan_output_axes", "scan_output_directions"):
            if name in node.attrs:
                node.attrs[name] = (*node.attrs[name], 0)
        node.outputs.append(rows := Value(dtype=dtypes.INT64, node=node))
        place = edit.at_end(graph)
        parts.append(place.add("ReduceSum", place.add("Reshape", rows, [-1, size]), [0], keepdims=0))
    counts = edit.at_end(graph).add("Concat", list(before), *parts, list(after), axis=0)
    counts.dtype = dtypes.INT64
    return counts


def _size(graph: Graph) -> int:
    return sum(1 for _ in branches_in(graph))


def _add_output(graph: Graph, value: Value) -> None:
    graph.exit.set_inputs([*graph.outputs, value])


def can_force(branch: Branch | None, *models: Model) -> bool:
    """Whether the conditions can be overridden alike in all these models.

    One that tests a size cannot: a repair may rely on the size that it implies.
    """
    if branch is None:
        return True
    name = branch.node[0].name
    is_read = all(any(value.name == name for node in model.graph.walk() for value in node) for model in models)
    return is_read and from_contents(branch.node[0]) and can_force(branch.outer, *models)


def forced(model: Runnable, conditions: Mapping[str, bool]) -> Runnable:
    """Return the model with these conditions constant, wherever they are read."""
    twin = clone(model.model).model
    for node in (inner for outer in twin.graph.nodes for inner in with_inner(outer)):
        for index, value in enumerate(node.inputs):
            if value is not None and value.name in conditions:
                node.set_input(index, twin.constant(np.full(value.sizes or (), conditions[value.name])))
    return replace(model.variant(twin), is_untouched=model.is_untouched)
