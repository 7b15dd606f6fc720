"""A model that is quantised already goes back to floating point, so that it can be quantised again in TensorRT's form.

These rules run only with `--int8`, `--fp8` or `--int4`. The loss is then measured against the model as it came.
"""

import numpy as np

from trtready.graph import Node, Value, dtypes
from trtready.graph.operators import MOVERS
from trtready.repairs.shared import operands, plus
from trtready.repairs.shared.foreign import microsoft
from trtready.repairs.shared.forms import check_foreign
from trtready.repairs.shared.integers import limits
from trtready.repairs.shared.quantised import spread
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Phase, rule

_PASS_THROUGH = (MOVERS - {"Pad", "Trilu"}) | {"MaxPool"}
"""Operators that give the same on quantised numbers as on real ones."""
_DEEPEST = 16
_AFTER_SCORES = ("Add", "Div", "Mul", "Softmax", "Sub")


@rule("DequantizeLinear", kind="rounding", phase=Phase.MEND)
def requantised_tensor(node: Node, op: Ops) -> Value | None:
    """Quantised weights become floats, and a tensor is no longer rounded between QuantizeLinear and DequantizeLinear.

    It is still clipped to its range, which may stand for a Relu. In attention, where that would stop fusion, it is not.
    """
    real = _real(op, node, node[0], _DEEPEST)
    return real and op.cast(real, node.attrs.get("output_dtype") or node[1].dtype)


def _real(op: Ops, reader: Node, steps: Value, depth: int) -> Value | None:
    """Return what `reader` would make of these steps, had they not been rounded."""
    scale, zero, maker = reader[1], reader.optional(2), steps.node
    if (weights := op.force(steps)).tensor:
        numbers = op.cast(weights, dtypes.FLOAT)
        if zero is not None:
            numbers = op.Sub(numbers, spread(reader, op, op.cast(zero, dtypes.FLOAT)))
        return op.force(op.cast(op.Mul(numbers, spread(reader, op, op.cast(scale, dtypes.FLOAT))), scale.dtype))
    if maker is None or scale.sizes not in ((), (1,)) or not depth:
        return None
    if maker.op == "DynamicQuantizeLinear":
        return maker[0] if [steps, scale, zero] == maker.outputs else None
    if maker.op == "QuantizeLinear":
        return _clipped(op, maker) if _numbers(maker) is not None and _numbers(maker) == _numbers(reader) else None
    if maker.op not in _PASS_THROUGH:
        return None
    count = len(maker.inputs) if maker.op == "Concat" else 1
    real = [_real(op, reader, value, depth - 1) for value in list(maker)[:count]]
    return op.redo(maker, [*real, *maker.inputs[count:]])[maker.outputs.index(steps)] if all(real) else None


def _numbers(node: Node) -> tuple[float, float] | None:
    """Return the scale and the zero point of a node that has one constant of each."""
    scale, zero = node[1].const, np.zeros(()) if node.optional(2) is None else node[2].const
    if scale is None or zero is None or scale.size != 1 or zero.size != 1:
        return None
    return float(scale.astype(np.float32).item()), float(zero.astype(np.float32).item())


def _clipped(op: Ops, quantiser: Node) -> Value:
    x, numbers = quantiser[0], _numbers(quantiser)
    assert numbers
    if quantiser.output.dtype not in dtypes.INTEGERS or _is_in_attention(x, len(_AFTER_SCORES)):
        return x
    return op.Clip(x, *sorted((end - numbers[1]) * numbers[0] for end in limits(quantiser.output.dtype)))


def _is_in_attention(x: Value, depth: int) -> bool:
    """Whether a tensor is a product of two activations, or such scores on their way through a Softmax."""
    if product := x.made_by("MatMul"):
        return product[0].from_data and product[1].from_data
    node = x.made_by(*_AFTER_SCORES)
    return node is not None and depth > 0 and any(_is_in_attention(value, depth - 1) for value in node)


@rule("QLinearConv QLinearMatMul " + microsoft("QGemm"), kind="rounding", phase=Phase.MEND)
def requantised_layer(node: Node, op: Ops) -> Value:
    """QLinearConv, QLinearMatMul and QGemm become the float operator on dequantised operands."""
    attrs = dict(node.attrs)
    if node.op.startswith("QLinear"):
        name, (y_scale, y_zero, bias) = node.op.removeprefix("QLinear"), operands(node, 9)[6:]
    else:
        check_foreign(node)
        name, (bias, y_scale, y_zero) = "Gemm", operands(node, 9)[6:]
    axis = 0 if name == "Conv" or attrs.get("transB") else -1
    x = op.DequantizeLinear(node[0], node[1], node.optional(2), axis=-2 if node[1].sizes not in ((), (1,)) else None)
    inputs = [x, op.DequantizeLinear(node[3], node[4], node.optional(5), axis=axis)]
    if bias is not None:
        inputs.append(op.Mul(op.cast(bias, x.dtype), op.Mul(op.Mul(node[1], node[4]), attrs.get("alpha", 1.0))))
    (result,) = op.multi(name, 1, *inputs, **attrs)
    return result if y_scale is None else op.QuantizeLinear(result, y_scale, y_zero or op.constant(0, node[0].dtype))


@rule("Mul " + microsoft("DynamicQuantizeMatMul MatMulIntegerToFloat"), kind="rounding", phase=Phase.MEND)
def requantised_dynamic_product(node: Node, op: Ops) -> Value | None:
    """A product whose input is quantised as the model runs becomes a float one on that input."""
    if node.op == "Mul":
        return _rescaled_sums(op, node) if len(node.inputs) == 2 else None
    check_foreign(node)
    if node.op.endswith("ToFloat"):
        x_zero, zero, bias = operands(node, 7)[4:]
        x, scale = op.DequantizeLinear(node[0], node[2], x_zero, axis=-2), node[3]
    else:
        x, scale, (zero, bias) = node[0], node[2], operands(node, 5)[3:]
    return plus(op, op.MatMul(x, op.DequantizeLinear(node[1], scale, zero, axis=-1)), bias)


def _rescaled_sums(op: Ops, node: Node) -> Value | None:
    """Match `Cast(MatMulInteger or ConvInteger, perhaps plus a bias) * (the input's scale * the weights' scale)`."""
    for sums, gain in ((node[0], node[1]), (node[1], node[0])):
        cast, scales = sums.made_by("Cast"), gain.made_by("Mul")
        biased = cast and cast[0].made_by("Add")
        product = cast and (biased or cast)[0].made_by("MatMulInteger", "ConvInteger")
        quantiser = product and product[0].made_by("DynamicQuantizeLinear")
        if not (scales and product and quantiser) or quantiser.outputs[1] not in scales.inputs:
            continue
        scale = scales[1] if scales[0] is quantiser.outputs[1] else scales[0]
        if product.optional(2) is not quantiser.outputs[2] or scale.rank > (product.op == "MatMulInteger"):
            continue
        bias = _real_bias(op, biased[1], quantiser.outputs[1], scale) if biased else None
        if biased and bias is None:
            continue
        axis = -1 if product.op == "MatMulInteger" else 0
        weights = op.DequantizeLinear(product[1], scale, product.optional(3), axis=axis)
        (result,) = op.multi(product.op.removesuffix("Integer"), 1, quantiser[0], weights, **product.attrs)
        return op.cast(plus(op, result, bias), sums.dtype)
    return None


def _real_bias(op: Ops, steps: Value, input_scale: Value, weight_scale: Value) -> Value | None:
    """Match `Reshape(Cast(Floor(bias / (both scales))))`, by which older tools give a bias the sums' units."""
    reshape = steps.made_by("Reshape")
    cast = (reshape[0] if reshape else steps).made_by("Cast")
    rounding = cast and cast[0].made_by("Floor", "Round")
    division = rounding and rounding[0].made_by("Div")
    scales = division and division[1].made_by("Mul")
    if not (division and scales) or set(scales) != {input_scale, weight_scale} or weight_scale.rank:
        return None
    return op.redo(reshape, [division[0], reshape[1]])[0] if reshape else division[0]
