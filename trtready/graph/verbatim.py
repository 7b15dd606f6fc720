"""The user's file for a runtime, without the graph in between, so that a fault of the loader's cannot hide."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx

from trtready.graph.files import Source
from trtready.graph.tensor import Extent
from trtready.graph.weights import Weights
from trtready.serialised import SerialisedModel


def external_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Yield the tensors whose bytes lie in a file, those of subgraphs included."""
    sparse = list(graph.sparse_initializer)
    dense = list(graph.initializer)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from external_tensors(attribute.g)
        elif attribute.HasField("t"):
            dense.append(attribute.t)
        elif attribute.HasField("sparse_tensor"):
            sparse.append(attribute.sparse_tensor)
        else:
            dense += attribute.tensors
    parts = (part for tensor in sparse for part in (tensor.values, tensor.indices))
    yield from (tensor for tensor in (*dense, *parts) if tensor.external_data)


def verbatim(source: Source, empty_folder: Path) -> SerialisedModel:
    """Return the model as it was written. Only the places of its weights change, to paths that were checked."""
    proto = onnx.ModelProto()
    proto.CopyFrom(source.proto)
    weights = Weights(source.path)
    tensors = [(entry, weights.tensor(entry)) for entry in external_tensors(proto.graph)]
    folder = Path(os.path.commonpath([file.parent for file in weights.files] or [empty_folder]))
    for entry, tensor in tensors:
        entry.ClearField("external_data")
        if isinstance(tensor.source, Extent):
            place = tensor.source.path.relative_to(folder).as_posix(), tensor.source.offset, tensor.nbytes
            for key, content in zip(("location", "offset", "length"), place, strict=True):
                entry.external_data.add(key=key, value=str(content))
        else:
            entry.ClearField("data_location")
            entry.raw_data = bytes(tensor.raw())
    return SerialisedModel(proto.SerializeToString(), folder)
