"""Tree ensembles, walked for every sample and tree at once, one level at a time."""

from typing import NamedTuple

import numpy as np

from trtready.graph import Node, Value, dtypes
from trtready.graph.dtypes import Array
from trtready.repairs.shared import size
from trtready.repairs.shared.scores import classical, features, labels, required, table, transformed
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, rule
from trtready.shapes.solver import ShapeError

_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
_EQUAL, _UNEQUAL, _MEMBER = 4, 5, 6
_IS_TRUE = np.array([[1, 1, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 1]], bool)
"""For each mode, whether a feature below, at or above the threshold takes the true branch."""
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_DEEPEST = 256
_MISSING = "nodes_missing_value_tracks_true"


class _Forest(NamedTuple):
    """The nodes of all trees, as columns with one entry for each node. A leaf is its own child."""

    roots: Array
    feature: Array
    threshold: Array
    mode: Array
    yes: Array
    no: Array
    missing_is_true: Array
    votes: tuple[Array, Array, Array]
    """A leaf, a target and a weight for each vote."""


@rule(classical("TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor"), kind="rounding", phase=Phase.MEND)
def tree_ensemble(node: Node, op: Ops) -> Value | list[Value]:
    """Forests and boosted trees, which TensorRT lacks, become one table lookup for each level, up to 256 deep."""
    attrs = node.attrs
    x = features(op, node[0], dtypes.DOUBLE if node[0].dtype == dtypes.DOUBLE else dtypes.FLOAT)
    if "tree_roots" in attrs:
        aggregate = _chosen(node, "aggregate_function", 1, _AGGREGATES)
        transform = _chosen(node, "post_transform", 0, _TRANSFORMS)
        scores = _scores(op, x, _indexed_forest(node), required(node, "n_targets"), aggregate, x.dtype)
        return op.cast(transformed(op, scores, transform), node[0].dtype)
    transform, base = attrs.get("post_transform", "NONE"), table(node, "base_values", default=[0.0]).astype(np.float32)
    if node.op.endswith("Regressor"):
        forest, aggregate = _listed_forest(node, "target"), attrs.get("aggregate_function", "SUM")
        return transformed(op, op.Add(_scores(op, x, forest, required(node, "n_targets"), aggregate), base), transform)
    forest, names = _listed_forest(node, "class"), labels(node, op)
    leaves, classes, weights = forest.votes
    count = len(names.ints or ())
    if count != 2 or len(np.unique(classes)) > 1:
        scores = op.Add(_scores(op, x, forest, count, "SUM"), base)
        return [op.Gather(names, op.ArgMax(scores, axis=1, keepdims=0)), transformed(op, scores, transform)]
    if len(base) > 1:
        raise Decline("it has one score and two base values, which runtimes read differently")
    # One score stands for both classes: a probability if no weight is negative, and else a margin.
    score = op.Add(_scores(op, x, forest._replace(votes=(leaves, classes * 0, weights)), 1, "SUM"), base)
    middle = 0.5 if weights.min() >= 0 else 0.0
    both = op.Concat(op.Sub(2 * middle, score), score, axis=1)
    chosen = op.cast(op.Greater(op.Squeeze(score, [1]), middle), dtypes.INT64)
    return [op.Gather(names, chosen), both if middle or transform != "LOGISTIC" else op.Sigmoid(both)]


def _chosen(node: Node, name: str, default: int, choices: tuple[str, ...]) -> str:
    number: int = node.attrs.get(name, default)
    if number not in range(len(choices)):
        raise ShapeError(f"has the unknown choice {number} in its attribute {name!r}")
    return choices[number]


def _check_columns(node: Node, prefix: str, columns: str, optional: str = "") -> None:
    """Raise `ShapeError` unless these attributes are the columns of one table, which has rows."""
    lengths = {len(table(node, f"{prefix}_{name}")) for name in columns.split()}
    if optional in node.attrs:
        lengths.add(len(table(node, optional)))
    if len(lengths) > 1 or 0 in lengths:
        raise ShapeError(f"has attributes '{prefix}_*' that are missing or of different lengths")


def _check_indices(indices: Array, count: int, what: str) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < count:
        raise ShapeError(f"refers to a {what} that it does not have")


def _listed_forest(node: Node, prefix: str) -> _Forest:
    """Read the older form, in which a node is known by its tree and its number."""
    _check_columns(node, "nodes", "treeids nodeids modes truenodeids falsenodeids featureids values", _MISSING)
    _check_columns(node, prefix, "treeids nodeids ids weights")
    if unknown := set(node.attrs["nodes_modes"]) - {"LEAF", *_MODES}:
        raise ShapeError(f"has the unknown mode {min(unknown)!r}")
    trees, numbers = table(node, "nodes_treeids"), table(node, "nodes_nodeids")
    span = numbers.max() + 1
    keys = trees * span + numbers
    order, own = np.argsort(keys), np.arange(len(keys))

    def find(tree: Array, number: Array) -> Array:
        return np.asarray(order.take(np.searchsorted(keys, tree * span + number, sorter=order), mode="clip"))

    modes = np.array([-1 if mode == "LEAF" else _MODES.index(mode) for mode in node.attrs["nodes_modes"]])
    yes, no = (np.where(modes < 0, own, find(trees, table(node, f"nodes_{side}nodeids"))) for side in ("true", "false"))
    leaves = find(table(node, f"{prefix}_treeids"), table(node, f"{prefix}_nodeids"))
    return _Forest(
        np.unique(trees, return_index=True)[1],
        np.where(modes < 0, 0, table(node, "nodes_featureids")),
        table(node, "nodes_values"),
        modes.clip(0),
        yes,
        no,
        table(node, _MISSING, default=own * 0),
        (leaves, table(node, f"{prefix}_ids"), table(node, f"{prefix}_weights")),
    )


def _indexed_forest(node: Node) -> _Forest:
    """Read the newer form, with leaves in a list of their own. A test of membership becomes a chain of equalities."""
    _check_columns(node, "nodes", "modes truenodeids trueleafs falsenodeids falseleafs featureids splits", _MISSING)
    _check_columns(node, "leaf", "targetids weights")
    modes, weights = table(node, "nodes_modes"), table(node, "leaf_weights")
    leaves = len(modes) + np.arange(len(weights))
    yes, no = (
        table(node, f"nodes_{s}nodeids") + table(node, f"nodes_{s}leafs") * len(modes) for s in ("true", "false")
    )
    missing = table(node, _MISSING, default=modes * 0)
    columns = (table(node, "nodes_featureids"), table(node, "nodes_splits"), modes, yes, no, missing)
    rows = [list(row) for row in zip(*(column.tolist() for column in columns), strict=True)]
    rows += [[0, 0.0, 0, leaf, leaf, 0] for leaf in leaves]
    members = table(node, "membership_values").astype(np.float64)
    sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)  # Each ends in a NaN.
    for index, values in zip(np.flatnonzero(modes == _MEMBER), sets, strict=False):
        if not values.size:
            raise ShapeError("tests membership of a set that it does not list")
        row = rows[index]
        row[1:3] = values[0], _EQUAL
        for value in values[1:-1]:
            rows.append([row[0], value, *row[2:]])
            row[4], row = len(rows) - 1, rows[-1]
    feature, threshold, mode, yes, no, missing = map(np.array, zip(*rows, strict=True))
    return _Forest(
        table(node, "tree_roots"),
        feature,
        threshold,
        mode,
        yes,
        no,
        missing,
        (leaves, table(node, "leaf_targetids"), weights),
    )


def _scores(op: Ops, x: Value, forest: _Forest, targets: int, aggregate: str, dtype: int = dtypes.FLOAT) -> Value:
    leaves, columns, weights = forest.votes
    _check_indices(columns, targets, "target")
    _check_indices(np.concatenate([forest.roots, forest.yes, forest.no]), len(forest.mode), "tree node")
    _check_indices(forest.mode, len(_MODES), "mode")
    extreme = aggregate in ("MIN", "MAX")
    unvoted = (np.inf if aggregate == "MIN" else -np.inf) if extreme else 0.0
    votes = np.full((len(forest.mode), targets), unvoted)
    {"MIN": np.minimum, "MAX": np.maximum}.get(aggregate, np.add).at(votes, (leaves, columns), weights)
    reduction = "ReduceMean" if aggregate == "AVERAGE" else f"Reduce{aggregate.capitalize()}"
    cast = op.Gather(op.constant(votes, dtype), _leaves(op, x, forest))
    if aggregate == "SUM":  # In the order of the trees, so that a tied vote is rounded as ONNX Runtime rounds it.
        return op.Gather(op.CumSum(cast, 1), len(forest.roots) - 1, axis=1)
    (scores,) = op.multi(reduction, 1, cast, [1], keepdims=0)
    return op.Where(op.Equal(scores, unvoted), 0, scores) if extreme else scores


def _leaves(op: Ops, x: Value, forest: _Forest) -> Value:
    """The leaf of each tree for each sample. A node has a child for a feature below, at, above, and missing."""
    with np.errstate(over="ignore"):
        thresholds = forest.threshold.astype(dtypes.to_numpy(x.dtype))
    truth = _IS_TRUE[forest.mode]
    rounded = 1 + (thresholds > forest.threshold) - (thresholds < forest.threshold).astype(int)
    truth[:, 1] = truth[np.arange(len(truth)), rounded]
    truth = np.column_stack([truth, (forest.missing_is_true != 0) | (forest.mode == _UNEQUAL)])
    children = op.constant(np.where(truth, forest.yes[:, None], forest.no[:, None]).reshape(-1), dtypes.INT32)
    tests, bounds = op.constant(forest.feature, dtypes.INT32), op.constant(thresholds)
    at = op.Expand(op.constant(forest.roots, dtypes.INT32), [size(op, x, 0), len(forest.roots)])
    level = forest.roots
    for _ in range(_DEEPEST):
        level = level[forest.yes[level] != level]
        if not level.size:
            return at
        value, bound = op.GatherElements(x, op.Gather(tests, at), axis=1), op.Gather(bounds, at)
        side = op.Where(op.Greater(value, bound), op.constant(2, dtypes.INT32), 3)
        side = op.Where(op.Less(value, bound), 0, op.Where(op.Equal(value, bound), 1, side))
        at = op.Gather(children, op.Add(op.Mul(at, 4), side))
        level = np.unique([forest.yes[level], forest.no[level]])
    raise Decline(f"a tree is more than {_DEEPEST} levels deep")
