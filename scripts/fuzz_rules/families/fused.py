"""The operators that ONNX Runtime's optimiser writes, and those that ONNX dropped long ago."""

from ..draft import generator
from ..values import between, eighths, invertible, normal, one_of
from .windows import window


def _fused(g, op, *operands, **attributes):
    return g.node(f"com.microsoft::{op}", *operands, **attributes)


@generator
def gelu(g):
    op, shape = g.pick("Gelu BiasGelu FastGelu QuickGelu"), g.shape(1, 3)
    x, bias = g.input("float32", shape), g.operand("float32", shape[-1:])
    if op == "QuickGelu":
        return _fused(g, op, x, alpha=g.maybe(1.0))
    return _fused(g, op, x, {"BiasGelu": bias, "FastGelu": g.maybe(bias)}.get(op))


@generator
def skip_normalisation(g):
    shape = [g.size(1, 3), g.size(1, 3), g.int(2, 5)]
    x, skip = g.input("float32", shape, normal(2)), g.input("float32", g.pick([shape, shape[1:], [1, *shape[1:]]]))
    scale, shift, bias = (g.operand("float32", shape[-1:]) for _ in range(3))
    match g.pick("plain simplified alone"):
        case "alone":
            g.opsets(13)
            return g.SimplifiedLayerNormalization(x, scale, axis=g.maybe(g.pick([-1, 2])), epsilon=g.maybe(0.1))
        case "plain":
            found = _fused(
                g, "SkipLayerNormalization", x, skip, scale, g.maybe(shift), g.maybe(bias), epsilon=0.1, outputs=4
            )
        case _:
            found = _fused(g, "SkipSimplifiedLayerNormalization", x, skip, scale, g.maybe(bias), epsilon=0.1, outputs=4)
    return found[::3]


@generator
def embedding(g):
    shape = [g.size(1, 3), g.size(1, 4)]
    ids, segments = g.input("int32", shape, between(0, 4)), g.maybe(g.input("int32", shape, between(0, 1)))
    tables = [g.weight("float32", [5, 4]), g.weight("float32", [5, 4]), segments and g.weight("float32", [2, 4])]
    mask = g.maybe(g.input("int32", shape, between(0, 1)))
    positions = g.maybe(g.input("int32", g.pick([shape, [1, shape[1]]]), between(0, 4)))
    norm = [g.weight("float32", [4]) for _ in range(2)]
    return _fused(g, "EmbedLayerNormalization", ids, segments, *tables, *norm, mask, positions, epsilon=0.1, outputs=3)


@generator
def group_norm(g):
    """ONNX Runtime has these only for CUDA."""
    groups, last, silu = g.int(1, 2), g.int(0, 1), g.int(0, 1)
    x = g.input("float32", [g.size(1, 2), 2 * groups, *g.shape(2, 2, 2, 3)], normal(2))
    scale, bias = (g.weight("float32", [2 * groups]) for _ in range(2))
    plain = g.GroupNormalization(x, scale, bias, num_groups=groups, epsilon=0.1)
    g.twin = g.Mul(plain, g.Sigmoid(plain)) if silu else plain
    given = g.Transpose(x, perm=[0, 2, 3, 1]) if last else x
    result = _fused(g, "GroupNorm", given, scale, bias, groups=groups, epsilon=0.1, activation=silu, channels_last=last)
    return g.Transpose(result, perm=[0, 3, 1, 2]) if last else result


@generator
def activated_layer(g):
    name, numbers = g.pick({"Relu": [], "Tanh": [], "LeakyRelu": [0.25], "HardSigmoid": [0.3, 0.4]}.items())
    if g.chance():
        a, b, c = g.input("float32", [g.size(), 3]), g.operand("float32", [3, 3]), g.maybe(g.operand("float32", [3]))
        parameters = dict(zip(["activation_alpha", "activation_beta"], numbers, strict=False))
        return _fused(g, "FusedGemm", a, b, c, activation=name, transB=g.flag(), alpha=g.maybe(0.5), **parameters)
    if g.chance(0.2):
        name, numbers = "Clip", [-1.0, 2.0]
    kernel = g.ints(2, 1, 3)
    attributes = window(g, kernel)[0] | {"activation": name, "activation_params": numbers}
    x = g.input("float32", [g.size(1, 2), 2, *g.shape(2, 2, 5, 6)], eighths)
    weights, bias = (
        g.operand("float32", [3, 2, *kernel], eighths),
        g.maybe(g.operand("float32", [3])),
    )
    return _fused(g, "FusedConv", x, weights, bias, **attributes)


@generator
def matrix_product(g):
    batch, (rows, depth, columns), attributes = g.shape(1, 2, high=3), g.shape(3, 3, high=3), {}
    operands = []
    for side, sizes in (("A", [rows, depth]), ("B", [depth, columns])):
        flipped, rolled = attributes[f"trans{side}"], attributes[f"transBatch{side}"] = g.flag(), g.flag()
        first, second = sizes[:: -1 if flipped else 1]
        operands.append(g.input("float32", [first, *batch, second] if rolled else [*batch, first, second]))
    return _fused(g, "FusedMatMul", *operands, alpha=g.maybe(0.5), **attributes)


@generator
def twin_of_a_standard_operator(g):
    shape = g.shape(2, 2)
    x = g.input("float32", shape)
    match op := g.pick("CDist ExpandDims GatherND Inverse Pad Range Trilu"):
        case "CDist":
            far = g.input("float32", [g.size(), shape[1]], between(20, 30))  # ONNX Runtime loses digits near 0.
            return _fused(g, op, x, far, metric=g.pick("euclidean sqeuclidean"))
        case "ExpandDims":
            return _fused(g, op, x, g.constant(g.axis(3), "int32"))
        case "GatherND":
            return _fused(g, op, x, g.indices([g.size(), 1], shape[0], g.pick(["int32", "int64"])))
        case "Inverse":
            return _fused(g, op, g.input("float32", [*g.shape(0, 1), *[g.int(1, 4)] * 2], invertible))
        case "Pad":
            return _fused(g, op, x, g.ints(4, 0, 2), g.maybe([1.5]), mode=g.maybe("edge"))
        case "Range":
            ends = [g.operand("int32", g.pick([[], [1]]), between(-5, 5)) for _ in range(2)]
            return _fused(g, op, *ends, g.maybe(g.operand("int32", [], one_of(2, -1))))
    return _fused(g, op, x, g.maybe(g.int(-2, 2)), upper=g.flag())


@generator
def dropped_operator(g):
    g.opsets(7, 8)
    x = g.input("float32", [g.size(1, 2), 3, *g.shape(2, 2, 4, 6)], normal(2))
    match op := g.pick("Affine Crop ImageScaler ParametricSoftplus Scale ScaledTanh MeanVarianceNormalization"):
        case "Crop":
            return g.Crop(x, border=g.ints(4, 0, 1), scale=g.maybe(g.ints(2, 1, 2)))
        case "ImageScaler":
            return g.ImageScaler(x, scale=0.5, bias=[1.0, -2.0, 3.0])
        case "Scale":
            return g.Scale(x, scale=0.5)
        case "MeanVarianceNormalization":
            return g.node(op, x, across_channels=g.int(0, 1), normalize_variance=g.int(0, 1))
    return g.node(op, x, alpha=g.pick([0.5, -2.0]), beta=g.pick([0.25, 3.0]))
