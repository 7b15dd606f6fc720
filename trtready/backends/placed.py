"""Tensors that are known by their address, and how one is borrowed from another library through DLPack."""

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtready.errors import InputError

_CUDA, _CUDA_MANAGED = 2, 13
_KINDS = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 6: "bool", 10: "float8_e4m3fn"}
"""NumPy's name for each of DLPack's type codes."""


@dataclass(frozen=True)
class Placed:
    """A dense tensor in row-major order."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    on_host: bool = False
    owner: object = None
    """What keeps the memory alive."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Tensor(ctypes.Structure):
    """DLPack's `DLTensor`, with which a `DLManagedTensor` starts."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_pointer_in = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED)


def borrowed(name: str, value: Any, device: int, stream: int) -> Placed:
    """Return another library's GPU tensor where it lies. That library makes `stream` wait until it is written.

    The capsule is not consumed, so it releases the tensor when the result is dropped.
    """
    kind, index = value.__dlpack_device__()
    if kind == _CUDA and index != device:
        raise InputError(f"{name!r} is on GPU {index}, and the engine on GPU {device}: move it, or pass device={index}")
    try:
        capsule = value.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        raise InputError(f"{name!r} cannot be shared through DLPack: {error}") from None
    tensor = _pointer_in(capsule, b"dltensor").contents
    shape = tuple(tensor.shape[: tensor.rank])
    if tensor.code not in _KINDS or tensor.lanes != 1:
        raise InputError(f"{name!r} has a type that no engine takes (DLPack code {tensor.code})")
    if tensor.strides and not _is_dense(shape, tensor.strides[: tensor.rank]):
        raise InputError(f"{name!r} is not contiguous on the GPU: pass a contiguous copy")
    dtype = np.dtype(_KINDS[tensor.code].format(tensor.bits))
    return Placed((tensor.data or 0) + tensor.byte_offset, shape, dtype, owner=capsule)


def _is_dense(shape: tuple[int, ...], strides: list[int]) -> bool:
    """The stride of an axis of one element means nothing."""
    return 0 in shape or all(
        size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)
    )
