"""Forms that only classic TensorRT's parser refuses or misreads, in some or all of its releases."""

from functools import reduce

from trtready.graph import Node, Value, dtypes
from trtready.repairs.shared import fixed, plus, size, trailing
from trtready.repairs.shared.retyping import retyped
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, rule
from trtready.target import classic_parser


@rule(classic_parser.unstated_kernel, kind="exact")
def unstated_kernel(node: Node, op: Ops) -> list[Value] | None:
    """A Conv has computed weights and no `kernel_shape`, which TensorRT needs before 10.4. It is written out."""
    sizes = node[1].sizes
    return op.redo(node, kernel_shape=sizes[2:]) if sizes else None


@rule(classic_parser.stated_reduction, kind="exact")
def stated_reduction(node: Node, op: Ops) -> list[Value]:
    """A ScatterND says `reduction="none"`, which TensorRT refuses before 10.9. The attribute is left out."""
    return op.redo(node, reduction=None)


@rule(classic_parser.indices_from_the_end, kind="exact", waives=True, last=True)
def indices_from_the_end(node: Node, op: Ops) -> list[Value]:
    """Classic TensorRT's plugin for a combining scatter misplaces negative indices. They are counted from the front."""
    indices, length = op.cast(node[1], dtypes.INT64), size(op, node[0], node.attrs.get("axis", 0))
    return op.redo(node, [node[0], op.Where(op.Less(indices, 0), op.Add(indices, length), indices), node[2]])


@rule(classic_parser.integer_exponent, classic_parser.integer_base, kind="rounding")
def power_with_integers(node: Node, op: Ops) -> Value:
    """A Pow has integer operands, which TensorRT refuses before 10.8 as an exponent, and before 10.12 as a base.

    The exponent of a float is cast. An integer with one constant, whole exponent is squared and multiplied.
    """
    base, exponent = node
    if base.dtype in dtypes.FLOATS:
        return op.Pow(base, op.cast(exponent, base.dtype))
    numbers = exponent.const
    if numbers is None or numbers.size != 1 or numbers.item() < 0 or numbers.item() % 1:
        raise Decline("its exponent is not one constant whole number")
    factors = [op.full(op.Shape(base), 1, base.dtype)] if not numbers.any() else []
    for bit in reversed(f"{int(numbers.item()):b}"):
        factors += [base] * int(bit)
        base = op.Mul(base, base)
    return op.Expand(reduce(op.Mul, factors), [1] * exponent.rank) if exponent.rank else reduce(op.Mul, factors)


@rule(classic_parser.partial_resize, kind="exact", last=True)
def partial_resize(node: Node, op: Ops) -> list[Value]:
    """A Resize names its axes, in a form that classic TensorRT cannot read. It gets a scale or size for each axis."""
    x, sizes = node[0], node.optional(3)
    given = {axis % x.rank: place for place, axis in enumerate(node.attrs["axes"])}
    others = op.Shape(x) if sizes else op.constant([1.0] * x.rank)
    places = [x.rank + given[axis] if axis in given else axis for axis in range(x.rank)]
    whole = op.Gather(op.Concat(others, sizes or node[2], axis=0), places)
    return op.redo(node, [x, None, None, whole] if sizes else [x, None, whole], axes=None)


@rule(classic_parser.dynamic_hardmax, kind="exact")
def dynamic_hardmax(node: Node, op: Ops) -> Value:
    """A Hardmax works along a dynamic axis, which classic TensorRT cannot. Each position is compared with ArgMax."""
    x, axis = node[0], node.attrs.get("axis", -1) % node[0].rank
    positions = trailing(op, op.arange(size(op, x, axis)), x.rank - axis - 1)
    return op.cast(op.Equal(op.ArgMax(x, axis=axis), positions), x.dtype)


@rule(classic_parser.random_like_a_constant, kind="exact")
def random_like_a_constant(node: Node, op: Ops) -> list[Value]:
    """Random numbers take the shape of a constant, which TensorRT refuses before 10.11. The shape is written out."""
    shape = [fixed(node[0], axis, "shape") for axis in range(node[0].rank)]
    (drawn,) = op.multi(
        node.op.removesuffix("Like"), 1, **node.attrs | {"dtype": node.output.dtype}, shape=shape or [1]
    )
    return [drawn if shape else op.scalar(drawn)]


@rule(classic_parser.factors_in_half_precision, kind="rounding")
def factors_in_half_precision(node: Node, op: Ops) -> Value:
    """A Gemm in half precision has an alpha or a beta, which classic TensorRT makes float32. Each becomes a Mul."""
    (product,), bias = op.redo(node, node.inputs[:2], alpha=None, beta=None), node.optional(2)
    return plus(op, op.Mul(product, node.attrs.get("alpha", 1)), bias and op.Mul(bias, node.attrs.get("beta", 1)))


@rule(classic_parser.float32_inside, classic_parser.mixed_normalisation, kind="rounding", phase=Phase.TYPES)
def float32_inside(node: Node, op: Ops) -> list[Value]:
    """Classic TensorRT cannot be relied on to build this node in half precision, so it is computed in float32.

    That holds for GRU, STFT, an IsInf of one sign, an LSTM or RNN with a clip or without initial states, and before
    10.7 a BatchNormalization of mixed types. In bfloat16 it holds for DeformConv, GridSample, InstanceNormalization
    and RoiAlign too.
    """
    carriers = dict.fromkeys(dtypes.HALVES, dtypes.FLOAT)
    return retyped(op, node, carriers, lambda value: op.cast(value, dtypes.FLOAT), op.cast)
