"""Operators that choose elements, and reductions."""

import operator
from functools import reduce

import numpy as np

from trtready.graph import Node, Value, dims, dtypes
from trtready.graph.dims import Dim
from trtready.shapes.operators.layout import as_array
from trtready.shapes.registry import (
    Out,
    Unknown,
    axes_of,
    axis_of,
    decided_by,
    infers,
    items_of,
    known_ints,
    sizes_of,
    with_size,
)
from trtready.shapes.solver import ShapeError, Solver

ENDLESS = 2**31 - 1
"""A slice bound this far out lies past the end of any tensor."""


def _position(index: Dim, size: Dim, low: int, high: Dim) -> Dim | None:
    """Where a slice bound lands, between `low` and `high`."""
    if isinstance(index, int) and abs(index) >= ENDLESS:
        return high if index > 0 else dims.minimum(low, high)
    if dims.at_least(index, 0):
        return dims.minimum(index, high)
    if dims.at_least(-1, index):
        return dims.minimum(dims.maximum(index + size, low), high)
    return None


def slice_length(size: Dim, start: Dim, end: Dim, step: int) -> Dim | None:
    if step > 0:
        first, last = _position(start, size, 0, size), _position(end, size, 0, size)
    else:
        last, first = _position(start, size, 0, size - 1), _position(end, size, -1, size - 1)
    if first is None or last is None:
        return None
    if step > 0 and dims.at_least(start, 0) and dims.at_least(end, start) and dims.at_least(size, end):
        first, last = start, end
    elif step > 0 and isinstance(start, int) and 0 <= start < ENDLESS:
        first = start
    return dims.ceil_divide(dims.maximum(last - first, 0), abs(step))


@infers("Slice")
def slice_(node: Node, solver: Solver) -> Out:
    x, starts, ends = node[0], items_of(node[1], solver), items_of(node[2], solver)
    given_axes, given_steps = node.optional(3), node.optional(4)
    unknown = decided_by(*node.inputs[1:])
    axes = known_ints(given_axes) if given_axes else None if starts is None else list(range(len(starts)))
    if axes is None:
        return Out([unknown._replace(high=dim) for dim in x.dims])
    axes = axes_of(axes, x.rank)
    steps = items_of(given_steps, solver) if given_steps else (1,) * len(axes)
    if any(part is not None and len(part) != len(axes) for part in (starts, ends, steps)):
        raise ShapeError("has starts, ends, axes and steps of different lengths")
    sizes: list[Dim | Unknown] = list(x.dims)
    array = as_array(x)
    for index, axis in enumerate(axes):
        start, end, step = (None if part is None else part[index] for part in (starts, ends, steps))
        if step == 0:
            raise ShapeError("has a step of 0")
        length = None
        if start is not None and end is not None and isinstance(step, int):
            length = slice_length(x.dims[axis], start, end, step)
        sizes[axis] = unknown._replace(high=x.dims[axis]) if length is None else length
        if array is not None and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
            array = array[(slice(None),) * axis + (python_slice(array.shape[axis], start, end, step),)]
        else:
            array = None
    return Out(sizes, items=None if array is None else list(array.flat))


def python_slice(size: int, start: int, end: int, step: int) -> slice:
    """Going backwards, ONNX moves a start before the first element onto it, where Python gives nothing."""
    return slice(max(start, -size) if step < 0 else start, end, step)


def _expect_to_hold(size: Dim, indices: Value, solver: Solver) -> None:
    """Hold profiles to sizes at which the largest of a range of indices lies inside an axis."""
    if indices.span and not isinstance(dims.resolve(indices.span[1] - size), int):
        solver.expect_at_least(size, indices.span[1] + 1)


@infers("Gather")
def gather(node: Node, solver: Solver) -> Out:
    x, indices = node[0], node[1]
    axis = axis_of(node.attrs.get("axis", 0), x.rank)
    numbers = known_ints(indices) if indices.items is not None else None
    if numbers:
        solver.at_least(x.dims[axis], max(max(numbers) + 1, -min(numbers)))
    else:
        _expect_to_hold(x.dims[axis], indices, solver)
    items = None
    if numbers is not None and x.items is not None:
        if x.rank == 1:
            items = [x.items[number] for number in numbers]
        elif (array := as_array(x)) is not None:
            items = list(np.take(array, numbers, axis).flat)
    return Out([*x.dims[:axis], *indices.dims, *x.dims[axis + 1 :]], items=items)


@infers("GatherElements")
def gather_elements(node: Node, solver: Solver) -> Out:
    if node[0].shape and node[1].span:
        _expect_to_hold(node[0].dims[axis_of(node.attrs.get("axis", 0), node[0].rank)], node[1], solver)
    return Out(node[1].shape)


def _columns(indices: Value) -> list[Value]:
    """Return the indices into each axis, where the graph stacks them from one tensor per axis."""
    while cast := indices.made_by("Cast"):
        indices = cast[0]
    stack = indices.made_by("Concat")
    columns = list(stack) if stack and stack.attrs.get("axis") in (-1, len(indices.shape or ()) - 1) else [indices]
    return columns if all(column.shape and column.dims[-1] == 1 for column in columns) else []


@infers("GatherND")
def gather_nd(node: Node, solver: Solver) -> Out:
    x, (*lead, depth) = node[0], node[1].dims
    for size, column in zip(x.dims[node.attrs.get("batch_dims", 0) :], _columns(node[1]), strict=False):
        _expect_to_hold(size, column, solver)
    return Out([*lead, *x.dims[node.attrs.get("batch_dims", 0) + depth :]] if isinstance(depth, int) else None)


@infers("OneHot")
def one_hot(node: Node, solver: Solver) -> Out:
    indices, depth = node[0], node[1]
    sizes: list[Dim | Unknown] = list(indices.dims)
    count = sizes_of(depth, solver) if depth.tensor or depth.dtype in dtypes.INTEGERS else None
    sizes.insert(axis_of(node.attrs.get("axis", -1), indices.rank + 1), count[0] if count else decided_by(depth))
    return Out(sizes)


@infers("TopK")
def top_k(node: Node, solver: Solver) -> list[Out]:
    x, k = node[0], sizes_of(node[1], solver)
    axis = axis_of(node.attrs.get("axis", -1), x.rank)
    if k:
        solver.at_least(x.dims[axis], k[0])
    return [Out(with_size(x.dims, axis, k[0] if k else decided_by(node[1])))] * 2


def _count(x: Value, most: Dim) -> Unknown:
    return decided_by(x)._replace(high=most)


@infers("NonZero")
def non_zero(node: Node, solver: Solver) -> Out:
    x = node[0]
    return Out([Unknown(), decided_by(x)] if x.shape is None else [max(x.rank, 1), _count(x, dims.product(x.dims))])


@infers("Compress")
def compress(node: Node, solver: Solver) -> Out:
    x, axis = node[0], node.attrs.get("axis")
    if axis is None:
        return Out([_count(node[1], dims.product(x.dims))])
    axis = axis_of(axis, x.rank)
    return Out(with_size(x.dims, axis, _count(node[1], x.dims[axis])))


@infers("Unique")
def unique(node: Node, solver: Solver) -> list[Out]:
    x, axis = node[0], node.attrs.get("axis")
    shape = x.dims if axis is not None else (dims.product(x.dims),)
    axis = axis_of(axis or 0, len(shape))
    earlier = node.output.shape
    count = dims.resolve(earlier[axis]) if earlier else solver.fresh("data", 0, shape[axis])
    return [Out(with_size(shape, axis, count)), Out([count]), Out([shape[axis]]), Out([count])]


@infers("NonMaxSuppression")
def non_max_suppression(node: Node, solver: Solver) -> Out:
    boxes, scores, limit = node[0], node[1], node.optional(2)
    if boxes.shape is None or scores.shape is None:
        return Out([Unknown(True), 3])
    batch, classes, count = scores.dims
    solver.equal(boxes.dims[0], batch)
    solver.equal(boxes.dims[2], 4)
    count = solver.equal(boxes.dims[1], count)
    if limit is not None and limit.items and isinstance(limit.items[0], int) and limit.items[0] < ENDLESS:
        count = dims.minimum(count, max(limit.items[0], 0))
    return Out([Unknown(True, 0, batch * classes * count), 3])


_REDUCERS = {
    "ReduceSum": operator.add,
    "ReduceProd": operator.mul,
    "ReduceMin": dims.minimum,
    "ReduceMax": dims.maximum,
}


@infers(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
def reduction(node: Node, solver: Solver) -> Out:
    x, given, keep = node[0], node.optional(1), node.attrs.get("keepdims", 1)
    axes = [] if given is None else known_ints(given)
    if axes is None:
        assert given is not None
        if keep:
            return Out([decided_by(given)] * x.rank)
        return Out([decided_by(given)] * (x.rank - given.sizes[0]) if given.sizes else None)
    if not axes and node.attrs.get("noop_with_empty_axes"):
        return Out(x.shape)
    if not axes and not keep and x.shape is None:
        return Out(())
    axes = axes_of(axes, x.rank) or list(range(x.rank))
    sizes = [1 if axis in axes else dim for axis, dim in enumerate(x.dims) if keep or axis not in axes]
    whole = x.items and x.dtype == dtypes.INT64 and node.op in _REDUCERS and dims.product(sizes) == 1
    return Out(sizes, items=[reduce(_REDUCERS[node.op], x.items)] if whole and x.items else None)


@infers("ArgMax ArgMin")
def arg_extreme(node: Node, solver: Solver) -> Out:
    x = node[0]
    axis = axis_of(node.attrs.get("axis", 0), x.rank)
    return Out([*x.dims[:axis], *([1] if node.attrs.get("keepdims", 1) else []), *x.dims[axis + 1 :]])
