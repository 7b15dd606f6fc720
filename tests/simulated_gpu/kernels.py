"""What a simulated engine computes: an ONNX model on the CPU, with a GPU's rounding if the settings ask for it."""

import ml_dtypes  # noqa: F401 - It teaches NumPy the name "bfloat16".
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from trtready.backends.tensorrt.compat import RENAMED

PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
SPLITTER = "simulated/splitter"


class Kernels:
    def __init__(self, record, settings):
        parsed = settings.parsed and record.network
        model = onnx.ModelProto.FromString(record.network if parsed else record.model)
        if settings.tf32 and record.tf32:
            model.graph.initializer.append(numpy_helper.from_array(np.float32(2**13 + 1), SPLITTER))
            _rewrite(model.graph, _with_tf32_operands)
        if settings.half and parsed:
            halves = record.half_tensors - {value.name for value in model.graph.output}
            _rewrite(model.graph, lambda node: _with_half_results(node, halves))
        weights = {tensor.name for tensor in model.graph.initializer}
        self._input_types = {
            value.name: helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            for value in model.graph.input
            if value.name not in weights
        }
        self._output_types = {value.name: record.ports[value.name].numpy_type for value in model.graph.output}
        self._session = _open(model)

    def run(self, inputs):
        """Both `inputs` and the result use the engine's own names and types."""
        feed = {name: inputs.get(RENAMED + name, inputs.get(name)).astype(to) for name, to in self._input_types.items()}
        results = zip(self._output_types.items(), self._session.run(None, feed), strict=True)
        return {name: np.array(value, dtype) for (name, dtype), value in results}


def _open(model):
    """ONNX Runtime, or onnx.reference for the types and operators that it lacks."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    boundary = {value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)}
    if TensorProto.BFLOAT16 not in boundary:
        try:
            return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
            pass
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model)


def _rewrite(graph, replacement):
    """Replace each node, in subgraphs too, by the nodes that `replacement` returns for it."""
    nodes = []
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rewrite(attribute.g, replacement)
        nodes += replacement(onnx.NodeProto.FromString(node.SerializeToString()))
    del graph.node[:]
    graph.node.extend(nodes)


def _with_tf32_operands(node):
    """Veltkamp's split keeps 10 bits of the mantissa. Grouped convolutions do not run on tensor cores."""
    grouped = any(attribute.name == "group" and attribute.i > 1 for attribute in node.attribute)
    if node.op_type not in PRODUCTS or grouped:
        return [node]
    nodes = []

    def add(op, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [f"{node.output[0]}/tf32/{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    for side, operand in enumerate(node.input[:2]):
        exact = add("Cast", operand, to=TensorProto.FLOAT)
        scaled = add("Mul", exact, SPLITTER)
        rounded = add("Sub", scaled, add("Sub", scaled, exact))
        overflowed = add("IsNaN", rounded)
        node.input[side] = add("CastLike", add("Where", overflowed, exact, rounded), operand)
    return [*nodes, node]


def _with_half_results(node, halves):
    casts = []
    for index, name in enumerate(node.output):
        if name in halves:
            node.output[index] = f"{name}/exact"
            casts.append(helper.make_node("Cast", [f"{name}/exact"], [f"{name}/half"], to=TensorProto.FLOAT16))
            casts.append(helper.make_node("Cast", [f"{name}/half"], [name], to=TensorProto.FLOAT))
    return [node, *casts]
