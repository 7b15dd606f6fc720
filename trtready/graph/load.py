"""From protobuf to the graph. What is merely untidy is mended here, and recorded in `Model.mended`."""

import functools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto

from trtready.errors import InputError, choices
from trtready.graph import Claim, Container, Graph, Model, Node, Value, dtypes, schemas
from trtready.graph.files import Source
from trtready.graph.tensor import Tensor
from trtready.graph.weights import Weights, dense_bytes

MOST_NODES = 2_000_000
MOST_CALL_DEPTH = 30
MOST_LOOP_DEPTH = 8

_CONSTANT_TYPES = {"value_float": np.float32, "value_int": np.int64, "value_string": object}


def load(source: Source, outputs: Sequence[str] = (), weights: Weights | None = None) -> Model:
    """Read the model, cut at `outputs` if any are given."""
    proto = source.proto
    if not proto.graph.output and not outputs:
        raise InputError(f"{source} has no outputs: name some with --outputs, or export it again")
    model = Model(Graph(), opsets_of(proto.opset_import))
    for field, content in proto.ListFields():
        if field.name in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
            setattr(model.header, field.name, _legible(content))
    model.header.metadata_props.extend(proto.metadata_props)
    model.header.graph.doc_string = _legible(proto.graph.doc_string)
    model.header.graph.metadata_props.extend(proto.graph.metadata_props)
    model.functions = {_key(f.domain, f.name, f.overload): f for f in proto.functions}
    _check_functions(model.functions, proto.graph.node)

    reader = Reader(model, weights or Weights(source.path), model.opsets)
    reader.weights.reserve_dense(_sparse_bytes_in_calls(model.functions, proto.graph.node))
    if "" not in model.opsets:
        model.opsets[""] = _guess_opset(proto.graph.node)
        reader.mend("opset_import_missing", "the default domain")
    if proto.ir_version > onnx.IR_VERSION or proto.ir_version < 3:
        reader.mend("unknown_ir_version", str(proto.ir_version))
    if model.opsets[""] > schemas.NEWEST:
        reader.mend("opset_too_new", str(model.opsets[""]))
    scope: dict[str, Value] = {}
    model.graph = reader.graph(proto.graph, scope)
    if outputs:
        names = [part for text in outputs for part in ([text] if text in scope else map(str.strip, text.split(",")))]
        for name in names:
            if name not in scope:
                raise InputError(f"--outputs: the model has no tensor {name!r}: {choices(name, scope)}")
        model.graph.exit.set_inputs(scope[name] for name in dict.fromkeys(names))
        model.output_names = list(dict.fromkeys(names))
    else:
        model.output_names = list(dict.fromkeys(info.name for info in proto.graph.output))
        model.graph.exit.set_inputs(scope[name] for name in model.output_names)
    model.graph.prune()
    if outputs:
        model.graph.inputs = [value for value in model.graph.inputs if value.consumers()]
    inputs = {value.name for value in model.graph.inputs}
    model.declared = {info.name: info for info in proto.graph.input if info.name in inputs}
    model.declared_outputs = {info.name: info for info in proto.graph.output}
    return model


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {
        "" if entry.domain == "ai.onnx" else _legible(entry.domain): min(entry.version, 2**31 - 1)
        for entry in imports
        if entry.version > 0
    }


def claim_of(proto: TypeProto) -> Claim:
    while (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        proto = getattr(proto, kind).elem_type
    tensor = proto.tensor_type
    shape = None
    if tensor.HasField("shape"):
        shape = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else _legible(dim.dim_param) or None
            for dim in tensor.shape.dim
        )
    return Claim(tensor.elem_type if tensor.elem_type in dtypes.KNOWN else dtypes.UNKNOWN, shape)


def container_of(proto: TypeProto) -> Container | None:
    kind = proto.WhichOneof("value")
    if kind == "optional_type":
        return Container("optional sequence" if proto.optional_type.elem_type.HasField("sequence_type") else "optional")
    if kind == "sequence_type":
        return Container("sequence" if proto.sequence_type.elem_type.HasField("tensor_type") else "other")
    return None if kind in (None, "tensor_type") else Container("other")


class Reader:
    """Reads graphs and function bodies. `arguments` are the attributes that a function was called with."""

    def __init__(
        self, model: Model, weights: Weights, opsets: dict[str, int], arguments: Mapping[str, Any] | None = None
    ) -> None:
        self.model, self.weights, self.opsets, self.arguments = model, weights, opsets, arguments
        self.node_names: set[str] = set()
        self.loops = 0
        self.constants: dict[bytes, Value] = {}

    def mend(self, fault: str, name: str) -> None:
        if self.arguments is None:
            self.model.mended.setdefault(fault, []).append(name)

    def function(self, proto: FunctionProto, given: Sequence[Value | None]) -> Graph:
        """A body whose nodes read `given` directly, so that an absent operand is absent in there too."""
        scope: dict[str, Any] = dict.fromkeys(proto.input) | dict(zip(proto.input, given, strict=False))
        nodes = self.nodes(proto.node, scope)
        return Graph([], nodes, [scope.get(name) or Value() for name in proto.output])

    def graph(self, proto: GraphProto, scope: MutableMapping[str, Value]) -> Graph:
        constants = {t.name: self.model.constant(self.weights.tensor(t), _text(t.name)) for t in proto.initializer}
        for sparse in proto.sparse_initializer:
            constants[sparse.values.name] = self.model.constant(self.weights.sparse(sparse), _text(sparse.values.name))
            self.mend("sparse_weights", sparse.values.name)
        scope.update(constants)
        inputs: dict[str, Value] = {}
        for info in proto.input:
            if info.name in constants:
                self.mend("weights_listed_as_inputs", info.name)
            elif info.name not in inputs:
                value = scope[info.name] = inputs[info.name] = Value(_text(info.name), claim_of(info.type).dtype)
                value.container = container_of(info.type)
                if isinstance(scope, ChainMap) and claim_of(info.type).shape == (1,):
                    value.shape = (1,)  # A Loop's index and condition have the rank that its body declares.
        for info in (*proto.value_info, *proto.output):
            self.model.claims[info.name] = claim_of(info.type)
        nodes = self.nodes(proto.node, scope)
        for info in proto.output:
            if _text(info.name) not in scope:
                raise InputError(f"the output {info.name!r} is made by no node: export the model again")
        return Graph(list(inputs.values()), nodes, [scope[info.name] for info in proto.output], _legible(proto.name))

    def nodes(self, protos: Sequence[NodeProto], scope: MutableMapping[str, Value]) -> list[Node]:
        """Read nodes into topological order. One that reads a tensor too early waits until that is made."""
        nodes: list[Node] = []
        waiting: dict[str, list[tuple[int, NodeProto]]] = {}
        made: set[str] = set()
        for entry in enumerate(protos):
            ready = [entry]
            while ready:
                index, proto = ready.pop()
                if (missing := next(_unbound(proto, scope), None)) is not None:
                    if not waiting:
                        self.mend("unsorted_nodes", _legible(proto.name) or proto.op_type)
                    waiting.setdefault(missing, []).append((index, proto))
                    continue
                for name, value in zip(proto.output, self.node(proto, index, scope, nodes), strict=False):
                    if not name:
                        continue
                    if name in made:
                        self.mend("duplicate_tensor_names", name)
                    made.add(_text(name))
                    scope[name] = value
                    if waiting and name in waiting:
                        ready += reversed(waiting.pop(name))
        if waiting:
            raise _stuck(waiting)
        return nodes

    def node(self, proto: NodeProto, index: int, scope: MutableMapping[str, Value], nodes: list[Node]) -> list[Value]:
        op, domain, names = _text(proto.op_type), _text(proto.domain), proto.output[:]
        if domain and domain != "ai.onnx":
            op = _key(domain, op, proto.overload)
            if domain not in self.opsets:
                self.opsets[domain] = self.model.opsets.setdefault(domain, 1)
                self.mend("opset_import_missing", domain)
        else:
            domain = ""
        if op == "Constant" and names:
            return [self.constant(proto, names[0])]
        repeats = op in ("Loop", "Scan")
        self.loops += repeats
        if self.loops > MOST_LOOP_DEPTH:
            raise InputError(f"loops are nested more than {MOST_LOOP_DEPTH} deep, which is past the limit")
        attrs = {_text(a.name): value for a in proto.attribute if (value := self.attribute(a, scope)) is not None}
        self.loops -= repeats
        while names and not names[-1] and op not in self.model.functions:
            names.pop()
        name = _legible(proto.name) or f"{schemas.split(op)[1]}_{index}"
        if proto.name and name in self.node_names:
            self.mend("duplicate_node_names", name)
        self.node_names.add(name)
        node = Node(op, [scope[name] if name else None for name in proto.input], attrs, len(names), name)
        node.version = self.opsets.get(domain) or self.model.opsets.get(domain, 1)
        if proto.doc_string or proto.metadata_props:
            node.extra = NodeProto(doc_string=_legible(proto.doc_string), metadata_props=proto.metadata_props)
        for value, output in zip(node.outputs, names, strict=True):
            value.name = output
        nodes.append(node)
        return node.outputs

    def constant(self, proto: NodeProto, name: str) -> Value:
        for attribute in proto.attribute:
            key = attribute.SerializeToString()
            if key in self.constants:
                return self.constants[key]
            content = self.attribute(attribute, {})
            kind = _CONSTANT_TYPES.get(_text(attribute.name).removesuffix("s"))
            if kind and isinstance(content, int | float | str | tuple) and attribute.name.startswith("value"):
                try:
                    content = Tensor.of(np.array(content, kind))
                except (ValueError, TypeError, OverflowError):
                    break
            if isinstance(content, Tensor):
                value = self.model.constant(content, name)
                if len(key) < 256:
                    self.constants[key] = value
                return value
        raise InputError(f"the Constant that makes {name!r} has no value: export the model again")

    def attribute(self, proto: AttributeProto, scope: MutableMapping[str, Value]) -> Any:
        if proto.ref_attr_name:
            return (self.arguments or {}).get(proto.ref_attr_name)
        match proto.type or _implied_type(proto):
            case AttributeProto.INT:
                return proto.i
            case AttributeProto.INTS:
                return tuple(proto.ints)
            case AttributeProto.FLOAT:
                return proto.f
            case AttributeProto.FLOATS:
                return tuple(proto.floats)
            case AttributeProto.STRING:
                return proto.s.decode(errors="surrogateescape")
            case AttributeProto.STRINGS:
                return tuple(text.decode(errors="surrogateescape") for text in proto.strings)
            case AttributeProto.TENSOR:
                return self.weights.tensor(proto.t)
            case AttributeProto.TENSORS:
                return tuple(map(self.weights.tensor, proto.tensors))
            case AttributeProto.SPARSE_TENSOR:
                return self.weights.sparse(proto.sparse_tensor)
            case AttributeProto.GRAPH:
                outer, self.node_names = self.node_names, set()
                graph = self.graph(proto.g, ChainMap({}, scope))
                self.node_names = outer
                return graph
            case AttributeProto.TYPE_PROTO:
                return proto.tp
        raise InputError(f"the attribute {proto.name!r} is of a kind that no operator takes: export the model again")


def _text(name: str | bytes) -> str:
    """A name, refused unless it is UTF-8. Protobuf hands back bytes for any other."""
    if isinstance(name, bytes):
        raise InputError(f"the model is damaged: the name {name[:60]!r} is not UTF-8. Export it again")
    return name


def _legible(content: Any) -> Any:
    return content.decode(errors="replace") if isinstance(content, bytes) else content


def _key(domain: str, name: str, overload: str) -> str:
    name = f"{_text(name)}#{_text(overload)}" if overload else _text(name)
    return f"{_text(domain)}::{name}" if domain and domain != "ai.onnx" else name


def _implied_type(proto: AttributeProto) -> int:
    """An attribute's type from the field that is set, since the oldest files leave `type` out."""
    fields = {"f": 1, "i": 2, "s": 3, "t": 4, "g": 5, "floats": 6, "ints": 7, "strings": 8}
    return next((fields[field.name] for field, _ in proto.ListFields() if field.name in fields), AttributeProto.INTS)


def _unbound(proto: NodeProto, *scopes: Any) -> Iterator[str]:
    """The names that a node or its subgraphs read, and that are in none of the scopes."""
    first = scopes[0]
    for name in proto.input:
        if name not in first and name and not any(name in scope for scope in scopes):
            yield name
    for attribute in proto.attribute:
        if attribute.HasField("g"):
            graph = attribute.g
            own = {entry.name for entry in (*graph.input, *graph.initializer)}
            own.update(sparse.values.name for sparse in graph.sparse_initializer)
            own.update(name for node in graph.node for name in node.output)
            for node in (*graph.node, NodeProto(input=[_text(info.name) for info in graph.output])):
                yield from _unbound(node, own, *scopes)


def _stuck(waiting: dict[str, list[tuple[int, NodeProto]]]) -> InputError:
    makers = {name: proto for entries in waiting.values() for _, proto in entries for name in proto.output}
    for name, ((_, proto), *_) in waiting.items():
        if name not in makers:
            node = proto.name or proto.op_type
            return InputError(f"node {node!r} reads {name!r}, which nothing makes: export the model again")
    awaited = {id(proto): name for name, entries in waiting.items() for _, proto in entries}
    name, seen = next(iter(waiting)), set()
    while name not in seen:
        seen.add(name)
        name = awaited[id(makers[name])]
    return InputError(f"the graph has a cycle through the tensor {name!r}: export the model again")


def _all_nodes(protos: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for proto in protos:
        yield proto
        for attribute in proto.attribute:
            if attribute.HasField("g"):
                yield from _all_nodes(attribute.g.node)


def _guess_opset(protos: Iterable[NodeProto]) -> int:
    """The newest opset in which every node has a valid form."""
    forms = {(n.op_type, len(n.input), tuple(a.name for a in n.attribute)) for n in _all_nodes(protos) if not n.domain}

    def fits(op: str, inputs: int, attributes: tuple[str, ...], version: int) -> bool:
        found = schemas.signature(op, version)
        if found is None:
            return schemas.signature(op) is None
        arity = len(found.required_inputs) <= inputs <= found.most_inputs
        return arity and not found.schema.deprecated and set(attributes) <= set(found.attributes)

    versions = [*range(schemas.OLDEST, 0, -1), *range(schemas.OLDEST + 1, schemas.LATEST + 1)]
    return next((v for v in versions if all(fits(*form, v) for form in forms)), schemas.OLDEST)


def _sparse_bytes_in_calls(functions: dict[str, FunctionProto], nodes: Iterable[NodeProto]) -> int:
    """The dense size of the sparse tensors in function bodies, which each call makes anew."""

    @functools.cache
    def of_function(key: str) -> int:
        body = functions[key].node
        own = sum(dense_bytes(tensor) for a in _attributes(functions[key]) for tensor in _sparse_tensors(a))
        return own + of_calls(body)

    def of_calls(protos: Iterable[NodeProto]) -> int:
        keys = (_key(proto.domain, proto.op_type, proto.overload) for proto in _all_nodes(protos))
        return sum(of_function(key) for key in keys if key in functions)

    return of_calls(nodes) if functions else 0


def _attributes(function: FunctionProto) -> list[AttributeProto]:
    """A function's default attributes, and those of all its nodes."""
    return [*function.attribute_proto, *(a for node in _all_nodes(function.node) for a in node.attribute)]


def _sparse_tensors(attribute: AttributeProto) -> list[onnx.SparseTensorProto]:
    own = [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else []
    return [*own, *attribute.g.sparse_initializer]


def _check_functions(functions: dict[str, FunctionProto], nodes: Iterable[NodeProto]) -> None:
    """Refuse a model whose functions would expand without end, before any is expanded."""
    measured: dict[str, tuple[int, int]] = {}

    def measure(protos: Iterable[NodeProto], depth: int) -> tuple[int, int]:
        size = height = 0
        for proto in _all_nodes(protos) if depth <= MOST_CALL_DEPTH else ():
            key = _key(proto.domain, proto.op_type, proto.overload)
            if key in functions and key not in measured:
                measured[key] = measure(functions[key].node, depth + 1)
            inner, below = measured.get(key, (0, -1))
            size, height = size + 1 + inner, max(height, below + 1)
        if depth + height > MOST_CALL_DEPTH:
            raise InputError(f"the model's functions recurse, or nest past the limit of {MOST_CALL_DEPTH} calls")
        if size > MOST_NODES:
            raise InputError(f"the model's functions expand past the limit of {MOST_NODES:,} nodes")
        return size, height

    if functions:
        measure(nodes, 0)
    for function in functions.values():  # A runtime that is handed the function would follow such a reference.
        for attribute in _attributes(function):
            sparse = _sparse_tensors(attribute)
            tensors = [attribute.t, *attribute.tensors, *attribute.g.initializer]
            if any(t.data_location for t in (*tensors, *(s.values for s in sparse), *(s.indices for s in sparse))):
                raise InputError(f"the function {function.name!r} keeps a tensor in a file: inline it, or the tensor")
