"""Signs that float64 arithmetic was written for inputs so large that only their last digits matter."""

import math
from typing import NamedTuple

import numpy as np

from trtready.graph import Model, Node, Value, dtypes
from trtready.graph.dtypes import Array
from trtready.graph.operators import MOVERS, names
from trtready.target.types import data_of

COMPARING = names("Equal Greater GreaterOrEqual Less LessOrEqual")

_AVERAGING = names("CumSum ReduceMean ReduceSum")
_KEEPING = MOVERS | _AVERAGING | names("Abs Cast Clip Floor Max Min Neg ReduceMax ReduceMin TopK Where")
"""Operators whose results are as large as their operands."""
_CENTRING = names("InstanceNormalization LayerNormalization MeanVarianceNormalization")
_DEEPEST = 8
_LARGEST_OFFSET = 4096
"""Beside an offset of this many units of the result, float32 keeps about four decimals."""
_MINUTE = 60
_USUAL_PERIODS = (0.1, 400)
"""Periods of inputs that are small themselves: up to angles in degrees, and days of the year."""


class _Source(NamedTuple):
    """The input whose elements a tensor holds."""

    dtype: int
    """The type that the file declares for the input."""
    factor: float = 1.0
    """The largest constant by which the elements have been multiplied."""


def needs_every_digit(node: Node, model: Model) -> str:
    """Return what a float64 node does that float32 may not be enough for, or nothing."""
    if node.op == "Sub" and _is_variance(node):
        return "takes a variance as the difference of two large squares"
    if node.origin[1] == "Det" and node.op == "Mul":
        return "takes a determinant, which may leave the range of float32"
    if node.op in ("Add", "Sub", "Mod") or node.op in COMPARING:
        return _of_two_operands(node, model)
    source = _source(node[0], model) if node.optional(0) else None
    if source is None:
        return ""
    if node.op in ("Cos", "Sin", "Tan") and _is_long_phase(source):
        return "takes the phase of an input"
    rounds = node.op in ("Ceil", "Floor", "Round") or (node.op == "Cast" and node.output.dtype in dtypes.INTEGERS)
    if rounds and source.factor < 1 / (_MINUTE - 1):
        return "counts long steps of an input"
    return "subtracts its mean from a float64 input" if node.op in _CENTRING and source.dtype == dtypes.DOUBLE else ""


def _of_two_operands(node: Node, model: Model) -> str:
    sources = [_source(value, model) for value in node]
    if node.op == "Mod":
        return "takes the remainder of an input" if any(sources) else ""
    if all(sources) and node.op != "Add":
        is_double = any(source and source.dtype == dtypes.DOUBLE for source in sources)
        return "subtracts or compares float64 inputs" if is_double else ""
    offsets = next((value.const for value in node if value.const is not None), None)
    if offsets is None or not any(sources):
        return ""
    sizes = np.abs(np.where(np.isfinite(offsets), offsets, 0))
    if node.op in COMPARING:
        return "compares an input with a large number" if (sizes > dtypes.EXACT_IN_FLOAT).any() else ""
    is_large = (sizes > dtypes.EXACT_IN_FLOAT).any() or _in_final_units(node.output, sizes) > _LARGEST_OFFSET
    return "takes a large offset from an input" if is_large else ""


def _source(x: Value, model: Model, steps: int = _DEEPEST) -> _Source | None:
    """Return the float64 or int64 input whose elements `x` holds, perhaps scaled, shifted a little or averaged."""
    node = x.node
    if node is None:
        declared = model.declared.get(x.name) if x.tensor is None else None
        dtype = declared.type.tensor_type.elem_type if declared else dtypes.UNKNOWN
        return _Source(dtype) if dtype in (dtypes.DOUBLE, dtypes.INT64) else None
    if node.fault or not steps:
        return None
    if node.op in _KEEPING:
        return _source(data_of(node), model, steps - 1)
    if scaling := _scaling(node):
        inner = _source(scaling[0], model, steps - 1)
        return inner and inner._replace(factor=inner.factor * float(scaling[1].max()))
    if node.op in ("Add", "Sub"):
        for operand, other in ((node[0], node[1]), (node[1], node[0])):
            if other.const is not None and (np.abs(other.const) <= _LARGEST_OFFSET).all():
                return _source(operand, model, steps - 1)
    return None


def _scaling(node: Node) -> tuple[Value, Array] | None:
    """Return the operand and the sizes of the factors, if the node multiplies one by constants."""
    if node.op not in ("Div", "MatMul", "Mul"):
        return None
    x, factors = (node[1], node[0]) if node.op == "Mul" and node[0].tensor else (node[0], node[1])
    if not factors.tensor or not factors.tensor.size:
        return None
    if node.op == "MatMul" and (factors.rank != 2 or factors.dims[0] != 1):  # One row makes it an outer product.
        return None
    sizes = np.abs(factors.tensor.numpy().astype(np.float64))
    with np.errstate(divide="ignore"):
        return x, 1 / sizes if node.op == "Div" else sizes


def _in_final_units(x: Value, sizes: Array, steps: int = _DEEPEST) -> float:
    """Return the largest of `sizes`, once it is scaled as the readers of `x` scale that."""
    found = []
    for reader in x.consumers() if steps else ():
        scaling = _scaling(reader)
        if reader.op == "Cast":
            found.append(_in_final_units(reader.output, sizes, steps - 1))
        elif scaling and scaling[0] is x:
            factors = scaling[1] if scaling[1].size == sizes.size else scaling[1].max()
            found.append(_in_final_units(reader.output, sizes.reshape(-1) * np.reshape(factors, -1), steps - 1))
        else:
            found.append(float(sizes.max(initial=0)))
    return max(found, default=float(sizes.max(initial=0)))


def _is_long_phase(source: _Source) -> bool:
    """Whether a sine of the scaled input looks meant for times. Embeddings of positions start at a factor of 1."""
    if source.dtype == dtypes.INT64:
        return source.factor != 1
    period = 2 * math.pi / source.factor if source.factor else 1
    return not _USUAL_PERIODS[0] < period < _USUAL_PERIODS[1] or math.isclose(period, _MINUTE, rel_tol=1e-6)


def _is_variance(node: Node) -> bool:
    """Whether a Sub has the form `mean(x * x) - mean(x) * mean(x)`."""
    squares, mean = _unscaled(node[0]), _squared(_unscaled(node[1]))
    total = squares.made_by(*_AVERAGING, "AveragePool", "GlobalAveragePool")
    is_sum_of_squares = squares.made_by("ReduceSumSquare") or (total and _squared(total[0]))
    return bool(is_sum_of_squares and mean and node.output.from_data)


def _unscaled(x: Value) -> Value:
    """Return the tensor from which `x` is made by casts and constant factors."""
    while x.node and not x.node.fault and (x.node.op == "Cast" or _scaling(x.node)):
        x = x.node[1] if x.node[0].tensor and x.node.op == "Mul" else x.node[0]
    return x


def _squared(x: Value) -> Value | None:
    """Return the tensor of which `x` is the square, or a product as in a covariance."""
    node = _unscaled(x).made_by("Mul", "Pow")
    if node is None or (node.op == "Pow" and (node[1].const is None or (node[1].const != 2).any())):
        return None
    return node[0]
