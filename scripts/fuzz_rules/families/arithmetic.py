"""Element-wise functions, reductions and products, on every type."""

import numpy as np

from ..draft import generator
from ..values import (
    ANY,
    FLOATS,
    INDICES,
    INTEGERS,
    NOT_FINITE,
    ORDERED,
    SINGLE_OR_HALF,
    between,
    invertible,
    normal,
    one_of,
    ordinary,
)

_UNARY = """Abs Ceil Celu Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal
    Relu Round Selu Shrink Sigmoid Sign Softplus Softsign Sqrt Swish Tanh ThresholdedRelu"""
_SUMS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceProd ReduceSum ReduceSumSquare"


@generator
def unary(g):
    op = g.pick(_UNARY)
    if op == "Swish":
        g.opsets(24)
    alpha = g.maybe(g.pick([0.5, 2.0])) if op in ("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Swish") else None
    dtype = g.pick(FLOATS + INTEGERS if op in ("Abs", "Neg", "Relu", "Sign", "Shrink") else FLOATS)
    # ONNX Runtime shrinks integers in float32.
    fill = ordinary if op in ("Exp", "Reciprocal") or (op == "Shrink" and dtype in INTEGERS) else ORDERED
    return g.node(op, g.input(dtype, g.shape(0, low=0), fill), alpha=alpha)


@generator
def near_zero(g):
    x = g.input(g.pick(SINGLE_OR_HALF), g.shape(0), g.pick([normal(0.2), normal(1e-3), NOT_FINITE]))
    op = g.pick("Log1p Expm1")
    g.opset, g.formula = 29, (getattr(np, op.lower()), x)
    return g.node(op, x)


@generator
def floored_remainder(g):
    g.opsets(28, 29)
    dtype, shape = g.pick(SINGLE_OR_HALF), g.shape(0)
    x, divisor = g.input(dtype, shape, NOT_FINITE), g.operand(dtype, g.broadcast(shape), NOT_FINITE)
    g.formula = np.mod, x, divisor
    return g.Mod(x, divisor)


@generator
def variadic(g):
    dtype, shape = g.pick(FLOATS), g.shape(0, low=0)
    others = [g.operand(dtype, g.broadcast(shape)) for _ in range(g.int(0, 3))]
    return g.node(g.pick("Max Mean Min Sum"), g.input(dtype, shape, NOT_FINITE), *others)


@generator
def power(g):
    base, exponent, shape = g.pick(FLOATS + INDICES), g.pick(FLOATS + INDICES), g.shape(0)
    return g.Pow(g.input(base, shape), g.operand(exponent, g.broadcast(shape), one_of(0, 1, 2, 3)))


@generator
def logic(g):
    shape = g.shape(0, low=0)
    a, b, c = g.input("bool", shape), g.operand("bool", g.broadcast(shape)), g.operand("bool", g.broadcast(shape))
    return g.Where(a, b, c) if g.chance() else g.node(g.pick("And Equal Or Xor"), g.Not(a), b)


@generator
def reduction(g):
    op = g.pick(_SUMS + " ReduceMax ReduceMin" * 3)
    selects = op in ("ReduceMax", "ReduceMin")
    dtype = g.pick([*FLOATS, *INDICES, "int8", "uint8", "bool"] if selects else FLOATS + INDICES * ("Log" not in op))
    shape = g.shape(0, low=0 if op != "ReduceMean" else 1, high=4)
    fill = ORDERED if selects else between(0.1, 3) if op == "ReduceLogSum" else ordinary
    fill = g.pick([fill, normal(60)]) if op == "ReduceLogSumExp" else between(-1, 1) if op == "ReduceProd" else fill
    axes = g.maybe(np.array(g.axes(len(shape), 0), np.int64), 0.8)
    return g.node(op, g.input(dtype, shape, fill), axes, keepdims=g.flag(), noop_with_empty_axes=g.flag())


@generator
def along_an_axis(g):
    op, shape = g.pick("ArgMax ArgMin Hardmax LogSoftmax LpNormalization Softmax"), g.shape()
    if op.startswith("Arg"):
        x = g.input(g.pick([*FLOATS, *INDICES, "int8", "uint8"]), shape, ORDERED)
        return g.node(op, x, axis=g.maybe(g.axis(len(shape))), keepdims=g.flag(), select_last_index=g.flag())
    g.opsets(13 if len(shape) == 1 else g.pick([11, 13]))
    x = g.input(g.pick(FLOATS), shape, g.pick([ordinary, normal(30)]))
    return g.node(op, x, axis=g.maybe(g.axis(len(shape))), p=g.pick([1, 2]) if op == "LpNormalization" else None)


@generator
def running(g):
    op, shape, dtype = g.pick("CumSum CumProd"), g.shape(low=0, high=6), g.pick(["float32", "float64", *INDICES])
    g.opsets(26 if op == "CumProd" else 14)
    axis = g.constant(g.axis(len(shape)), g.pick(INDICES))
    axis = g.Identity(g.Neg(g.Neg(axis))) if g.chance(0.2) else axis
    x = g.input(dtype, shape, ANY if dtype in INDICES else NOT_FINITE)
    return g.node(op, x, axis, exclusive=g.flag(), reverse=g.flag())


@generator
def matmul(g):
    dtype, depth, batch = g.pick(FLOATS + INDICES + ["uint32"]), g.size(0), g.shape(0, 2)
    left = g.pick([[depth], [*batch, g.size(), depth]])
    right = g.pick([[depth], [*g.broadcast(batch), depth, g.size()], [*batch, depth, g.size()]])
    most = 2**24 if dtype == "int64" else 2**14  # ONNX Runtime sums int64 in float64, and an overflow is undefined.
    fill = g.pick([ordinary, between(-most * (dtype in INDICES), most)]) if dtype in INTEGERS else ordinary
    return g.MatMul(g.input(dtype, left, fill), g.operand(dtype, right, fill))


@generator
def gemm(g):
    dtype, (rows, depth, columns), first, second = g.pick(FLOATS + INDICES), g.shape(3, 3), g.flag(), g.flag()
    a = g.input(dtype, [depth, rows] if first else [rows, depth])
    b = g.operand(dtype, [columns, depth] if second else [depth, columns])
    factors = [0.0, 1.0, 2.0, -1.0] + [0.5] * (dtype in FLOATS)
    bias = g.maybe(g.operand(dtype, g.broadcast([rows, columns])))
    return g.Gemm(a, b, bias, transA=first, transB=second, alpha=g.pick(factors), beta=g.maybe(g.pick(factors)))


@generator
def einsum(g):
    dtype, sizes = g.pick(["float32", "float32", *INDICES]), {label: g.size(1, 3) for label in "abZY"}
    batch, terms, operands = g.pick([None, None, g.shape(0, 2, high=3)]), [], []
    for _ in range(g.int(1, 3)):
        labels = "".join(g.pick(list(sizes)) for _ in range(g.int(1, 3)))
        leading = [] if batch is None else [g.pick([1, size, size]) for size in batch]
        terms.append("..." * (batch is not None) + labels)
        operands.append(g.input(dtype, [*leading, *map(sizes.get, labels)]))
    used = sorted(set("".join(terms)) - {"."})
    result = "->" + "..." * (batch is not None) + "".join(g.random.sample(used, g.int(0, len(used))))
    return g.Einsum(*operands, equation=",".join(terms) + (g.maybe(result, 0.8) or ""))


@generator
def determinant(g):
    g.opset, count = 21, g.int(1, 5)
    return g.Det(g.input(g.pick(FLOATS), [*g.shape(0, 2), count, count], g.pick([invertible, one_of(-1, 0, 0, 1)])))


@generator
def clip(g):
    dtype = g.pick(FLOATS + INDICES)
    return g.Clip(g.input(dtype, g.shape(0, low=0), ORDERED), *(g.maybe(g.operand(dtype, []), 0.9) for _ in range(2)))


@generator
def infinities(g):
    x = g.input(g.pick(SINGLE_OR_HALF), g.shape(0, low=0), ANY)
    return g.IsInf(x, detect_negative=g.flag(), detect_positive=g.flag())


@generator
def hardmax(g):
    shape = g.shape()
    return g.Hardmax(g.input("float32", shape, ORDERED), axis=g.axis(len(shape)))


@generator
def batched_gemm(g):
    g.opset, depth, columns = 29, g.size(), g.size()
    a, b = g.input("float32", [*g.pick([[], g.shape(2, 3)]), depth]), g.operand("float32", [depth, columns])
    bias, alpha, beta = g.operand("float32", [columns]), g.pick([1.0, 0.5]), g.pick([1.0, -2.0])
    g.formula = lambda a, b, bias: alpha * (a @ b) + beta * bias, a, b, bias
    return g.Gemm(a, b, bias, alpha=alpha, beta=beta)


@generator
def computed_axes(g):
    """The axes come from a constant that is too large to be folded in passing."""
    axes = g.ReduceMax(g.ConstantOfShape([140_000], value=np.int64([g.axis(2)])))
    return g.ReduceSum(g.input("float32", g.shape(2, 2)), axes)


@generator
def exponential_of_log_softmax(g):
    g.opsets(11)
    shape = g.shape(2)
    return g.Exp(g.LogSoftmax(g.input(g.pick(SINGLE_OR_HALF), shape), axis=g.maybe(g.axis(len(shape)))))
