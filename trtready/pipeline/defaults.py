"""Inputs that have a default: an initializer that the graph lists as an input too.

Such an input is a constant, as old exporters list every weight that way, unless --inputs gives it another value,
or a shape option names it.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from trtready.errors import InputError
from trtready.graph import dtypes
from trtready.graph.files import Source
from trtready.graph.tensor import Tensor
from trtready.graph.weights import Weights
from trtready.inputs import Feed
from trtready.inputs.selection import Selection
from trtready.options import Options
from trtready.profiles.request import Shapes, read_request


def keep_overridden_inputs(source: Source, options: Options, given: Selection) -> tuple[Source, Selection]:
    """Return the model without the defaults that the user overrides, and feeds for exactly its inputs.

    A feed that leaves such an input out gets the default.
    """
    graph, feeds = source.proto.graph, given.feeds
    listed = [info.name for info in graph.input]
    stored = {tensor.name for tensor in graph.initializer} | {t.values.name for t in graph.sparse_initializer}
    if stored.isdisjoint(listed):
        return source, given
    shapes = _requested_shapes(options, listed, stored)
    named = {name for feed in feeds for name in feed.arrays} | {name for end in shapes for name in end}
    defaults = _defaults(source, named & stored)
    overridden = {
        name: default
        for name, default in defaults.items()
        if any(name in end for end in shapes) or any(_is_other_value(feed, name, default) for feed in feeds)
    }
    constants = stored - overridden.keys()
    completed = []
    for feed in feeds:
        arrays = {name: default.numpy() for name, default in overridden.items()} | feed.arrays
        completed.append(replace(feed, arrays={n: array for n, array in arrays.items() if n not in constants}))
    usual = {name: list(default.shape) for name, default in overridden.items()}
    left_out = [{n: shape for n, shape in (usual | shapes).items() if n not in constants} for shapes in given.left_out]
    given = replace(given, feeds=completed, left_out=left_out)
    return without_initializers(source, overridden) if overridden else source, given


def _requested_shapes(options: Options, listed: Sequence[str], stored: Collection[str]) -> Sequence[Shapes]:
    """The shape options. They are read without the defaults if they can be, so that a lone input needs no name."""
    try:
        return read_request(options, [name for name in listed if name not in stored]).shapes
    except InputError:
        return read_request(options, listed).shapes


def _defaults(source: Source, names: Collection[str]) -> Mapping[str, Tensor]:
    graph, weights = source.proto.graph, Weights(source.path)
    dense = {tensor.name: weights.tensor(tensor) for tensor in graph.initializer if tensor.name in names}
    return dense | {t.values.name: weights.sparse(t) for t in graph.sparse_initializer if t.values.name in names}


def _is_other_value(feed: Feed, name: str, default: Tensor) -> bool:
    if name not in feed.arrays:
        return False
    return not np.array_equal(feed.arrays[name], default.numpy(), equal_nan=default.dtype in dtypes.FLOATS)


def without_initializers(source: Source, names: Collection[str]) -> Source:
    """Return a copy of the model that lacks these initializers."""
    proto = onnx.ModelProto()
    proto.CopyFrom(source.proto)
    dense, sparse = proto.graph.initializer, proto.graph.sparse_initializer
    for index in reversed([index for index, tensor in enumerate(dense) if tensor.name in names]):
        del dense[index]
    for index in reversed([index for index, tensor in enumerate(sparse) if tensor.values.name in names]):
        del sparse[index]
    return Source(proto, source.path)
