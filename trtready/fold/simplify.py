"""Drop operators that do exactly nothing, and shorten chains.

A simplification returns the value that stands for the node's output, or edits the node and returns None.
"""

from collections.abc import Callable

import numpy as np

from trtready.graph import Model, Node, Value, dims, dtypes, is_random
from trtready.shapes.registry import known_ints

Simplification = Callable[[Node, Model], Value | None]
SIMPLIFICATIONS: dict[str, Simplification] = {}


def _simplifies(ops: str) -> Callable[[Simplification], Simplification]:
    def register(function: Simplification) -> Simplification:
        SIMPLIFICATIONS.update(dict.fromkeys(ops.split(), function))
        return function

    return register


def _same(x: Value, node: Node) -> Value | None:
    """`x`, if it has the output's type and shape."""
    return x if x.shape is not None and x.shape == node.output.shape and x.dtype == node.output.dtype else None


def _all_equal(value: Value, number: int) -> bool:
    tensor = value.tensor
    return tensor is not None and tensor.size <= 64 and bool(np.all(tensor.numpy() == number))


@_simplifies("Identity")
def identity(node: Node, model: Model) -> Value | None:
    return node[0]


@_simplifies("Expand Tile Flatten Squeeze Unsqueeze Split Sum Mean Max Min")
def same_shape(node: Node, model: Model) -> Value | None:
    alone = len(node.inputs) == 1 or node.op not in ("Sum", "Mean", "Max", "Min")
    return _same(node[0], node) if alone and len(node.outputs) == 1 else None


@_simplifies("Dropout")
def dropout(node: Node, model: Model) -> Value | None:
    return None if is_random(node) or len(node.outputs) > 1 else node[0]


@_simplifies("Slice")
def whole_slice(node: Node, model: Model) -> Value | None:
    steps = node.optional(4)
    return _same(node[0], node) if steps is None or _all_equal(steps, 1) else None


@_simplifies("Pad")
def no_padding(node: Node, model: Model) -> Value | None:
    return node[0] if _all_equal(node[1], 0) else None


@_simplifies("Cast")
def cast(node: Node, model: Model) -> Value | None:
    x, to = node[0], node.attrs["to"]
    if x.dtype == to:
        return x
    inner = x.made_by("Cast")
    return inner[0] if inner and inner[0].dtype == to and holds_exactly(x.dtype, to) else None


def holds_exactly(wide: int, narrow: int) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if narrow == dtypes.BOOL:
        return wide in dtypes.INTEGERS or wide in dtypes.FLOATS
    if narrow in dtypes.FLOATS:
        return wide in dtypes.FLOATS and dtypes.bits(wide) > dtypes.bits(narrow)
    if narrow in dtypes.INTEGERS and wide in dtypes.FLOATS:
        return dtypes.bits(wide) > dtypes.bits(narrow)
    return {narrow, wide} <= dtypes.INTEGERS and bool(np.can_cast(dtypes.to_numpy(narrow), dtypes.to_numpy(wide)))


@_simplifies("Add Sub Mul Div And Or")
def neutral_operand(node: Node, model: Model) -> Value | None:
    """Adding 0 to a float is left alone: it turns -0 into 0."""
    a, b = node[0], node[1]
    if (a.tensor is None and b.tensor is None) or a.dtype != b.dtype:
        return None
    if node.op in ("Add", "Sub") and a.dtype not in dtypes.INTEGERS:
        return None
    neutral = int(node.op in ("Mul", "Div", "And"))
    if _all_equal(b, neutral):
        return _same(a, node)
    return _same(b, node) if node.op not in ("Sub", "Div") and _all_equal(a, neutral) else None


@_simplifies("Not")
def double_negation(node: Node, model: Model) -> Value | None:
    inner = node[0].made_by("Not")
    return inner[0] if inner and inner[0].dtype == dtypes.BOOL else None


@_simplifies("Where")
def settled_choice(node: Node, model: Model) -> Value | None:
    return _same(node[1], node) if _all_equal(node[0], 1) else _same(node[2], node) if _all_equal(node[0], 0) else None


@_simplifies("Concat")
def concat(node: Node, model: Model) -> Value | None:
    axis = node.attrs["axis"]
    parts = [value for value in node if value.shape is None or value.dims[axis] != 0] or [node[0]]
    if len(parts) < len(node.inputs) and all(value.dtype == node.output.dtype for value in node):
        node.set_inputs(parts)
    return node[0] if len(node.inputs) == 1 else None


@_simplifies("Transpose")
def transpose(node: Node, model: Model) -> Value | None:
    perm, inner = node.attrs.get("perm"), node[0].made_by("Transpose")
    if perm and inner and inner.attrs.get("perm") and not inner.fault:
        perm = node.attrs["perm"] = tuple(inner.attrs["perm"][axis] for axis in perm)
        node.set_inputs([inner[0]])
    return node[0] if perm and list(perm) == list(range(len(perm))) else None


@_simplifies("Reshape")
def reshape(node: Node, model: Model) -> Value | None:
    """A computed target becomes a constant one, where 0 ("as before") and -1 ("the rest") can say the same."""
    x, target, shape = node[0], node[1], node.output.shape
    if _same(x, node):
        return x
    if target.tensor is not None or shape is None or x.shape is None or 0 in shape or target.items is None:
        return None
    numbers = [
        dim if isinstance(dim, int) else 0 if axis < x.rank and dim == x.dims[axis] else -1
        for axis, dim in enumerate(shape)
    ]
    if -1 in numbers:
        free = numbers.index(-1)
        others = dims.product(dim for axis, dim in enumerate(shape) if axis != free)
        if numbers.count(-1) > 1 or (target.items[free] != -1 and not dims.at_least(others, 1)):
            return None
    node.set_inputs([x, model.constant(np.array(numbers, np.int64))])
    node.attrs.pop("allowzero", None)
    return None


@_simplifies("Gather")
def every_element(node: Node, model: Model) -> Value | None:
    indices = known_ints(node[1]) if node[1].items is not None and node[1].rank == 1 else None
    return _same(node[0], node) if indices is not None and indices == list(range(len(indices))) else None
