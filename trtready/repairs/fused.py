"""The layers that ONNX Runtime's optimiser fuses, taken apart again into forms that TensorRT fuses itself."""

from trtready.graph import Node, Value, dtypes, schemas
from trtready.repairs.shared import moved, operands, plus, single, size, trailing
from trtready.repairs.shared.foreign import group_norm, microsoft
from trtready.repairs.shared.forms import check_foreign
from trtready.repairs.shared.matrices import inverse
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Phase, rule
from trtready.shapes.solver import ShapeError

_NORM_EPSILON = 1e-12


@rule(microsoft("Gelu BiasGelu FastGelu QuickGelu BiasSplitGelu GemmFastGelu"), kind="rounding", phase=Phase.MEND)
def fused_gelu(node: Node, op: Ops) -> Value:
    """One of ONNX Runtime's Gelu operators becomes the standard Gelu, after its bias."""
    check_foreign(node)
    x, name = node[0], schemas.split(node.op)[1]
    if name == "QuickGelu":
        return op.Mul(x, op.Sigmoid(op.Mul(x, node.attrs.get("alpha", 1.702))))
    x = plus(op, op.MatMul(x, node[1]), node.optional(2)) if name == "GemmFastGelu" else plus(op, x, node.optional(1))
    if name == "BiasSplitGelu":
        value, gate = op.multi("Split", 2, x, axis=-1, num_outputs=2)
        return op.Mul(value, op.Gelu(gate))
    return op.Gelu(x, approximate="tanh" if "Fast" in name else None)


@rule(
    microsoft("SkipLayerNormalization SkipSimplifiedLayerNormalization SimplifiedLayerNormalization"),
    "SimplifiedLayerNormalization",
    kind="rounding",
    phase=Phase.MEND,
)
def fused_normalisation(node: Node, op: Ops) -> list[Value | None]:
    """ONNX Runtime's skip and simplified normalisations become LayerNormalization or RMSNormalization."""
    check_foreign(node)
    x, attrs = node[0], node.attrs
    if "Skip" not in node.op:
        scale = op.cast(node[1], x.dtype)
        result = op.RMSNormalization(x, scale, axis=attrs.get("axis"), epsilon=attrs.get("epsilon"))
        return [op.cast(result, node[1].dtype)]
    simplified, epsilon = "Simplified" in node.op, attrs.get("epsilon", _NORM_EPSILON)
    total = plus(op, x, node[1], node.optional(3 if simplified else 4))
    if simplified:
        return [op.RMSNormalization(total, node[2], epsilon=epsilon), None, None, total]
    return [op.LayerNormalization(total, node[2], node.optional(3), epsilon=epsilon), None, None, total]


@rule(microsoft("EmbedLayerNormalization"), kind="rounding", phase=Phase.MEND)
def fused_embedding(node: Node, op: Ops) -> list[Value]:
    """ONNX Runtime's EmbedLayerNormalization becomes lookups, a LayerNormalization and a count of tokens."""
    check_foreign(node)
    ids, (_, segments, _, _, segment_table, _, _, mask, positions) = node[0], operands(node, 9)
    total = op.Add(op.Gather(node[2], ids), op.Gather(node[3], positions or op.arange(size(op, ids, 1))))
    if segments and segment_table:
        total = op.Add(total, op.Gather(segment_table, segments))
    if mask is None:
        counts = op.full(op.dim(ids, 0), 0, dtypes.INT32)
    else:
        counts = op.ReduceSum(op.cast(op.Equal(mask, 1), dtypes.INT32), [1], keepdims=0)
    return [
        op.LayerNormalization(total, node[5], node[6], epsilon=node.attrs.get("epsilon", _NORM_EPSILON)),
        counts,
        total,
    ]


@rule(microsoft("GroupNorm SkipGroupNorm"), kind="rounding", phase=Phase.MEND)
def fused_group_norm(node: Node, op: Ops) -> list[Value]:
    """ONNX Runtime's GroupNorm, from optimised diffusion models, becomes GroupNormalization and its activation."""
    check_foreign(node)
    attrs, (_, _, _, skip, bias) = node.attrs, operands(node, 5)
    last = attrs.get("channels_last", 1)
    x = moved(op, node[0], -1, 1) if last else node[0]
    if skip is not None:
        skip = trailing(op, skip, 2) if skip.rank == 2 else moved(op, skip, -1, 1) if last else skip
    total = plus(op, x, skip, bias and trailing(op, bias, 2))
    result = group_norm(op, total, attrs["groups"], node[1], node[2], attrs.get("epsilon", 1e-5))
    if attrs.get("activation"):
        result = op.Mul(result, op.Sigmoid(result))
    return [moved(op, value, 1, -1) if last else value for value in (result, total)]


@rule(microsoft("FusedConv FusedGemm NhwcConv"), kind="rounding", phase=Phase.MEND)
def fused_activation(node: Node, op: Ops) -> Value:
    """ONNX Runtime's FusedConv, NhwcConv and FusedGemm become a Conv or Gemm, and the activation after it."""
    check_foreign(node)
    own = {name: content for name, content in node.attrs.items() if not name.startswith("activation")}
    if node.op.endswith("NhwcConv"):
        return moved(op, op.Conv(moved(op, node[0], -1, 1), moved(op, node[1], -1, 1), node.optional(2), **own), 1, -1)
    product = op.multi("Conv" if node.op.endswith("Conv") else "Gemm", 1, *operands(node, 3), **own)[0]
    result = plus(op, product, node.optional(3))
    name, numbers = node.attrs.get("activation"), node.attrs.get("activation_params", ())
    if not name:
        return result
    if not isinstance(name, str):
        raise ShapeError("has an activation that is not a name")
    if name == "Clip":
        return op.Clip(result, *numbers)
    given = {key: node.attrs.get(f"activation_{key}") for key in ("alpha", "beta", "gamma")}
    given.update(zip(given, numbers, strict=False))
    found = schemas.signature(name)
    return op.multi(name, 1, result, **{k: v for k, v in given.items() if found is None or k in found.attributes})[0]


@rule(microsoft("FusedMatMul TransposeMatMul"), kind="rounding", phase=Phase.MEND)
def fused_matmul(node: Node, op: Ops) -> Value:
    """ONNX Runtime's FusedMatMul becomes its transposes, a MatMul and its factor."""
    check_foreign(node)
    sides = []
    for side, value in zip("AB", node, strict=False):
        value = moved(op, value, 0, -2) if node.attrs.get(f"transBatch{side}") else value
        sides.append(moved(op, value, -1, -2) if node.attrs.get(f"trans{side}") and value.rank > 1 else value)
    return op.Mul(op.MatMul(*sides), node.attrs.get("alpha", 1.0))


@rule(
    microsoft("BiasAdd BiasDropout BiasSoftmax CDist ExpandDims GatherND GridSample Inverse Pad Range Trilu"),
    "Affine Crop DynamicSlice ImageScaler ParametricSoftplus Scale ScaledTanh",
    kind="rounding",
    phase=Phase.MEND,
)
def nonstandard_twin(node: Node, op: Ops) -> Value | list[Value]:
    """An operator that only ONNX Runtime has, or that ONNX dropped long ago, is written in standard ones.

    These are Affine, BiasAdd, BiasDropout, BiasSoftmax, CDist, Crop, DynamicSlice, ExpandDims, ImageScaler, Inverse
    (up to 32 rows), ParametricSoftplus, Scale and ScaledTanh, and its own GatherND, GridSample, Pad, Range and Trilu.
    """
    check_foreign(node)
    x, attrs, name = node[0], node.attrs, schemas.split(node.op)[1]
    match name:
        case "Affine":
            return op.Add(op.Mul(x, attrs.get("alpha", 1.0)), attrs.get("beta", 0.0))
        case "BiasAdd":
            return plus(op, *node)
        case "BiasDropout":
            kept, *mask = op.multi("Dropout", len(node.outputs), op.Add(x, node[1]), *operands(node, 5)[3:], **attrs)
            return [plus(op, kept, node.optional(2)), *mask]
        case "BiasSoftmax":
            flat = op.Flatten(op.Add(x, node[1]), axis=attrs.get("axis", 1))
            return op.Reshape(op.Softmax(flat), op.Shape(x))
        case "CDist":
            a, b = single(op, x), single(op, node[1])
            squares = op.ReduceSumSquare(op.Sub(op.Unsqueeze(a, [1]), b), [2], keepdims=0)
            return op.cast(op.Sqrt(squares) if attrs.get("metric") == "euclidean" else squares, x.dtype)
        case "Crop":
            if len(attrs["border"]) != 4:
                raise ShapeError("has a border that is not four numbers")
            left, top, right, bottom = attrs["border"]
            if "scale" in attrs:
                return op.Slice(x, [top, left], [top + attrs["scale"][0], left + attrs["scale"][1]], [2, 3])
            return op.Slice(x, [top, left], op.Sub(op.Shape(x, start=2), [bottom, right]), [2, 3])
        case "DynamicSlice":
            return op.Slice(*node.inputs)
        case "ExpandDims":
            return op.Unsqueeze(x, op.pack(node[1]))
        case "GridSample":
            return op.GridSample(x, node[1], **(attrs | {"mode": attrs.get("mode", "linear").removeprefix("bi")}))
        case "ImageScaler":
            return op.Add(op.Mul(x, attrs.get("scale", 1.0)), [[[shift]] for shift in attrs.get("bias", [0.0])])
        case "Inverse":
            return inverse(op, x)
        case "Pad":
            fill = node.optional(2)
            return op.Pad(x, op.Reshape(node[1], [-1]), fill and op.scalar(fill), **attrs)
        case "ParametricSoftplus":
            return op.Mul(op.Softplus(op.Mul(x, attrs["beta"])), attrs["alpha"])
        case "Range":
            return op.Range(*map(op.scalar, node), *[1] * (3 - len(list(node))))
        case "Scale":
            return op.Mul(x, attrs.get("scale", 1.0))
        case "ScaledTanh":
            return op.Mul(op.Tanh(op.Mul(x, attrs["beta"])), attrs["alpha"])
    return op.multi(name, 1, *node.inputs, **attrs)


@rule("MeanVarianceNormalization", kind="rounding", phase=Phase.MEND)
def caffe_normalisation(node: Node, op: Ops) -> Value | None:
    """A MeanVarianceNormalization has Caffe's attributes, from before opset 9. They become axes."""
    x, attrs = node[0], node.attrs
    if not attrs.keys() & {"across_channels", "normalize_variance"}:
        return None
    axes = [axis for axis in range(x.rank) if axis != 1 or attrs.get("across_channels")]
    if attrs.get("normalize_variance", 1):
        return op.MeanVarianceNormalization(x, axes=axes)
    return op.Sub(x, op.ReduceMean(x, axes))
