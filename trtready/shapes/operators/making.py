"""Operators that make a tensor from a description of it."""

import math

from trtready.graph import MOST_ITEMS, Node, dims, dtypes
from trtready.graph.dims import Dim
from trtready.shapes import floats
from trtready.shapes.registry import Out, Unknown, decided_by, infers, items_of, sizes_of
from trtready.shapes.solver import ShapeError, Solver


@infers("ConstantOfShape")
def constant_of_shape(node: Node, solver: Solver) -> Out:
    fill = node.attrs.get("value")
    if fill is not None and fill.size != 1:
        raise ShapeError(f"has {fill.size} values to fill with, and takes one")
    shape = sizes_of(node[0], solver)
    count = shape[0] if shape and len(shape) == 1 else None
    if fill and fill.dtype == dtypes.INT64 and isinstance(count, int) and 0 < count <= MOST_ITEMS:
        return Out(shape, fill.dtype, [int(fill.numpy().item())] * count)  # As in PyTorch's `repeat` and `expand`.
    return Out(shape, fill.dtype if fill else dtypes.FLOAT)


@infers("Range")
def range_(node: Node, solver: Solver) -> Out:
    unknown = Out([decided_by(*node)])
    if node[0].dtype in dtypes.INTEGERS:
        operands = [items_of(value, solver) for value in node]
    else:
        operands = [None if (size := floats.whole_number(value)) is None else (size,) for value in node]
        if all(value.tensor is not None for value in node):
            first, last, stride = (value.tensor.numpy().reshape(()) for value in node if value.tensor)
            if stride == 0:
                raise ShapeError("has a step of 0")
            steps = (float(last) - float(first)) / float(stride)  # In float64, as ONNX Runtime does.
            if not math.isfinite(steps):
                raise ShapeError(f"counts from {first} to {last}, which has no end")
            return Out([max(math.ceil(steps), 0)])
    if not all(operands):
        return unknown
    start, limit, step = (items[0] for items in operands if items)
    if step == 0:
        raise ShapeError("has a step of 0")
    if not isinstance(step, int):
        return unknown
    count = dims.maximum(dims.ceil_divide((limit - start) * (1 if step > 0 else -1), abs(step)), 0)
    if node[0].dtype not in (dtypes.INT64, dtypes.INT32):
        return Out([count])
    items = [start + index * step for index in range(count)] if isinstance(count, int) and count <= MOST_ITEMS else None
    return Out([count], items=items, span=(start, limit - 1) if step == 1 else None)


@infers("RandomNormal RandomUniform")
def random(node: Node, solver: Solver) -> Out:
    return Out(node.attrs["shape"], node.attrs.get("dtype", dtypes.FLOAT))


@infers("RandomNormalLike RandomUniformLike Bernoulli EyeLike")
def like(node: Node, solver: Solver) -> Out:
    return Out(node[0].shape, node.attrs.get("dtype", node[0].dtype))


@infers("Multinomial")
def multinomial(node: Node, solver: Solver) -> Out:
    return Out([node[0].dims[0], node.attrs.get("sample_size", 1)], node.attrs.get("dtype", dtypes.INT32))


@infers("BlackmanWindow HammingWindow HannWindow")
def window(node: Node, solver: Solver) -> Out:
    return Out(sizes_of(node[0], solver) or [decided_by(node[0])], node.attrs.get("output_datatype", dtypes.FLOAT))


@infers("MelWeightMatrix")
def mel_weight_matrix(node: Node, solver: Solver) -> Out:
    bins, length = sizes_of(node[0], solver), sizes_of(node[1], solver)
    sizes: list[Dim | Unknown] = [length[0] // 2 + 1, bins[0]] if bins and length else [decided_by(*node)] * 2
    return Out(sizes, node.attrs.get("output_datatype", dtypes.FLOAT))


@infers("StringNormalizer")
def string_normalizer(node: Node, solver: Solver) -> Out:
    return Out([*node[0].dims[:-1], Unknown(True)])


@infers("AffineGrid")
def affine_grid(node: Node, solver: Solver) -> Out:
    sizes = sizes_of(node[1], solver)
    if sizes is not None and len(sizes) not in (4, 5):
        raise ShapeError(f"has {len(sizes)} sizes, and takes 4 or 5")
    return Out(None if sizes is None else [sizes[0], *sizes[2:], len(sizes) - 2])
