"""Element types that TensorRT or ONNX Runtime lacks."""

import math

from trtready.graph import Model, Node, Value, dims, dtypes
from trtready.graph.operators import MOVERS, names
from trtready.repairs.shared import clamped, trailing
from trtready.repairs.shared.integers import (
    CARRIERS,
    LARGE_WEIGHT,
    in_signed_order,
    limits,
    narrow,
    range_of,
    unsigned_half,
    widen,
)
from trtready.repairs.shared.retyping import may_retype, replace_ports, retyped
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, model_rule, rule
from trtready.target import types

_ORDERING = names("ArgMax ArgMin Clip Greater GreaterOrEqual Less LessOrEqual Max Min ReduceMax ReduceMin TopK")
_IN_RANGE = MOVERS | _ORDERING | names("ConstantOfShape If Loop MaxPool Mod OneHot Scan Sign Where")
_NEEDS_MAGNITUDE = names("ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean Resize Shrink")
_MOST_PRODUCTS = 1 << 28


@model_rule(kind="exact", phase=Phase.TYPES)
def integer_boundary(model: Model, op: Ops) -> None:
    """An input or output has an integer type that an engine cannot take, and is widened.

    16-bit integers become int32 and uint32 becomes int64. uint64 becomes int64 with the same bits.
    An 8-bit output that is a constant becomes int32.
    """
    wide = {dtype: CARRIERS[dtype] for dtype in types.NARROW - types.BYTES}
    for value in model.graph.inputs:
        if value.dtype in wide:
            op.ranges[value] = limits(value.dtype)
    replace_ports(op, lambda value: (CARRIERS if value.tensor else wide).get(value.dtype))
    with op.editor() as edit:
        for index, value in enumerate(model.graph.outputs):
            if value.dtype in types.BYTES and (cast := value.made_by("Cast")) and cast[0].dtype in dtypes.INTEGERS:
                # TensorRT does not promise to wrap a value that is out of range, so the widening does.
                place = edit.at_end(model.graph, cast.origin)
                wider = place.add("Cast", value, to=dtypes.INT32)
                model.graph.exit.set_input(index, place.add("Cast", wider, to=value.dtype))


@rule(types.narrow_integers, types.storage_type, kind="exact", phase=Phase.TYPES)
def narrow_integers(node: Node, op: Ops) -> Value | list[Value] | None:
    """Arithmetic on 8-bit, 16-bit or unsigned integers, which TensorRT lacks, is done in int32 or int64.

    Results wrap around as they did in the narrow type. Large 8-bit tables stay 8 bits wide in the file.
    """
    if not may_retype(node) or not any(value.dtype in CARRIERS for value in (*node, *node.outputs)):
        return None
    if not node.inputs:
        return None
    x = node[0]
    if node.op == "Cast":
        return widen(op, x, node.attrs["to"]) if x.tensor or x.made_by("Cast") else None
    if node.op == "Gather" and x.tensor and x.tensor.size > LARGE_WEIGHT and dtypes.bits(x.dtype) <= 8:
        return narrow(op, op.redo(node, [widen(op, x, dtypes.FLOAT), node[1]])[0], x.dtype, wraps=False)
    if node.op in ("GridSample", "MaxPool", "Resize") and x.dtype and dtypes.bits(x.dtype) <= 16:
        results = op.redo(node, [widen(op, x, dtypes.FLOAT), *node.inputs[1:]])
        selects = node.attrs.get("mode", "linear" if node.op == "GridSample" else "nearest") == "nearest"
        return [narrow(op, results[0], x.dtype, wraps=not selects), *results[1:]]
    if x.dtype == dtypes.UINT64 and (result := _on_uint64(node, op)) is not None:
        return result
    if node.op in ("ReduceMax", "ReduceMin") and not all(dims.at_least(dim, 1) for dim in x.dims):
        # Of no elements, the result is the end of the narrow type, and not of its carrier.
        (extreme,) = op.redo(node, [widen(op, x), *node.inputs[1:]])
        return narrow(op, clamped(op, extreme, *limits(x.dtype)), x.dtype, wraps=False)
    wraps = node.op not in _IN_RANGE
    return retyped(op, node, CARRIERS, lambda value: widen(op, value), lambda value, to: narrow(op, value, to, wraps))


def _on_uint64(node: Node, op: Ops) -> Value | list[Value] | None:
    """Rewrite the operators on uint64 whose result depends on the sign, and not only on the bits."""
    if node.op in _ORDERING:
        return retyped(
            op,
            node,
            {dtypes.UINT64: dtypes.INT64},
            lambda value: in_signed_order(op, widen(op, value)),
            lambda value, to: op.cast(in_signed_order(op, value), to),
        )
    if node.op in _NEEDS_MAGNITUDE:
        raise Decline("int64 cannot hold the values of a uint64 for this operator")
    if node.op == "Sign":
        return op.cast(op.Greater(node[0], 0), dtypes.UINT64)
    if node.op == "Abs":
        return node[0]
    if node.op not in ("Div", "Mod"):
        return None
    a, b = widen(op, node[0]), widen(op, node[1])
    estimate = op.Where(op.Less(b, 0), 0, op.Mul(op.Div(unsigned_half(op, a), b), 2))
    short = op.GreaterOrEqual(in_signed_order(op, op.Sub(a, op.Mul(estimate, b))), in_signed_order(op, b))
    quotient = op.Add(estimate, op.cast(short, dtypes.INT64))
    return op.cast(quotient if node.op == "Div" else op.Sub(a, op.Mul(quotient, b)), dtypes.UINT64)


@rule(types.operand_type, kind="exact", phase=Phase.TYPES)
def missing_kernel(node: Node, op: Ops) -> Value | list[Value] | None:
    """TensorRT or ONNX Runtime has no kernel for an operator on this type, such as Where on booleans.

    The node is computed in a type that holds every value, or from operators that take the type. A product of
    integer matrices whose sums could outgrow float32 is multiplied and summed element by element, up to 2^28 products.
    """
    x = types.data_of(node)
    if node.op in ("DepthToSpace", "SpaceToDepth", "Gemm"):
        return op.function_body(node, opset=29 if node.op == "Gemm" else 28)
    if x.dtype == dtypes.BOOL and node.op == "Where":
        return op.Or(op.And(node[0], x), op.And(op.Not(node[0]), node[2]))
    if x.dtype in (dtypes.INT32, dtypes.INT64):
        match node.op:
            case "Relu":
                return op.Where(op.Less(x, 0), 0, x)
            case "PRelu":
                return op.Where(op.Less(x, 0), op.Mul(x, node[1]), x)
            case "MatMul" if not _is_exact_in_float(op, x, node[1]):
                return _multiply_and_sum(op, x, node[1])
            case "Einsum" | "GridSample":
                return None
    if node.op == "Range":
        # Sizes cannot pass through half precision, which would round them too.
        ends = [cast[0] if (cast := value.made_by("Cast")) else value for value in node]
        return op.cast(op.Range(*(op.cast(value, dtypes.FLOAT) for value in ends)), x.dtype)
    if node.op.startswith("Reduce"):
        (result,) = op.redo(node, [op.cast(x, dtypes.FLOAT), *node.inputs[1:]])
        return op.Greater(result, 0) if x.dtype == dtypes.BOOL else op.cast(result, x.dtype)
    return retyped(op, node, {x.dtype: dtypes.FLOAT}, lambda value: op.cast(value, dtypes.FLOAT), op.cast)


@rule(types.faulty_in_half_precision, kind="rounding", phase=Phase.TYPES)
def faulty_in_half_precision(node: Node, op: Ops) -> list[Value]:
    """TensorRT misreads or cannot build this node in half precision, so it is computed in float32.

    That holds for Mean, for recurrent layers with sequence lengths, and for GRU and ConvTranspose in bfloat16.
    """
    return retyped(op, node, {node[0].dtype: dtypes.FLOAT}, lambda value: op.cast(value, dtypes.FLOAT), op.cast)


def _is_exact_in_float(op: Ops, a: Value, b: Value) -> bool:
    depth = a.dims[-1]
    largest = math.prod(max(map(abs, range_of(op, value))) for value in (a, b))
    return isinstance(depth, int) and depth * largest <= dtypes.EXACT_IN_FLOAT


def _multiply_and_sum(op: Ops, a: Value, b: Value) -> Value:
    if b.rank == 1:
        return op.ReduceSum(op.Mul(a, b), [-1], keepdims=0)
    products = op.Mul(trailing(op, a, 1), op.Unsqueeze(b, [-3]) if a.rank > 1 else b)
    if math.prod(dim for dim in products.dims if isinstance(dim, int)) > _MOST_PRODUCTS:
        raise Decline("an exact product of integer matrices this large would take too much memory")
    return op.ReduceSum(products, [-2], keepdims=0)
