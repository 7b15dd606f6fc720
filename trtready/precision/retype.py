"""Copy a model with each node computing in a given type, and with a cast wherever two types meet."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from trtready.graph import Graph, Model, Node, Value, dtypes
from trtready.graph.tensor import LARGE, Tensor
from trtready.precision import REALS, has_compute_type, is_real

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")

Converted = dict[tuple[Tensor, int], Tensor]
"""Weights in other types. Copies that share it write each tensor to disk only once."""


def retyped(
    model: Model, types: Mapping[Node, int], boundary: Mapping[Value, int], converted: Converted | None = None
) -> Model:
    """Nodes that are not in `types`, and inputs and outputs that are not in `boundary`, keep their types.

    A node with subgraphs gives its type to what enters and leaves them.
    """
    copy = dataclasses.replace(model, opsets=dict(model.opsets), _constants={})
    copy.graph = _Copier(copy, types, {} if converted is None else converted).graph(model.graph, boundary)
    copy.graph.prune()
    return copy


def in_type(tensor: Tensor, dtype: int) -> Tensor:
    """A large tensor is converted only as it is written."""

    def convert() -> dtypes.Array:
        with np.errstate(over="ignore"):
            return tensor.numpy().astype(dtypes.to_numpy(dtype))

    return Tensor(dtype, tensor.shape, convert if tensor.nbytes >= LARGE else convert())


class _Copier:
    def __init__(self, model: Model, types: Mapping[Node, int], converted: Converted) -> None:
        self._model, self._types, self._converted = model, types, converted
        self._new: dict[Value, Value] = {}
        self._casts: dict[tuple[Value, int], Value] = {}
        self._homes: dict[Value, list[Node]] = {}

    def graph(self, graph: Graph, boundary: Mapping[Value, int]) -> Graph:
        nodes: list[Node] = []
        for value in graph.inputs:
            self._define(value, Value(), boundary.get(value, value.dtype), nodes)
        inputs = [self._new[value] for value in graph.inputs]
        for node in graph.nodes:
            self._node(node, nodes)
        outputs = [self._read(value, boundary.get(value, value.dtype)) for value in graph.outputs]
        return Graph(inputs, nodes, outputs, graph.name)

    def _node(self, node: Node, nodes: list[Node]) -> None:
        chosen = self._types.get(node)

        def type_of(value: Value) -> int:
            return chosen if chosen and is_real(value) else value.dtype

        if chosen and node.op == "Cast" and is_real(node[0]) and is_real(node.output):
            self._new[node.output] = self._new.get(node[0], node[0])
            return
        attrs = dict(node.attrs)
        for name, content in attrs.items():
            if isinstance(content, Graph):
                attrs[name] = self.graph(content, {v: type_of(v) for v in (*content.inputs, *content.outputs)})
            elif chosen and isinstance(content, Tensor) and content.dtype in REALS:
                attrs[name] = in_type(content, chosen)
            elif chosen and name in _TYPE_ATTRIBUTES and content in REALS:
                attrs[name] = chosen
        inputs = [
            v and self._read(v, type_of(v) if has_compute_type(node, at) else v.dtype)
            for at, v in enumerate(node.inputs)
        ]
        twin = Node(node.op, inputs, attrs, len(node.outputs), node.name)
        for fact in ("origin", "rules", "version", "extra", "dirty", "fault", "refusals", "declined"):
            setattr(twin, fact, getattr(node, fact))
        nodes.append(twin)
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            self._define(old, new, type_of(old), nodes)

    def _define(self, old: Value, new: Value, dtype: int, nodes: list[Node]) -> None:
        for fact in ("name", "shape", "items", "span", "container", "from_data", "depth"):
            setattr(new, fact, getattr(old, fact))
        new.dtype, self._new[old], self._homes[new] = dtype, new, nodes

    def _read(self, old: Value, dtype: int) -> Value:
        """A value is cast once, in the graph that makes it: never again on each pass of a loop."""
        value = self._new.get(old, old)
        if value.tensor is not None:
            return self._constant(value, value.tensor, dtype)
        if value.dtype == dtype:
            return value
        if (value, dtype) not in self._casts:
            cast = Node("Cast", [value], {"to": dtype})
            cast.origin, cast.dirty = (value.node.origin if value.node else (value.name, "Cast")), False
            result = self._casts[value, dtype] = cast.output
            result.dtype, result.shape, result.from_data, result.depth = (
                dtype,
                value.shape,
                value.from_data,
                value.depth,
            )
            self._homes[value].append(cast)
        return self._casts[value, dtype]

    def _constant(self, value: Value, tensor: Tensor, dtype: int) -> Value:
        if (value, dtype) not in self._casts:
            if tensor.dtype != dtype and (tensor, dtype) not in self._converted:
                self._converted[tensor, dtype] = in_type(tensor, dtype)
            self._casts[value, dtype] = self._model.constant(self._converted.get((tensor, dtype), tensor), value.name)
        return self._casts[value, dtype]
