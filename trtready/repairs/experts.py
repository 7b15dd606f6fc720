"""ONNX Runtime's mixtures of experts, as two large products over all experts at once."""

import math
from dataclasses import dataclass

import numpy as np

from trtready.graph import Node, Value, dtypes
from trtready.graph.dtypes import Array
from trtready.repairs.shared import derived, fixed, known, plus, reshaped, single, size, trailing
from trtready.repairs.shared.foreign import microsoft
from trtready.repairs.shared.forms import check_foreign
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, rule
from trtready.shapes.solver import ShapeError

_ROUTER_WEIGHTS = 14
_FIRST_ZERO_POINTS = 11


@rule(microsoft("MoE QMoE"), kind="rounding", phase=Phase.MEND)
def mixture_of_experts(node: Node, op: Ops) -> Value:
    """ONNX Runtime's MoE and QMoE become two MatMuls over all experts, and those that were not chosen are masked.

    Every expert is computed for every token, so the engine does more arithmetic than the original. Integer weights of
    2, 4 or 8 bits stay quantised. Of experts with equal scores the later is chosen, as on ONNX Runtime's CPU provider.
    """
    check_foreign(node)
    if node.attrs.get("use_sparse_mixer"):
        raise Decline("it routes with the sparse mixer")
    x, hidden = node[0], fixed(node[0], -1, "hidden size")
    first, second, third = (_Layer(node, op, number, hidden) for number in (1, 2, 3))
    tokens = op.Reshape(x, [-1, hidden])
    inner = _activated(node, op, first.spread(tokens), third.spread(tokens) if third.is_given else None)
    chosen = _chosen(node, op)
    shares = op.cast(_shares(node, op, chosen), x.dtype)
    weighted = op.Where(trailing(op, chosen, 1), op.Mul(inner, trailing(op, shares, 1)), 0)
    op.note("A mixture of experts computes every expert for every token, where ONNX Runtime computes the chosen ones.")
    return reshaped(op, second.joined(weighted, shares), op.Shape(x))


def _chosen(node: Node, op: Ops) -> Value:
    """Return whether each token goes to each expert: whether fewer than `k` others beat it. TopK settles no ties."""
    experts, count = fixed(node[1], 1, "number of experts"), node.attrs.get("k", 1)
    if not 1 <= count <= experts:
        raise ShapeError(f"chooses {count} of {experts} experts")
    own, others = trailing(op, node[1], 1), op.Unsqueeze(node[1], [1])
    is_later = op.constant(np.triu(np.ones((experts, experts), bool), 1))
    beaten = op.Or(op.Greater(others, own), op.And(op.Equal(others, own), is_later))
    return op.Less(op.ReduceSum(op.cast(beaten, dtypes.INT32), [2], keepdims=0), count)


def _shares(node: Node, op: Ops, chosen: Value) -> Value:
    """Return each expert's weight for each token, in float32. It is 0 for one that was not chosen."""
    scores, given = single(op, node[1]), node.optional(_ROUTER_WEIGHTS)
    normalises = node.attrs.get("normalize_routing_weights")
    if given is not None:
        shares = op.Where(chosen, single(op, given), 0)
        total = op.ReduceSum(shares, [1])
        return op.Div(shares, op.Where(op.Equal(total, 0), 1, total)) if normalises else shares
    if not normalises and node.op.endswith("QMoE"):  # The CPU provider, which alone takes float32, always normalises.
        if node[0].dtype != dtypes.FLOAT:
            hint = "Set normalize_routing_weights=1, or give the experts' weights as the input router_weights."
            raise Decline("ONNX Runtime's CPU and CUDA providers weight its experts differently", hint)
        normalises = True
    if normalises:
        return op.Softmax(op.Where(chosen, scores, -math.inf), axis=1)
    return op.Where(chosen, op.Softmax(scores, axis=1), 0)


def _activated(node: Node, op: Ops, x: Value, linear: Value | None) -> Value:
    """Return the activation of the first layer's result. `linear` is the third layer's, which it gates."""
    attrs, kind = node.attrs, node.attrs.get("activation_type", "relu")
    if kind in ("swiglu", "geglu") and linear is None:
        if attrs.get("swiglu_fusion") == 2:
            x, linear = op.multi("Split", 2, x, axis=2, num_outputs=2)
        else:
            x, linear = (op.Slice(x, [start], [size(op, x, 2)], [2], [2]) for start in (0, 1))
    match kind:
        case "swiglu" if linear is not None:
            return _swiglu(node, op, x, linear)
        case "gelu" | "geglu":
            x = op.Gelu(x, approximate="tanh")
        case "relu":
            x = op.Relu(x)
        case "relu2":
            x = op.Mul(op.Relu(x), x)
        case "silu":
            x = op.Mul(x, op.Sigmoid(x))
        case _ if kind != "identity":
            raise Decline(f"its activation {kind!r} is not one of ONNX Runtime's")
    return x if linear is None else op.Mul(x, linear)


def _swiglu(node: Node, op: Ops, gate: Value, linear: Value) -> Value:
    limit, is_late = node.attrs.get("swiglu_limit", math.inf), node.attrs.get("swiglu_limit_after_activation")

    def capped(x: Value) -> Value:
        return x if limit == math.inf else op.Min(x, limit)

    gate = gate if is_late else capped(gate)
    gate = op.Mul(gate, op.Sigmoid(op.Mul(gate, node.attrs.get("activation_alpha", 1.0))))
    linear = linear if limit == math.inf else op.Max(capped(linear), -limit)
    return op.Mul(capped(gate) if is_late else gate, op.Add(linear, node.attrs.get("activation_beta", 0.0)))


@dataclass
class _Layer:
    """One of the fully connected layers, numbered from 1. Its weights lie as [expert, output, input]."""

    node: Node
    op: Ops
    number: int
    hidden: int

    def __post_init__(self) -> None:
        self.is_packed = self.node.op.endswith("QMoE")
        step = 3 if self.is_packed else 2
        self.place = 2 + step * (self.number - 1)
        self.is_given = self.node.optional(self.place) is not None
        self.bias = self.node.optional(self.place + step - 1)
        self.experts = fixed(self.node[1], 1, "number of experts")
        usual = self.node.attrs.get("expert_weight_bits", 4)
        self.bits: int = self.node.attrs.get(f"fc{self.number}_expert_weight_bits", usual)

    def spread(self, tokens: Value) -> Value:
        """Return every expert's result for every token, as [token, expert, output]."""
        op, width = self.op, self._inner_size()
        product = self._product(tokens, width, self.hidden, (0, 1, 2), self.experts * width)
        return plus(op, op.Reshape(product, [-1, self.experts, width]), self.bias)

    def joined(self, weighted: Value, shares: Value) -> Value:
        """Return the sum of the experts' results, for inputs of [token, expert, input] that are weighted already."""
        op, depth = self.op, self._inner_size()
        if weighted.dims[2] != depth:
            raise ShapeError(
                f"has a first layer that gives {weighted.dims[2]} features, and a second that takes {depth}"
            )
        flat = op.Reshape(weighted, [-1, self.experts * depth])
        product = self._product(flat, self.hidden, depth, (1, 0, 2), self.hidden)
        return plus(op, product, self.bias and op.MatMul(shares, self.bias))

    def _inner_size(self) -> int:
        """Return the size that is not the hidden one. Older files swap the shape's last two, over the same bytes."""
        weights = self.node[self.place]
        count = math.prod(fixed(weights, axis, "shape of the weights") for axis in range(3))
        count = count * 8 // self.bits if self.is_packed else count
        if not count or weights.dims[0] != self.experts or count % (self.experts * self.hidden):
            raise ShapeError(f"has weights that do not fit {self.experts} experts and a hidden size of {self.hidden}")
        return count // (self.experts * self.hidden)

    def _product(self, x: Value, width: int, depth: int, order: tuple[int, ...], columns: int) -> Value:
        """Multiply by the weights, which `order` turns into one matrix with a row for each of `columns` outputs."""
        op, weights = self.op, self.op.force(self.node[self.place])
        if not self.is_packed:
            rows = op.Transpose(op.Reshape(weights, [self.experts, width, depth]), perm=order)
            return op.MatMul(x, op.force(op.Transpose(op.Reshape(rows, [columns, -1]))))
        block = self._block(weights, width, depth)

        def arranged(array: Array) -> Array:
            return array.reshape(self.experts, width, -1).transpose(order).reshape(columns, -1)

        scales = known(op, self.node[self.place + 1], "scales")
        if scales.size * block != self.experts * width * depth:
            raise ShapeError("has scales that do not fit its weights")
        zeros, inputs = self._zero_points(scales), self.experts * width * depth // columns
        return op.multi(
            microsoft("MatMulNBits"),
            1,
            x,
            derived(op, weights, dtypes.UINT8, (columns, inputs * self.bits // 8), arranged),
            op.constant(arranged(scales), x.dtype),
            None if zeros is None else op.constant(arranged(zeros), x.dtype),
            K=inputs,
            N=columns,
            bits=self.bits,
            block_size=block,
        )[0]

    def _block(self, weights: Value, width: int, depth: int) -> int:
        """Return how many weights share a scale. Decline unless they are plain integers, in their own order."""
        attrs, scales = self.node.attrs, self.node.optional(self.place + 1)
        if attrs.get("quant_type", "int") != "int" or self.bits not in (2, 4, 8) or scales is None:
            raise Decline("its weights are not integers of 2, 4 or 8 bits with scales")
        if weights.tensor is None or weights.dtype != dtypes.UINT8 or depth * self.bits % 8:
            raise Decline("its weights are not constant rows of whole bytes")
        layout = attrs.get("weights_prepacked", -1)
        may_be_shuffled = layout == -1 and self.node[0].dtype != dtypes.FLOAT
        if layout == 1 or (may_be_shuffled and weights.dims[1] != width):
            hint = "Export it for the CPU or for TensorRT for RTX, or with weights_prepacked=0."
            raise Decline("its weights are shuffled for ONNX Runtime's CUDA kernels", hint)
        if may_be_shuffled:
            self.op.note("QMoE's weights are read as the CPU provider reads them. Weights shuffled for CUDA are not.")
        return depth // fixed(scales, 2, "number of blocks") if scales.rank == 3 else depth

    def _zero_points(self, scales: Array) -> Array | None:
        """Return the zero points unpacked, in the shape of the scales."""
        given = self.node.optional(_FIRST_ZERO_POINTS + self.number - 1)
        if given is None:
            return None
        packed = known(self.op, given, "zero points")
        if packed.dtype != np.uint8 or packed.shape != (*scales.shape[:-1], -(-scales.shape[-1] * self.bits // 8)):
            raise ShapeError("has zero points that do not fit its scales")
        numbers = packed[..., None] >> np.arange(0, 8, self.bits, dtype=np.uint8) & (1 << self.bits) - 1
        return np.asarray(numbers.reshape(*packed.shape[:-1], -1)[..., : scales.shape[-1]])
