"""The classical machine-learning operators that scikit-learn's converter writes, none of which TensorRT has."""

import numpy as np

from trtready.graph import Model, Node, Value, dtypes, schemas
from trtready.repairs.shared import fixed, part, size
from trtready.repairs.shared.scores import (
    classical,
    features,
    labels,
    required,
    rows,
    table,
    transformed,
    transformed_targets,
)
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, model_rule, rule
from trtready.shapes.solver import ShapeError

_PREPARING = "ArrayFeatureExtractor Binarizer FeatureVectorizer Imputer Normalizer OneHotEncoder Scaler"


@model_rule(kind="interpretation", phase=Phase.MEND)
def map_output(model: Model, op: Ops) -> None:
    """An output is a ZipMap, a list of dictionaries, which an engine cannot give. It becomes the table of scores."""
    for index, value in enumerate(model.graph.outputs):
        if (node := value.made_by(classical("ZipMap"))) and node.optional(0):
            model.graph.exit.set_input(index, node[0])
            op.overrules_original = True  # It runs, but gives no tensor to compare.
            op.record(node)
            op.note(f"The output {model.output_names[index]!r} is now a tensor, with one column for each class.")


@rule(classical(_PREPARING), kind="rounding", phase=Phase.MEND)
def feature_preparation(node: Node, op: Ops) -> Value | None:
    """A scaler, normaliser, imputer, binariser, one-hot encoder or choice of columns becomes standard operators."""
    x, attrs = node[0], node.attrs
    if x.dtype == dtypes.STRING:
        return None
    match schemas.split(node.op)[1]:
        case "ArrayFeatureExtractor":
            return op.Gather(features(op, x, x.dtype), op.Reshape(node[1], [-1]), axis=-1)
        case "Binarizer":
            return op.cast(op.Greater(x, attrs.get("threshold", 0.0)), x.dtype)
        case "FeatureVectorizer":
            if len(attrs.get("inputdimensions", ())) != len(list(node)):
                raise ShapeError("does not give a width for each input")
            parts = zip((op.Flatten(features(op, value)) for value in node), attrs["inputdimensions"], strict=True)
            return op.Concat(*(op.Pad(v, [0, 0, 0, op.Sub(width, size(op, v, 1))]) for v, width in parts), axis=1)
        case "Imputer":
            kind = "float" if x.dtype in dtypes.FLOATS else "int64"
            missing = attrs.get(f"replaced_value_{kind}", 0)
            is_missing = op.IsNaN(x) if np.isnan(missing) else op.Equal(x, missing)
            return op.Where(is_missing, required(node, f"imputed_value_{kind}s"), x)
        case "Normalizer":
            x = op.cast(x, dtypes.FLOAT)
            (norm,) = op.multi(f"Reduce{attrs.get('norm', 'MAX').capitalize()}", 1, x, [-1])
            return op.Div(x, op.Where(op.Equal(norm, 0), 1, norm))
        case "OneHotEncoder":
            categories = required(node, "cats_int64s")
            if len(set(categories)) < len(categories):
                raise Decline("it lists a category twice")
            return op.cast(op.Equal(op.Unsqueeze(op.cast(x, dtypes.INT64), [-1]), categories), dtypes.FLOAT)
    x = x if x.dtype == dtypes.DOUBLE else op.cast(x, dtypes.FLOAT)
    return op.cast(op.Mul(op.Sub(x, attrs.get("offset", 0.0)), attrs.get("scale", 1.0)), dtypes.FLOAT)


@rule(classical("LabelEncoder"), kind="exact", phase=Phase.MEND)
def numeric_labels(node: Node, op: Ops) -> Value | None:
    """A LabelEncoder maps numbers to numbers. It becomes a binary search in its sorted keys."""
    x = node[0]
    keys, values = (
        table(node, *(f"{side}_{kind}" for kind in ("int64s", "floats", "tensor"))) for side in ("keys", "values")
    )
    if not keys.size or not values.size or {keys.dtype.kind, values.dtype.kind} - set("if"):
        return None
    if keys.shape != values.shape:
        raise ShapeError(f"has {keys.size} keys and {values.size} values")
    if values.dtype.kind == "i":
        dtype, default = dtypes.INT64, table(node, "default_tensor", "default_int64", default=-1)
    else:
        dtype, default = dtypes.FLOAT, table(node, "default_tensor", "default_float", default=0.0)
    if "values_tensor" in node.attrs:
        dtype = dtypes.from_numpy(values.dtype)
    _, order = np.unique(keys, return_index=True)  # Of equal keys, ONNX Runtime keeps the first.
    place, found = _search(op, x, op.constant(keys[order], x.dtype))
    result = op.Where(
        found, op.Gather(op.constant(values[order], dtype), place), op.constant(default.reshape(()), dtype)
    )
    return op.Where(op.IsNaN(x), values[order[-1]].item(), result) if np.isnan(keys[order[-1]]) else result


def _search(op: Ops, x: Value, keys: Value) -> tuple[Value, Value]:
    """Return the place of each element among sorted keys, by binary search, and whether it is there."""
    count, place = fixed(keys, 0, "number of keys"), op.full(op.Shape(x), 0, dtypes.INT64)
    for bit in reversed(range((count - 1).bit_length())):
        further = op.Min(op.Add(place, 1 << bit), count - 1)
        place = op.Where(op.LessOrEqual(op.Gather(keys, further), x), further, place)
    return place, op.Equal(op.Gather(keys, place), x)


@rule(classical("LinearClassifier LinearRegressor"), kind="rounding", phase=Phase.MEND)
def linear_model(node: Node, op: Ops) -> Value | list[Value]:
    """A linear classifier or regressor becomes a Gemm, with its transform and its choice of label."""
    x, intercepts = features(op, node[0]), table(node, "intercepts", default=[0.0])
    classifies, transform = node.op.endswith("Classifier"), node.attrs.get("post_transform", "NONE")
    weights = rows(node, "coefficients", len(intercepts) if classifies else node.attrs.get("targets", 1))
    scores = op.Gemm(x, op.constant(weights, dtypes.FLOAT), op.constant(intercepts, dtypes.FLOAT), transB=1)
    if not classifies:
        return transformed_targets(op, scores, len(weights), transform)
    if len(weights) == 1:
        raise Decline("it has one row of coefficients for two classes, which runtimes read differently")
    return [op.Gather(labels(node, op), op.ArgMax(scores, axis=1, keepdims=0)), transformed(op, scores, transform)]


@rule("TfIdfVectorizer", kind="rounding")
def n_gram_counts(node: Node, op: Ops) -> Value | None:
    """TensorRT lacks TfIdfVectorizer. N-grams of token ids are looked up token by token, and their hits counted."""
    attrs = node.attrs
    if "pool_int64s" not in attrs:
        return None
    x, pool, columns = features(op, node[0], dtypes.INT64), table(node, "pool_int64s"), table(node, "ngram_indexes")
    by_length = list(enumerate(np.split(pool, attrs["ngram_counts"][1:]), 1))
    listed = sum(len(grams) // n for n, grams in by_length)
    if not 0 < listed <= len(columns) or any(len(grams) % n for n, grams in by_length):
        raise ShapeError("has a pool of n-grams that does not fit their counts and indexes")
    width, length, done, hits = int(columns.max()) + 1, size(op, x, 1), 0, []
    for n, grams in by_length:
        own, done = columns[done : done + len(grams) // n], done + len(grams) // n
        if len(grams) and attrs["min_gram_length"] <= n <= attrs["max_gram_length"]:
            for gap in range(1, attrs["max_skip_count"] + 2 if n > 1 else 2):
                count = op.Max(op.Sub(length, (n - 1) * gap), 0)
                tokens = [part(op, x, 1, step * gap, op.Add(count, step * gap)) for step in range(n)]
                hits.append(_column_of(op, tokens, grams.reshape(-1, n), own, width))
    zeros = op.full([size(op, x, 0), width + 1], 0, dtypes.FLOAT)
    if hits:
        found = op.Concat(*hits, axis=1)
        zeros = op.ScatterElements(zeros, found, op.full(op.Shape(found), 1, dtypes.FLOAT), axis=1, reduction="add")
    counts = part(op, zeros, 1, 0, width)
    if attrs["mode"] == "IDF":
        counts = op.Min(counts, 1)
    if attrs["mode"] != "TF" and "weights" in attrs:
        counts = op.Mul(counts, _weights_by_column(table(node, "weights"), columns))
    return op.Squeeze(counts, [0]) if node[0].rank == 1 else counts


def _weights_by_column(weights: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return each output column's weight, given those of the n-grams in the pool's order."""
    if weights.shape != columns.shape:
        raise ShapeError(f"has {weights.size} weights for {columns.size} n-grams")
    by_column = np.ones(columns.max() + 1, np.float32)
    by_column[columns] = weights
    if not np.array_equal(by_column[columns], weights.astype(np.float32)):
        raise Decline("it counts n-grams of different weights in one column")
    return by_column


def _column_of(op: Ops, tokens: list[Value], grams: np.ndarray, columns: np.ndarray, missing: int) -> Value:
    """Return the output column of the n-gram at each position, or `missing`.

    The n-grams form a trie. A state and the next token's place in the vocabulary give the next state.
    """
    vocabulary = np.unique(grams)
    states, state, alive = np.zeros(len(grams), np.int64), op.constant(0), op.constant(True)
    for step, token in enumerate(tokens):
        place, listed = _search(op, token, op.constant(vocabulary))
        keys, states = np.unique(
            states * len(vocabulary) + np.searchsorted(vocabulary, grams[:, step]), return_inverse=True
        )
        state, follows = _search(op, op.Add(op.Mul(state, len(vocabulary)), place), op.constant(keys))
        alive = op.And(alive, op.And(listed, follows))
    by_state = np.zeros(states.max() + 1, np.int64)
    by_state[states] = columns
    return op.Where(alive, op.Gather(by_state, state), missing)
