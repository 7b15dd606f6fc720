"""The least and greatest element of every float32 tensor, measured inside the graph so that no tensor is kept."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trtready.graph import Graph, Model, Node, Value, dtypes
from trtready.graph.dtypes import Array
from trtready.precision.retype import retyped
from trtready.target.limit import names

OUTPUT = "trtready::ranges"
_SAME_ELEMENTS = names("Expand Flatten Identity Reshape Squeeze Tile Transpose Unsqueeze")
_PIECE = 1 << 22


class Range(NamedTuple):
    """Infinities and NaN count as 0, since half precision holds them as they are."""

    low: float
    high: float

    @property
    def top(self) -> float:
        return max(-self.low, self.high)


class Ranges(dict[Value, Range]):
    """A computed value is missing if it was empty, or lay in a branch or loop that did not run."""

    def of(self, value: Value) -> Range | None:
        if value not in self and value.tensor is not None:
            self[value] = _of_constant(value.tensor.numpy().reshape(-1))
        while value not in self and (node := value.made_by(*_SAME_ELEMENTS)):
            value = node[0]
        return self.of(value) if value not in self and value.tensor else self.get(value)


def _of_constant(array: Array) -> Range:
    low = high = 0.0
    for start in range(0, array.size, _PIECE):
        piece = array[start : start + _PIECE].astype(np.float32, copy=False)
        ends = piece.min(), piece.max()
        if not np.isfinite(ends).all():
            ends = piece.min(where=np.isfinite(piece), initial=0), piece.max(where=np.isfinite(piece), initial=0)
        low, high = min(low, float(ends[0])), max(high, float(ends[1]))
    return Range(low, high)


class Probe:
    """`model` is a copy with one output: for each value, its greatest element and its negated least."""

    def __init__(self, model: Model) -> None:
        model.graph.prune()
        self.model = retyped(model, {}, {})
        self._originals = dict(zip(_values(self.model.graph), _values(model.graph), strict=True))
        self._measured, result = self._measure(self.model.graph)
        self.model.graph.exit.set_inputs([result])
        self.model.output_names = [OUTPUT]

    def read(self, results: Iterable[Array]) -> Ranges:
        ends = np.fmax.reduce([result.reshape(-1, 2) for result in results]).astype(float)
        seen = ~np.isneginf(ends).all(axis=1)
        ends = np.where(np.isfinite(ends), ends.clip(0), 0).tolist()
        rows = zip(self._measured, seen, ends, strict=False)
        return Ranges({self._originals[value]: Range(-below, above) for value, ran, (above, below) in rows if ran})

    def _measure(self, graph: Graph) -> tuple[list[Value], Value]:
        nodes: list[Node] = []
        measured: list[Value] = []
        parts: list[Value] = []

        def watch(value: Value) -> None:
            if value.dtype != dtypes.FLOAT or value.container or value.made_by(*_SAME_ELEMENTS):
                return
            readers = value.consumers()
            high, low = (self._call(nodes, op, value, keepdims=0) for op in ("ReduceMax", "ReduceMin"))
            ends = [self._call(nodes, "Reshape", end, np.array([1])) for end in (high, self._call(nodes, "Neg", low))]
            parts.append(self._call(nodes, "Concat", *ends, axis=0))
            measured.append(value)
            # Any number to the power 0 is 1. Its readers now wait for the measurement, so the tensor can then be freed.
            one = self._call(nodes, "Pow", self._call(nodes, "Add", high, low), np.float32(0))
            passed_on = self._call(nodes, "Mul", value, one)
            for reader in readers:
                reader.set_inputs([passed_on if operand is value else operand for operand in reader.inputs])

        for value in graph.inputs:
            watch(value)
        for node in graph.nodes:
            nodes.append(node)
            results = list(node.outputs)
            if node.op in ("If", "Loop", "Scan"):
                inner, part = self._bring_out(node, nodes)
                measured += inner
                parts.append(part)
            for value in results:
                watch(value)
        graph.nodes = nodes
        # A last pair that belongs to no value keeps the result from being empty.
        return measured, self._call(nodes, "Concat", *parts, _unseen(1), axis=0)

    def _bring_out(self, node: Node, nodes: list[Node]) -> tuple[list[Value], Value]:
        """Give the node one more output: the taken branch's measurements, or a row for each pass of the loop."""
        found = [(graph, *self._measure(graph)) for graph in node.subgraphs]
        values = [value for _, measured, _ in found for value in measured]
        before = 0
        for graph, measured, result in found:
            after = len(values) - before - len(measured)
            result = self._call(graph.nodes, "Concat", _unseen(before), result, _unseen(after), axis=0)
            graph.exit.set_inputs([*graph.outputs, result])
            before += len(measured)
        node.outputs.append(rows := Value(dtype=dtypes.FLOAT, node=node))
        for name in ("scan_output_axes", "scan_output_directions"):
            if name in node.attrs:
                node.attrs[name] = (*node.attrs[name], 0)
        rows = self._call(nodes, "Reshape", rows, np.array([-1, 2 * len(values) + 2]))
        rows = self._call(nodes, "Concat", rows, _unseen(len(values) + 1)[None], axis=0)
        most = self._call(nodes, "ReduceMax", rows, np.array([0]), keepdims=0)
        return values, self._call(nodes, "Slice", most, np.array([0]), np.array([-2]))

    def _call(self, nodes: list[Node], op: str, *operands: Value | Array | np.float32, **attrs: int) -> Value:
        inputs = [v if isinstance(v, Value) else self.model.constant(np.asarray(v)) for v in operands]
        nodes.append(Node(op, inputs, dict(attrs)))
        nodes[-1].output.dtype = dtypes.FLOAT
        return nodes[-1].output


def _unseen(count: int) -> Array:
    """What the reductions give for an empty tensor."""
    return np.full(2 * count, -np.inf, np.float32)


def _values(graph: Graph) -> list[Value]:
    inputs = [value for inner in graph.graphs() for value in inner.inputs]
    return inputs + [value for node in graph.walk() for value in node.outputs]
