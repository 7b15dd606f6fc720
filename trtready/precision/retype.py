"""Copy a model with each node computing in a given type, and with a cast wherever two types meet."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from trtready.graph import Graph, Model, Node, Value, dtypes
from trtready.graph.clone import clone
from trtready.graph.edit import Editor, origin_of
from trtready.graph.operators import RESULT_TYPE_ATTRIBUTES
from trtready.graph.tensor import LARGE, Tensor
from trtready.graph.walk import tensors_of
from trtready.precision import REALS, has_compute_type, is_real

Converted = dict[tuple[Tensor, int], Tensor]
"""Weights in other types. Copies that share it write each tensor to disk only once."""


def retyped(
    model: Model,
    types: Mapping[Node, int],
    boundary: Mapping[Value, int],
    converted: Converted | None = None,
    only: Collection[str] | None = None,
) -> Model:
    """Return a copy in which the nodes in `types`, and the inputs and outputs in `boundary`, have those types.

    All else keeps its type. A node with subgraphs gives its type to what enters and leaves them.
    With `only`, the copy is the part that makes those tensors.
    """
    copy, twins = clone(model, only)
    tensors = tensors_of(model) if only else {}
    with Editor(copy) as edit:
        retyper = _Retyper(copy, twins, edit, types, {} if converted is None else converted)
        retyper.graph(model.graph, copy.graph, boundary, [tensors[name] for name in only or ()])
    copy.graph.prune()
    return copy


def in_type(tensor: Tensor, dtype: int) -> Tensor:
    """Return a tensor in another type. A large one is converted only as it is written."""

    def convert() -> dtypes.Array:
        with np.errstate(over="ignore"):
            return tensor.numpy().astype(dtypes.to_numpy(dtype))

    return Tensor(dtype, tensor.shape, convert if tensor.nbytes >= LARGE else convert())


class _Retyper:
    """Walks the original, which keeps the old types, and changes its clone to match."""

    def __init__(
        self, copy: Model, twins: dict[Value, Value], edit: Editor, types: Mapping[Node, int], converted: Converted
    ) -> None:
        self._model, self._twins, self._edit = copy, twins, edit
        self._types, self._converted = types, converted
        self._casts: dict[tuple[Value, int], Value] = {}
        self._homes: dict[Value, Graph] = {}
        """The graph that makes each value of the clone."""
        self._in_hand: dict[Graph, Node] = {}
        """The node that the walk has reached in each graph of the clone."""

    def graph(self, graph: Graph, copy: Graph, boundary: Mapping[Value, int], only: Sequence[Value] = ()) -> None:
        for old in graph.inputs:
            new = self._twins[old]
            new.dtype, self._homes[new] = boundary.get(old, old.dtype), copy
        for node in graph.nodes:
            twin = self._twins[node.output].node if node.output in self._twins else None
            if twin is not None:
                self._in_hand[copy] = twin
                self._node(node, twin, copy)
        self._in_hand[copy] = copy.exit
        types = {value: boundary.get(value, value.dtype) for value in graph.outputs}
        copy.exit.set_inputs([self._read(v, types[v]) if v in types else self._twins[v] for v in only or graph.outputs])

    def _node(self, node: Node, twin: Node, home: Graph) -> None:
        chosen = self._types.get(node)

        def type_of(value: Value) -> int:
            return chosen if chosen and is_real(value) else value.dtype

        if chosen and node.op == "Cast" and is_real(node[0]) and is_real(node.output):
            # Each reader casts the operand to its own type instead.
            self._twins[node.output] = self._twins[node[0]]
            twin.discard()
            return
        for name, content in node.attrs.items():
            if isinstance(content, Graph):
                boundary = {value: type_of(value) for value in (*content.inputs, *content.outputs)}
                self.graph(content, twin.attrs[name], boundary)
            elif chosen and isinstance(content, Tensor) and content.dtype in REALS:
                twin.attrs[name] = in_type(content, chosen)
            elif chosen and name in RESULT_TYPE_ATTRIBUTES and content in REALS:
                twin.attrs[name] = chosen
        twin.set_inputs(
            value and self._read(value, type_of(value) if has_compute_type(node, index) else value.dtype)
            for index, value in enumerate(node.inputs)
        )
        twin.dirty = node.dirty
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            new.dtype, self._homes[new] = type_of(old), home

    def _read(self, old: Value, dtype: int) -> Value:
        """Return the clone's value in a type. It is cast once, in the graph that makes it, and not on each pass."""
        value = self._twins[old]
        if value.tensor is not None:
            return self._constant(value, value.tensor, dtype)
        if value.dtype == dtype:
            return value
        if (value, dtype) not in self._casts:
            place = self._edit.before(self._in_hand[self._homes[value]], origin_of(value, "Cast"))
            self._casts[value, dtype] = place.cast(value, dtype)
        return self._casts[value, dtype]

    def _constant(self, value: Value, tensor: Tensor, dtype: int) -> Value:
        if (value, dtype) not in self._casts:
            if tensor.dtype != dtype and (tensor, dtype) not in self._converted:
                self._converted[tensor, dtype] = in_type(tensor, dtype)
            self._casts[value, dtype] = self._model.constant(self._converted.get((tensor, dtype), tensor), value.name)
        return self._casts[value, dtype]
