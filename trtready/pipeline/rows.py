"""Check a freed batch: a batch through the prepared model must equal its rows through the untouched original."""

import numpy as np

from trtready.backends.onnxruntime import RunError
from trtready.checks.compare import compare_all
from trtready.checks.inputs import Arrays
from trtready.graph import dims
from trtready.graph.dtypes import Array
from trtready.pipeline.checks import Checks
from trtready.pipeline.trials import Running
from trtready.report.findings import Blocker, Comparison, Stage

_PARTS = 3


def check_rows(checks: Checks, stage: Stage, ours: Running, original: Running) -> None:
    job, work, sampler, tolerance = checks.job, checks.work, checks.sampler, checks.tolerance
    assert work.declared.batch
    dim, exported = work.declared.batch
    batch = dims.as_symbol(dim)
    if batch is None or all(points[0][batch] == points[2][batch] == (exported or 1) for points in work.plan.points):
        return
    trouble = "the original runs at no batch size that was tried"
    for size in [exported] if exported else range(1, 9):
        sizing = work.plan.sizing
        point = sizing.nearest(work.plan.points[0][0] | {batch: size * _PARTS}, [batch], {})
        if point is None:
            trouble = "the model's other operators allow only one batch size"
            continue
        feed = sampler.feed("rows", point)
        axes = {name: shape.index(dim) for name, shape in work.model.input_dims.items() if dim in shape}
        try:
            parts = [original.run(_part(feed.arrays, axes, index))[1] for index in range(_PARTS)]
        except RunError:
            continue
        try:
            got = ours.run(feed.arrays)[1]
        except RunError as error:
            trouble = f"the prepared model does not run a larger batch ({error})"
            break
        errors = compare_all(got, {name: _joined([part[name] for part in parts], got[name]) for name in got}, tolerance)
        job.report.comparisons.append(Comparison(stage.name, feed.label, "the original, row by row", errors))
        wrong = next((error.name for error in errors if not error.passed), None)
        if wrong is None:
            stage.reason += "; a batch equals its rows run singly"
            return
        trouble = f"output {wrong!r} of a batch is not that of its rows run singly"
        break
    stage.status, stage.reason = "failed", trouble
    node = next((repair.nodes[0] for repair in work.repairs if repair.rule == "baked_batch"), "")
    hint = f"Export the model with a dynamic batch, or keep the batch fixed: --dim {batch.name}={exported or 1}."
    job.report.blockers.append(Blocker(node, "Reshape" if node else "", f"The batch cannot be freed: {trouble}.", hint))


def _part(feed: Arrays, axes: dict[str, int], index: int) -> Arrays:
    return {name: np.split(array, _PARTS, axes[name])[index] if name in axes else array for name, array in feed.items()}


def _joined(parts: list[Array], whole: Array) -> Array:
    """Join the parts along the axis on which the whole is longer. An output without the batch must not depend on it."""
    first = parts[0]
    if first.shape == whole.shape and all(np.array_equal(first, part) for part in parts):
        return first
    axis = next((axis for axis, (a, b) in enumerate(zip(first.shape, whole.shape, strict=False)) if a != b), 0)
    try:
        return np.concatenate(parts, axis)
    except ValueError:
        return np.concatenate([part.reshape(-1) for part in parts])
