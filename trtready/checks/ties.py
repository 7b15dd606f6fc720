"""Differences that come only from the order of equal values, which a GPU kernel may choose freely."""

import numpy as np

from trtready.checks.compare import compare, is_float
from trtready.checks.inputs import Arrays
from trtready.checks.tolerance import Tolerance
from trtready.graph import Model, Node, Value, dims
from trtready.graph.dtypes import Array

_MOST_ROWS = 4096


def chooser(value: Value) -> Node | None:
    """The ArgMax, ArgMin or TopK whose indices this is, perhaps cast or reshaped."""
    while (node := value.made_by("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")) is not None:
        value = node[0]
    node = value.made_by("ArgMax", "ArgMin", "TopK")
    return node if node and value is node.outputs[-1] else None


def is_tie(node: Node, scores: Array, got: Array, want: Array, tolerance: Tolerance) -> bool:
    """Whether the two sets of indices pick scores that are equal, within the tolerance, and pick none twice."""
    axis = node.attrs.get("axis", -1 if node.op == "TopK" else 0)
    if got.shape != want.shape or not 0 <= got.min() <= got.max() < scores.shape[axis]:
        return False
    shape = list(scores.shape)
    shape[axis] = -1
    ours, theirs = (indices.astype(np.int64).reshape(shape) for indices in (got, want))
    distinct = np.diff(np.sort(ours, axis), axis=axis).all()
    picked = [np.take_along_axis(scores, indices, axis) for indices in (ours, theirs)]
    return bool(distinct) and compare("", picked[0], picked[1], Tolerance(tolerance.arithmetic)).passed


def reorder_rows(model: Model, got: Arrays, want: Arrays, tolerance: Tolerance) -> Arrays | None:
    """Put a list of detections in the reference's order, where only rows with equal scores have changed places."""
    groups: dict[dims.Dim, list[str]] = {}
    for name, value in zip(model.output_names, model.graph.outputs, strict=True):
        if value.shape and dims.from_data(value.dims[0]) and name in want and got[name].shape == want[name].shape:
            groups.setdefault(dims.resolve(value.dims[0]), []).append(name)
    result = dict(got)
    for names in groups.values():
        scores = [n for n in names if want[n].ndim == 1 and is_float(want[n]) and np.all(np.diff(want[n]) <= 0)]
        count = len(want[names[0]])
        if (
            not scores
            or not 1 < count <= _MOST_ROWS
            or not compare(scores[0], got[scores[0]], want[scores[0]], tolerance).passed
        ):
            continue
        ours, theirs = (
            np.hstack([side[n].reshape(count, -1)[:, :16].astype("d") for n in names]) for side in (got, want)
        )
        order = [int(np.abs(ours - row).sum(axis=1).argmin()) for row in theirs]
        if len(set(order)) == count:
            result |= {name: got[name][order] for name in names}
    return result if any(result[name] is not got[name] for name in got) else None
