"""Add nodes to a model outside a node rule: in a model rule, a change of precision or a variant for a check.

    with Editor(model) as edit:
        edit.reroute(x, edit.after(x).add("Relu", x))

Unlike a node rule's `op`, the editor infers and folds nothing. A new node is `dirty`, so a driver that runs
afterwards infers and repairs it. Where no driver will, `add_like` states the result's facts.
"""

from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from trtready.graph import EXIT, Graph, Model, Node, Value
from trtready.graph.dtypes import Array

Operand: TypeAlias = Value | int | list[int] | Array | np.generic
"""Anything but a value becomes a constant. Python's integers become int64."""
Origin: TypeAlias = tuple[str, str]


@dataclass(slots=True)
class Place:
    """A place in the running order. Nodes that are added to it run in the order in which they were added."""

    model: Model
    nodes: list[Node]
    origin: Origin | None
    """The user's node that new nodes are reported as. With None, each stands for itself."""
    rules: tuple[str, ...]

    def add(self, op: str, /, *operands: Operand, name: str = "", **attrs: Any) -> Value:
        """Add a node with one output, and return that output. `name` is the node's."""
        node = Node(op, map(self._value, operands), attrs, name=name)
        node.origin, node.rules = self.origin or node.origin, self.rules
        self.nodes.append(node)
        return node.output

    def add_like(self, like: Value, op: str, /, *operands: Operand, **attrs: Any) -> Value:
        """Add a node that needs no inference, since its result has the type and shape of `like`."""
        result = self.add(op, *operands, **attrs)
        result.dtype, result.shape, result.container = like.dtype, like.shape, like.container
        result.from_data, result.depth = like.from_data, like.depth
        self.nodes[-1].dirty = False
        return result

    def cast(self, value: Value, dtype: int) -> Value:
        """Add a Cast that needs no inference."""
        result = self.add_like(value, "Cast", value, to=dtype)
        result.dtype = dtype
        return result

    def _value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        return self.model.constant(np.asarray(operand, np.int64 if isinstance(operand, int | list) else None))


class Editor:
    """Collects new nodes, and puts them all into their graphs in one pass as the `with` block ends.

    Until then `graph.nodes` does not change, so the block may walk it. Places are relative to the nodes and values
    that the model had before. `rule` names the repair that the new nodes are put down to.
    """

    def __init__(self, model: Model, rule: str = "") -> None:
        self._model, self._rules = model, (rule,) if rule else ()
        self._before: dict[Node, list[Node]] = {}
        self._after: dict[Value, list[Node]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._before and not self._after:
            return
        for graph in list(self._model.graph.graphs()):
            nodes = [new for value in graph.inputs for new in self._after.get(value, ())]
            for node in graph.nodes:
                nodes += self._before.get(node, ())
                nodes.append(node)
                for value in node.outputs:
                    nodes += self._after.get(value, ())
            graph.nodes = [*nodes, *self._before.get(graph.exit, ())]

    def before(self, node: Node, origin: Origin | None = None) -> Place:
        """Return the place just before a node. New nodes are reported as that node, or as `origin`."""
        return Place(self._model, self._before.setdefault(node, []), origin or node.origin, self._rules)

    def after(self, value: Value, origin: Origin | None = None) -> Place:
        """Return the place just after an input or a result. New nodes are reported as its maker by default."""
        assert value.tensor is None, "a constant has no place in the running order"
        return Place(self._model, self._after.setdefault(value, []), origin or origin_of(value), self._rules)

    def at_end(self, graph: Graph, origin: Origin | None = None) -> Place:
        """Return the place after a graph's last node."""
        return Place(self._model, self._before.setdefault(graph.exit, []), origin, self._rules)

    def reroute(self, old: Value, new: Value, outputs: bool = True) -> None:
        """Make the readers of `old` read `new`, apart from the nodes that were added after `old`.

        Without `outputs`, a graph that returns `old` goes on doing so.
        """
        added = self._after.get(old, ())
        for reader in old.consumers():
            if reader not in added and (outputs or reader.op != EXIT):
                reader.set_inputs([new if value is old else value for value in reader.inputs])

    def replace(self, old: Value, new: Value) -> None:
        """Reroute a computed value, and hand on its name, so that a check that asks for the tensor gets the new one."""
        self.reroute(old, new)
        new.name, old.name = old.name, ""


def origin_of(value: Value, op: str = "Input") -> Origin:
    """Return the user's node that makes a value. An input or a constant is reported under its own name, as `op`."""
    return value.node.origin if value.node else (value.name, op)
