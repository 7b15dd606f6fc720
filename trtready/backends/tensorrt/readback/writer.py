"""Write ONNX nodes as formulas: `op.Add(x, 1)`.

Every tensor is held in float32, int32, int64 or bool, for which ONNX Runtime has all its kernels.
A narrower type shows only where values are rounded to it: at casts, at quantisation and at the boundary.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import ml_dtypes  # noqa: F401 - It teaches NumPy the narrow types' names.
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trtready.backends.tensorrt.readback.network import Layer, Tensor, Weights

Operand = str | int | float | Sequence[int] | None
"""The name of a value, or a constant: whole numbers become int64, and others float32."""

DECODED = ("float4_e2m1fn", "float8_e8m0fnu")
"""ONNX Runtime has no Cast for these types, so their weights are read as bytes and looked up in a table."""

_INTEGERS = {"int4": (-8, 7), "int8": (-128, 127), "uint8": (0, 255)}


def carrier(dtype: str) -> str:
    """The type in which a tensor of this type is held."""
    if dtype in ("bool", "int32", "int64"):
        return dtype
    return "int32" if dtype in _INTEGERS else "float32"


def integer_range(dtype: str) -> tuple[int, int] | None:
    return _INTEGERS.get(dtype)


def code(dtype: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def axes_of(mask: int) -> list[int]:
    return [axis for axis in range(mask.bit_length()) if mask >> axis & 1]


@dataclass
class Shared:
    """What all graphs of one model have in common. Constants lie in the main graph."""

    taken: set[str]
    makers: dict[Tensor, Layer]
    initializers: list[TensorProto] = field(default_factory=list)
    constants: dict[tuple[str, str], str] = field(default_factory=dict)
    known: dict[Tensor, list[Any]] = field(default_factory=dict)
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    def fresh(self) -> str:
        while (name := f"readback_{next(self.numbers)}") in self.taken:
            pass
        return name


class Emit(Protocol):
    def __call__(self, *inputs: Operand, **attributes: Any) -> str: ...


class Writer:
    """Appends to one graph's nodes. Each is named after the layer that it comes from."""

    def __init__(self, shared: Shared, nodes: list[onnx.NodeProto], lookup: Callable[[Tensor], str]) -> None:
        self.shared = shared
        self.nodes = nodes
        self.value = lookup
        self.label = ""

    def __getattr__(self, op_type: str) -> Emit:
        return lambda *inputs, **attributes: self.node(op_type, inputs, 1, **attributes)[0]

    def node(self, op_type: str, inputs: Iterable[Operand], outputs: int = 1, **attributes: Any) -> list[str]:
        names = [self.shared.fresh() for _ in range(outputs)]
        operands = [self._operand(operand) for operand in inputs]
        self.nodes.append(helper.make_node(op_type, operands, names, f"{self.label} ({names[0]})", **attributes))
        return names

    def _operand(self, operand: Operand) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        return self.constant(operand, "float32" if isinstance(operand, float) else "int64")

    def constant(self, content: object, dtype: str) -> str:
        key = (repr(content), carrier(dtype))
        if key not in self.shared.constants:
            self.shared.constants[key] = name = self.shared.fresh()
            self.shared.initializers.append(numpy_helper.from_array(np.array(content, key[1]), name))
        return self.shared.constants[key]

    def weights(self, weights: Weights, shape: Sequence[int]) -> str:
        if weights.dtype in DECODED:
            codes, packed = np.arange(256, dtype=np.uint8), weights.dtype == "float4_e2m1fn"
            table = (np.stack([codes & 15, codes >> 4], 1) if packed else codes).view(weights.dtype)
            size = (weights.count + 1) // 2 if packed else weights.count
            stored = self.weights(Weights("uint8", size, weights.data), [size])
            values = self.Gather(self.constant(table.astype(np.float32).tolist(), "float32"), stored)
            return self.Reshape(self.Slice(self.Reshape(values, [-1]), [0], [weights.count]), shape, allowzero=1)
        tensor = TensorProto(name=self.shared.fresh(), data_type=code(weights.dtype), dims=shape)
        if isinstance(weights.data, bytes):
            tensor.raw_data = weights.data
        else:
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in zip(("location", "offset", "length"), weights.data, strict=True):
                tensor.external_data.add(key=key, value=str(value))
        self.shared.initializers.append(tensor)
        return self.cast(tensor.name, weights.dtype, carrier(weights.dtype))

    def input(self, layer: Layer, index: int = 0) -> str:
        return self.value(layer.input(index))

    def held_as(self, tensor: Tensor, dtype: str) -> str:
        return self.cast(self.value(tensor), carrier(tensor.dtype), carrier(dtype))

    def indices(self, layer: Layer, index: int) -> str:
        return self.held_as(layer.input(index), "int64")

    def cast(self, value: str, source: str, dtype: str) -> str:
        return value if source == dtype else self.Cast(value, to=code(dtype))

    def rounded(self, value: str, source: str, dtype: str) -> str:
        """Convert a value held as `source` to `dtype`, and hold the result in that type's carrier."""
        if dtype == "float4_e2m1fn":
            value = self.Clip(self.cast(value, source, "float32"), -6.0, 6.0)
            size = self.Abs(value)
            step = self.Where(self.Less(size, 2.0), 0.5, self.Where(self.Less(size, 4.0), 1.0, 2.0))
            return self.Mul(self.Round(self.Div(value, step)), step)
        if dtype in DECODED:
            raise ValueError(f"rounding to {dtype}")
        return self.cast(self.cast(value, source, dtype), dtype, carrier(dtype))

    def size(self, value: str, axis: int) -> str:
        """One dimension, as a scalar."""
        return self.Gather(self.Shape(value), axis)

    def count(self, size: Operand) -> str:
        return self.Range(0, size, 1)

    def along(self, vector: str, axis: int, rank: int) -> str:
        """Lay a vector along one axis, for broadcasting."""
        return self.Unsqueeze(vector, [other for other in range(rank) if other != axis]) if rank > 1 else vector


Translation = Callable[[Writer, Layer], str | list[str]]
TRANSLATIONS: dict[str, Translation] = {}


def translates(*kinds: str) -> Callable[[Translation], Translation]:
    def register(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(kinds, function))
        return function

    return register
