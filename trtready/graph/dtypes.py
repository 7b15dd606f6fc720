"""ONNX's element types, as the numbers that the file holds."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

Array: TypeAlias = NDArray[Any]

UNKNOWN: int = TensorProto.UNDEFINED
BOOL: int = TensorProto.BOOL
STRING: int = TensorProto.STRING
BFLOAT16: int = TensorProto.BFLOAT16
FLOAT16: int = TensorProto.FLOAT16
FLOAT: int = TensorProto.FLOAT
DOUBLE: int = TensorProto.DOUBLE
INT4: int = TensorProto.INT4
INT8: int = TensorProto.INT8
INT16: int = TensorProto.INT16
INT32: int = TensorProto.INT32
INT64: int = TensorProto.INT64
UINT4: int = TensorProto.UINT4
UINT8: int = TensorProto.UINT8
UINT16: int = TensorProto.UINT16
UINT32: int = TensorProto.UINT32
UINT64: int = TensorProto.UINT64

FLOATS = frozenset({BFLOAT16, FLOAT16, FLOAT, DOUBLE})
SIGNED = frozenset({INT8, INT16, INT32, INT64})
UNSIGNED = frozenset({UINT8, UINT16, UINT32, UINT64})
INTEGERS = SIGNED | UNSIGNED
HALVES = frozenset({FLOAT16, BFLOAT16})
PLAIN = INTEGERS | FLOATS | {BOOL}
"""The types that arithmetic is defined on: no strings, complex numbers or types for quantised storage."""
BY_SCHEMA_NAME: dict[str, int] = {f"tensor({key.lower()})": code for key, code in TensorProto.DataType.items()}
KNOWN = frozenset(BY_SCHEMA_NAME.values()) - {UNKNOWN}

EXACT_IN_FLOAT = 1 << 24
"""Every whole number up to this one is exact in float32."""

_PACKED_BITS = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}


@cache
def to_numpy(dtype: int) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(dtype))


@cache
def from_numpy(dtype: np.dtype[Any]) -> int:
    return STRING if dtype.kind in "OSU" else int(helper.np_dtype_to_tensor_dtype(dtype))


@cache
def bits(dtype: int) -> int:
    """The width in a file, where small types are packed."""
    return _PACKED_BITS.get(TensorProto.DataType.Name(dtype), 8 * to_numpy(dtype).itemsize)


def name(dtype: int) -> str:
    """NumPy's spelling, such as float32."""
    return "string" if dtype == STRING else to_numpy(dtype).name if dtype in KNOWN else "unknown"
