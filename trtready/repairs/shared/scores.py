"""What the classical machine-learning operators share."""

from typing import Any

import numpy as np

from trtready.graph import Node, Value, dtypes
from trtready.graph.dtypes import Array
from trtready.graph.tensor import Tensor
from trtready.repairs.shared.foreign import in_domains
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline
from trtready.shapes.solver import ShapeError

_ZERO_SCORE = 1e-7


def classical(names: str) -> str:
    return in_domains("ai.onnx.ml", names)


def required(node: Node, name: str) -> Any:
    """Return an attribute that the schema calls optional, and that this form of the node cannot do without."""
    if node.attrs.get(name, ()) == ():
        raise ShapeError(f"lacks its attribute {name!r}")
    return node.attrs[name]


def table(node: Node, *names: str, default: Any = ()) -> Array:
    """Return the first of these attributes that is given, as an array."""
    given = (node.attrs[key] for name in names for key in (name, f"{name}_as_tensor") if key in node.attrs)
    content = next(given, default)
    return content.numpy() if isinstance(content, Tensor) else np.asarray(content)


def rows(node: Node, name: str, count: int) -> Array:
    """Return a flat attribute as a float32 matrix of `count` rows."""
    flat = table(node, name)
    if count < 1 or not flat.size or flat.size % count:
        raise ShapeError(f"has {flat.size} numbers in its attribute {name!r}, for {count} rows")
    return flat.reshape(count, -1).astype(np.float32)


def features(op: Ops, x: Value, dtype: int = dtypes.FLOAT) -> Value:
    """Return the input as a matrix with one row for each sample."""
    return op.cast(op.Unsqueeze(x, [0]) if x.rank == 1 else x, dtype)


def labels(node: Node, op: Ops) -> Value:
    numbers = table(node, "classlabels_ints", "classlabels_int64s")
    if not numbers.size:
        raise Decline("its class labels are strings", "Train or convert the model with whole numbers as labels.")
    return op.constant(numbers, dtypes.INT64)


def transformed(op: Ops, scores: Value, transform: str) -> Value:
    match transform:
        case "NONE":
            return scores
        case "LOGISTIC":
            return op.Sigmoid(scores)
        case "SOFTMAX":
            return op.Softmax(scores, axis=1)
        case "SOFTMAX_ZERO":
            return op.Softmax(op.Where(op.Greater(op.Abs(scores), _ZERO_SCORE), scores, -np.inf), axis=1)
    raise Decline(f"its transform {transform} has no standard equal")


def transformed_targets(op: Ops, scores: Value, targets: int, transform: str) -> Value:
    """Return a regressor's results. ONNX Runtime applies no logistic or softmax to a single target."""
    return scores if targets == 1 and transform != "PROBIT" else transformed(op, scores, transform)
