"""The nodes placed so far in one graph, and the lookup that merges a repeated computation."""

from trtready.graph import Node, Value, is_random
from trtready.graph.tensor import Tensor


class Scope:
    """Only what precedes a node, here or in an enclosing graph, can stand in for it."""

    def __init__(self, outer: "Scope | None" = None) -> None:
        self.outer = outer
        self.nodes: list[Node] = []
        self._indexed = 0
        self._table: dict[object, list[Value]] = {}

    def find(self, node: Node) -> list[Value] | None:
        """Earlier outputs that are equal to this node's."""
        key = _key(node)
        scope = self if key is not None else None
        while scope is not None:
            if scope._indexed < len(scope.nodes):
                scope._catch_up()
            found = scope._table.get(key)
            if found is not None:
                return found
            scope = scope.outer
        return None

    def _catch_up(self) -> None:
        """Indexing waits for the first question, so a sweep that changes nothing pays nothing."""
        for node in self.nodes[self._indexed :]:
            if node.alive and not node.fault:
                self._table.setdefault(_key(node), node.outputs)
        self._indexed = len(self.nodes)


def _key(node: Node) -> object:
    outputs = node.outputs
    # To TensorRT it matters whether a size that depends on data is read from a shape or from a tensor's contents.
    if len(outputs) == 1 and outputs[0].items is not None and (not outputs[0].from_data or node.op == "Shape"):
        return outputs[0].dtype, outputs[0].shape, outputs[0].items
    if is_random(node):
        return None
    if not node.attrs:
        return node.op, len(outputs), *node.inputs
    attrs = []
    for name, content in sorted(node.attrs.items()):
        if isinstance(content, Tensor):
            content = content.fingerprint()
        elif not isinstance(content, int | float | str | tuple):
            return None
        attrs.append((name, repr(content) if content == 0 else content))
    return node.op, len(outputs), *node.inputs, *attrs
