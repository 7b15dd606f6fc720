"""What the rules for other projects' operators share."""

from trtready.graph import Value, dtypes
from trtready.repairs.shared import fixed, single, size, trailing
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline

_ERFC_TAIL = (
    0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807,
    -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223,
)  # fmt: skip
"""Numerical Recipes' fit of `log(erfc(x) / t) + x * x` in `t = 2 / (2 + x)`, highest power first."""


def in_domains(domains: str, names: str) -> str:
    """Return operator names for a rule. "." is the default domain, where exporters often leave foreign operators."""
    return " ".join(
        name if domain == "." else f"{domain}::{name}" for domain in domains.split() for name in names.split()
    )


def microsoft(names: str) -> str:
    return in_domains("com.microsoft", names)


def grid_sample(op: Ops, x: Value, grid: Value, mode: int, padding: int, align_corners: int) -> Value:
    """Return a GridSample, given PyTorch's numbers for the modes."""
    if mode not in range(3) or padding not in range(3):
        raise Decline("its interpolation or padding mode is not one of PyTorch's")
    return op.GridSample(
        x,
        grid,
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=int(align_corners),
    )


def group_norm(op: Ops, x: Value, groups: int, scale: Value | None, bias: Value | None, epsilon: float) -> Value:
    channels = [fixed(x, 1, "number of channels")]
    scale, bias = (
        op.full(channels, fill, x.dtype) if v is None else op.cast(v, x.dtype) for v, fill in ((scale, 1), (bias, 0))
    )
    return op.GroupNormalization(x, scale, bias, num_groups=groups, epsilon=epsilon)


def adaptive_average(op: Ops, x: Value, counts: Value, axes: int) -> Value:
    """Average the last `axes` axes down to these sizes, over PyTorch's overlapping bins. One size serves for all."""
    counts = op.pack(counts)
    if fixed(counts, 0, "number of output sizes") not in (1, axes) or x.rank < axes or x.dtype not in dtypes.FLOATS:
        raise Decline(f"it is not a pooling of floats over {axes} axes")
    counts, result = op.Expand(counts, [axes]), single(op, x)
    for place, axis in enumerate(range(x.rank - axes, x.rank)):
        length, count = size(op, x, axis), op.cast(op.Gather(counts, place), dtypes.INT64)
        edges, positions = op.Mul(op.arange(count), length), trailing(op, op.arange(length), 1)
        begun = op.GreaterOrEqual(positions, op.Div(edges, count))
        member = op.cast(op.And(begun, op.Less(op.Mul(positions, count), op.Add(edges, length))), result.dtype)
        order = [*range(axis), *range(axis + 1, x.rank), axis]
        averaged = op.MatMul(op.Transpose(result, perm=order), op.Div(member, op.ReduceSum(member, [0])))
        result = op.Transpose(averaged, perm=[order.index(index) for index in range(x.rank)])
    return op.cast(result, x.dtype)


def complementary_error(op: Ops, x: Value) -> Value:
    """Return erfc. Far out, `1 - erf(x)` would round to 0, so from 1 on a fit of the tail takes over."""
    if x.dtype not in dtypes.FLOATS:
        raise Decline("its operand is not a tensor of floats")
    wide = op.cast(x, dtypes.FLOAT)
    far = op.Max(wide, 1)
    t = op.Div(2, op.Add(far, 2))
    fit = op.constant(_ERFC_TAIL[0])
    for coefficient in _ERFC_TAIL[1:]:
        fit = op.Add(op.Mul(fit, t), coefficient)
    tail = op.Mul(t, op.Exp(op.Sub(fit, op.Mul(far, far))))
    return op.cast(op.Where(op.Greater(wide, 1), tail, op.Sub(1, op.Erf(wide))), x.dtype)
