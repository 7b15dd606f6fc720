"""Operators that ONNX defines in terms of others, and operands that must be constants."""

from trtready.graph import Node, Value, dtypes, schemas
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, rule
from trtready.target import classic_parser, layers, operators
from trtready.target.parse_check import misread_by_parser


@rule(
    operators.no_importer,
    operators.no_kernel,
    classic_parser.no_window_functions,
    classic_parser.no_attention,
    classic_parser.no_decoder_layers,
    classic_parser.scale_for_each_channel,
    layers.unfused_attention,
    layers.ignored_attribute,
    layers.half_precision_window,
    misread_by_parser,
    kind="rounding",
    last=True,
)
def refused_function(node: Node, op: Ops) -> list[Value] | None:
    """TensorRT lacks or misreads an operator that ONNX defines in terms of others, so the definition replaces it.

    That covers the losses, CenterCropPad, and an Attention with a window or a soft cap, among others.
    """
    if node.op == "MeanVarianceNormalization" and node[0].dtype in dtypes.HALVES:
        return None  # Its body is in float32, which a later rule casts the node to.
    if node.op == "Softplus":  # Its body overflows.
        return [op.Add(op.Relu(node[0]), op.Log(op.Add(op.Exp(op.Neg(op.Abs(node[0]))), 1)))]
    if node.op == "Celu":  # Its body overflows too, and makes a vector of a scalar.
        alpha = node.attrs.get("alpha", 1.0)
        return [op.Add(op.Relu(node[0]), op.Min(op.Mul(op.Sub(op.Exp(op.Div(node[0], alpha)), 1), alpha), 0))]
    return op.function_body(node)


@rule("Gemm", kind="rounding", phase=Phase.MEND, last=True)
def batched_gemm(node: Node, op: Ops) -> list[Value] | None:
    """A Gemm multiplies a vector or a batch, which only the newest opset allows. It becomes a MatMul."""
    return op.function_body(node, schemas.LATEST) if node[0].rank != 2 else None


@rule(operators.computed_operand, kind="exact")
def computed_operand(node: Node, op: Ops) -> list[Value] | None:
    """An operand that TensorRT must know when it builds is computed in the graph. It is worked out in advance."""
    known = {
        value: op.constant([]) if value.sizes == (0,) else op.force(value)
        for value in operators.computed_operands(node)
    }
    for value, constant in known.items():
        if constant.tensor is None:
            raise Decline(f"{value.name or 'the operand'!r} depends on the model's inputs")
    return op.redo(node, [value and known.get(value, value) for value in node.inputs])


@rule("DequantizePacked MelWeightMatrix", kind="exact")
def packed_constant(node: Node, op: Ops) -> Value | None:
    """An operator that TensorRT lacks makes a large constant, such as GGUF weights. The result is stored."""
    stored = op.force(node.output)
    return stored if stored.tensor else None
