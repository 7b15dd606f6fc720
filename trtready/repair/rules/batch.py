"""A batch size that the export wrote into constants."""

import math

from trtready.graph import Node, Value, dims
from trtready.repair.builder import Builder
from trtready.repair.rule import Phase, rule


@rule("Reshape", kind="interpretation", phase=Phase.MEND)
def baked_batch(node: Node, op: Builder) -> Value | None:
    """A Reshape's target holds the batch size of the export, though the input's batch is dynamic.

    The target takes the real batch size. A target with a -1 runs at any batch, so it is changed only under
    `--dynamic-batch`, or when an output that is declared with the batch would otherwise lose it.
    The result is checked by running a batch, and its rows one by one through the original.
    """
    x, target = node[0], node[1].ints
    if op.settings.batch is None or not target or x.shape is None or 0 in target:
        return None
    batch, exported = dims.resolve(op.settings.batch[0]), op.settings.batch[1]
    holder = next((axis for axis, dim in enumerate(x.dims) if dims.exact_quotient(dim, batch) is not None), None)
    if isinstance(batch, int) or holder is None or 0 in x.dims:
        return None
    row, before = dims.exact_quotient(dims.product(x.dims), batch), dims.product(x.dims[:holder])
    if -1 in target:
        exported = (exported or 1) if op.settings.free_every_batch else 0
    elif isinstance(row, int) and math.prod(target) % row == 0:
        exported = math.prod(target) // row
    else:
        return None
    axis = _batch_axis(target, before, exported) if exported and isinstance(before, int) else None
    per_row = dims.exact_quotient(x.dims[holder], batch)
    if axis is None or not isinstance(per_row, int):
        return None
    size = op.Mul(op.Div(op.dim(x, holder), per_row), target[axis] // exported)
    return op.Reshape(x, [*target[:axis], size, *target[axis + 1 :]])


def _batch_axis(target: list[int], before: int, exported: int) -> int | None:
    """The target's axis that lies where the batch lay in memory."""
    for axis, size in enumerate(target):
        if size == -1:
            return None
        reach = math.prod(target[: axis + 1])
        if size % exported == 0 and (reach > before or (math.prod(target[:axis]) == before)):
            return axis
    return None
