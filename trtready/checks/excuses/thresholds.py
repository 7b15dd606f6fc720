"""Judge labels and masks by where the reference was near its threshold. Only the reference is run again."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from trtready.checks import tolerance as limits
from trtready.checks.compare import compare, is_float
from trtready.checks.excuses.holding import decides
from trtready.checks.excuses.noise import Noise, slack_of
from trtready.checks.excuses.pair import Assessment, Pair, unreproducible
from trtready.checks.tolerance import Tolerance
from trtready.graph import Node, Value, dtypes
from trtready.graph.dtypes import Array
from trtready.graph.operators import MOVERS, names
from trtready.graph.walk import reach, upstream
from trtready.inputs import Arrays
from trtready.profiles.cost import volume

_POINTWISE = MOVERS | names(
    "Abs Add And Cast Clip DequantizeLinear Div Max Min Mul Neg Not Or Relu Resize Sub Where Xor"
)
"""Operators through which a decision reaches an output element by element."""
_MONOTONE = names("Cast Ceil Floor Greater GreaterOrEqual Less LessOrEqual QuantizeLinear Round Sign")
_CHOOSERS = names("ArgMax ArgMin TopK")
_LABELLING = names("ArgMax ArgMin Greater GreaterOrEqual Less LessOrEqual Sign")
_RESHAPING = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
_MOST_NODES, _MOST_DECISIONS, _MOST_CANDIDATES = 64, 4, 16


def last_decisions(value: Value) -> list[Node]:
    """Return the thresholds and choices whose results reach the value element by element."""

    def is_one(node: Node) -> bool:
        return node.op in _MONOTONE | _CHOOSERS and decides(node) and _scores(node) is not None

    def before(node: Node) -> list[Node | None]:
        return [operand.node for operand in node] if node.op in _POINTWISE and not is_one(node) else []

    nodes = filter(is_one, itertools.islice(reach([value.node], before), _MOST_NODES))
    direct = _chooser(value)
    return [node for node in nodes if node.op != "TopK" or node is direct][:_MOST_DECISIONS]


def changes_too_many(pair: Pair, name: str, share: float, size: int) -> bool:
    """Whether more of a tensor's labels have changed than near ties are likely to change.

    Rounded amounts do not count, nor labels after an earlier decision, where one tie may change any number.
    """
    value = pair.typed.tensors[name]
    labelling = [node for node in last_decisions(value) if node.op in _LABELLING]
    if not labelling or any(decides(node) and node not in labelling for node in upstream([value])):
        return False
    point = pair.prepared.plan.sizing.point_of(pair.feed.shapes)
    labels = max(size if node.output.shape is None else volume(node.output.shape, point) for node in labelling)
    size = min(size, labels)  # One label may fill many elements.
    changed = share * size
    return bool(changed - limits.TIE_ERRORS * changed**0.5 > limits.TIE_SHARE * size)


def _scores(node: Node) -> Value | None:
    computed = (value for value in node if value.node and value.from_data)
    return next((value for value in computed if value.dtype in (dtypes.FLOAT, dtypes.FLOAT16)), None)


def _chooser(value: Value) -> Node | None:
    """Return the ArgMax, ArgMin or TopK whose indices this is, perhaps cast or reshaped."""
    while (node := value.made_by(*_RESHAPING)) is not None:
        value = node[0]
    node = value.made_by(*_CHOOSERS)
    return node if node and value is node.outputs[-1] else None


def allow_near_ties(found: Assessment, name: str, pair: Pair, got: Array, want: Array, tolerance: Tolerance) -> None:
    """Excuse the output if it differs only where rounding could have tipped a decision."""
    value = pair.typed.tensors[name]
    nodes = last_decisions(value)
    scores = {node: operand.name for node in nodes if (operand := _scores(node))}
    probed = pair.typed.variant(pair.typed.part(dict.fromkeys(scores.values())))
    noise = Noise(probed, pair.feed.arrays, tolerance.arithmetic, quantisation=True)
    *_, runs = noise.runs()
    if any(run[tensor].shape != clean.shape for run in runs for tensor, clean in noise.clean.items()):
        return
    slack = {
        tensor: slack_of(tensor, clean, [run[tensor] for run in runs], replace(tolerance, rtol={}, atol={}))
        for tensor, clean in noise.clean.items()
    }
    if (chooser := _chooser(value)) in scores:
        tensor = scores[chooser]
        is_near = is_tie(chooser, noise.clean[tensor], slack[tensor], got, want)
    else:
        outcomes = (
            pair.typed.probe([name], pair.feed.arrays, tipped)[name] for tipped in _tipped(scores, noise, slack)
        )
        between = not any(node.op in _CHOOSERS for node in nodes)
        is_near = compare(name, got, _closest(got, want, list(outcomes), between), tolerance).passed
    if is_near:
        found.excuse(name, "it differs only where the reference was near a tie")
        if any(noise.is_unstable(tensor, runs) for tensor in slack):
            found.gaps.append(unreproducible(name, "only its clear decisions were compared"))


def is_tie(node: Node, scores: Array, slack: Array, got: Array, want: Array) -> bool:
    """Whether two sets of indices pick scores that are equal within their slack, and pick none twice."""
    axis = node.attrs.get("axis", -1 if node.op == "TopK" else 0)
    if got.shape != want.shape or not 0 <= got.min() <= got.max() < scores.shape[axis]:
        return False
    shape = list(scores.shape)
    shape[axis] = -1
    ours, theirs = (indices.astype(np.int64).reshape(shape) for indices in (got, want))
    picked = [np.take_along_axis(scores, indices, axis).astype(np.float64) for indices in (ours, theirs)]
    allowed = sum(np.take_along_axis(slack, indices, axis) for indices in (ours, theirs))
    is_distinct = np.diff(np.sort(ours, axis), axis=axis).all()
    return bool(is_distinct and ((picked[0] == picked[1]) | (np.abs(picked[0] - picked[1]) <= allowed)).all())


def _tipped(scores: dict[Node, str], noise: Noise, slack: Arrays) -> Iterator[Arrays]:
    """Yield values for the scores, each within its slack, that tip every decision which can be tipped."""
    for node, tensor in scores.items():
        clean = noise.clean[tensor]
        allowed = slack[tensor].reshape(clean.shape)
        if node.op in _CHOOSERS:
            yield from ({tensor: favoured} for favoured in _runners_up(node, clean, allowed))
        else:
            yield from ({tensor: clean + sign * allowed} for sign in (1, -1))


def _runners_up(node: Node, scores: Array, slack: Array) -> Iterator[Array]:
    """Yield the scores moved in favour of each candidate in turn, for as long as one is near enough to win."""
    axis, sign = node.attrs.get("axis", 0), -1 if node.op == "ArgMin" else 1
    merits = sign * scores.astype(np.float64)
    order = np.argsort(-(merits + slack), axis)
    to_beat = (merits - slack).max(axis, keepdims=True)
    for rank in range(min(scores.shape[axis], _MOST_CANDIDATES)):
        candidate = np.take(order, [rank], axis)
        is_near = np.take_along_axis(merits + slack, candidate, axis) >= to_beat
        if not is_near.any():
            return
        favoured = merits.copy()
        np.put_along_axis(favoured, candidate, np.where(is_near, np.inf, -np.inf), axis)
        yield sign * favoured


def _closest(got: Array, want: Array, outcomes: Sequence[Array], between: bool) -> Array:
    """Return each element's outcome that is nearest to `got`. With `between`, any value between two counts."""
    stacked = np.stack([want, *(outcome.astype(want.dtype) for outcome in outcomes if outcome.shape == want.shape)])
    if between and want.dtype != bool:
        return np.asarray(np.clip(got.astype(want.dtype), stacked.min(0), stacked.max(0)))
    distances = np.abs(stacked.astype(np.float64) - got.astype(np.float64)) if is_float(want) else stacked != got
    return np.asarray(np.take_along_axis(stacked, distances.argmin(0)[None], 0)[0])
