"""Forms of single operators that TensorRT refuses, or reads as something else."""

from trtready.graph import Node, Value, dims, dtypes
from trtready.target.limit import limit
from trtready.target.operators import REDUCTIONS
from trtready.target.sizes import MOST_TOP_K

LONGEST_STEP = 2**31 - 1
_REWRITE = "Write the node in other operators, in the export or with --surgery edit.py."


@limit("Attention", hint=_REWRITE, silent=True)
def unfused_attention(node: Node) -> bool:
    """TensorRT has a kernel only for plain half-precision attention, and ignores windows and key lengths."""
    q, k, v = node[0], node[1], node[2]
    attrs, width = node.attrs, q.dims[-1]
    return not (
        q.dtype == v.dtype
        and q.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16)
        and q.rank == 4
        and k.dims == v.dims
        and width in range(16, 257, 16)
        and len(node.outputs) == 1
        and not any(node.inputs[3:])
        and not (attrs.get("softcap") or attrs.get("qk_matmul_output_mode"))
        and not attrs.keys() & {"softmax_precision", "left_window_size", "right_window_size"}
        and (not attrs.get("is_causal") or q.dims[2] == k.dims[2])
    )


@limit("LayerNormalization", hint=_REWRITE)
def normalisation_statistics(node: Node) -> bool:
    """TensorRT does not give the mean or the deviation of a LayerNormalization."""
    return len(node.outputs) > 1


@limit("GroupNormalization MeanVarianceNormalization SpaceToDepth HammingWindow", hint=_REWRITE, silent=True)
def ignored_attribute(node: Node) -> bool:
    """TensorRT's parser ignores one of this node's attributes."""
    attrs = node.attrs
    return attrs.get("num_groups") == 1 or attrs.get("mode") == "CRD" or bool(attrs.keys() & _NEWEST.get(node.op, ()))


_NEWEST = {"MeanVarianceNormalization": {"epsilon"}, "HammingWindow": {"alpha", "beta"}}


@limit("Trilu", hint="Write upper=1.", silent=True)
def default_triangle(node: Node) -> bool:
    """Without the attribute `upper`, TensorRT keeps the lower triangle and ONNX the upper."""
    return "upper" not in node.attrs


@limit("ReduceL1 ReduceL2 ReduceLogSum ReduceSumSquare", hint=_REWRITE, silent=True)
def reduction_over_nothing(node: Node) -> bool:
    """With no axes to reduce, TensorRT leaves out the absolute value, square or logarithm too."""
    axes = node.optional(1)
    return bool(node.attrs.get("noop_with_empty_axes")) and (axes is None or axes.sizes == (0,))


@limit(REDUCTIONS, hint=_REWRITE)
def reduced_scalar(node: Node) -> bool:
    """TensorRT's parser refuses to reduce a tensor of rank 0."""
    return node[0].shape == () and not node.attrs.get("noop_with_empty_axes")


@limit("LogSoftmax ReduceLogSumExp", hint=_REWRITE, silent=True)
def unguarded_exponential(node: Node) -> bool:
    """TensorRT takes the logarithm of exponentials that may have vanished, or overflowed in half precision."""
    return node.op == "LogSoftmax" or node[0].dtype != dtypes.FLOAT


@limit("ReduceLogSumExp", only="tensorrt", hint=_REWRITE, silent=True)
def unshifted_exponential(node: Node) -> bool:
    """Not every supported release of TensorRT subtracts the largest element before it takes exponentials."""
    return True


@limit("Softmax ArgMax ArgMin Hardmax", hint="Give the input a second axis.")
def lone_axis(node: Node) -> bool:
    """TensorRT needs two axes or more for this operator."""
    return node[0].rank == 1


@limit("MatMul", hint="Make the vector a matrix of one row.")
def vector_times_batch(node: Node) -> bool:
    """TensorRT cannot multiply a vector by a batch of matrices."""
    return node[0].rank == 1 and node[1].rank > 2


@limit("Einsum", hint="Give every axis a lower-case label.")
def einsum_labels(node: Node) -> bool:
    """TensorRT takes only lower-case labels in an Einsum, and ellipses that all stand for as many axes."""
    equation = node.attrs["equation"].replace(" ", "")
    terms = zip(equation.partition("->")[0].split(","), node, strict=True)
    return equation != equation.lower() or len({x.rank - len(term) for term, x in terms if "..." in term}) > 1


@limit("Mod", hint=_REWRITE, types=dtypes.FLOATS)
def float_modulo(node: Node) -> bool:
    """TensorRT has no Mod of floats that takes the sign of the divisor."""
    return not node.attrs.get("fmod")


@limit("Clip", hint="Use Max and then Min.", silent=True)
def crossed_bounds(node: Node) -> bool:
    """With `min` above `max`, TensorRT gives `min` and ONNX `max`."""
    low, high = (None if bound is None else bound.const for bound in map(node.optional, (1, 2)))
    return low is not None and high is not None and bool((low > high).any())


@limit("Slice", hint="Give the Slice its axes.")
def slice_without_axes(node: Node) -> bool:
    """Without axes, TensorRT wants a start and an end for every axis."""
    return node.optional(3) is None and node[1].dims[0] != node[0].rank


@limit("Slice", hint="Use a step below 2^31.")
def endless_step(node: Node) -> bool:
    """TensorRT cannot compute the size of a Slice whose step is near the ends of int64."""
    steps = node.optional(4)
    return steps is not None and any(abs(step) > LONGEST_STEP for step in steps.ints or ())


@limit("Pad", hint="Slice first, and then pad.", silent=True)
def cropping_pad(node: Node) -> bool:
    """TensorRT wraps or reflects around the whole tensor, though a negative pad has cropped it."""
    return node.attrs.get("mode", "constant") != "constant" and min(node[1].ints or [0]) < 0


@limit("EyeLike", hint="Fix both sizes with --dim.")
def dynamic_eye(node: Node) -> bool:
    """TensorRT makes an identity matrix only of a fixed size."""
    return node[0].sizes is None


@limit("EyeLike", hint="Make it in float32, and cast it.", onnxruntime=True)
def half_precision_eye(node: Node) -> bool:
    """ONNX Runtime has no EyeLike in half precision."""
    return not dtypes.HALVES.isdisjoint((node[0].dtype, node.output.dtype))


@limit("BlackmanWindow HammingWindow HannWindow", hint="Make it in float32.", types=dtypes.HALVES, onnxruntime=True)
def half_precision_window(node: Node) -> bool:
    """ONNX Runtime has no kernel for a window function in half precision."""
    return True


@limit("OneHot", hint="Use int64 indices and depth, and float32 or int64 values.", onnxruntime=True)
def one_hot_types(node: Node) -> bool:
    """ONNX Runtime has a OneHot for only a few combinations of types."""
    return not (node[0].dtype == node[1].dtype == dtypes.INT64 and node[2].dtype in (dtypes.FLOAT, dtypes.INT64))


@limit("GatherND Pad ScatterND", hint="Cast the indices to int64.", types=[dtypes.INT32], onnxruntime=True)
def int32_coordinates(node: Node) -> bool:
    """ONNX Runtime takes only int64 indices here."""
    indices = node.optional(3 if node.op == "Pad" else 1)
    return indices is not None and indices.dtype == dtypes.INT32


@limit("ScatterND ScatterElements", hint=_REWRITE)
def reducing_scatter(node: Node) -> bool:
    """TensorRT cannot be relied on to have the plugin that combines the updates of a scatter."""
    return bool(node.attrs.get("reduction", "none") == "mean") or (node.op == "ScatterND" and _reduces(node))


@limit("ScatterElements", only="rtx", hint="Build with --target tensorrt, which has the plugin.")
def scatter_plugin(node: Node) -> bool:
    """TensorRT for RTX lacks the plugin that combines the updates of a scatter."""
    return _reduces(node)


def _reduces(node: Node) -> bool:
    return bool(node.attrs.get("reduction", "none") != "none")


@limit("TensorScatter", hint=_REWRITE)
def cache_update(node: Node) -> bool:
    """TensorRT updates a cache only in place, in a buffer that is both an input and an output of the engine."""
    return True


@limit("TopK", hint=f"Keep {MOST_TOP_K} elements or fewer.")
def long_top_k(node: Node) -> bool:
    """TensorRT's TopK keeps 3840 elements at most."""
    count = node[1].items
    return count is not None and dims.at_least(count[0], MOST_TOP_K + 1)


@limit("STFT", hint=_REWRITE)
def complex_stft(node: Node) -> bool:
    """TensorRT's STFT takes only real signals."""
    return node[0].rank == 3 and node[0].dims[2] != 1


@limit("RNN GRU LSTM", hint="Transpose the operands, and use layout=0.", silent=True)
def batch_first(node: Node) -> bool:
    """TensorRT ignores layout=1, and so swaps batch and time."""
    return bool(node.attrs.get("layout"))


@limit("RNN GRU LSTM", hint="Set the last state of such a row to zero after the node.", silent=True)
def empty_sequence(node: Node) -> bool:
    """For a row of length 0, TensorRT gives the initial state as the last, and ONNX Runtime gives zeros."""
    lengths = node.optional(4)
    if lengths is None or (lengths.const is not None and lengths.const.all()):
        return False
    return len(node.outputs) > 1 and not all(_is_all_zeros(state) for state in node.inputs[5:7] if state)


def _is_all_zeros(x: Value) -> bool:
    """Whether `x` is a constant of zeros, or zeros that are fitted to a dynamic size."""
    while maker := x.made_by("Expand", "Reshape", "Slice", "Split", "Tile", "Unsqueeze"):
        x = maker[0]
    if maker := x.made_by("ConstantOfShape"):
        return "value" not in maker.attrs or not maker.attrs["value"].numpy().any()
    return x.const is not None and not x.const.any()


@limit("RNN GRU LSTM", hint=_REWRITE, silent=True)
def unusual_cell(node: Node) -> bool:
    """TensorRT refuses or misreads coupled gates, a clipped LSTM, Softplus, or activations that vary by direction."""
    attrs = node.attrs
    used = [name.lower() for name in attrs.get("activations", ())]
    uneven = attrs.get("direction") == "bidirectional" and used[: len(used) // 2] != used[len(used) // 2 :]
    return bool(uneven or "softplus" in used or attrs.get("input_forget") or (node.op == "LSTM" and "clip" in attrs))
