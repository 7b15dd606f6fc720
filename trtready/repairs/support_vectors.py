"""scikit-learn's support vector machines, as ONNX Runtime computes them."""

import math

import numpy as np

from trtready.graph import Node, Value, dtypes
from trtready.graph.dtypes import Array
from trtready.repairs.shared import clamped, size, trailing
from trtready.repairs.shared.scores import classical, features, labels, required, rows, table, transformed
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, rule
from trtready.shapes.solver import ShapeError

_LEAST_CHANCE = 1e-7
_MOST_SWEEPS = 100
_SETTLED = 0.005
"""libsvm stops coupling once no class's error reaches this, divided by the number of classes."""
_WINITZKI = 0.147
"""The constant in Winitzki's approximation of the inverse error function, which ONNX Runtime uses."""


@rule(classical("SVMRegressor"), kind="rounding", phase=Phase.MEND)
def support_vector_regressor(node: Node, op: Ops) -> Value:
    """A support vector regressor, or one-class detector, becomes its kernel and a weighted sum.

    ONNX Runtime ignores its `post_transform`, and so does this.
    """
    x, count = features(op, node[0]), node.attrs.get("n_supports")
    x = _kernel(node, op, x, count) if count else x
    scores = op.Add(op.MatMul(x, rows(node, "coefficients", 1).T), required(node, "rho")[0])
    return op.Where(op.Greater(scores, 0), 1.0, -1.0) if node.attrs.get("one_class") else scores


@rule(classical("SVMClassifier"), kind="rounding", phase=Phase.MEND)
def support_vector_classifier(node: Node, op: Ops) -> list[Value]:
    """A support vector classifier becomes its kernel, one score for each pair of classes, and a vote.

    Probabilities come from the pairs by libsvm's iteration, in a Loop. Without support vectors, it is a linear model.
    """
    x, names, counts = features(op, node[0]), labels(node, op), table(node, "vectors_per_class")
    classes = len(table(node, "classlabels_ints"))
    if classes < 2:
        raise Decline("it has fewer than two classes")
    if not counts.any():
        scores = op.Add(op.MatMul(x, rows(node, "coefficients", classes).T), required(node, "rho")[0])
        return [op.Gather(names, _linear_winner(node, op, scores, classes)), _finished(node, op, scores)]
    first, second = np.triu_indices(classes, 1)
    if len(counts) != classes or counts.min() < 0 or len(table(node, "rho")) != len(first):
        raise ShapeError(f"does not have a count of vectors for each of {classes} classes, and a rho for each pair")
    kernel = _kernel(node, op, x, int(counts.sum()))
    scores = op.Add(op.MatMul(kernel, _pair_weights(node, counts, first, second)), node.attrs["rho"])
    winner = op.Gather(names, _vote(op, scores, first, second))
    if len(table(node, "prob_a")):
        return [winner, _finished(node, op, _coupled(op, _pair_chances(node, op, scores, first, second), classes))]
    return [winner, _finished(node, op, scores) if classes > 2 else _both_sides(node, op, scores)]


def _kernel(node: Node, op: Ops, x: Value, count: int) -> Value:
    """Return the kernel between each sample and each of `count` support vectors."""
    vectors, parameters = rows(node, "support_vectors", count), node.attrs.get("kernel_params") or (0.0, 0.0, 0.0)
    if len(parameters) != 3:
        raise ShapeError(f"has {len(parameters)} kernel parameters, and takes 3")
    gamma, shift, degree = parameters
    match kind := node.attrs.get("kernel_type", "LINEAR"):
        case "LINEAR":
            return op.MatMul(x, vectors.T)
        case "RBF":
            return op.Exp(op.Mul(op.ReduceSumSquare(op.Sub(op.Unsqueeze(x, [1]), vectors), [2], keepdims=0), -gamma))
        case "POLY":
            return op.Pow(op.Add(op.Mul(op.MatMul(x, vectors.T), gamma), shift), degree)
        case "SIGMOID":
            return op.Tanh(op.Add(op.Mul(op.MatMul(x, vectors.T), gamma), shift))
    raise Decline(f"its kernel {kind!r} is not one that ONNX defines")


def _pair_weights(node: Node, counts: Array, first: Array, second: Array) -> Array:
    """Return each support vector's weight in each pair. libsvm lists, for a vector, one against every other class."""
    coefficients, owners = rows(node, "coefficients", len(counts) - 1), np.repeat(np.arange(len(counts)), counts)
    if coefficients.shape[1] != len(owners):
        raise ShapeError(f"has coefficients for {coefficients.shape[1]} support vectors, and {len(owners)} of those")
    of_first = np.where(owners == first[:, None], coefficients[second - 1], 0)
    return np.transpose(np.where(owners == second[:, None], coefficients[first], of_first))


def _vote(op: Ops, scores: Value, first: Array, second: Array) -> Value:
    """Return the class that wins most pairs. A handicap of under one vote gives a tie to the earlier class."""
    ballots = np.eye(second[-1] + 1, dtype=np.float32)
    handicaps = np.linspace(0, 0.5, len(ballots), dtype=np.float32)
    swings = op.MatMul(op.cast(op.Greater(scores, 0), dtypes.FLOAT), ballots[first] - ballots[second])
    return op.ArgMax(op.Add(swings, ballots[second].sum(0) - handicaps), axis=1, keepdims=0)


def _linear_winner(node: Node, op: Ops, scores: Value, classes: int) -> Value:
    """Return the best class. Of two, ONNX Runtime gives the second whenever either score is high enough."""
    best = op.ArgMax(scores, axis=1, keepdims=0)
    if classes > 2 or len(table(node, "prob_a")):
        return best
    top = op.ReduceMax(scores, [1], keepdims=0)
    is_high = op.GreaterOrEqual(top, 0.5) if table(node, "coefficients").min() >= 0 else op.Greater(top, 0)
    return op.Where(is_high, 1, best)


def _both_sides(node: Node, op: Ops, score: Value) -> Value:
    """Return two columns for the one score of two classes. ONNX Runtime applies no softmax to them."""
    transform = node.attrs.get("post_transform", "NONE")
    if transform == "PROBIT":
        raise Decline("ONNX Runtime leaves one of its two scores unwritten under PROBIT")
    if transform.startswith("SOFTMAX"):
        return op.Concat(op.Sub(1, score), score, axis=1)
    return transformed(op, op.Concat(op.Neg(score), score, axis=1), transform)


def _finished(node: Node, op: Ops, scores: Value) -> Value:
    """Return the scores after the node's transform."""
    transform = node.attrs.get("post_transform", "NONE")
    if transform != "PROBIT":
        return transformed(op, scores, transform)
    centred = op.Sub(op.Mul(scores, 2), 1)
    logarithm = op.Log(op.Mul(op.Sub(1, centred), op.Add(1, centred)))
    middle = op.Add(op.Mul(logarithm, 0.5), 2 / (math.pi * _WINITZKI))
    square = op.Sub(op.Sqrt(op.Sub(op.Mul(middle, middle), op.Mul(logarithm, 1 / _WINITZKI))), middle)
    return op.Mul(op.Where(op.Less(centred, 0), -math.sqrt(2), math.sqrt(2)), op.Sqrt(square))


def _pair_chances(node: Node, op: Ops, scores: Value, first: Array, second: Array) -> Value:
    """Return, at [sample, i, j], the chance by Platt's scaling that class i beats class j. The diagonal is 0."""
    pairs = len(first)
    if not len(table(node, "prob_a")) == len(table(node, "prob_b")) == pairs:
        raise ShapeError(f"does not have a prob_a and a prob_b for each of its {pairs} pairs of classes")
    chances = op.Sigmoid(op.Neg(op.Add(op.Mul(scores, node.attrs["prob_a"]), node.attrs["prob_b"])))
    chances = clamped(op, chances, _LEAST_CHANCE, 1 - _LEAST_CHANCE)
    places = np.full((second[-1] + 1,) * 2, 2 * pairs)
    places[first, second], places[second, first] = np.arange(2 * pairs).reshape(2, pairs)
    return op.Gather(op.Pad(op.Concat(chances, op.Sub(1, chances), axis=1), [0, 0, 0, 1]), places, axis=1)


def _coupled(op: Ops, chances: Value, classes: int) -> Value:
    """Return each class's probability, by the second method of Wu, Lin and Weng.

    libsvm stops well short of the exact answer, so its steps are followed one by one: each pass moves one class, and
    a sample that has settled at the start of a sweep stays as it is.
    """
    unit = op.constant(np.eye(classes, dtype=np.float32))
    diagonal = op.ReduceSum(op.Mul(chances, chances), [1], keepdims=0)
    matrix = op.Sub(op.Mul(trailing(op, diagonal, 1), unit), op.Mul(chances, op.Transpose(chances, perm=[0, 2, 1])))

    def step(index: Value, _: Value, shares: Value, moving: Value) -> list[Value]:
        turn = op.Mod(index, classes)
        slopes = op.ReduceSum(op.Mul(matrix, op.Unsqueeze(shares, [1])), [2], keepdims=0)
        errors = op.Sub(op.ReduceSum(op.Mul(shares, slopes), [1]), slopes)
        unsettled = op.GreaterOrEqual(op.ReduceMax(op.Abs(errors), [1]), _SETTLED / classes)
        moving = op.And(moving, op.Or(unsettled, op.Greater(turn, 0)))
        change = op.Unsqueeze(op.Gather(op.Div(errors, diagonal), turn, axis=1), [1])
        moved = op.Div(op.Add(shares, op.Mul(change, op.Gather(unit, turn))), op.Add(change, 1))
        going = op.Greater(op.ReduceSum(op.cast(moving, dtypes.INT32), keepdims=0), 0)
        return [going, op.Where(moving, moved, shares), moving]

    samples = size(op, chances, 0)
    start = [op.full([samples, classes], 1 / classes, dtypes.FLOAT), op.full([samples, 1], True, dtypes.BOOL)]
    return op.loop(_MOST_SWEEPS * classes, op.constant(True), start, step)[0]
