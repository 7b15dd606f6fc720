"""Operators that move elements about without choosing among them."""

from collections.abc import Sequence

import numpy as np

from trtready.graph import MOST_ITEMS, Node, Shape, Value, dims, dtypes
from trtready.graph.dims import Dim
from trtready.graph.dtypes import Array
from trtready.shapes.registry import (
    Out,
    Sizes,
    Unknown,
    axes_of,
    axis_of,
    broadcast_shapes,
    check_count,
    decided_by,
    infers,
    items_of,
    known_ints,
    sizes_of,
    with_size,
)
from trtready.shapes.solver import ShapeError, Solver


def as_array(value: Value) -> Array | None:
    """The items in the value's own shape."""
    return None if value.items is None else np.array(value.items, object).reshape(value.sizes)


def _reshaped(x: Value, shape: Sizes) -> Out:
    numbers = x.items is not None and all(isinstance(size, int) for size in shape)
    return Out(shape, items=x.items if numbers else None, span=x.span)


@infers("Shape")
def shape(node: Node, solver: Solver) -> Out:
    if node[0].shape is None:
        return Out([Unknown()])
    items = node[0].dims[node.attrs.get("start", 0) : node.attrs.get("end")]
    return Out([len(items)], items=items)


@infers("Size")
def size(node: Node, solver: Solver) -> Out:
    return Out((), items=None if node[0].shape is None else [dims.product(node[0].dims)])


@infers("Reshape")
def reshape(node: Node, solver: Solver) -> Out:
    x, target = node[0], items_of(node[1], solver)
    if target is None:
        return Out(None)
    unknown = decided_by(node[1])
    sizes: list[Dim | Unknown] = []
    for axis, item in enumerate(target):
        if item != -1 and not dims.at_least(item, 0):
            if isinstance(item, int):
                raise ShapeError(f"has the size {item} in its target")
            if -1 not in target:
                sizes.append(unknown)
                continue
            solver.at_least(item, 0)
            item = dims.resolve(item)
        if item == -1 or node.attrs.get("allowzero") or solver.never_zero(item):
            sizes.append(item)
        elif x.shape is None:
            sizes.append(unknown)
        elif item == 0 and axis >= x.rank:
            raise ShapeError(f"copies the size of axis {axis}, but the rank is {x.rank}")
        else:
            sizes.append(dims.unless_zero(item, x.dims[axis]) if axis < x.rank else item)
    if sizes.count(-1) > 1:
        raise ShapeError("has more than one -1 in its target")
    free = [axis for axis, size in enumerate(sizes) if size == -1 or isinstance(size, Unknown)]
    if x.shape is None or len(free) > 1:
        return Out([unknown if size == -1 else size for size in sizes])
    given = [size for size in sizes if size != -1 and not isinstance(size, Unknown)]
    total, rest = _cancel(x.dims, given, solver, always=bool(free) and sizes[free[0]] == -1)
    if not free:
        if dims.differ(total, rest):
            raise ShapeError(f"cannot reshape {list(x.dims)} to {sizes}")
        _same_volume(x.dims, given, total, rest, solver)
    elif rest == 0 and total != 0 and isinstance(total, int):
        raise ShapeError(f"cannot reshape {list(x.dims)} to {sizes}")
    elif rest == 0 or (sizes[free[0]] != -1 and not solver.never_zero(rest)):
        sizes[free[0]] = unknown
    else:
        left = total % rest
        if left != 0 and isinstance(left, int):
            raise ShapeError(f"cannot reshape {list(x.dims)} to {sizes}")
        solver.note(left, equal=True)
        sizes[free[0]] = total // rest
    return _reshaped(x, sizes)


def _cancel(left: Sequence[Dim], right: Sequence[Dim], solver: Solver, always: bool) -> tuple[Dim, Dim]:
    """The two volumes, without the factors that they share. With a -1, a shared factor of 0 is an error anyway."""
    rest, unmatched = list(left), []
    for dim in right:
        if dim in rest and (solver.never_zero(dim) or (always and dim != 0)):
            rest.remove(dim)
        else:
            unmatched.append(dim)
    return dims.product(rest), dims.product(unmatched)


def _same_volume(before: Shape, after: Sequence[Dim], total: Dim, rest: Dim, solver: Solver) -> None:
    """Profiles are held to the cancelled equation. Only the whole one is certain, since a factor may be 0."""
    if total == rest:
        return
    solver.note(total - rest, equal=True)
    if all(dims.bounds(dim)[0] > 0 for dim in before if dim in after):
        solver.learn_equal(total, rest)


@infers("Flatten")
def flatten(node: Node, solver: Solver) -> Out:
    x, axis = node[0], node.attrs.get("axis", 1)
    if x.shape is None:
        return Out([Unknown(True), Unknown(True)])
    if not -x.rank <= axis <= x.rank:
        raise ShapeError(f"has the axis {axis}, but the rank is {x.rank}")
    return _reshaped(x, [dims.product(x.dims[:axis]), dims.product(x.dims[axis:])])


@infers("Squeeze")
def squeeze(node: Node, solver: Solver) -> Out:
    x, given = node[0], node.optional(1)
    axes = None if given is None else known_ints(given)
    if given is not None and axes is None:
        return Out([decided_by(given)] * (x.rank - given.sizes[0]) if given.sizes else None)
    if not axes:
        if not all(dim == 1 or dims.differ(dim, 1) for dim in x.dims):
            return Out(None)
        return _reshaped(x, [dim for dim in x.dims if dim != 1])
    axes = axes_of(axes, x.rank)
    for axis in axes:
        solver.equal(x.dims[axis], 1)
    return _reshaped(x, [dim for axis, dim in enumerate(x.dims) if axis not in axes])


@infers("Unsqueeze")
def unsqueeze(node: Node, solver: Solver) -> Out:
    x, axes = node[0], known_ints(node[1])
    if axes is None:
        return Out([decided_by(node[1])] * (x.rank + node[1].sizes[0]) if node[1].sizes else None)
    sizes = list(x.dims)
    for axis in sorted(axes_of(axes, x.rank + len(axes))):
        sizes.insert(axis, 1)
    return _reshaped(x, sizes)


@infers("Transpose")
def transpose(node: Node, solver: Solver) -> Out:
    x, perm = node[0], node.attrs.get("perm")
    if x.shape is None and perm:
        return Out([Unknown(True)] * len(perm))
    perm = axes_of(perm, x.rank) if perm else list(reversed(range(x.rank)))
    if sorted(perm) != list(range(x.rank)):
        raise ShapeError(f"has the permutation {perm}, but the rank is {x.rank}")
    array = as_array(x)
    items = None if array is None else list(array.transpose(perm).flat)
    return Out([x.dims[axis] for axis in perm], items=items, span=x.span)


@infers("Concat")
def concat(node: Node, solver: Solver) -> Out:
    shapes = [value.shape for value in node if value.shape is not None]
    if not shapes:
        return Out(None)
    rank = len(shapes[0])
    if any(len(shape) != rank for shape in shapes):
        raise ShapeError(f"joins tensors of different ranks: {[list(shape) for shape in shapes]}")
    axis = axis_of(node.attrs["axis"], rank)
    solid = [shape for shape in shapes if 0 not in shape] or shapes  # Runtimes overlook the shape of an empty part.
    sizes: list[Dim | Unknown] = []
    for index, column in enumerate(zip(*solid, strict=True)):
        common = column[0]
        for dim in column[1:] if index != axis else ():
            common = solver.equal(common, dim)
        sizes.append(common)
    total: Dim = sum(shape[axis] for shape in shapes)
    sizes[axis] = total if len(shapes) == len(node.inputs) else Unknown(True)
    items: list[Dim] | None = None
    if rank == 1 and node[0].dtype == dtypes.INT64 and isinstance(sizes[0], int) and sizes[0] <= 16:
        items = [item for value in node for item in items_of(value, solver) or ()]
    elif all(value.items is not None for value in node) and solid == shapes:
        items = list(np.concatenate([as_array(value) for value in node], axis).flat)
    return Out(sizes, items=items)


@infers("Split")
def split(node: Node, solver: Solver) -> list[Out]:
    x, given, count = node[0], node.optional(1), len(node.outputs)
    axis = axis_of(node.attrs.get("axis", 0), x.rank)
    whole = x.dims[axis]
    if given is None:
        part = dims.ceil_divide(whole, count)
        solver.expect_at_least(whole, part * (count - 1))
        lengths: Sequence[Dim] | None = [part] * (count - 1) + [whole - part * (count - 1)]
    elif (lengths := sizes_of(given, solver)) is not None:
        if len(lengths) != count:
            raise ShapeError(f"has {len(lengths)} lengths for {count} outputs")
        solver.equal(whole, sum(lengths))
    if lengths is None:
        return [Out(with_size(x.dims, axis, decided_by(given)))] * count
    outs, start = [], 0
    for length in lengths:
        items = None
        if x.items is not None and x.rank == 1 and all(isinstance(n, int) for n in lengths):
            assert isinstance(length, int)
            items, start = x.items[start : start + length], start + length
        outs.append(Out(with_size(x.dims, axis, length), items=items))
    return outs


@infers("Expand")
def expand(node: Node, solver: Solver) -> Out:
    x, target = node[0], sizes_of(node[1], solver)
    if target is None:
        return Out(None)
    sizes = broadcast_shapes([x.dims, target], solver)
    array, count = as_array(x), dims.product(sizes)
    small = array is not None and all(isinstance(n, int) for n in sizes) and dims.at_least(MOST_ITEMS, count)
    return Out(sizes, items=list(np.broadcast_to(array, sizes).flat) if small else None, span=x.span)  # type: ignore[arg-type]


@infers("Tile")
def tile(node: Node, solver: Solver) -> Out:
    x, repeats = node[0], sizes_of(node[1], solver)
    if repeats is None:
        return Out([decided_by(node[1])] * x.rank)
    check_count(repeats, x.rank, "repeats")
    return Out([dim * count for dim, count in zip(x.dims, repeats, strict=True)], span=x.span)


@infers("Pad")
def pad(node: Node, solver: Solver) -> Out:
    x, pads, given = node[0], items_of(node[1], solver), node.optional(3)
    axes = list(range(x.rank)) if given is None else known_ints(given)
    if axes is None:
        return Out([decided_by(node[1], given)] * x.rank)
    if pads is not None and len(pads) != 2 * len(axes):
        raise ShapeError(f"has {len(pads)} pads for {len(axes)} axes")
    sizes: list[Dim | Unknown] = list(x.dims)
    for index, axis in enumerate(axes_of(axes, x.rank)):
        if pads is None:
            sizes[axis] = decided_by(node[1])
            continue
        before, after = pads[index], pads[index + len(axes)]
        sizes[axis] = total = x.dims[axis] + before + after
        solver.expect_at_least(total, 0)
        if node.attrs.get("mode") == "reflect" and (before != 0 or after != 0):
            solver.note(x.dims[axis] - dims.maximum(before, after) - 1, equal=False)
    return Out(sizes)


@infers("DepthToSpace SpaceToDepth")
def move_blocks(node: Node, solver: Solver) -> Out:
    (batch, channels, height, width), block = node[0].dims, node.attrs["blocksize"]
    if node.op == "DepthToSpace":
        solver.note(channels % (block * block), equal=True)
        return Out([batch, channels // (block * block), height * block, width * block])
    solver.note(height % block, equal=True)
    solver.note(width % block, equal=True)
    return Out([batch, channels * block * block, height // block, width // block])


@infers("CenterCropPad")
def center_crop_pad(node: Node, solver: Solver) -> Out:
    x, target = node[0], sizes_of(node[1], solver)
    sizes: list[Dim | Unknown] = list(x.dims)
    axes = axes_of(node.attrs.get("axes", range(x.rank)), x.rank)
    if target is not None:
        check_count(target, len(axes), "sizes")
    for index, axis in enumerate(axes):
        sizes[axis] = decided_by(node[1]) if target is None else target[index]
    return Out(sizes)
