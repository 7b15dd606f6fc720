"""Layers that compute element by element, reduce or multiply."""

import numpy as np

from trtready.backends.tensorrt.readback.network import Layer
from trtready.backends.tensorrt.readback.writer import Writer, axes_of, carrier, integer_range, translates

_UNARY = {"RECIP": "Reciprocal", "ISINF": "IsInf", "ISNAN": "IsNaN"}
_BINARY = {"SUM": "Add", "PROD": "Mul"}
_REDUCTIONS = {"SUM": "ReduceSum", "PROD": "ReduceProd", "MAX": "ReduceMax", "MIN": "ReduceMin", "AVG": "ReduceMean"}


@translates("CONSTANT")
def constant(op: Writer, layer: Layer) -> str:
    return op.weights(layer["weights"], layer.outputs[0].shape)


@translates("IDENTITY", "CAST", "ATTENTION_OUTPUT")
def cast(op: Writer, layer: Layer) -> str:
    source, dtype = layer.input().dtype, layer.outputs[0].dtype
    return op.input(layer) if source == dtype else op.rounded(op.input(layer), carrier(source), dtype)


@translates("UNARY")
def unary(op: Writer, layer: Layer) -> str:
    """The parser splits LogSoftmax in two, and relies on the builder's documented fusion of Softmax with Log."""
    before = op.shared.makers.get(layer.input())
    if layer["op"] == "LOG" and before and before.kind == "SOFTMAX" and before["metadata"] in (layer["metadata"], ""):
        return op.LogSoftmax(op.input(before), axis=axes_of(before["axes"])[0])
    return op.node(_UNARY.get(layer["op"]) or layer["op"].title(), [op.input(layer)])[0]


@translates("ELEMENTWISE")
def elementwise(op: Writer, layer: Layer) -> str:
    a, b = op.input(layer, 0), op.input(layer, 1)
    if layer["op"] in ("MAX", "MIN") and layer.input().dtype == "int64":  # ONNX Runtime's are wrong around bit 31.
        return op.Where(op.Less(a, b), *((b, a) if layer["op"] == "MAX" else (a, b)))
    if layer["op"] != "FLOOR_DIV":
        return op.node(_BINARY.get(layer["op"]) or layer["op"].title(), [a, b])[0]
    if carrier(layer.input().dtype) == "float32":
        return op.Floor(op.Div(a, b))
    return op.Div(op.Sub(a, op.Mod(a, b)), b)


@translates("SELECT")
def select(op: Writer, layer: Layer) -> str:
    condition, a, b = (op.input(layer, index) for index in range(3))
    if layer.outputs[0].dtype == "bool":
        return op.Or(op.And(condition, a), op.And(op.Not(condition), b))
    return op.Where(condition, a, b)


@translates("ACTIVATION")
def activation(op: Writer, layer: Layer) -> str:
    x, alpha, beta, dtype = op.input(layer), layer["alpha"], layer["beta"], layer.input().dtype
    match layer["type"]:
        case "RELU":
            return op.Max(x, op.constant(0, dtype))
        case "SIGMOID" | "TANH" | "SOFTSIGN":
            return op.node(layer["type"].title(), [x])[0]
        case "LEAKY_RELU":
            return op.LeakyRelu(x, alpha=alpha)
        case "ELU":
            return op.Elu(x, alpha=alpha)
        case "SELU":
            return op.Selu(x, alpha=alpha, gamma=beta)
        case "SOFTPLUS":
            return op.Mul(op.Softplus(op.Mul(x, beta)), alpha)
        case "CLIP":
            if carrier(dtype) != "float32":
                limits = np.iinfo(carrier(dtype))
                alpha, beta = (min(max(bound, limits.min), limits.max) for bound in (alpha, beta))
            return op.Max(op.Min(x, op.constant(beta, dtype)), op.constant(alpha, dtype))
        case "HARD_SIGMOID":
            return op.HardSigmoid(x, alpha=alpha, beta=beta)
        case "SCALED_TANH":
            return op.Mul(op.Tanh(op.Mul(x, beta)), alpha)
        case "THRESHOLDED_RELU":
            return op.ThresholdedRelu(x, alpha=alpha)
        case "GELU_ERF" | "GELU_TANH":
            return op.Gelu(x, approximate="tanh" if layer["type"] == "GELU_TANH" else "none")
    raise layer.unreadable(f"the activation {layer['type']} is unknown")


@translates("PARAMETRIC_RELU")
def parametric_relu(op: Writer, layer: Layer) -> str:
    x = op.input(layer)
    return op.Where(op.Less(x, op.constant(0, layer.input().dtype)), op.Mul(x, op.input(layer, 1)), x)


@translates("SCALE")
def scale(op: Writer, layer: Layer) -> str:
    x, shape = op.input(layer), layer.input().shape[layer["channel_axis"] :]
    for attribute, op_type in (("scale", "Mul"), ("shift", "Add"), ("power", "Pow")):
        if (weights := layer[attribute]).count:
            shapes = {"UNIFORM": [], "CHANNEL": [weights.count] + [1] * (len(shape) - 1), "ELEMENTWISE": shape}
            (x,) = op.node(op_type, [x, op.weights(weights, shapes[layer["mode"]])])
    return x


@translates("REDUCE")
def reduce(op: Writer, layer: Layer) -> str:
    operands = op.input(layer), axes_of(layer["axes"])
    return op.node(_REDUCTIONS[layer["op"]], operands, keepdims=layer["keep_dims"], noop_with_empty_axes=1)[0]


@translates("CUMULATIVE")
def cumulative(op: Writer, layer: Layer) -> str:
    op_type = {"SUM": "CumSum"}[layer["op"]]
    operands = [op.input(layer), op.indices(layer, 1)]
    return op.node(op_type, operands, exclusive=layer["exclusive"], reverse=layer["reverse"])[0]


@translates("SOFTMAX")
def softmax(op: Writer, layer: Layer) -> str:
    return op.Softmax(op.input(layer), axis=axes_of(layer["axes"])[0])


@translates("MATRIX_MULTIPLY")
def matrix_multiply(op: Writer, layer: Layer) -> str:
    operands, added = [], []
    for index, axis in enumerate((-2, -1)):
        x, rank, form = op.input(layer, index), layer.input(index).rank, layer[f"op{index}"]
        if form == "TRANSPOSE":
            x = op.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])
        elif form == "VECTOR":
            x = op.Unsqueeze(x, [axis])
            added.append(axis)
        operands.append(x)
    return op.Squeeze(op.MatMul(*operands), added) if added else op.MatMul(*operands)


@translates("EINSUM")
def einsum(op: Writer, layer: Layer) -> str:
    return op.Einsum(*(op.input(layer, index) for index in range(len(layer.inputs))), equation=layer["equation"])


@translates("QUANTIZE")
def quantize(op: Writer, layer: Layer) -> str:
    dtype, x = layer.outputs[0].dtype, op.Div(op.input(layer), _spread(op, layer, 1))
    limits = integer_range(dtype)
    x = op.Round(x) if limits else x
    if layer.optional(2):
        x = op.Add(x, _spread(op, layer, 2))
    if limits:
        return op.cast(op.Clip(x, *map(float, limits)), "float32", carrier(dtype))
    return op.rounded(x, "float32", dtype)


@translates("DEQUANTIZE")
def dequantize(op: Writer, layer: Layer) -> str:
    x = op.held_as(layer.input(), "float32")
    if layer.optional(2):
        x = op.Sub(x, _spread(op, layer, 2))
    return op.Mul(x, _spread(op, layer, 1))


def _spread(op: Writer, layer: Layer, index: int) -> str:
    """A scale or zero point, per tensor, axis or block, in a shape that broadcasts against the data."""
    data, tensor = layer.input(), layer.input(index)
    value = op.held_as(tensor, "float32")
    if all(size == 1 for size in tensor.shape):
        return op.Reshape(value, [])
    if tensor.rank < data.rank:
        return op.along(value, layer["axis"] % data.rank, data.rank)
    blocks = layer["block_shape"] or [-1] * data.rank
    for axis, (size, coarse) in enumerate(zip(data.shape, tensor.shape, strict=True)):
        if size != coarse or size < 0:
            full, few = op.size(op.input(layer), axis), op.size(value, axis)
            block = blocks[axis] if blocks[axis] > 0 else op.Div(op.Add(full, op.Sub(few, 1)), op.Max(few, 1))
            value = op.Gather(value, op.Div(op.count(full), block), axis=axis)
    return value


@translates("FILL")
def fill(op: Writer, layer: Layer) -> str:
    output, sizes = layer.outputs[0], layer.optional(0)
    shape = op.held_as(sizes, "int64") if sizes else output.shape
    if layer["operation"] == "LINSPACE":
        start, steps = (_fill_operand(op, layer, index) for index in (1, 2))
        for axis in range(output.rank):
            counted = op.cast(op.count(op.Gather(shape, axis)), "int64", carrier(output.dtype))
            step = op.Gather(op.Reshape(steps, [-1]), axis)
            start = op.Add(start, op.along(op.Mul(counted, step), axis, output.rank))
        return start
    uniform = layer["operation"] == "RANDOM_UNIFORM"
    op_type, keys = ("RandomUniform", ("low", "high")) if uniform else ("RandomNormal", ("mean", "scale"))
    numbers = {}
    for index, key, attribute in zip((1, 2), keys, ("alpha", "beta"), strict=True):
        tensor = layer.optional(index)
        if tensor and tensor not in op.shared.known:
            raise layer.unreadable("its distribution is not constant")
        numbers[key] = float(op.shared.known[tensor][0] if tensor else layer[attribute])
    return op.node(op_type + "Like", [op.ConstantOfShape(shape)], 1, **numbers)[0]


def _fill_operand(op: Writer, layer: Layer, index: int) -> str:
    tensor, dtype = layer.optional(index), layer.outputs[0].dtype
    return op.held_as(tensor, dtype) if tensor else op.constant(layer["alpha" if index == 1 else "beta"], dtype)
