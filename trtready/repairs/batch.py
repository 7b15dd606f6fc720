"""A batch size that the export wrote into constants."""

import math
from collections.abc import Sequence

import numpy as np

from trtready.graph import Node, Value, dims
from trtready.graph.dims import Dim
from trtready.repairs.shared import fixed, plus, reshaped, trailing
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Phase, rule


@rule("Reshape Conv ConvTranspose", kind="interpretation", phase=Phase.MEND)
def baked_batch(node: Node, op: Ops) -> Value | None:
    """A Reshape's target holds the batch size of the export, though the input's batch is dynamic.

    The target takes the real batch size. A target with a -1 runs at any batch, so it is changed only under
    `--dynamic-batch`, or when the original runs at one batch size only.
    The result is checked by running a batch, and its rows one by one through the original.

    The same goes for the `group` of a convolution that gives each sample its own kernel, as StyleGAN's does. It
    becomes a MatMul, which takes as many times the memory of its input or output as the kernel has elements.
    """
    return _freed_reshape(node, op) if node.op == "Reshape" else _freed_group(node, op)


def _freed_reshape(node: Node, op: Ops) -> Value | None:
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


def _freed_group(node: Node, op: Ops) -> Value | None:
    """The samples lie side by side in the channels of one, or a Reshape that was freed has moved them to axis 0."""
    if op.settings.batch is None or node.optional(1) is None or node[1].tensor or not node[0].rank == node[1].rank > 2:
        return None
    x, weights, bias, batch = node[0], node[1], node.optional(2), dims.resolve(op.settings.batch[0])
    is_folded, is_transposed = x.dims[0] == 1, node.op == "ConvTranspose"
    if isinstance(batch, int) or not (is_folded or x.dims[0] == batch):
        return None
    channels = dims.exact_quotient(x.dims[0] * x.dims[1], batch)
    own = next((dims.lifted(s) for s in dims.symbols_of(weights.dims[0])), batch)
    rows = dims.exact_quotient(weights.dims[0], own if op.solver.namesakes.pairs(own, batch) else batch)
    depth, groups = weights.dims[1], node.attrs.get("group", 1)
    if not (isinstance(channels, int) and isinstance(rows, int) and isinstance(depth, int) and channels * rows * depth):
        return None
    groups = groups // (op.settings.batch[1] or groups) if is_transposed else channels // depth
    if groups < 1 or rows % groups or channels != (rows if is_transposed else groups * depth):
        return None
    runs_at_one_size = is_folded and not is_transposed
    if not (runs_at_one_size or op.settings.free_every_batch or op.has_applied()):
        op.suspect_batch()
        return None
    samples = op.Div(op.dim(weights, 0), rows)
    result = _per_sample(node, op, reshaped(op, x, samples, channels, op.Shape(x, start=2)), groups, rows)
    filters = fixed(result, 1, "number of filters")
    result = plus(op, result, bias and trailing(op, op.Reshape(bias, [-1, filters]), x.rank - 2))
    return reshaped(op, result, 1, op.Mul(samples, filters), op.Shape(result, start=2)) if is_folded else result


def _per_sample(node: Node, op: Ops, x: Value, groups: int, rows: int) -> Value:
    """Convolve each sample with its own `rows` of the weights, which mix the channels in a MatMul.

    A convolution with a constant kernel of ones and zeros does the shifting, with the node's own strides and pads.
    """
    samples, channels, depth = op.dim(x, 0), fixed(x, 1, "number of channels"), fixed(node[1], 1, "kernel size")
    kernel = [fixed(node[1], axis, "kernel size") for axis in range(2, x.rank)]
    taps = math.prod(kernel)
    matrices = reshaped(op, node[1], samples, groups, rows // groups, depth * taps)

    def shifted(value: Value, count: int) -> Value:
        ones = np.tile(np.eye(taps), (count, 1)).reshape(count * taps, 1, *kernel)
        return op.redo(node, [value, op.constant(ones, x.dtype)], group=count)[0]

    def mixed(by: Value, value: Value, count: int) -> Value:
        grid = op.Shape(value, start=2)
        places = op.Flatten(value, axis=2)
        columns = reshaped(op, value, samples, groups, fixed(by, 3, "kernel size"), op.dim(places, 1))
        return reshaped(op, op.MatMul(by, columns), samples, count, grid)

    if node.op == "Conv":
        return mixed(matrices, shifted(x, channels), rows)
    return shifted(mixed(op.Transpose(matrices, perm=[0, 1, 3, 2]), x, groups * depth * taps), groups * depth)
