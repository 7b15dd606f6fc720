"""Shapes for operators that have no rule here: ONNX's own inference, or else what the file states."""

import onnx
from onnx import checker, helper, numpy_helper, shape_inference

from trtready.errors import BUGS
from trtready.graph import Model, Node, UnknownRank, Value, schemas
from trtready.graph.dims import Dim
from trtready.graph.load import claim_of, container_of
from trtready.graph.save import write_node
from trtready.graph.tensor import LARGE
from trtready.shapes.nms_plugins import plugin_outputs
from trtready.shapes.registry import Out, Unknown
from trtready.shapes.solver import ShapeError


def infer(node: Node, model: Model) -> list[Out]:
    domain, _ = schemas.split(node.op)
    found = schemas.signature(node.op, model.opsets.get(domain, 1) if domain else schemas.LATEST)
    if found is None or node.subgraphs or not found.schema.has_type_and_shape_inference_function:
        return plugin_outputs(node) or [_as_stated(value, model) for value in node.outputs]
    if not all(value.dtype for value in node) or any(value.container for value in node):
        raise UnknownRank
    proto = onnx.NodeProto()
    write_node(node, proto)
    names: dict[str, Dim] = {}
    types, contents = {}, {}
    for name, value in zip(proto.input, node.inputs, strict=True):
        if value is None:
            continue
        shape = None if value.shape is None else [d if isinstance(d, int) else f"d{d.order}" for d in value.shape]
        names.update((text, dim) for text, dim in zip(shape or (), value.shape or (), strict=True) if type(text) is str)
        types[name] = helper.make_tensor_type_proto(value.dtype, shape)
        if value.tensor is not None and value.tensor.nbytes < LARGE:
            contents[name] = numpy_helper.from_array(value.tensor.numpy())
    try:
        results = shape_inference.infer_node_outputs(found.schema, proto, types, contents)
    except (shape_inference.InferenceError, checker.ValidationError, *BUGS) as error:  # C++ raises built-in ones too.
        raise ShapeError(f"has operands or attributes that do not fit together ({error})") from None
    outs = []
    for name in proto.output:
        result = results.get(name, onnx.TypeProto())
        dtype, sizes = claim_of(result)
        container = container_of(result)
        if sizes is None or container:
            outs.append(Out(None, dtype, container=container))
        else:
            outs.append(Out([s if isinstance(s, int) else names.get(s or "", Unknown(True)) for s in sizes], dtype))
    return outs


def _as_stated(value: Value, model: Model) -> Out:
    """A stated type and rank are all there is to go on. Stated sizes go stale too easily to be believed."""
    dtype, shape = model.claims.get(value.name, (0, None))
    return Out(None if shape is None else [Unknown(True)] * len(shape), dtype)
