"""Whether the nodes of a branch can run without an error even when the branch is not taken."""

from collections.abc import Callable

from trtready.graph import Graph, Node, Value, dims, dtypes
from trtready.graph.dims import Dim
from trtready.graph.operators import names

ELEMENTWISE = names(
    "Abs Add And Atan Cast Ceil Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish "
    "Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow Reciprocal Relu "
    "Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Sub Sum Tan Tanh Where Xor"
)
_NEVER_FAIL = names(
    "Compress CumSum Flatten LayerNormalization LogSoftmax NonZero Range ReduceL1 ReduceL2 ReduceMax "
    "ReduceMean ReduceMin ReduceProd ReduceSum Shape Size Slice Softmax Transpose Unique Unsqueeze"
)
_KEEP_ELEMENTS = names("Cast Flatten Gather Reshape Slice Squeeze Transpose Unsqueeze")


def divides_by_data(node: Node) -> bool:
    """Whether the node is an integer division whose divisor might be 0, which would stop a run."""
    return node.op in ("Div", "Mod") and node[1].dtype in dtypes.INTEGERS and 0 in (node[1].ints or [0])


def cannot_fail(branch: Graph, is_zero: Callable[[Dim], bool] = lambda dim: dim == 0) -> bool:
    """Whether a branch can safely run when it is not taken. `is_zero` says which sizes are 0 then."""
    return all(
        node.inputs
        and not node.fault
        and all(v.shape is not None for v in (*node, *node.outputs))
        and _is_safe(node, is_zero)
        for node in branch.nodes
    )


def _is_safe(node: Node, is_zero: Callable[[Dim], bool]) -> bool:
    x, shape = node[0], node.output.dims
    nothing = any(map(is_zero, shape))
    if node.op in ELEMENTWISE:
        return (nothing or not divides_by_data(node)) and all(_broadcasts(value, shape) for value in node)
    match node.op:
        case "Concat":
            axis = node.attrs["axis"] % x.rank
            return all(v.dims[:axis] + v.dims[axis + 1 :] == shape[:axis] + shape[axis + 1 :] for v in node)
        case "Gather":
            return any(map(is_zero, node[1].dims)) or _lies_below(node[1], x.dims[node.attrs.get("axis", 0)])
        case "GatherND":
            turn = node[1].made_by("Transpose")
            hits = turn and turn[0].made_by("NonZero")
            return bool(hits and hits[0].dims == x.dims[: hits[0].rank]) and not node.attrs.get("batch_dims")
        case "TopK":
            return dims.at_least(x.dims[node.attrs.get("axis", -1)], shape[node.attrs.get("axis", -1)]) and all(
                dims.at_least(k, 0) for k in node[1].items or (-1,)
            )
        case "Squeeze":
            return len(node.inputs) > 1 and all(x.dims[axis] == 1 for axis in node[1].ints or ())
        case "Split":
            return isinstance(x.dims[node.attrs.get("axis", 0)], int) and not any(v.from_data for v in list(node)[1:])
        case "Reshape":
            target = node[1].ints
            return target is not None and 0 not in target and dims.product(x.dims) == dims.product(shape)
        case "ConstantOfShape" | "Expand":
            sizes = node[-1].items or (-1,)
            return all(dims.at_least(n, 0) for n in sizes) and (node.op != "Expand" or _broadcasts(x, shape))
        case "MatMul" | "Gemm":
            return node[1].tensor is not None and isinstance(x.dims[-1], int) and not node.attrs.get("transA")
        case "Conv" | "ConvTranspose" | "BatchNormalization" | "GlobalAveragePool" | "MaxPool" | "AveragePool":
            return all(isinstance(dim, int) for dim in x.dims[1:])
        case "ArgMax" | "ArgMin":
            return dims.at_least(x.dims[node.attrs.get("axis", 0)], 1)
        case "NonMaxSuppression":
            return x.dims[:2] == node[1].dims[::2] and x.dims[2] == 4
        case "RoiAlign":
            return nothing
    return node.op in _NEVER_FAIL and (node.op != "Range" or node[2].tensor is not None)


def _broadcasts(value: Value, shape: tuple[Dim, ...]) -> bool:
    return all(dim in (1, other) for dim, other in zip(value.dims[::-1], shape[::-1], strict=False))


def _lies_below(indices: Value, length: Dim) -> bool:
    """Whether the indices are constants within the axis, or picks from an axis that is no longer."""
    if indices.tensor is not None:
        return all(dims.at_least(length, max(index + 1, -index)) for index in indices.ints or ())
    last = None
    while (node := indices.made_by(*_KEEP_ELEMENTS)) is not None:
        indices, last = node[0], node
    node = indices.node
    if node is None:
        return False
    if node.op == "NonZero" and node[0].rank == 1:
        return dims.at_least(length, node[0].dims[0])
    if node.op == "TopK" and indices is node.outputs[-1]:
        return dims.at_least(length, node[0].dims[node.attrs.get("axis", -1)])
    boxes = last and last.op == "Gather" and last.attrs.get("axis") == 1 and last[1].ints in ([2], [-1])
    return node.op == "NonMaxSuppression" and bool(boxes) and dims.at_least(length, node[0].dims[1])
