"""Tree ensembles, walked for every sample and tree at once, one level at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtready.graph import Node, Value, dtypes
from trtready.graph.dtypes import Array
from trtready.repairs.shared import fixed, part, size
from trtready.repairs.shared.scores import (
    classical,
    features,
    labels,
    required,
    table,
    transformed,
    transformed_targets,
)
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
        forest, targets = _indexed_forest(node), required(node, "n_targets")
        scores = _scores(op, _leaves(op, x, forest), forest, targets, aggregate, x.dtype)
        return op.cast(transformed_targets(op, scores, targets, transform), node[0].dtype)
    transform, base = attrs.get("post_transform", "NONE"), table(node, "base_values", default=[0.0]).astype(np.float32)
    if node.op.endswith("Regressor"):
        forest, aggregate = _listed_forest(node, "target"), attrs.get("aggregate_function", "SUM")
        targets = required(node, "n_targets")
        leaves = _leaves(op, x, forest)
        scores = op.Add(_scores(op, leaves, forest, targets, aggregate), base)
        if targets > 1 and base.any():  # ONNX Runtime gives no base value to a target that no tree voted for.
            scores = op.Where(_is_voted(op, leaves, forest, range(targets)), scores, 0)
        return transformed_targets(op, scores, targets, transform)
    forest, names = _listed_forest(node, "class"), labels(node, op)
    count = fixed(names, 0, "number of classes")
    bases = table(node, "base_values").astype(np.float32)
    leaves = _leaves(op, x, forest)
    sums = _scores(op, leaves, forest, count, "SUM")
    if count == 2:
        return _two_classes(op, sums, leaves, forest, bases, names, transform)
    scores = ranked = op.Add(sums, base)
    if not bases.size and forest.votes[2].min() <= 0:  # A class that no tree voted for cannot win.
        ranked = op.Where(_is_voted(op, leaves, forest, range(count)), scores, -np.inf)
    return [op.Gather(names, op.ArgMax(ranked, axis=1, keepdims=0)), transformed(op, scores, transform)]


def _two_classes(
    op: Ops, sums: Value, leaves: Value, forest: _Forest, bases: Array, names: Value, transform: str
) -> list[Value]:
    """Return the label and scores of a binary classifier. ONNX leaves them open, so they are ONNX Runtime's.

    One score decides the label: the second class's where a tree voted for that class, and otherwise the first's.
    If all votes are for one class, the score is a probability when no weight is negative, and else a margin.
    """
    _, classes, weights = forest.votes
    has_one_class = len(np.unique(classes)) == 1
    is_probability = has_one_class and weights.min() >= 0
    first, second = part(op, sums, 1, 0, 1), part(op, sums, 1, 1)
    has_first, has_second = (_is_voted(op, leaves, forest, [index]) for index in (0, 1))
    always_has_second = has_second.const is not None and bool(has_second.const.all())
    if len(bases) > 2 or (len(bases) == 1 and not has_one_class and not always_has_second):
        raise Decline("its base values and votes are in a form for which no runtime defines the scores")

    lone = op.Add(first, bases[:1]) if bases.size else first
    if len(bases) == 2:
        second = op.Add(first, bases[1:])
        pair = op.Concat(op.Where(has_first, op.Neg(second), 0), second, axis=1)
        without_second = transformed(op, op.Pad(lone, [0, 0, 0, 1]), transform)
    else:
        pair = op.Concat(op.Where(has_first, lone, 0), second, axis=1)
        without_second = _from_one_score(op, lone, is_probability, transform)
    if always_has_second:
        deciding, scores = second, transformed(op, pair, transform)
    elif not classes.any():
        deciding, scores = lone, without_second
    else:
        deciding = op.Where(has_second, second, lone)
        scores = op.Where(has_second, transformed(op, pair, transform), without_second)

    chosen = op.cast(op.Greater(op.Squeeze(deciding, [1]), 0.5 if is_probability else 0.0), dtypes.INT64)
    if has_one_class:
        return [op.Gather(names, chosen), scores]
    op.note("A binary tree classifier votes for both classes. As in ONNX Runtime, its label is 1 for a positive score.")
    return [chosen, scores]


def _from_one_score(op: Ops, score: Value, is_probability: bool, transform: str) -> Value:
    """Return the scores of both classes, given the second's. A softmax is not applied to a lone score."""
    if transform in ("NONE", "SOFTMAX", "SOFTMAX_ZERO"):
        return op.Concat(op.Sub(1, score) if is_probability else op.Neg(score), score, axis=1)
    return transformed(op, op.Concat(op.Neg(score), score, axis=1), transform)


def _is_voted(op: Ops, leaves: Value, forest: _Forest, wanted: Sequence[int]) -> Value:
    """Return, for each sample and wanted class, whether a leaf that was reached lists a vote for it, even one of 0."""
    voters, classes, _ = forest.votes
    listed = np.zeros((len(forest.mode), len(wanted)), np.int32)
    for column, index in enumerate(wanted):
        listed[voters[classes == index], column] = 1
    is_leaf = forest.yes == np.arange(len(listed))
    if listed[is_leaf].all():
        return op.constant(True)
    return op.Greater(op.ReduceMax(op.Gather(listed, leaves), [1], keepdims=0), 0)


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


def _scores(op: Ops, reached: Value, forest: _Forest, targets: int, aggregate: str, dtype: int = dtypes.FLOAT) -> Value:
    """Return the votes of the leaves that were reached, aggregated over the trees."""
    leaves, columns, weights = forest.votes
    _check_indices(columns, targets, "target")
    extreme = aggregate in ("MIN", "MAX")
    unvoted = (np.inf if aggregate == "MIN" else -np.inf) if extreme else 0.0
    votes = np.full((len(forest.mode), targets), unvoted)
    {"MIN": np.minimum, "MAX": np.maximum}.get(aggregate, np.add).at(votes, (leaves, columns), weights)
    reduction = "ReduceMean" if aggregate == "AVERAGE" else f"Reduce{aggregate.capitalize()}"
    cast = op.Gather(op.constant(votes, dtype), reached)
    if aggregate == "SUM":  # In the order of the trees, so that a tied vote is rounded as ONNX Runtime rounds it.
        return op.Gather(op.CumSum(cast, 1), len(forest.roots) - 1, axis=1)
    (scores,) = op.multi(reduction, 1, cast, [1], keepdims=0)
    return op.Where(op.Equal(scores, unvoted), 0, scores) if extreme else scores


def _leaves(op: Ops, x: Value, forest: _Forest) -> Value:
    """Return the leaf that each sample reaches in each tree.

    Every node gets four children: for a feature below, at and above its threshold, and for a missing one.
    """
    _check_indices(np.concatenate([forest.roots, forest.yes, forest.no]), len(forest.mode), "tree node")
    _check_indices(forest.mode, len(_MODES), "mode")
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
