"""ONNX Runtime's mixtures of experts, and its layers on weights in formats of their own."""

import numpy as np

from ..draft import generator
from ..values import POWERS_OF_TWO, between, eighths, normal, one_of, whole_range


def _routing(g, experts, hidden):
    """Return the tokens, the router's scores, which may tie, and the attributes that all mixtures have."""
    tokens = g.shape(1, 2, high=3)
    x = g.input("float32", [*tokens, hidden], normal(0.5))
    scores = g.Flatten(g.input("float32", [*tokens, experts], g.pick([normal(2), one_of(0, 1)])), axis=-1)
    return x, scores, {"k": g.int(1, experts), "normalize_routing_weights": g.flag()}


def _swiglu(g):
    attributes = {"activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": g.maybe(0.75)}
    return attributes | {"activation_alpha": g.maybe(1.702), "activation_beta": g.maybe(1.0)}


@generator
def mixture(g):
    experts, hidden, inner = g.int(1, 4), g.int(2, 5), g.int(2, 5)
    x, scores, attributes = _routing(g, experts, hidden)
    attributes |= _swiglu(g) if g.chance(0.4) else {"activation_type": g.pick("relu gelu silu identity")}
    operands = []
    for width, depth in ((inner * (1 + ("swiglu_fusion" in attributes)), hidden), (hidden, inner)):
        operands.append(g.operand("float32", [experts, width, depth], normal(0.5)))
        operands.append(g.maybe(g.operand("float32", [experts, width], normal(0.5))))
    return g.node("com.microsoft::MoE", x, scores, *operands, **attributes)


@generator
def quantised_mixture(g):
    experts, hidden, inner, bits, block = g.int(1, 3), g.pick([32, 64]), 32, g.pick([4, 8]), g.maybe(g.pick([16, 32]))
    x, scores, attributes = _routing(g, experts, hidden)
    attributes |= _swiglu(g) | {"expert_weight_bits": bits, "block_size": block}
    operands, zeros, is_asymmetric = [], [], block and g.chance()
    for width, depth in ((2 * inner, hidden), (hidden, inner)):
        blocks = [depth // block] if block else []
        operands.append(g.weight("uint8", [experts, width, depth * bits // 8], whole_range))
        operands.append(g.weight("float32", [experts, width, *blocks], between(0.1 / 2**bits, 0.5 / 2**bits)))
        operands.append(g.maybe(g.weight("float32", [experts, width], normal(0.5))))
        if is_asymmetric:
            zeros.append(g.weight("uint8", [experts, width, -(-blocks[0] * bits // 8)], whole_range))
    return g.node("com.microsoft::QMoE", x, scores, *operands, None, None, None, *zeros, **attributes)


@generator
def bitsandbytes(g):
    depth, width, block = g.int(1, 40), g.int(1, 5), g.pick([16, 32, 64])
    x = g.input("float32", [*g.shape(1, 2, high=3), depth], eighths)
    codes = g.weight("uint8", [-(-depth * width // 2)], whole_range)
    peaks = g.weight("float32", [-(-depth * width // block)], POWERS_OF_TWO)
    attributes = {"K": depth, "N": width, "block_size": block, "quant_type": g.int(0, 1)}
    return g.node("com.microsoft::MatMulBnb4", x, codes, peaks, **attributes)


@generator
def quantised_lstm(g):
    """ONNX Runtime rounds the activations to 8 bits, and the repair does not. So the twin is the float layer."""
    direction, hidden, width = g.pick("forward reverse bidirectional"), g.int(1, 3), g.int(1, 3)
    ways, x = 1 + (direction == "bidirectional"), g.input("float32", [g.size(), g.size(1, 3), width], normal(1))
    stored, parameters, real = [], [], []
    for depth in (width, hidden):
        each = g.pick([[ways], [ways, 4 * hidden]])
        stored.append(g.weight("uint8", [ways, depth, 4 * hidden], whole_range))
        parameters += [g.weight("float32", each, between(0.001, 0.004)), g.weight("uint8", each, between(99, 150))]
        scale, zero = (g.constants[name].reshape(ways, 1, -1).astype(np.float32) for name in parameters[-2:])
        real.append(((g.constants[stored[-1]] - zero) * scale).transpose(0, 2, 1))
    bias, attributes = g.maybe(g.weight("float32", [ways, 8 * hidden])), {"direction": direction, "hidden_size": hidden}
    g.twin = g.LSTM(x, *real, bias, outputs=3, **attributes)
    return g.node(
        "com.microsoft::DynamicQuantizeLSTM", x, *stored, bias, *[None] * 4, *parameters, outputs=3, **attributes
    )
