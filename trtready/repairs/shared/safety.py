"""Whether the nodes of a branch can run without an error even when the branch is not taken."""

import math
from collections.abc import Callable, Mapping, Sequence

from trtready.graph import MOST_ITEMS, Node, Value, dims, dtypes
from trtready.graph.clone import copy_node
from trtready.graph.data_sizes import from_contents, size_operands
from trtready.graph.dims import Dim
from trtready.graph.operators import names
from trtready.repairs.shared.extremes import greatest
from trtready.rewrite.ops import Ops
from trtready.shapes.infer import infer

ELEMENTWISE = names(
    "Abs Add And Atan Cast Ceil Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish "
    "Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow Reciprocal Relu "
    "Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Sub Sum Tan Tanh Where Xor"
)
_NEVER_FAIL = names("Compress Flatten LogSoftmax NonZero Shape Size Softmax Transpose Unique")
_TAKE_AXES = names("CumSum ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Unsqueeze")
_KEEP_ELEMENTS = names("Cast Flatten Gather Reshape Slice Squeeze Transpose Unsqueeze")


def divides_by_data(node: Node) -> bool:
    """Whether the node is an integer division whose divisor might be 0, which would stop a run."""
    return node.op in ("Div", "Mod") and node[1].dtype in dtypes.INTEGERS and 0 in (node[1].ints or [0])


def cannot_fail(
    op: Ops,
    nodes: Sequence[Node],
    condition: Value,
    is_zero: Callable[[Dim], bool] = lambda dim: dim == 0,
    operands: Mapping[Value, Value] | None = None,
) -> bool:
    """Whether the nodes of a branch can run when its condition says that it is not taken.

    `is_zero` says which sizes are 0 then, and `operands` maps values that the nodes read to those that they will read.
    The nodes' own facts are of no use here, since they include what the nodes demand: after `hits[0]`, there is a hit.
    So copies are inferred afresh, and teach the solver nothing.
    """
    known, copies = dict(operands or {}), []
    try:
        with op.solver.without_learning():
            for node in nodes:
                if not node.inputs or node.subgraphs or node.fault:
                    return False
                copy = copy_node(node, known)
                copies.append(copy)
                known.update(zip(node.outputs, copy.outputs, strict=True))
                infer(copy, op.solver, op.model)
                has_ranks = all(value.shape is not None for value in (*copy, *copy.outputs))
                if copy.fault or not has_ranks or not _is_safe(copy, is_zero) or _may_be_vast(copy, condition):
                    return False
        return True
    finally:
        for copy in copies:
            copy.discard()


def _is_safe(node: Node, is_zero: Callable[[Dim], bool]) -> bool:
    """Whether what is known of the operands proves that the node runs."""
    x, shape = node[0], node.output.dims
    gives_nothing = any(map(is_zero, shape))
    if node.op in ELEMENTWISE:
        return (gives_nothing or not divides_by_data(node)) and all(_broadcasts(value, shape) for value in node)
    if node.op in _TAKE_AXES:
        return _is_constant(node.optional(1))
    match node.op:
        case "Concat":
            axis = node.attrs["axis"] % x.rank
            return all(v.dims[:axis] + v.dims[axis + 1 :] == shape[:axis] + shape[axis + 1 :] for v in node)
        case "Gather":
            return any(map(is_zero, node[1].dims)) or _lies_below(node[1], x.dims[node.attrs.get("axis", 0)])
        case "GatherND":
            turn = node[1].made_by("Transpose")
            hits = turn and turn.attrs.get("perm") in (None, (1, 0)) and turn[0].made_by("NonZero")
            return bool(hits and hits[0].dims == x.dims[: hits[0].rank]) and not node.attrs.get("batch_dims")
        case "TopK":
            length, counts = x.dims[node.attrs.get("axis", -1)], node[1].items
            return counts is not None and all(dims.at_least(k, 0) and dims.at_least(length, k) for k in counts)
        case "Slice":
            return _is_constant(node.optional(3)) and _is_constant(node.optional(4))
        case "Squeeze":
            axes = node[1].ints if node.optional(1) else None
            return axes is not None and all(x.dims[axis] == 1 for axis in axes)
        case "Split":
            return isinstance(x.dims[node.attrs.get("axis", 0)], int) and _is_constant(node.optional(1))
        case "Reshape":
            target = node[1].ints
            return target is not None and 0 not in target and dims.product(x.dims) == dims.product(shape)
        case "ConstantOfShape" | "Expand":
            sizes = node[-1].items
            if sizes is None or not all(dims.at_least(size, 0) for size in sizes):
                return False
            return node.op != "Expand" or (_broadcasts(x, shape) and _sizes_broadcast(sizes, shape))
        case "Range":
            return _is_constant(node[2])
        case "MatMul" | "Gemm":
            weights, bias = node[1], node.optional(2)
            fits = weights.tensor is not None and weights.rank <= 2 and isinstance(x.dims[-1], int)
            return fits and not node.attrs.get("transA") and (bias is None or _broadcasts(bias, shape))
        case "LayerNormalization":
            sizes = x.dims[node.attrs.get("axis", -1) :]
            return all(isinstance(size, int) for size in sizes) and _has_static_weights(node)
        case "Conv" | "ConvTranspose" | "BatchNormalization" | "GlobalAveragePool" | "MaxPool" | "AveragePool":
            return all(isinstance(dim, int) for dim in x.dims[1:]) and _has_static_weights(node)
        case "ArgMax" | "ArgMin":
            return dims.at_least(x.dims[node.attrs.get("axis", 0)], 1)
        case "NonMaxSuppression":
            return x.dims[:2] == node[1].dims[::2] and x.dims[2] == 4
        case "RoiAlign":
            return gives_nothing
    return node.op in _NEVER_FAIL


def _is_constant(operand: Value | None) -> bool:
    """Whether an optional operand is absent or a constant."""
    return operand is None or operand.tensor is not None


def _has_static_weights(node: Node) -> bool:
    return all(value.sizes is not None for value in list(node)[1:])


def _may_be_vast(node: Node, condition: Value) -> bool:
    """Whether the guard may be all that keeps a tensor's size within memory.

    That is so for a size from data, with no bound of its own, which the guard caps or which is divided by data.
    """
    if node.op not in ("ConstantOfShape", "Expand", "Range"):
        return False
    unbounded = [value for value in size_operands(node) if from_contents(value) and math.isinf(greatest(value)[0])]
    sources = _numbers_behind(unbounded)
    divisions = (value.made_by("Div", "Reciprocal") for value in sources)
    if any(division and division[-1].from_data for division in divisions):
        return True
    for value in _numbers_behind([condition]) if sources else ():
        test = value.made_by("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
        if test and not sources.isdisjoint(test) and not any(_is_zero_or_one(operand) for operand in test):
            return True
    return False


def _is_zero_or_one(value: Value) -> bool:
    return value.const is not None and value.const.size == 1 and value.const.item() in (0, 1)


def _numbers_behind(values: Sequence[Value]) -> set[Value]:
    """Return the values, and the computed scalars and short vectors that they follow from."""
    pending, found = list(values), set(values)
    while pending:
        for operand in pending.pop().node or ():
            is_short = operand.sizes is not None and math.prod(operand.sizes) <= MOST_ITEMS
            if is_short and operand.tensor is None and operand not in found:
                found.add(operand)
                pending.append(operand)
    return found


def _broadcasts(value: Value, shape: Sequence[Dim]) -> bool:
    return _sizes_broadcast(value.dims, shape)


def _sizes_broadcast(sizes: Sequence[Dim], shape: Sequence[Dim]) -> bool:
    return all(size in (1, other) for size, other in zip(sizes[::-1], shape[::-1], strict=False))


def _lies_below(indices: Value, length: Dim) -> bool:
    """Whether the indices are constants within the axis, or picks from an axis that is no longer."""
    if indices.tensor is not None:
        return all(dims.at_least(length, max(index + 1, -index)) for index in indices.ints or ())
    first_reader = None
    while (node := indices.made_by(*_KEEP_ELEMENTS)) is not None:
        indices, first_reader = node[0], node
    node = indices.node
    if node is None:
        return False
    if node.op == "NonZero" and node[0].rank == 1:
        return dims.at_least(length, node[0].dims[0])
    if node.op == "TopK" and indices is node.outputs[-1]:
        return dims.at_least(length, node[0].dims[node.attrs.get("axis", -1)])
    if node.op == "NonMaxSuppression" and first_reader is not None and first_reader.op == "Gather":
        takes_box_indices = first_reader.attrs.get("axis") == 1 and first_reader[1].ints in ([2], [-1])
        return takes_box_indices and dims.at_least(length, node[0].dims[1])
    return False
