"""Evaluate one node on constants. The common operators are NumPy calls; ONNX's reference evaluator has the rest."""

import warnings
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx

from trtready.graph import Node, dtypes, schemas
from trtready.graph.dtypes import Array
from trtready.graph.operators import names
from trtready.graph.save import write_node
from trtready.shapes.operators.indexing import python_slice

RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
_MISJUDGED = names("""
    AffineGrid AveragePool ConvTranspose DFT GRU GridSample LSTM LpPool MaxPool MaxUnpool QLinearConv QLinearMatMul RNN
    Resize TfIdfVectorizer
""")
"""Operators of which onnx.reference gets some valid forms wrong, as the fuzzer has shown."""


def _divide(a: Array, b: Array) -> Array:
    if dtypes.from_numpy(a.dtype) not in dtypes.INTEGERS:
        return np.asarray(a / b)
    return np.asarray((a - np.fmod(a, b)) // b)


def _clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    largest = np.finfo(x.dtype).max  # A bound that is left out is the type's last finite number.
    return np.asarray(np.clip(x, -largest if low is None else low, largest if high is None else high))


def _slice(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    index = [slice(None)] * x.ndim
    for position, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = position if axes is None else int(axes[position])
        index[axis] = python_slice(x.shape[axis], start, end, 1 if steps is None else int(steps[position]))
    return x[tuple(index)]


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Div": _divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": lambda *arrays: reduce(np.maximum, arrays),
    "Min": lambda *arrays: reduce(np.minimum, arrays),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sin": np.sin,
    "Slice": _slice,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tile": np.tile,
    "Where": np.where,
}


def quick_kernel(node: Node) -> Callable[..., Any] | None:
    """Return our own kernel for a node with one output of known shape, as a function of its operands."""
    attrs, shape = node.attrs, node.output.sizes
    if shape is None:
        return None
    if node.op in RESHAPES:
        return lambda x, *_: x.reshape(shape)
    match node.op:
        case "Cast" if {node[0].dtype, attrs["to"]} <= dtypes.PLAIN:
            return lambda x: x
        case "Clip" if node[0].dtype in dtypes.FLOATS & dtypes.PLAIN and not attrs:
            return lambda x, *bounds: _clip(x, *bounds).reshape(shape)
        case "Transpose":
            return lambda x: x.transpose(attrs.get("perm") or None)
        case "Concat":
            return lambda *parts: np.concatenate([part for part in parts if part.size] or parts, attrs["axis"])
        case "Gather":
            return lambda x, indices: np.take(x, indices, attrs.get("axis", 0))
        case "Expand":
            return lambda x, _: np.broadcast_to(x, shape)
        case "ConstantOfShape":
            return lambda _: np.broadcast_to(attrs["value"].numpy().reshape(()) if "value" in attrs else 0, shape)
        case "Range" if node[0].dtype in dtypes.INTEGERS:
            return lambda start, _, step: start.reshape(()) + step.reshape(()) * np.arange(shape[0])
    return _FUNCTIONS.get(node.op)


def is_defined(node: Node) -> bool:
    """Whether the node has a result for these operands. If not, it stays for the runtimes to judge."""
    if node.op == "Gather":
        indices, size = node[1].const, node[0].dims[node.attrs.get("axis", 0)]
        if indices is None or node[1].dtype not in dtypes.INTEGERS or not isinstance(size, int):
            return False
        return bool(((-size <= indices) & (indices < size)).all())
    if node.op == "ReduceMean":
        return 0 not in node[0].dims
    if node.op == "Pow" and {node[0].dtype, node[1].dtype} <= dtypes.INTEGERS:
        return min(node[1].ints or [0]) >= 0
    return True


def run_quick(kernel: Callable[..., Any], operands: Sequence[Array | None], dtype: int) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(kernel(*operands)).astype(dtypes.to_numpy(dtype), copy=False)


def is_left_to_the_runtimes(op: str) -> bool:
    """Whether onnx.reference cannot be trusted with the operator. The rules or the builder fold such a node."""
    return op in _MISJUDGED or op.startswith("ai.onnx.ml::")


def run_reference(node: Node, opsets: dict[str, int]) -> list[Array] | None:
    """Return the node's results on onnx.reference, or None if that fails in any way, which is no fault of ours."""
    from onnx.reference import ReferenceEvaluator

    proto = onnx.NodeProto()
    write_node(node, proto)
    feed = {name: value.const for name, value in zip(proto.input, node.inputs, strict=True) if value}
    if node.op == "HammingWindow" and "alpha" not in node.attrs:  # From an opset whose coefficients were fixed.
        proto.attribute.extend(map(onnx.helper.make_attribute, ("alpha", "beta"), (25 / 46, 21 / 46)))
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            results = ReferenceEvaluator(proto, opsets={**opsets, "": schemas.LATEST}).run(None, feed)
            pairs = zip(node.outputs, results, strict=True)
            return [np.asarray(result).astype(dtypes.to_numpy(value.dtype)) for value, result in pairs]
        except MemoryError:
            raise
        except Exception:
            return None
