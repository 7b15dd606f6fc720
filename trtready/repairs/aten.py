"""Operators that PyTorch's exporter left as ATen fallbacks."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes

from trtready.graph import Node, Value, dtypes, schemas
from trtready.repairs.shared import fixed, known, plus, reshaped, single, size
from trtready.repairs.shared.foreign import adaptive_average, complementary_error, grid_sample, group_norm, in_domains
from trtready.repairs.shared.forms import check_foreign
from trtready.repairs.shared.matrices import inverse
from trtready.rewrite.ops import Ops
from trtready.rewrite.rule import Decline, Phase, rule


def _is_none(value: Value) -> bool:
    """Whether this is Python's None, which exporters write as an Optional or a foreign constant with no operands."""
    maker = value.node
    return maker is not None and not list(maker) and (bool(value.container) or not value.dtype)


class _Call:
    """The arguments of a call. Older exporters write numbers as attributes, and newer ones write all as inputs."""

    def __init__(self, node: Node, op: Ops, signature: str) -> None:
        self.op, self.attrs = op, node.attrs
        names = [name for name in signature.split() if name not in node.attrs]
        given = zip(names, node.inputs, strict=False)
        self.values = {name: value for name, value in given if value is not None and not _is_none(value)}
        self.x = node[0]

    def __getitem__(self, name: str) -> Value:
        value = self.tensor(name)
        if value is None:
            raise Decline(f"it lacks its argument {name!r}")
        return value

    def tensor(self, name: str) -> Value | None:
        if name in self.attrs:
            return self.op.constant(self.attrs[name])
        value = self.values.get(name)
        if value is not None and (value.container or not value.dtype):
            raise Decline(f"its argument {name!r} is not a tensor of a known type")
        return value

    def number(self, name: str, default: Any = None) -> Any:
        if name in self.attrs:
            return self.attrs[name]
        if default is not None and not self.tensor(name):
            return default
        content = known(self.op, self[name], name)
        if content.size != 1:
            raise Decline(f"its argument {name!r} is not one number")
        return content.item()


_Entry = tuple[str, Callable[[Ops, _Call], Value]]
"""The names of an operator's arguments, in order, and the function that replaces it."""
_SCALAR_TYPES = {3: dtypes.INT32, 4: dtypes.INT64, 5: dtypes.FLOAT16, 6: dtypes.FLOAT, 7: dtypes.DOUBLE}
"""Element types by PyTorch's numbers for them."""


def _layer_norm(op: Ops, call: _Call) -> Value:
    axis = -fixed(op.pack(call["normalized_shape"]), 0, "number of normalised axes")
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
    """Return torch.roll. Without `dims`, the tensor is rolled as if it were flat."""
    given, shifts = call.tensor("dims"), op.pack(call["shifts"])
    axes = [] if given is None else known(op, given, "axes").reshape(-1).tolist()
    if shifts.sizes != (max(len(axes), 1),):
        raise Decline("it does not have one shift for each axis")
    x = call.x if axes else op.Reshape(call.x, [-1])
    for place, axis in enumerate(axes or [0]):
        length, shift = size(op, x, axis), op.Gather(shifts, place)
        x = op.Gather(x, op.Mod(op.Sub(op.arange(length), shift), op.Max(length, 1)), axis=axis)
    return x if axes else reshaped(op, x, op.Shape(call.x))


def _atan2(op: Ops, call: _Call) -> Value:
    """Return torch.atan2. Integers give float32. The signs of zeros, and two infinities, count as in C."""
    floats = {value.dtype for value in (call.x, call["other"])} & dtypes.FLOATS or {dtypes.FLOAT}
    if len(floats) > 1:
        raise Decline("its operands are floats of different types")
    (dtype,) = floats
    y, x = (single(op, op.cast(value, dtype)) for value in (call.x, call["other"]))
    behind, below = (op.Or(op.Less(value, 0), op.Less(op.Reciprocal(value), 0)) for value in (x, y))
    slope = op.Where(op.And(op.IsInf(x), op.IsInf(y)), op.Mul(op.Sign(x), op.Sign(y)), op.Div(y, x))
    angle = op.Atan(op.Where(op.And(op.Equal(y, 0), op.Equal(x, 0)), y, slope))
    turn = op.Where(below, op.constant(-math.pi, y.dtype), math.pi)
    return op.cast(op.Where(behind, op.Add(angle, turn), angle), dtype)


def _adaptive(axes: int) -> _Entry:
    return "self output_size", lambda op, call: adaptive_average(op, call.x, call["output_size"], axes)


def _running(name: str) -> _Entry:
    """Return the entry for cumsum or cumprod, which compute in `dtype`: by default int64 for any integer."""

    def build(op: Ops, call: _Call) -> Value:
        dtype = call.x.dtype if call.x.dtype in dtypes.FLOATS else dtypes.INT64
        if call.tensor("dtype") is not None:
            if call.number("dtype") not in _SCALAR_TYPES:
                raise Decline("its dtype is not one that an engine has")
            dtype = _SCALAR_TYPES[call.number("dtype")]
        return op.multi(name, 1, op.cast(call.x, dtype), op.scalar(call["dim"]))[0]

    return "self dim dtype", build


def _index_select(op: Ops, call: _Call) -> Value:
    """Return torch.index_select. A scalar index keeps the axis, unlike Gather's."""
    return op.Gather(call.x, op.Reshape(call["index"], [-1]), axis=call.number("dim"))


def _nan_to_num(op: Ops, call: _Call) -> Value:
    """Return torch.nan_to_num. By default NaN becomes 0, and an infinity the type's last finite number."""
    x = call.x
    if x.dtype not in dtypes.FLOATS:
        return x
    largest = float(ml_dtypes.finfo(dtypes.to_numpy(x.dtype)).max)  # type: ignore[no-untyped-call]
    tests = op.IsNaN(x), op.Equal(x, math.inf), op.Equal(x, -math.inf)
    for test, name, default in zip(tests, ("nan", "posinf", "neginf"), (0.0, largest, -largest), strict=True):
        x = op.Where(test, op.cast(op.scalar(call.tensor(name) or op.constant(default, x.dtype)), x.dtype), x)
    return x


def _plain(name: str) -> _Entry:
    return "self", lambda op, call: op.multi(name, 1, call.x)[0]


_GRID = "self grid interpolation_mode padding_mode align_corners"
_OPERATORS: dict[str, _Entry] = {
    **{name.lower(): _plain(name) for name in ("Acosh", "Asinh", "Atanh", "Cosh", "Expm1", "Log1p", "Mish", "Sinh")},
    **dict.fromkeys(("erfc", "special_erfc"), ("self", lambda op, call: complementary_error(op, call.x))),
    **{f"adaptive_avg_pool{axes}d": _adaptive(axes) for axes in (1, 2, 3)},
    **dict.fromkeys(("grid_sampler", "grid_sampler_2d", "grid_sampler_3d"), (_GRID, _grid_sampler)),
    **dict.fromkeys(("inverse", "linalg_inv"), ("self", lambda op, call: inverse(op, call.x))),
    "atan2": ("self other", _atan2),
    "cumprod": _running("CumProd"),
    "cumsum": _running("CumSum"),
    "embedding": ("weight indices", lambda op, call: op.Gather(call.x, call["indices"])),
    "gelu": ("self", lambda op, call: op.Gelu(call.x, approximate=call.attrs.get("approximate"))),
    "group_norm": ("self num_groups weight bias eps", _group_norm),
    "hardsigmoid": ("self", lambda op, call: op.HardSigmoid(call.x, alpha=1 / 6)),
    "hardswish": _plain("HardSwish"),
    "index_select": ("self dim index", _index_select),
    "layer_norm": ("self normalized_shape weight bias eps", _layer_norm),
    "linear": (
        "self weight bias",
        lambda op, call: plus(op, op.MatMul(call.x, op.Transpose(call["weight"])), call.tensor("bias")),
    ),
    "nan_to_num": ("self nan posinf neginf", _nan_to_num),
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
    roll, triu, tril, cumsum, cumprod, inverse, atan2, nan_to_num, and common activations and functions of one tensor.
    """
    check_foreign(node)
    name = node.attrs.get("operator", schemas.split(node.op)[1]).removeprefix("aten::")
    if name not in _OPERATORS:
        raise Decline(f"no standard equal of aten::{name} is known", "Export with a newer opset and no ATen fallback.")
    signature, build = _OPERATORS[name]
    if name == "gelu" and node.optional(1):
        raise Decline("its approximation is given as an input")
    return build(op, _Call(node, op, signature))
