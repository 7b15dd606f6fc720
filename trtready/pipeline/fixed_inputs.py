"""Inputs whose value `--set` fixes. They become constants of the source, so every later stage sees one model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtready.errors import InputError, choices
from trtready.graph import Claim, dtypes
from trtready.graph.dtypes import Array
from trtready.graph.files import Source
from trtready.graph.load import claim_of
from trtready.graph.naming import Names
from trtready.inputs import Feed
from trtready.inputs.fit import cast
from trtready.option_values import split_settings
from trtready.options import Options
from trtready.pipeline.defaults import without_initializers
from trtready.profiles.declared import PLACEHOLDERS

_Axis = tuple[str, int]
"""An input's name, and one of its axes."""


def fixed_values(options: Options) -> dict[str, Array]:
    """Return the values of `--set` by input, as they were written."""
    values: dict[str, Array] = {}
    for name, value in (pair for text in options.set for pair in split_settings(text)):
        if not np.array_equal(values.setdefault(name, np.array(value)), value):
            raise InputError(f"--set gives the input {name!r} two values: keep one")
    return values


def without_fixed_inputs(feed: Feed, values: Mapping[str, Array]) -> Feed:
    """Return the feed less the inputs that are fixed. Raises InputError if it holds another value for one."""
    for name in (name for name in values if name in feed.arrays):
        if not _agrees(feed.arrays[name], values[name]):
            raise InputError(
                f"{feed.label} holds another value for {name!r} than --set {name}={values[name].tolist()}: "
                "leave the input out of the file, or set that value"
            )
    return replace(feed, arrays={name: array for name, array in feed.arrays.items() if name not in values})


def _agrees(held: Array, value: Array) -> bool:
    """Whether the array holds the value, or repeats it along its leading axes."""
    if held.dtype.kind in "OSU" or held.size % value.size:
        return False
    is_float = dtypes.from_numpy(held.dtype) in dtypes.FLOATS
    with np.errstate(all="ignore"):
        return bool(np.all(held.reshape(-1, value.size) == (value.astype(held.dtype) if is_float else value).ravel()))


def fix_inputs(source: Source, values: Mapping[str, Array]) -> Source:
    """Return the model with constants in the place of these inputs."""
    if not values:
        return source
    claims = {info.name: claim_of(info.type) for info in source.proto.graph.input}
    tensors = {info.name for info in source.proto.graph.input if info.type.HasField("tensor_type")}
    stored = {tensor.name for tensor in source.proto.graph.initializer}
    for name in values:
        if name not in claims:
            raise InputError(f"--set: the model has no input {name!r}: {choices(name, sorted(claims.keys() - stored))}")
        if name not in tensors or not claims[name].dtype:
            raise InputError(f"--set: the input {name!r} is no tensor of a known type, so it cannot be fixed")
    named_axes = _named_axes({name: claims[name] for name in claims if name in tensors - stored - values.keys()})
    fixed = without_initializers(source, values)
    graph = fixed.proto.graph
    for name, value in values.items():
        array = _shaped(name, cast(value, claims[name].dtype, f"--set {name}"), claims[name])
        _define(graph, name, array, _full_shape(array, claims[name], named_axes))
        graph.input.remove(next(info for info in graph.input if info.name == name))
    return fixed


def _named_axes(claims: Mapping[str, Claim]) -> dict[str, _Axis]:
    """Return the first axis that has each dimension's name."""
    axes: dict[str, _Axis] = {}
    for name, claim in claims.items():
        for axis, dim in enumerate(claim.shape or ()):
            if isinstance(dim, str) and dim.strip().lower() not in PLACEHOLDERS:
                axes.setdefault(dim, (name, axis))
    return axes


def _shaped(name: str, array: Array, claim: Claim) -> Array:
    """Return the value in the input's rank. A flat list fills the fixed axes, or else lies along the last one."""
    if claim.shape is None:
        return array
    least = [dim if isinstance(dim, int) else 1 for dim in claim.shape]
    if array.size == 1:
        return array.reshape([1] * len(least))
    if array.ndim == 1 and array.size == math.prod(least):
        return array.reshape(least)
    sizes = [1] * (len(least) - array.ndim) + list(array.shape)
    if len(sizes) != len(least) or any(isinstance(d, int) and d != n for d, n in zip(claim.shape, sizes, strict=True)):
        stated = [dim if dim is not None else "?" for dim in claim.shape]
        raise InputError(f"--set {name} has the shape {list(array.shape)}, and the model takes {stated}")
    return array.reshape(sizes)


def _full_shape(array: Array, claim: Claim, named_axes: Mapping[str, _Axis]) -> list[int | _Axis]:
    """Return each size of the fixed input. A value repeats along a fixed axis, and one that another input names too."""
    sizes: list[int | _Axis] = list(array.shape)
    for axis, dim in enumerate(claim.shape or ()):
        if isinstance(dim, int):
            sizes[axis] = dim
        elif dim and dim in named_axes and sizes[axis] == 1:
            sizes[axis] = named_axes[dim]
    return sizes


def _define(graph: onnx.GraphProto, name: str, array: Array, shape: Sequence[int | _Axis]) -> None:
    """Put nodes at the start of the graph that make the tensor `name`: the array, repeated to this shape."""
    names = Names({output for node in graph.node for output in node.output} | {info.name for info in graph.input})
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        output = names.claim(f"{name}/set/{op}")
        nodes.append(helper.make_node(op, inputs, [output], output, **attributes))
        return output

    def constant(content: Array) -> str:
        return add("Constant", value=numpy_helper.from_array(content))

    def size_of(size: int | _Axis) -> str:
        if isinstance(size, int):
            return constant(np.array([size], np.int64))
        return add("Gather", add("Shape", size[0]), size_of(size[1]))

    value = constant(array)
    if list(shape) != list(array.shape):
        add("Expand", value, add("Concat", *map(size_of, shape), axis=0))
    nodes[-1].output[0] = name
    for index, node in enumerate(nodes):
        graph.node.insert(index, node)
