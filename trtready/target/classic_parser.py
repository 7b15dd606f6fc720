"""What classic TensorRT's parser refuses or misreads, and that of TensorRT for RTX does not.

It cannot be run without a GPU, so these limits come from its source at 10.1, its table of operators at 10.15, the
source of its plugins, and NVIDIA's changelog up to 11.1. A limit that no entry of the changelog lifts holds for all.
"""

from functools import partial

from onnx import TensorProto

from trtready.graph import Node, dims, dtypes
from trtready.graph.operators import names
from trtready.target.limit import limit

classic = partial(limit, only="tensorrt")
_REWRITE = "Write the node in other operators, in the export or with --surgery edit.py."
_NO_BFLOAT16 = names("DeformConv GridSample InstanceNormalization RoiAlign")


@classic("BlackmanWindow HammingWindow HannWindow", before="10.4", hint=_REWRITE)
def no_window_functions(node: Node) -> bool:
    """TensorRT does not have this operator."""
    return True


@classic("STFT", before="10.5", hint=_REWRITE)
def no_stft(node: Node) -> bool:
    """TensorRT does not have this operator."""
    return True


@classic("Attention", before="10.14", hint=_REWRITE)
def no_attention(node: Node) -> bool:
    """TensorRT does not have this operator."""
    return True


@classic("RMSNormalization RotaryEmbedding", before="10.15", hint=_REWRITE)
def no_decoder_layers(node: Node) -> bool:
    """TensorRT does not have this operator."""
    return True


@classic("DistCollective", before="10.16", hint="Name a later release in --target.")
def no_collectives(node: Node) -> bool:
    """TensorRT does not have this operator."""
    return True


@classic("TRT_Attention TRT_KVCacheUpdate TRT_MoE", before="11.0", hint="Name a later release in --target.")
def no_transformer_extensions(node: Node) -> bool:
    """TensorRT does not have this operator."""
    return True


@classic("GroupNormalization", before="10.9", hint=_REWRITE)
def scale_for_each_channel(node: Node) -> bool:
    """TensorRT's GroupNormalization takes a scale for each group, and not for each channel."""
    return bool(node[0].dims[1] != node.attrs["num_groups"])


@classic("Conv", before="10.4", hint="Write kernel_shape on the node.")
def unstated_kernel(node: Node) -> bool:
    """TensorRT needs `kernel_shape` on a Conv whose weights or bias are computed, as quantised ones are."""
    return "kernel_shape" not in node.attrs and any(value.tensor is None for value in list(node)[1:])


@classic("BatchNormalization", before="10.7", types=dtypes.HALVES, hint="Give all operands one type.")
def mixed_normalisation(node: Node) -> bool:
    """TensorRT needs one type for all operands of a BatchNormalization."""
    return len({value.dtype for value in node}) > 1


@classic("Pow", before="10.8", types=dtypes.INTEGERS, hint="Cast the exponent to the type of the base.")
def integer_exponent(node: Node) -> bool:
    """TensorRT takes no integers as the exponent of a Pow."""
    return node[0].dtype in dtypes.FLOATS


@classic("Pow", before="10.12", types=dtypes.INTEGERS, hint="Cast the base to float32.")
def integer_base(node: Node) -> bool:
    """TensorRT takes no integers as the base of a Pow."""
    return node[0].dtype in dtypes.INTEGERS


@classic(
    "QuantizeLinear DequantizeLinear", before="10.8", types=[TensorProto.FLOAT4E2M1], hint="Quantise to int4 or int8."
)
def no_float4(node: Node) -> bool:
    """TensorRT has no 4-bit floats."""
    return True


@classic("ScatterND", before="10.9", hint="Leave the attribute out.")
def stated_reduction(node: Node) -> bool:
    """TensorRT refuses a ScatterND that has the attribute `reduction`, even as `none`."""
    return bool(node.attrs.get("reduction") == "none")


@classic("RandomNormalLike RandomUniformLike", before="10.11", hint="Use RandomNormal or RandomUniform.")
def random_like_a_constant(node: Node) -> bool:
    """TensorRT does not draw random numbers in the shape of a constant."""
    return node[0].tensor is not None


@classic("Einsum", before="10.12", hint="Write it as a MatMul, or as a Mul and a ReduceSum.")
def diagonal_or_broadcast(node: Node) -> bool:
    """TensorRT's Einsum takes no diagonal, and does not broadcast."""
    terms = node.attrs["equation"].replace(" ", "").partition("->")[0].split(",")
    if any("..." in term for term in terms):  # `ellipsis` holds, and its repair gives every axis a label.
        return False
    sizes = [pair for term, x in zip(terms, node, strict=True) for pair in zip(term, x.dims, strict=True)]
    stretched = any(size != 1 and (label, 1) in sizes for label, size in sizes)
    return stretched or any(len(set(term)) < len(term) for term in terms)


@classic("Einsum", before="10.12", hint="Give every axis a label.")
def ellipsis(node: Node) -> bool:
    """TensorRT's Einsum cannot be relied on to take an ellipsis."""
    return "..." in node.attrs["equation"]


@classic("GridSample", silent=True, hint=_REWRITE)
def renamed_sampling_mode(node: Node) -> bool:
    """TensorRT knows GridSample's modes only by their names before opset 20, and takes the others for `nearest`."""
    return node.attrs.get("mode") in ("linear", "cubic")


@classic("GridSample", hint=_REWRITE)
def sampled_volume(node: Node) -> bool:
    """TensorRT samples only images."""
    return node[0].rank > 4


@classic("DeformConv", hint="Pad the input first.")
def uneven_deformable_convolution(node: Node) -> bool:
    """TensorRT's DeformConv takes at most two axes, equal pads at both ends, and no mask without a bias."""
    pads, axes = node.attrs.get("pads", ()), node[0].rank - 2
    return axes > 2 or pads[:axes] != pads[axes:] or (node.optional(3) is None and node.optional(4) is not None)


@classic("ScatterElements", silent=True, hint=_REWRITE)
def narrow_updates(node: Node) -> bool:
    """The plugin that combines a scatter's updates takes them to be as large as the data along every other axis."""
    axis = node.attrs.get("axis", 0) % node[0].rank
    data, updates = (x.dims[:axis] + x.dims[axis + 1 :] for x in (node[0], node[2]))
    return node.attrs.get("reduction", "none") != "none" and data != updates


@classic("ScatterElements", silent=True, hint="Give the scatter int64 indices that count from the front.")
def indices_from_the_end(node: Node) -> bool:
    """The plugin that combines a scatter's updates takes only int64 indices, and writes astray for negative ones."""
    indices = node[1].const
    is_plain = indices is not None and node[1].dtype == dtypes.INT64 and indices.min(initial=0) >= 0
    return node.attrs.get("reduction", "none") != "none" and not is_plain


@classic("ScatterElements", hint="Scatter each target only once.")
def more_updates_than_targets(node: Node) -> bool:
    """TensorRT refuses a plain scatter that has more updates along an axis than the data has elements."""
    pairs = zip(node[0].dims, node[2].dims, strict=True)
    is_longer = any(isinstance(own, int) and isinstance(new, int) and new > own for own, new in pairs)
    return is_longer and node.attrs.get("reduction", "none") == "none"


@classic("Pad", hint="Slice first, and then pad.")
def negative_pads(node: Node) -> bool:
    """TensorRT refuses constant pads below zero."""
    return min(node[1].ints or [0]) < 0


@classic("Slice", hint="Give the Slice its axes.")
def steps_without_axes(node: Node) -> bool:
    """TensorRT cannot read a Slice that has steps and no axes."""
    return node.optional(3) is None and node.optional(4) is not None


@classic("Resize", hint="Give a scale or a size for every axis.")
def partial_resize(node: Node) -> bool:
    """With `axes`, TensorRT takes no computed scales, and no constant sizes for an input of dynamic size."""
    sizes = node.optional(3)
    if "axes" not in node.attrs:
        return False
    return node[2].tensor is None if sizes is None else sizes.tensor is not None and node[0].sizes is None


@classic("OneHot", hint="Make the depth a constant.")
def computed_depth(node: Node) -> bool:
    """TensorRT must know the depth of a OneHot when it builds."""
    return node[1].tensor is None


@classic("Hardmax", hint="Fix the size of that axis with --dim.")
def dynamic_hardmax(node: Node) -> bool:
    """TensorRT must know the length of a Hardmax's axis when it builds."""
    return not isinstance(dims.resolve(node[0].dims[node.attrs.get("axis", -1)]), int)


@classic("RNN GRU LSTM", silent=True, hint=_REWRITE)
def activation_parameters(node: Node) -> bool:
    """TensorRT may give an activation the parameters of another, and needs the same ones in both directions."""
    return bool(node.attrs.keys() & {"activation_alpha", "activation_beta"})


@classic("Gemm", types=dtypes.HALVES, hint="Multiply by the factors outside the Gemm.")
def factors_in_half_precision(node: Node) -> bool:
    """TensorRT makes a Gemm's alpha and beta float32, which it then cannot multiply with half precision."""
    return bool(node.attrs.get("alpha", 1) != 1 or (node.attrs.get("beta", 1) != 1 and node.optional(2)))


@classic("GRU IsInf LSTM RNN STFT " + " ".join(_NO_BFLOAT16), types=dtypes.HALVES, hint="Keep this node in float32.")
def float32_inside(node: Node) -> bool:
    """TensorRT lacks this operator in this half type, or builds it with float32 constants that do not fit."""
    if node.op in ("LSTM", "RNN"):
        return "clip" in node.attrs or not all(map(node.optional, (5, 6) if node.op == "LSTM" else (5,)))
    if node.op == "IsInf":
        return not (node.attrs.get("detect_negative", 1) and node.attrs.get("detect_positive", 1))
    return node.op not in _NO_BFLOAT16 or node[0].dtype == dtypes.BFLOAT16
