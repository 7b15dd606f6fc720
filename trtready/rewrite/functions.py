"""Function bodies, the model's own and those that ONNX defines, as graphs that read the calling node's inputs."""

from collections.abc import Iterable
from typing import Any

import onnx
from onnx import checker, helper, shape_inference

from trtready.errors import BUGS
from trtready.graph import Graph, Model, Node, Value, schemas
from trtready.graph.load import Reader, opsets_of
from trtready.graph.save import write_node
from trtready.graph.weights import Weights
from trtready.shapes.solver import ShapeError


def local_body(node: Node, model: Model) -> Graph:
    function = model.functions[node.op]
    return _read(function, function.attribute_proto, node, model, model.opsets[""])


def has_standard_body(op: str) -> bool:
    found = schemas.signature(op)
    return found is not None and (found.schema.has_function or found.schema.has_context_dependent_function)  # type: ignore[attr-defined]


def standard_body(node: Node, model: Model, opset: int = 0) -> Graph | None:
    """Return the body at `opset`, or else at the first opset from the model's on that has the node's attributes."""
    domain, _ = schemas.split(node.op)
    start = opset or (model.opsets.get(domain, 1) if domain else max(model.opsets[""], schemas.OLDEST))
    for version in range(min(start, schemas.LATEST), schemas.LATEST + 1):
        found = schemas.signature(node.op, version)
        if found is None or len(node.inputs) > found.most_inputs or not set(node.attrs) <= set(found.attributes):
            continue
        content = _serialised_body(found.schema, node, version)
        if content:
            defaults = [a.default_value for a in found.schema.attributes.values() if a.default_value.name]
            return _read(
                onnx.FunctionProto.FromString(content), defaults, node, model, schemas.OLDEST if domain else version
            )
    return None


def _serialised_body(schema: Any, node: Node, version: int) -> bytes:
    plain, typed = schema.function_opset_versions, schema.context_dependent_function_opset_versions
    available = sorted(plain or typed)
    if not available or not (plain or all(value.dtype for value in node)):
        return b""
    chosen = max((v for v in available if v <= version), default=available[0])
    if plain:
        return bytes(schema.get_function_with_opset_version(chosen))
    proto = onnx.NodeProto()
    write_node(node, proto)
    types = [_type_of(value).SerializeToString() for value in node.inputs]
    try:
        return bytes(schema.get_context_dependent_function_with_opset_version(chosen, proto.SerializeToString(), types))
    except (shape_inference.InferenceError, checker.ValidationError, *BUGS) as error:  # C++ raises built-in ones too.
        raise ShapeError(f"has operands or attributes that do not fit together ({error})") from None


def _type_of(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    shape = None if value.shape is None else [dim if isinstance(dim, int) else None for dim in value.shape]
    return helper.make_tensor_type_proto(value.dtype, shape)


def _read(
    function: onnx.FunctionProto, defaults: Iterable[onnx.AttributeProto], node: Node, model: Model, opset: int
) -> Graph:
    opsets = {"": opset} | opsets_of(function.opset_import)
    plain = Reader(model, Weights(None), opsets, {})
    arguments = {default.name: plain.attribute(default, {}) for default in defaults} | node.attrs
    return Reader(model, Weights(None), opsets, arguments).function(function, node.inputs)
