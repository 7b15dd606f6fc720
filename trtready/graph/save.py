"""From the graph to protobuf, and to files. Weights go from file to file without passing through memory."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, numpy_helper

from trtready.graph import Graph, Model, Node, Value, dtypes, schemas
from trtready.graph.naming import DimNames, assign_names
from trtready.graph.tensor import LARGE, Extent, Tensor
from trtready.serialised import SerialisedModel

WEIGHTS_SUFFIX = ".data"
SINGLE_FILE_BYTES = 1 << 20
_ALIGNMENT = 64
_CHUNK = 1 << 22

Place = Callable[[Tensor], "tuple[str, int] | None"]


def save(model: Model, path: Path, adopt: bool = True) -> list[Path]:
    """Write the model with all that is known of its tensors, and return the files.

    With `adopt`, the graph afterwards reads its weights from the new file, or holds them.
    """
    constants = assign_names(model)
    large = _large(constants)
    if sum(tensor.nbytes for tensor in large) < SINGLE_FILE_BYTES:
        for tensor in large:
            tensor.source = np.array(tensor.numpy())
        large = []
    data = path.with_name(path.name + WEIGHTS_SUFFIX)
    places = {tensor: (data.name, offset) for tensor, offset in _write_weights(large, data, adopt).items()}
    path.write_bytes(_Writer(model, places.get, annotate=True).model(constants).SerializeToString())
    return [path, data] if large else [path]


def serialise(model: Model, scratch: Path, annotate: bool = False) -> SerialisedModel:
    """The model for a runtime, pointing at its weights where they lie. Those in no file yet go to `scratch`."""
    constants = assign_names(model)
    large = _large(constants)
    unsaved = [tensor for tensor in large if not isinstance(tensor.source, Extent)]
    if sum(tensor.nbytes for tensor in unsaved) >= SINGLE_FILE_BYTES:
        _write_weights(unsaved, scratch / f"{len(list(scratch.iterdir()))}{WEIGHTS_SUFFIX}")
    extents = {tensor: tensor.source for tensor in large if isinstance(tensor.source, Extent)}
    files = {extent.path for extent in extents.values()}
    folder = Path(os.path.commonpath([file.parent for file in files] or [scratch]))
    names = {file: file.relative_to(folder).as_posix() for file in files}
    places = {tensor: (names[extent.path], extent.offset) for tensor, extent in extents.items()}
    return SerialisedModel(_Writer(model, places.get, annotate).model(constants).SerializeToString(), folder)


def write_node(node: Node, proto: NodeProto) -> None:
    """Serialise one node that has no subgraphs, with its operands named by position."""
    _Writer(Model(Graph(), {}), lambda _: None, annotate=False).node(node, proto)
    proto.input[:] = [f"in{index}" if value else "" for index, value in enumerate(node.inputs)]
    proto.output[:] = [f"out{index}" for index in range(len(node.outputs))]


def _large(constants: list[Value]) -> list[Tensor]:
    tensors = dict.fromkeys(value.tensor for value in constants if value.tensor)
    return [tensor for tensor in tensors if tensor.nbytes >= LARGE and tensor.dtype != dtypes.STRING]


def _write_weights(tensors: list[Tensor], path: Path, adopt: bool = True) -> dict[Tensor, int]:
    """Write the tensors to one file, and return their offsets. With `adopt`, they are read from there afterwards."""
    offsets: dict[Tensor, int] = {}
    if not tensors:
        return offsets
    with path.open("wb") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets[tensor] = file.tell()
            if isinstance(tensor.source, Extent):
                _copy(tensor.source, tensor.nbytes, file)
            else:
                file.write(tensor.raw())
    real = path.resolve()
    for tensor, offset in offsets.items() if adopt else ():
        tensor.source = Extent(real, offset)
    return offsets


def _copy(extent: Extent, length: int, out: BinaryIO) -> None:
    out.flush()
    with extent.path.open("rb", buffering=0) as source:
        source.seek(extent.offset)
        while length:
            try:
                done = os.copy_file_range(source.fileno(), out.fileno(), length)
            except (AttributeError, OSError):  # Only Linux has it, and not between all file systems.
                done = out.write(source.read(min(length, _CHUNK)))
                out.flush()
            if not done:
                raise OSError(0, "the file shrank while it was being read", str(extent.path))
            length -= done
    out.seek(0, os.SEEK_END)


class _Writer:
    def __init__(self, model: Model, place: Place, annotate: bool) -> None:
        self.source, self.place, self.annotate = model, place, annotate
        self.dims = DimNames(model)
        self.types: dict[object, TypeProto] = {}
        self.attributes: dict[object, AttributeProto] = {}
        self.domains = {""}

    def model(self, constants: Iterable[Value]) -> onnx.ModelProto:
        source, proto = self.source, onnx.ModelProto()
        proto.CopyFrom(source.header)
        self.graph(source.graph, proto.graph, main=True)
        for value in constants:
            assert value.tensor
            self.tensor(value.tensor, proto.graph.initializer.add(name=value.name))
        proto.functions.extend(source.functions.values())
        if source.functions:
            self.domains.update(source.opsets)
        for domain in sorted(self.domains):
            proto.opset_import.add(domain=domain, version=source.opsets.get(domain, 1))
        proto.ir_version = max(schemas.ir_version(source.opsets[""]), 10 if source.functions else 0)
        return proto

    def graph(self, graph: Graph, proto: GraphProto, main: bool = False) -> None:
        proto.name = graph.name or "graph"
        for value in graph.inputs:
            info = proto.input.add()
            if main and value.name in self.source.declared:
                info.CopyFrom(self.source.declared[value.name])
            info.name = value.name
            if main and value.shape is not None:
                shape = self.source.input_dims.get(value.name, value.shape)
                info.type.CopyFrom(_tensor_type(value.dtype, map(self.dims.of_input, shape)))
            elif not main:
                self.describe(value, info)
        outputs = graph.outputs
        for value in outputs:
            info = proto.output.add(name=value.name)
            if main and (declared := self.source.declared_outputs.get(value.name)):
                if declared.doc_string and isinstance(declared.doc_string, str):
                    info.doc_string = declared.doc_string
                info.metadata_props.extend(declared.metadata_props)
            self.describe(value, info)
        listed = set(outputs)
        for node in graph.nodes:
            self.node(node, proto.node.add())
            for value in node.outputs if self.annotate else ():
                if value.dtype and value not in listed:
                    self.describe(value, proto.value_info.add(name=value.name))

    def describe(self, value: Value, info: onnx.ValueInfoProto) -> None:
        if not value.dtype or (value.container and value.container.kind == "other"):
            return
        key = value.dtype, value.shape if self.annotate else None
        if key not in self.types:
            self.types[key] = _tensor_type(value.dtype, None if key[1] is None else map(self.dims, key[1]))
        slot = info.type
        for word in value.container.kind.split() if value.container else ():
            slot = getattr(slot, f"{word}_type").elem_type
        slot.CopyFrom(self.types[key])

    def node(self, node: Node, proto: NodeProto) -> None:
        if node.extra is not None:
            proto.CopyFrom(node.extra)
        proto.name, proto.op_type = node.name, node.op
        if "::" in node.op:
            proto.domain, proto.op_type = schemas.split(node.op)
            self.domains.add(proto.domain)
        if "#" in node.op:
            proto.op_type, _, proto.overload = proto.op_type.partition("#")
        names = [value.name if value else "" for value in node.inputs]
        while names and not names[-1]:
            names.pop()
        proto.input.extend(names)
        proto.output.extend([value.name for value in node.outputs])
        for name, content in node.attrs.items():
            if isinstance(content, Graph):
                body = proto.attribute.add(name=name, type=AttributeProto.GRAPH).g
                self.graph(content, body)
                if node.op == "Loop" and not self.annotate:  # ONNX Runtime needs the ranks of these two.
                    for info, value, dtype in zip(
                        body.input, content.inputs, (dtypes.INT64, dtypes.BOOL), strict=False
                    ):
                        info.type.CopyFrom(_tensor_type(dtype, value.sizes or ()))
            elif isinstance(content, Tensor):
                self.tensor(content, proto.attribute.add(name=name, type=AttributeProto.TENSOR).t)
            elif isinstance(content, tuple) and content and isinstance(content[0], Tensor):
                attribute = proto.attribute.add(name=name, type=AttributeProto.TENSORS)
                for tensor in content:
                    self.tensor(tensor, attribute.tensors.add())
            else:
                key = node.op, name, repr(content)
                if key not in self.attributes:
                    self.attributes[key] = _plain_attribute(node.op, name, content)
                proto.attribute.append(self.attributes[key])

    def tensor(self, tensor: Tensor, proto: TensorProto) -> None:
        proto.data_type = tensor.dtype
        proto.dims.extend(tensor.shape)
        if place := self.place(tensor):
            proto.data_location = TensorProto.EXTERNAL
            for key, content in zip(("location", "offset", "length"), (*place, tensor.nbytes), strict=True):
                proto.external_data.add(key=key, value=str(content))
        elif tensor.dtype == dtypes.STRING:
            proto.string_data.extend(numpy_helper.from_array(np.asarray(tensor.numpy(), object)).string_data)
        else:
            proto.raw_data = bytes(tensor.raw())


def _tensor_type(dtype: int, dims: Iterable[int | str] | None) -> TypeProto:
    proto = TypeProto()
    proto.tensor_type.elem_type = dtype
    if dims is not None:
        shape = proto.tensor_type.shape
        shape.SetInParent()
        for dim in dims:
            shape.dim.add(dim_param=dim) if isinstance(dim, str) else shape.dim.add(dim_value=min(dim, 2**63 - 1))
    return proto


def _plain_attribute(op: str, name: str, content: Any) -> AttributeProto:
    """An attribute of numbers or text. The schema settles int or float, and the type of an empty list."""
    found = schemas.signature(op)
    kind = found.attributes.get(name) if found else None
    many = isinstance(content, tuple)
    items = [x.encode(errors="surrogateescape") if isinstance(x, str) else x for x in (content if many else [content])]
    if kind in (AttributeProto.FLOAT, AttributeProto.FLOATS):
        items = [float(item) if isinstance(item, int) else item for item in items]
    if not items:
        lists = (AttributeProto.FLOATS, AttributeProto.STRINGS)
        return AttributeProto(name=name, type=next((t for t in lists if t == kind), AttributeProto.INTS))
    return onnx.helper.make_attribute(name, items if many else items[0])
