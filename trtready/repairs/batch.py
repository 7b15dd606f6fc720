"""A batch size that the export wrote into constants."""

from collections.abc import Sequence

from trtready.graph import Node, Value, dims
from trtready.graph.dims import Dim
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Phase, rule


@rule("Reshape", kind="interpretation", phase=Phase.MEND)
def baked_batch(node: Node, op: Ops) -> Value | None:
    """A Reshape's target holds the batch size of the export, though the input's batch is dynamic.

    The target takes the real batch size. A target with a -1 runs at any batch, so it is changed only under
    `--dynamic-batch`, or when the original runs at one batch size only.
    The result is checked by running a batch, and its rows one by one through the original.
    """
    x, items, settings = node[0], node[1].items, op.settings
    if settings.batch is None or not items or x.shape is None or 0 in x.dims or 0 in items[x.rank :]:
        return None
    batch, exported = dims.resolve(settings.batch[0]), settings.batch[1]
    target = [x.dims[axis] if size == 0 else size for axis, size in enumerate(items)]
    if isinstance(batch, int) or any(set(dims.symbols_of(size)) & batch.symbols for size in target):
        return None
    holder = next((axis for axis, dim in enumerate(x.dims) if type(dims.exact_quotient(dim, batch)) is int), None)
    if holder is None or not isinstance(before := dims.product(x.dims[:holder]), int):
        return None
    if -1 not in target:
        found = dims.exact_quotient(dims.product(target) * batch, dims.product(x.dims))
        exported = found if isinstance(found, int) else 0
    axis = _batch_axis(target, before, exported or 1) if exported > 0 or -1 in target else None
    if axis is None:
        return None
    if -1 in target and not settings.free_every_batch:
        op.suspect_batch()
        return None
    per_row, size = dims.exact_quotient(x.dims[holder], batch), target[axis]
    assert isinstance(per_row, int) and isinstance(size, int)
    freed = op.Mul(op.Div(op.dim(x, holder), per_row), size // (exported or 1))
    return op.Reshape(x, [op.Slice(node[1], [0], [axis]), freed, op.Slice(node[1], [axis + 1], [len(target)])])


def _batch_axis(target: Sequence[Dim], before: int, exported: int) -> int | None:
    """Return the target's axis that lies where the batch lay in memory."""
    reach = 1
    for axis, size in enumerate(target):
        if not isinstance(size, int) or size < 1:
            return None
        if size % exported == 0 and (reach == before or reach * size > before):
            return axis
        reach *= size
    return None
