"""Normalisations, recurrent layers, losses, and other operators that ONNX defines by a function."""

import numpy as np

from ..draft import generator
from ..values import INDICES, SINGLE_OR_HALF, between, normal, one_of

_SPREAD = between(-3, 3)
"""No ties: a variance near 0 would magnify rounding without bound."""


@generator
def layer_normalisation(g):
    op, dtype, shape = g.pick("LayerNormalization RMSNormalization"), g.pick(SINGLE_OR_HALF), g.shape(1, 3, 2, 5)
    g.opsets(17 if op == "LayerNormalization" else 23)
    axis = g.maybe(g.axis(len(shape)))
    tail = shape[-1 if axis is None else axis :]
    x, scale = g.input(dtype, shape, _SPREAD), g.operand(dtype, g.pick([tail, tail, g.broadcast(tail)]))
    if op == "RMSNormalization":
        return g.node(op, x, scale, axis=axis, epsilon=0.1)
    return g.node(op, x, scale, g.maybe(g.operand(dtype, tail)), axis=axis, epsilon=0.1, outputs=g.int(1, 3))


@generator
def channel_normalisation(g):
    op, groups = g.pick("Batch Batch Group Instance") + "Normalization", g.int(1, 3)
    g.opsets(21 if op == "GroupNormalization" else 7)
    dtype, channels = g.pick(SINGLE_OR_HALF), groups * g.int(1, 2)
    x = g.input(dtype, [g.size(2, 3), channels, *g.shape(1, 2, 2, 4)], _SPREAD)
    scale, bias, mean = (g.operand(dtype, [channels], normal(1)) for _ in range(3))
    if op != "BatchNormalization":
        return g.node(op, x, scale, bias, epsilon=0.1, num_groups=groups if op == "GroupNormalization" else None)
    operands = x, scale, bias, mean, g.operand(dtype, [channels], between(0.5, 2))
    if g.opset < 14 or g.chance():
        return g.node(op, *operands, epsilon=g.maybe(0.1))
    return g.node(op, *operands, epsilon=0.1, momentum=g.maybe(0.5), training_mode=1, outputs=3)


@generator
def other_normalisation(g):
    g.opsets(13)
    x = g.input(g.pick(SINGLE_OR_HALF), g.shape(4, 4, 3, 4), _SPREAD)
    if g.chance():
        return g.MeanVarianceNormalization(x, axes=g.maybe(sorted(g.random.sample(range(4), g.int(2, 4)))))
    return g.LpNormalization(x, axis=g.maybe(g.axis(4)), p=g.maybe(g.int(1, 2)))


@generator
def dropout(g):
    """Only forms that drop nothing can be compared."""
    g.opsets(12)
    x, training = g.input("float32", g.shape(0, 3, low=0)), g.chance()
    ratio = g.operand("float32", [], one_of(0 if training else 0.5))
    return g.Dropout(x, ratio, g.maybe(g.operand("bool", [], one_of(training))), outputs=g.int(1, 2))


@generator
def certain_draw(g):
    """A Multinomial in which one class has all the probability."""
    g.opsets(7, 21)

    def certain(random, dtype, shape, run):
        return np.where(np.arange(shape[1]) == random.integers(0, shape[1], (shape[0], 1)), 5, -1e4)

    x = g.input("float32", g.shape(2, 2), certain)
    return g.Multinomial(x, sample_size=g.maybe(g.int(1, 4)), dtype=g.maybe(g.pick([6, 7])))


@generator
def loss(g):
    g.opsets(13)
    op, batch, classes = g.pick("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss"), g.size(), g.int(2, 4)
    rest = g.shape(0, 2, high=3)
    scores, labels = g.input("float32", [batch, classes, *rest]), [batch, *rest]
    return g.node(
        op,
        scores,
        g.input(g.pick(INDICES), labels, between(0, classes - 1)),
        g.maybe(g.operand("float32", [classes], between(0.5, 2))),
        reduction=g.maybe(g.pick("none sum mean")),
        ignore_index=g.maybe(g.int(-1, 1)),
    )


_ACTIVATIONS = {"Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Relu": 0, "Softplus": 0, "LeakyRelu": 1, "Elu": 1}
_ACTIVATIONS |= {"HardSigmoid": 2, "ScaledTanh": 2, "Affine": 2}
"""With the number of parameters that each takes."""


@generator
def recurrent(g):
    g.opsets(7)
    op, direction = g.pick("RNN GRU LSTM"), g.maybe(g.pick("forward reverse bidirectional"))
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[op]
    ways, hidden, width, steps, batch = 1 + (direction == "bidirectional"), g.int(1, 3), g.int(1, 3), g.size(), g.size()
    attributes = {"hidden_size": hidden, "direction": direction, "clip": g.maybe(0.5, 0.3)}
    if g.chance():
        names = attributes["activations"] = [g.pick(list(_ACTIVATIONS)) for _ in range(functions * ways)]
        for least, key in enumerate(("activation_alpha", "activation_beta"), 1):
            attributes[key] = [g.pick([0.25, 0.5]) for name in names if _ACTIVATIONS[name] >= least]
    attributes |= {"GRU": {"linear_before_reset": g.flag()}, "LSTM": {"input_forget": g.flag()}}.get(op, {})
    state, small = [ways, batch, hidden], normal(0.4)
    operands = [
        g.input("float32", [steps, batch, width], normal(1)),
        g.operand("float32", [ways, gates * hidden, width], small),
        g.operand("float32", [ways, gates * hidden, hidden], small),
        g.maybe(g.operand("float32", [ways, 2 * gates * hidden], small)),
        g.maybe(g.input("int32", [batch], between(0, steps))),
        g.maybe(g.operand("float32", state, small)),
    ]
    if op == "LSTM":
        operands += [g.maybe(g.operand("float32", shape, small)) for shape in (state, [ways, 3 * hidden])]
    results = g.node(op, *operands, outputs=g.int(1, 2 + (op == "LSTM")), **attributes)
    if g.opset < 14 or g.chance(0.7):
        return results
    # ONNX Runtime has no layout=1, so the layer above is the reference for one between transposes.
    g.twin = [g.Transpose(y, perm=[1, 0, 2] if index else [2, 0, 1, 3]) for index, y in enumerate(results)]
    turned = [x and (g.Transpose(x, perm=[1, 0, 2]) if index in (0, 5, 6) else x) for index, x in enumerate(operands)]
    return g.node(op, *turned, outputs=len(results), layout=1, **attributes)


@generator
def gated_unit(g):
    op, shape = g.pick("SwiGLU GeGLU LogCumSumExp"), g.shape(1, 3)
    g.opsets(29)
    x = g.input("float32", shape)
    if op == "LogCumSumExp":
        return g.node(op, x, axis=g.maybe(g.axis(len(shape))))
    own = {"alpha": g.maybe(0.5)} if op == "SwiGLU" else {"approximate": g.maybe("tanh")}
    return g.node(op, x, g.operand("float32", shape), **own)


@generator
def causal_convolution(g):
    g.opsets(27)
    batch, channels, width = g.size(1, 2), g.int(1, 3), g.int(1, 4)
    x = g.input("float32", [batch, channels, g.size()])
    weights, bias = g.operand("float32", [channels, 1, width]), g.maybe(g.operand("float32", [channels]))
    past = g.maybe(g.input("float32", [batch, channels, width - 1]))
    return g.CausalConvWithState(x, weights, bias, past, activation=g.maybe("silu"), outputs=2)
