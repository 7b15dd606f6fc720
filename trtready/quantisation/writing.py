"""Write Q/DQ nodes where TensorRT fuses them: on both operands of a product, and never on its result."""

from collections.abc import Iterable, Mapping

import numpy as np

from trtready.graph import Model, Node, Value, dtypes
from trtready.graph.dtypes import Array
from trtready.graph.edit import Editor, Place
from trtready.graph.tensor import Tensor
from trtready.quantisation.activations import Activation
from trtready.quantisation.fitting import Fitted, Weights, bias_of
from trtready.quantisation.formats import Format

_RESHAPES = ("Reshape", "Squeeze", "Transpose", "Unsqueeze")
_MOST_STEPS = 6


def write_quantised(model: Model, fitted: Iterable[Fitted], kind: Format) -> None:
    """Quantise a copy of the model that the layers were fitted on, in place. Its nodes must have kept their names."""
    nodes = {node.name: node for node in model.graph.walk()}
    with Editor(model) as edit:
        for layer in fitted:
            _write_layer(edit, layer, nodes, kind)
    model.graph.prune()


def _write_layer(edit: Editor, layer: Fitted, nodes: Mapping[str, Node], kind: Format) -> None:
    operands: dict[Value, Value] = {}
    for original, weights in layer.weights.items():
        node = nodes[original.name]
        place = edit.before(node)
        if node.op == "Gather":
            node.set_input(0, _dequantised(place, node[0], weights))
            continue
        if layer.activation and node[0] not in operands:
            operands[node[0]] = _rounded(place, node[0], layer.activation, kind, node.op == "Conv")
        node.set_inputs([operands.get(node[0], node[0]), _dequantised(place, node[1], weights), *node.inputs[2:]])
        rest = _left_of_bias(place, node, original, weights.bias, nodes)
        after, result = edit.after(node.output), node.output
        if weights.is_padded:
            result = _unpadded(after, node)
        if rest is not None:
            result = _with_each_channel(after, "Add", result, rest, node.op == "Conv")
        if layer.activation and node.op != "Conv" and _is_cut_up(original.output, _MOST_STEPS):
            # TensorRT would cut the weights into query, key and value, and so lose their type. A Mul stops that.
            result = _with_each_channel(after, "Mul", result, np.ones_like(weights.scales), is_conv=False)
        if result is not node.output:
            edit.replace(node.output, result)


def _left_of_bias(
    place: Place, node: Node, original: Node, bias: Array | None, nodes: Mapping[str, Node]
) -> Array | None:
    """Add to the product's bias, or give it one. Return what is to be added after it, if neither can be done."""
    if bias is None or not bias.any():
        return None
    if (found := bias_of(original)) and (own := found[0][found[1]].const) is not None:
        holder = nodes[found[0].name]
        holder.set_input(found[1], _constant(place, own + bias, holder.output.dtype))
    elif node.op != "MatMul" and node.optional(2) is None:
        node.set_input(2, _constant(place, bias, node.output.dtype))
    else:
        return bias
    return None


def _unpadded(after: Place, product: Node) -> Value:
    """Return the product's result without its last channel. A Gemm's bias is added after that."""
    padded, bias = product.output, product.optional(2)
    result = after.add_like(padded, "Slice", padded, [0], [-1], [-1])
    padded.shape = (*padded.dims[:-1], padded.dims[-1] + 1)
    product.set_inputs(product.inputs[:2])
    return result if bias is None else after.add_like(result, "Add", result, bias)


def _is_cut_up(value: Value, steps: int) -> bool:
    """Whether a product's result is split into parts, with at most a bias and changes of shape before that."""
    for reader in value.consumers():
        if reader.op in ("Gather", "Slice", "Split") and reader[0] is value:
            return True
        is_bias = reader.op == "Add" and any(operand.tensor for operand in reader)
        if steps and (is_bias or reader.op in _RESHAPES) and _is_cut_up(reader.output, steps - 1):
            return True
    return False


def _rounded(place: Place, x: Value, activation: Activation, kind: Format, is_conv: bool) -> Value:
    for op, content in (("Mul", activation.factors), ("Add", activation.shifts)):
        if content.any():
            x = _with_each_channel(place, op, x, content, is_conv)
    scale = _constant(place, np.array(activation.step), x.dtype)
    zero = _constant(place, np.zeros(()), kind.dtype)
    steps = place.add_like(x, "QuantizeLinear", x, scale, zero)
    steps.dtype = kind.dtype
    return place.add_like(x, "DequantizeLinear", steps, scale, zero)


def _dequantised(place: Place, exact: Value, weights: Weights) -> Value:
    steps = place.model.constant(weights.steps, exact.name and f"{exact.name}_quantised")
    attrs = {"axis": weights.axis} | ({"block_size": weights.block} if weights.block else {})
    return place.add_like(exact, "DequantizeLinear", steps, _constant(place, weights.scales, exact.dtype), **attrs)


def _with_each_channel(place: Place, op: str, x: Value, content: Array, is_conv: bool) -> Value:
    shaped = content.reshape(-1, *[1] * (x.rank - 2)) if is_conv else content
    return place.add_like(x, op, x, _constant(place, shaped, x.dtype))


def _constant(place: Place, content: Array, dtype: int) -> Value:
    return place.model.constant(Tensor.of(np.array(content, dtypes.to_numpy(dtype), order="C")))
