"""What calibration learns of each layer's input. It is measured inside the graph, so no whole tensor is kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trtready.graph import Graph, Model, Node, Value, dtypes
from trtready.graph.dtypes import Array
from trtready.graph.edit import Editor, Place
from trtready.inputs import Arrays
from trtready.quantisation.layers import Layer

ROWS = 3072
"""How many rows of each layer's input are kept, spread evenly over the samples."""
_HUGE = 1e12
"""Sums of the squares of smaller numbers stay well inside float32."""
_PLACES = "trtready::places"
_SUMMARIES = 4
"""A tap starts with a row each of the greatest, the least, the mean, and the number of rows."""


@dataclass
class Statistics:
    """One layer's input, by channel, over all the samples."""

    file: Path
    """Holds the kept rows."""
    low: Array
    high: Array
    total: Array
    count: int = 0
    kept: int = 0
    runs: int = 0
    ends: Array = field(default_factory=lambda: np.zeros(()))
    """The sums of each run's greatest and least, and of their squares."""

    @property
    def mean(self) -> Array:
        return (self.total / self.count).astype(np.float32)

    @property
    def scatter(self) -> Array:
        """The standard deviations of a run's greatest value, and of its least."""
        means, squares = self.ends / self.runs
        return np.sqrt(np.maximum(squares - means * means, 0)).astype(np.float32)  # type: ignore[no-any-return]

    @property
    def is_moderate(self) -> bool:
        return bool(np.isfinite(self.total).all() and max(self.high.max(), -self.low.min()) < _HUGE)

    def rows(self) -> Array:
        return np.fromfile(self.file, np.float32).reshape(self.kept, -1)

    def add(self, tap: Array) -> None:
        """Take in one run of the layer. A count of 0 stands for a branch that was not taken."""
        count = int(tap[3, 0])
        if not count:
            return
        self.high, self.low = np.maximum(self.high, tap[0]), np.minimum(self.low, tap[1])
        self.total, self.count = self.total + tap[2].astype(np.float64) * count, self.count + count
        ends = tap[:2].astype(np.float64)
        self.ends, self.runs = self.ends + np.stack([ends, ends * ends]), self.runs + 1
        rows = tap[_SUMMARIES : _SUMMARIES + min(count, ROWS - self.kept)]
        with self.file.open("ab" if self.kept else "wb") as file:
            rows.tofile(file)
        self.kept += len(rows)


class Taps:
    """Further outputs of a model, one for each layer, and what they have shown so far."""

    def __init__(self, model: Model, layers: Sequence[Layer], samples: int, folder: Path) -> None:
        """`model` is a copy of the layers' own, with the same names for its nodes. It is changed."""
        self._rows = -(-ROWS // samples)
        self._random = np.random.default_rng(0)
        self._places = Value(_PLACES, dtypes.FLOAT, (self._rows,))
        self._readers = {layer.products[0].node.name: layer for layer in layers}
        with Editor(model) as edit:
            taps = dict(self._tap_graph(edit, model.graph))
        self._names = {layer: f"trtready::tap/{index}" for index, layer in enumerate(taps)}
        model.graph.inputs.append(self._places)
        model.graph.exit.set_inputs([*model.graph.outputs, *taps.values()])
        model.output_names = [*model.output_names, *self._names.values()]
        self.statistics = {
            layer: Statistics(folder / f"{index}.rows", np.array(np.inf, "f"), np.array(-np.inf, "f"), np.zeros(()))
            for index, layer in enumerate(layers)
        }

    def feed(self) -> Arrays:
        """Return the further input for one run: which rows to keep, one at random from each equal share of them."""
        jitter = self._random.uniform(0.01, 0.99, self._rows)
        return {_PLACES: ((np.arange(self._rows) + jitter) / self._rows).astype(np.float32)}

    def read(self, outputs: Arrays) -> None:
        for layer, name in self._names.items():
            for tap in self._runs(outputs[name], layer):
                self.statistics[layer].add(tap)

    def reached(self, outputs: Arrays) -> set[Layer]:
        """Return the layers that ran on some rows, and learn nothing from them."""
        return {layer for layer, name in self._names.items() if self._runs(outputs[name], layer)[:, 3, 0].any()}

    def _runs(self, tap: Array, layer: Layer) -> Array:
        return tap.reshape(-1, _SUMMARIES + self._rows, layer.channels)

    def _tap_graph(self, edit: Editor, graph: Graph) -> Iterator[tuple[Layer, Value]]:
        for node in graph.nodes:
            if tapped := self._readers.get(node.name):
                yield tapped, self._tap(edit.before(node), node, tapped)
            inner = [dict(self._tap_graph(edit, subgraph)) for subgraph in node.subgraphs]
            for layer in (layer for taps in inner for layer in taps):
                for subgraph, taps in zip(node.subgraphs, inner, strict=True):
                    result = taps.get(layer) or self._not_run(edit.at_end(subgraph), layer)
                    subgraph.exit.set_inputs([*subgraph.outputs, result])
                node.outputs.append(passed_on := Value(dtype=dtypes.FLOAT, node=node))
                yield layer, _real(edit.after(passed_on).add("Reshape", passed_on, [-1, layer.channels]))

    def _not_run(self, place: Place, layer: Layer) -> Value:
        return _real(place.add("Expand", np.float32(0), [_SUMMARIES + self._rows, layer.channels]))

    def _tap(self, place: Place, product: Node, layer: Layer) -> Value:
        """Return the summaries and some rows of the product's input."""
        x = operand = product[0]
        if layer.is_conv:
            x = place.add("Transpose", x, perm=(0, *range(2, len(layer.products[0].shape)), 1))
        x = place.add("Reshape", x, [-1, layer.channels])
        count = place.add("Shape", x, end=1)
        real_count = place.add("Cast", count, to=dtypes.FLOAT)
        places = place.add("Mul", self._places, place.add("Max", real_count, np.float32(self._rows)))
        indices = place.add("Min", place.add("Cast", places, to=dtypes.INT64), count)
        with_spare_row = place.add("Concat", x, np.zeros((1, layer.channels), np.float32), axis=0)
        parts = [place.add(op, x, [0]) for op in ("ReduceMax", "ReduceMin", "ReduceMean")]
        parts += [place.add("Expand", real_count, [1, layer.channels]), place.add("Gather", with_spare_row, indices)]
        tap = _real(place.add("Concat", *parts, axis=0))
        # The product waits for the tap, so that its input can be freed after it. The Reshape changes nothing.
        nothing = place.add("Shape", tap, end=0)
        shape = place.add("Concat", place.add("Shape", operand), nothing, axis=0)
        product.set_input(0, place.add_like(operand, "Reshape", operand, shape, allowzero=1))
        return tap


def _real(value: Value) -> Value:
    value.dtype = dtypes.FLOAT
    return value
