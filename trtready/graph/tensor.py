"""Constant tensors, which stay in their file or unevaluated until someone needs the numbers."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from onnx import TensorProto, numpy_helper

from trtready.graph import dtypes
from trtready.graph.dtypes import Array

LARGE = 4096
"""Tensors of this many bytes are left on disk, and are never compared by content."""


class Extent(NamedTuple):
    """Where a tensor's bytes start. The path is absolute and has no links in it."""

    path: Path
    offset: int


class Tensor:
    """An array, a range of a file, or a function that makes the array each time it is needed."""

    __slots__ = ("dtype", "shape", "source")

    def __init__(self, dtype: int, shape: tuple[int, ...], source: Array | Extent | Callable[[], Array]) -> None:
        self.dtype, self.shape, self.source = dtype, shape, source

    @classmethod
    def of(cls, array: Array) -> Self:
        return cls(dtypes.from_numpy(array.dtype), array.shape, array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return -(-self.size * dtypes.bits(self.dtype) // 8)

    def numpy(self) -> Array:
        """The values, which must not be written to. A file stays mapped for as long as the array lives."""
        source = self.source
        if isinstance(source, np.ndarray):
            return source
        if not isinstance(source, Extent):
            return source()
        raw = np.memmap(source.path, np.uint8, "r", source.offset, (self.nbytes,))
        if dtypes.bits(self.dtype) < 8:
            return numpy_helper.to_array(TensorProto(data_type=self.dtype, dims=self.shape, raw_data=raw.tobytes()))
        return np.asarray(raw).view(dtypes.to_numpy(self.dtype)).reshape(self.shape)

    def raw(self) -> bytes | memoryview:
        """The bytes as a file holds them."""
        if dtypes.bits(self.dtype) < 8:
            return bytes(numpy_helper.from_array(self.numpy()).raw_data)
        return np.ascontiguousarray(self.numpy()).reshape(-1).view(np.uint8).data

    def fingerprint(self) -> object:
        """A cheap hashable key. Equal keys prove equal tensors; large tensors equal only themselves."""
        if self.nbytes >= LARGE:
            return self
        array = self.numpy()
        return self.dtype, self.shape, tuple(array.flat) if self.dtype == dtypes.STRING else array.tobytes()
