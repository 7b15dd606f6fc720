"""What the first operators to read an input show about its values. `checks/roles.py` draws the conclusions."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trtready.graph import Model, Node, Value, dtypes
from trtready.graph.dims import Dim
from trtready.graph.dtypes import Array
from trtready.graph.operators import names

_CARRIERS = names("Cast Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze")
_KEEP_THE_SCALE = names("Ceil Clip Floor Max Min Pad Resize Round")
_KEEP_LARGE = names("Abs Add CumSum Div Mul Neg Pow ReduceMax ReduceMean ReduceMin ReduceSum Sqrt Sub")
"""In float64, a large operand of these gives a large result whose last digits may still matter."""
_ORDERINGS = names("Less LessOrEqual Greater GreaterOrEqual")
_BEFORE_SOFTMAX = names("Add Cast Max Reshape Where")
_SIZE_OPERANDS = {"Resize": 3, "Expand": 1, "ConstantOfShape": 0}
_LENGTH_OPERANDS = {"LSTM": 4, "GRU": 4, "RNN": 4, "ReverseSequence": 1}
_MOST_ELEMENTS = 4096
"""A larger constant is a weight, and says nothing about an input's scale."""
_FILL = 1e4


@dataclass
class Reading:
    """The facts about one input. Numbers are in the input's own units."""

    below: tuple[Dim, ...] = ()
    """The sizes of the tables that it indexes."""
    length_of: Dim | None = None
    """The axis whose filled part it measures."""
    counts: bool = False
    """It ends a Range, or is a Loop's or a TopK's count."""
    steps: tuple[tuple[float, float], ...] = ()
    """The start and the step of each Range of floats that it ends."""
    sizes: bool = False
    """It gives a tensor's sizes."""
    offsets: tuple[Array, ...] = ()
    """The values that the graph moves to zero, by subtracting or adding a constant."""
    gains: tuple[float, ...] = ()
    """The factors by which the graph scales it, before anything is added."""
    frequency: float = 0.0
    """The largest factor between it and a sine or cosine, or 0 if it reaches none."""
    modulus: float = 0.0
    window_rank: int = 0
    """1 if it is convolved or transformed as a signal, and 2 if it is convolved or resized in a plane."""
    keeps: bool = False
    """Its zeros become a large negative fill."""
    added_to_scores: bool = False
    inverted: bool = False
    """It is a matrix whose inverse or determinant is taken."""
    to_float: bool = False
    in_float64: bool = False
    """Arithmetic in float64 reads it."""
    cancels: bool = False
    """A difference or a remainder is taken, so that its last digits may be all that matters."""

    @property
    def magnitude(self) -> float:
        """How large the graph's own constants show the input to be, or 0."""
        subtracted = (float(offset.max()) for offset in self.offsets)
        return max(0, self.modulus, *subtracted, *(1 / abs(gain) for gain in self.gains))


class _Path(NamedTuple):
    """What has happened to an input's elements on the way to a value."""

    gain: float = 1.0
    shifted: bool = False
    mixed: bool = False
    """They were combined with each other, so that only their order of magnitude is left."""

    @property
    def is_plain(self) -> bool:
        return self == _Path()


def readings_of(model: Model, earlier: Mapping[str, Reading] | None = None) -> dict[str, Reading]:
    """Return each input's reading, added to those from before the repairs, which hide some facts and show others."""
    readings = {}
    for value in model.graph.inputs:
        reading = readings[value.name] = copy((earlier or {}).get(value.name)) or Reading()
        knows_constants = bool(reading.offsets or reading.gains)
        for node, operand, path in _readers(value):
            _note_last_digits(reading, node, operand, path)
            if not path.mixed:
                _note_counts(reading, node, operand, path)
                _note_tensors(reading, node, operand, path)
            if not (path.mixed or path.shifted or knows_constants or (earlier and node.rules)):
                _note_constants(reading, node, operand, path)
    return readings


def _readers(value: Value) -> Iterator[tuple[Node, Value, _Path]]:
    """Yield every node that reads the input's elements after they have only been moved, scaled or shifted."""
    paths, pending = {value: _Path()}, [value]
    while pending:
        operand = pending.pop()
        for node in operand.consumers():
            if node.fault or not node.outputs:
                continue
            yield node, operand, paths[operand]
            if (path := _through(node, operand, paths[operand])) is not None:
                fresh = [output for output in node.outputs if output not in paths]
                paths |= dict.fromkeys(fresh, path)
                pending += fresh


def _through(node: Node, operand: Value, path: _Path) -> _Path | None:
    """Return the path to the node's results, or None if they are no longer the input's elements."""
    is_first = node.inputs[0] is operand
    if (node.op in _CARRIERS | _KEEP_THE_SCALE and is_first) or node.op in ("Concat", "Max", "Min"):
        return path
    if node.op == "Where":
        return None if is_first else path
    if factor := _factor(node, operand):
        return path._replace(gain=path.gain * factor)
    if node.op in ("Add", "Sub") and _constant_beside(node, operand) is not None:
        return path._replace(gain=path.gain if is_first or node.op == "Add" else -path.gain, shifted=True)
    return path._replace(mixed=True) if node.op in _KEEP_LARGE and operand.dtype == dtypes.DOUBLE else None


def _constant_beside(node: Node, operand: Value) -> Array | None:
    """Return the other of a node's first two operands, if it is a small constant."""
    other = node.optional(1 if node.inputs[0] is operand else 0)
    if other is None or other.tensor is None or not 0 < other.tensor.size <= _MOST_ELEMENTS:
        return None
    return other.tensor.numpy().astype(np.float64) if other.dtype != dtypes.STRING else None


def _factor(node: Node, operand: Value) -> float:
    """Return the largest constant factor by which the node scales the operand, or 0 if it does something else."""
    is_first = node.inputs[0] is operand
    is_outer_product = node.op in ("MatMul", "Gemm") and is_first and (operand.shape or ())[-1:] == (1,)
    scales = node.op == "Mul" or (node.op == "Div" and is_first) or is_outer_product
    if not scales or (numbers := _constant_beside(node, operand)) is None:
        return 0
    with np.errstate(all="ignore"):
        factors = 1 / numbers if node.op == "Div" else numbers
    largest = float(factors.flat[np.abs(factors).argmax()])
    return largest if np.isfinite(largest) else 0


def _note_counts(reading: Reading, node: Node, operand: Value, path: _Path) -> None:
    """Note what makes the input an index, a length, a count or a size."""
    position, table = node.inputs.index(operand), node[0].shape if node.inputs[0] else None
    if _SIZE_OPERANDS.get(node.op) == position:
        reading.sizes = True
    elif node.op == "Range" or (node.op, position) in (("Loop", 0), ("TopK", 1)):
        reading.counts = True
        if node.op == "Range" and operand.dtype in dtypes.FLOATS and not path.shifted and path.gain:
            start, step = node[0].const, node[2].const
            if start is not None and step is not None:
                reading.steps += ((start.item() / path.gain, step.item() / path.gain),)
    elif not path.is_plain:
        return
    elif node.op in ("Gather", "GatherElements", "ScatterElements") and position == 1 and table:
        reading.below += (table[node.attrs.get("axis", 0) % len(table)],)
    elif node.op in ("GatherND", "ScatterND") and position == 1 and table and operand.shape:
        depth, first = operand.dims[-1], node.attrs.get("batch_dims", 0)
        reading.below += table[first : first + depth] if isinstance(depth, int) else ()
    elif _LENGTH_OPERANDS.get(node.op) == position and table and reading.length_of is None:
        reading.length_of = table[node.attrs.get("time_axis", node.attrs.get("layout", 0))]
    elif node.op in _ORDERINGS and (span := node[1 - position].span) and reading.length_of is None:
        reading.length_of = span[1] + 1


def _note_tensors(reading: Reading, node: Node, operand: Value, path: _Path) -> None:
    """Note what makes the input a signal, a picture, a mask or a matrix."""
    position = node.inputs.index(operand)
    if node.op == "Conv" and position == 0 and (kernel := node[1].sizes):
        if len(kernel) == 4 or (len(kernel) == 3 and kernel[1] == node.attrs.get("group", 1) == 1):
            reading.window_rank = len(kernel) - 2
    elif node.op in ("STFT", "DFT", "Resize") and position == 0:
        reading.window_rank = 2 if node.op == "Resize" else 1
    elif node.origin[1].rpartition("::")[2] in ("Inverse", "Det"):
        reading.inverted = True
    elif path.shifted:
        reading.keeps |= path.gain * _factor(node, operand) >= _FILL
    elif path.is_plain and node.op == "Attention":
        reading.added_to_scores |= position == 3
    elif path.is_plain and node.op == "Add" and node[1 - position].node and node[1 - position].from_data:
        reading.added_to_scores |= _reaches_softmax(node.output)


def _reaches_softmax(value: Value, steps: int = 4) -> bool:
    return steps > 0 and any(
        node.op == "Softmax" or (node.op in _BEFORE_SOFTMAX and _reaches_softmax(node.output, steps - 1))
        for node in value.consumers()
    )


def _note_constants(reading: Reading, node: Node, operand: Value, path: _Path) -> None:
    """Note the constants that show the input's scale."""
    if gain := path.gain * _factor(node, operand):
        reading.gains += (gain,)
    compares = node.op in _ORDERINGS and operand.dtype == dtypes.DOUBLE
    if not (node.op in ("Add", "Sub", "Mod") or compares) or not path.gain:
        return
    if (numbers := _constant_beside(node, operand)) is None or not np.isfinite(numbers).all():
        return
    if node.op == "Mod":
        reading.modulus = max(reading.modulus, float(np.abs(numbers / path.gain).max()))
    else:
        reading.offsets += (np.asarray(numbers / (-path.gain if node.op == "Add" else path.gain)),)


def _note_last_digits(reading: Reading, node: Node, operand: Value, path: _Path) -> None:
    """Note what would make a narrower type lose a large input's meaning."""
    if node.op == "Cast":
        reading.to_float |= node.attrs["to"] in dtypes.FLOATS
    elif operand.dtype == dtypes.DOUBLE and node.op not in _CARRIERS:
        reading.in_float64 = True
    if node.op in ("Sin", "Cos", "Tan"):
        reading.frequency = max(reading.frequency, abs(path.gain))
    elif node.op == "Mod" or (node.op == "Sub" and all(value.from_data for value in node)):
        reading.cancels |= operand.dtype == dtypes.DOUBLE or (node.op == "Sub" and all(map(_is_input, node)))


def _is_input(value: Value) -> bool:
    while value.node is not None and value.node.op in _CARRIERS:
        value = value.node[0]
    return value.node is None and value.tensor is None
