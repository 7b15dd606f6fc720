"""How much work and memory a run takes, at given input sizes."""

import math
from collections import Counter

from trtready.graph import Model, Node, Shape, Value, dims
from trtready.graph.dims import Dim, evaluate
from trtready.profiles.sizing import Point

_GUESSED_SIZE = 64
_ELEMENT_COST = 20
"""Writing one element takes about as long as this many multiply-adds."""


def multiply_adds(node: Node) -> Shape | None:
    """Return the factors of a node's count of multiply-adds, or None if it is no product or convolution."""
    if node.fault or node.op not in ("Conv", "ConvTranspose", "MatMul", "Gemm", "Attention", "LSTM", "GRU", "RNN"):
        return None
    a, b, out = node[0].shape, node[1].shape, node.output.shape
    if not a or not b or out is None:
        return None
    if node.op in ("Conv", "ConvTranspose"):
        return (*(out if node.op == "Conv" else a), *b[1:])
    if node.op == "Attention":
        return (*out, b[-2], 2)
    if node.op in ("MatMul", "Gemm"):
        return (*out, a[0 if node.attrs.get("transA") else -1])
    return (*a[:2], *b, 2)


def volume(shape: Shape, point: Point) -> int:
    """Return the number of elements of a shape. A size that depends on data is guessed."""
    return math.prod(_size(dim, point) for dim in shape)


def bytes_of(value: Value, point: Point) -> int:
    """Return a rough size of a tensor in memory, taking every element for 4 bytes."""
    return 4 * volume(value.shape or (), point)


def _size(dim: Dim, point: Point) -> int:
    size = evaluate(dim, point)
    if size is None:
        unknown = {
            s: int(min(_GUESSED_SIZE, s.high)) for s in dims.symbols_of(dim) if s not in point and s.value is None
        }
        size = evaluate(dim, point | unknown)
    return _GUESSED_SIZE if size is None else max(size, 0)


class Cost:
    """An estimate of one model's work and largest tensor, as functions of its input sizes."""

    def __init__(self, model: Model) -> None:
        nodes = list(model.graph.walk())
        self._products = Counter(shape for node in nodes if (shape := multiply_adds(node)))
        values = (*model.graph.inputs, *(value for node in nodes for value in node.outputs))
        self._tensors = Counter(value.shape for value in values if value.shape)

    def work(self, point: Point) -> int:
        """Return the work of one run, in multiply-adds."""
        products = sum(count * volume(shape, point) for shape, count in self._products.items())
        return products + _ELEMENT_COST * sum(count * volume(shape, point) for shape, count in self._tensors.items())

    def largest(self, point: Point) -> int:
        """Return the number of elements in the largest tensor."""
        return max((volume(shape, point) for shape in self._tensors), default=1)
