"""The quantised types, and how numbers round to them."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from trtready.graph import dtypes
from trtready.graph.dtypes import Array

_FLOAT_EXPONENT = 0x7F800000
_FP8_LEAST_NORMAL, _FP8_STEPS = 2.0**-6, 8
_LEAST_SCALE, _MOST_SCALE = 2.0**-14, 2.0**15
"""The normal numbers of float16. A kernel may take a smaller scale for zero."""


@dataclass(frozen=True)
class Format:
    """A quantised type. Its numbers are counted in steps, which a scale turns into real values."""

    name: str
    dtype: int
    top: int
    """The most steps that it holds on both sides of zero."""
    weights_only: bool = False
    is_float: bool = False

    def rounded(self, steps: Array) -> Array:
        """Return float32 numbers rounded as QuantizeLinear does: to the nearest, ties to even, saturating."""
        if not self.is_float:
            return np.minimum(np.maximum(np.rint(steps), -self.top - 1), self.top)
        steps = np.minimum(np.maximum(steps, -self.top), self.top)
        power = (steps.view(np.int32) & _FLOAT_EXPONENT).view(np.float32)
        spacing = np.maximum(power, _FP8_LEAST_NORMAL) / _FP8_STEPS
        return np.rint(steps / spacing) * spacing


INT8 = Format("int8", dtypes.INT8, 127)
FP8 = Format("fp8", TensorProto.FLOAT8E4M3FN, 448, is_float=True)
INT4 = Format("int4", dtypes.INT4, 7, weights_only=True)
FORMATS = {kind.name: kind for kind in (INT8, FP8, INT4)}


def as_stored(scales: Array, dtype: int) -> Array:
    """Return positive factors as float32, with the values that they will have in a model of this type."""
    if dtype != dtypes.FLOAT16:
        return np.maximum(scales, np.finfo(np.float32).smallest_normal).astype(np.float32)
    return np.clip(scales, _LEAST_SCALE, _MOST_SCALE).astype(np.float16).astype(np.float32)
