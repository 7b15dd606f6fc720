"""The least and greatest element of every float32 tensor, measured inside the graph so that no tensor is kept."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trtready.graph import Graph, Model, Node, Value, dtypes
from trtready.graph.clone import clone
from trtready.graph.dtypes import Array
from trtready.graph.edit import Editor, Place
from trtready.graph.operators import names

OUTPUT = "trtready::ranges"
_SAME_ELEMENTS = names("Expand Flatten Identity Reshape Squeeze Tile Transpose Unsqueeze")
_PIECE = 1 << 22


class Range(NamedTuple):
    """A tensor's least and greatest element. Infinities and NaN count as 0, since half precision holds them too."""

    low: float
    high: float

    @property
    def top(self) -> float:
        """The greatest magnitude."""
        return max(-self.low, self.high)


class Ranges(dict[Value, Range]):
    """The measured ranges. A computed value has none if it was empty, or lay in a branch or loop that did not run."""

    def of(self, value: Value) -> Range | None:
        """Return a value's range. A constant's is computed here, and a reshaped tensor has that of its source."""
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
    """A copy of a model that measures itself, and the means to read its results."""

    def __init__(self, model: Model) -> None:
        model.graph.prune()
        self.model, twins = clone(model)
        """The copy. Its one output holds a pair for each value: its greatest element and its negated least."""
        self._originals = {twin: original for original, twin in twins.items()}
        with Editor(self.model) as edit:
            self._measured, result = _measure(edit, self.model.graph)
        self.model.graph.exit.set_inputs([result])
        self.model.output_names = [OUTPUT]

    def read(self, results: Iterable[Array]) -> Ranges:
        """Return the ranges over the outputs of several runs, keyed by the values of the original model."""
        ends = np.fmax.reduce([result.reshape(-1, 2) for result in results]).astype(float)
        seen = ~np.isneginf(ends).all(axis=1)
        ends = np.where(np.isfinite(ends), ends.clip(0), 0).tolist()
        rows = zip(self._measured, seen, ends, strict=False)
        return Ranges({self._originals[value]: Range(-below, above) for value, ran, (above, below) in rows if ran})


def _measure(edit: Editor, graph: Graph) -> tuple[list[Value], Value]:
    """Add the measurements to a graph. Return the values measured, and the vector that holds their pairs."""
    measured: list[Value] = []
    parts: list[Value] = []

    def watch(values: list[Value]) -> None:
        for value in values:
            if value.dtype == dtypes.FLOAT and not value.container and not value.made_by(*_SAME_ELEMENTS):
                measured.append(value)
                parts.append(_pair(edit, value))

    watch(graph.inputs)
    for node in graph.nodes:
        results = list(node.outputs)
        if node.op in ("If", "Loop", "Scan"):
            inner, part = _bring_out(edit, node)
            measured += inner
            parts.append(part)
        watch(results)
    # A last pair that belongs to no value keeps the result from being empty.
    return measured, _join(edit.at_end(graph), *parts, _unseen(1))


def _pair(edit: Editor, value: Value) -> Value:
    place = edit.after(value)
    high = place.add("ReduceMax", value, keepdims=0)
    low = place.add("ReduceMin", value, keepdims=0)
    pair = _join(place, place.add("Reshape", high, [1]), place.add("Reshape", place.add("Neg", low), [1]))
    # Any number to the power 0 is 1. The value's readers now wait for the measurement, so it can be freed after them.
    one = place.add("Pow", place.add("Add", high, low), np.float32(0))
    edit.reroute(value, place.add_like(value, "Mul", value, one))
    return pair


def _bring_out(edit: Editor, node: Node) -> tuple[list[Value], Value]:
    """Give the node one more output: the taken branch's measurements, or a row for each pass of the loop."""
    found = [(graph, *_measure(edit, graph)) for graph in node.subgraphs]
    values = [value for _, measured, _ in found for value in measured]
    before = 0
    for graph, measured, result in found:
        after = len(values) - before - len(measured)
        graph.exit.set_inputs([*graph.outputs, _join(edit.at_end(graph), _unseen(before), result, _unseen(after))])
        before += len(measured)
    rows = Value(dtype=dtypes.FLOAT, node=node)
    node.outputs.append(rows)
    for name in ("scan_output_axes", "scan_output_directions"):
        if name in node.attrs:
            node.attrs[name] = (*node.attrs[name], 0)
    place = edit.after(rows)
    table = _join(place, place.add("Reshape", rows, [-1, 2 * len(values) + 2]), _unseen(len(values) + 1)[None])
    most = place.add("ReduceMax", table, [0], keepdims=0)
    return values, place.add("Slice", most, [0], [-2])


def _join(place: Place, *parts: Value | Array) -> Value:
    joined = place.add("Concat", *parts, axis=0)
    joined.dtype = dtypes.FLOAT
    return joined


def _unseen(count: int) -> Array:
    """Return pairs that stand for no measurement. They are what the reductions give for an empty tensor."""
    return np.full(2 * count, -np.inf, np.float32)
