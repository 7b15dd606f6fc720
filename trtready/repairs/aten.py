"""Operators that PyTorch's exporter left as ATen fallbacks."""

import math
from collections.abc import Callable
from typing import Any

from trtready.graph import Node, Value, schemas
from trtready.repairs.shared import known, plus, single, size
from trtready.repairs.shared.foreign import adaptive_average, grid_sample, group_norm, in_domains
from trtready.repairs.shared.forms import check_foreign
from trtready.repairs.shared.matrices import inverse
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, rule


class _Call:
    """The arguments of a call. Older exporters write numbers as attributes, and newer ones write all as inputs."""

    def __init__(self, node: Node, op: Ops, signature: str) -> None:
        self.op, self.attrs = op, node.attrs
        names = [name for name in signature.split() if name not in node.attrs]
        given = [None if value and (value.container or not value.dtype) else value for value in node.inputs]
        self.values = dict(zip(names, given, strict=False))
        self.x = node[0]

    def __getitem__(self, name: str) -> Value:
        value = self.tensor(name)
        if value is None:
            raise Decline(f"it lacks its argument {name!r}")
        return value

    def tensor(self, name: str) -> Value | None:
        return self.op.constant(self.attrs[name]) if name in self.attrs else self.values.get(name)

    def number(self, name: str, default: Any = None) -> Any:
        if name in self.attrs:
            return self.attrs[name]
        if default is not None and not self.tensor(name):
            return default
        content = known(self.op, self[name], name)
        if content.size != 1:
            raise Decline(f"its argument {name!r} is not one number")
        return content.item()


def _layer_norm(op: Ops, call: _Call) -> Value:
    axis = -math.prod(call["normalized_shape"].sizes or ())
    scale = call.tensor("weight") or op.full(op.Shape(call.x, start=axis), 1, call.x.dtype)
    return op.LayerNormalization(call.x, scale, call.tensor("bias"), axis=axis, epsilon=call.number("eps", 1e-5))


def _group_norm(op: Ops, call: _Call) -> Value:
    weight, bias = call.tensor("weight"), call.tensor("bias")
    return group_norm(op, call.x, call.number("num_groups"), weight, bias, call.number("eps", 1e-5))


def _grid_sampler(op: Ops, call: _Call) -> Value:
    options = (call.number(name, 0) for name in ("interpolation_mode", "padding_mode", "align_corners"))
    return grid_sample(op, call.x, call["grid"], *options)


def _triangle(upper: int) -> Callable[[Ops, _Call], Value]:
    return lambda op, call: op.Trilu(call.x, call.tensor("diagonal"), upper=upper)


def _roll(op: Ops, call: _Call) -> Value:
    x = call.x
    for place, axis in enumerate(known(op, call["dims"], "axes").reshape(-1).tolist()):
        length, shift = size(op, x, axis), op.Gather(op.pack(call["shifts"]), place)
        x = op.Gather(x, op.Mod(op.Sub(op.arange(length), shift), length), axis=axis)
    return x


def _atan2(op: Ops, call: _Call) -> Value:
    y, x = single(op, call.x), single(op, call["other"])
    behind, below = (op.Or(op.Less(value, 0), op.Less(op.Reciprocal(value), 0)) for value in (x, y))
    angle = op.Atan(op.Where(op.Equal(y, 0), y, op.Div(y, x)))
    turn = op.Where(below, op.constant(-math.pi, y.dtype), math.pi)
    return op.cast(op.Where(behind, op.Add(angle, turn), angle), call.x.dtype)


def _adaptive(op: Ops, call: _Call) -> Value:
    return adaptive_average(op, call.x, call["output_size"])


def _plain(name: str) -> tuple[str, Callable[[Ops, _Call], Value]]:
    return "self", lambda op, call: op.multi(name, 1, call.x)[0]


_GRID = "self grid interpolation_mode padding_mode align_corners"
_OPERATORS: dict[str, tuple[str, Callable[[Ops, _Call], Value]]] = {
    **{name.lower(): _plain(name) for name in ("Acosh", "Asinh", "Atanh", "Cosh", "Expm1", "Log1p", "Mish", "Sinh")},
    **dict.fromkeys(
        ("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"), ("self output_size", _adaptive)
    ),
    **dict.fromkeys(("grid_sampler", "grid_sampler_2d", "grid_sampler_3d"), (_GRID, _grid_sampler)),
    **dict.fromkeys(("inverse", "linalg_inv"), ("self", lambda op, call: inverse(op, call.x))),
    "atan2": ("self other", _atan2),
    "cumprod": ("self dim", lambda op, call: op.CumProd(call.x, op.scalar(call["dim"]))),
    "cumsum": ("self dim", lambda op, call: op.CumSum(call.x, op.scalar(call["dim"]))),
    "embedding": ("weight indices", lambda op, call: op.Gather(call.x, call["indices"])),
    "gelu": ("self", lambda op, call: op.Gelu(call.x, approximate=call.attrs.get("approximate"))),
    "group_norm": ("self num_groups weight bias eps", _group_norm),
    "hardsigmoid": ("self", lambda op, call: op.HardSigmoid(call.x, alpha=1 / 6)),
    "hardswish": _plain("HardSwish"),
    "index_select": ("self dim index", lambda op, call: op.Gather(call.x, call["index"], axis=call.number("dim"))),
    "layer_norm": ("self normalized_shape weight bias eps", _layer_norm),
    "linear": (
        "self weight bias",
        lambda op, call: plus(op, op.MatMul(call.x, op.Transpose(call["weight"])), call.tensor("bias")),
    ),
    "pixel_shuffle": (
        "self upscale_factor",
        lambda op, call: op.DepthToSpace(call.x, blocksize=call.number("upscale_factor"), mode="CRD"),
    ),
    "roll": ("self shifts dims", _roll),
    "silu": ("self", lambda op, call: op.Mul(call.x, op.Sigmoid(call.x))),
    "tril": ("self diagonal", _triangle(0)),
    "triu": ("self diagonal", _triangle(1)),
}


@rule(
    in_domains(". org.pytorch.aten", "ATen"),
    in_domains("aten", " ".join(_OPERATORS)),
    kind="interpretation",
    phase=Phase.MEND,
)
def aten_fallback(node: Node, op: Ops) -> Value:
    """PyTorch's exporter fell back to an ATen operator, which no runtime has. Standard operators replace it.

    Known are layer_norm, group_norm, grid_sampler, adaptive_avg_pool, linear, embedding, index_select, pixel_shuffle,
    roll, triu, tril, cumsum, cumprod, inverse, atan2, and common activations and functions of one tensor.
    """
    check_foreign(node)
    name = node.attrs.get("operator", schemas.split(node.op)[1]).removeprefix("aten::")
    if name not in _OPERATORS:
        raise Decline(f"no standard equal of aten::{name} is known", "Export with a newer opset and no ATen fallback.")
    signature, build = _OPERATORS[name]
    if name == "gelu" and node.optional(1):
        raise Decline("its approximation is given as an input")
    return build(op, _Call(node, op, signature))
