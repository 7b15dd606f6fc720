"""Turn the file's tensors into ours, after checking that they are whole and lie where they may."""

import math
import stat
from pathlib import Path, PureWindowsPath

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from trtready.errors import InputError
from trtready.graph import dtypes
from trtready.graph.dtypes import Array
from trtready.graph.tensor import LARGE, Extent, Tensor
from trtready.graph.wire import IN_PLACE

MOST_SPARSE_BYTES = 2**31
MOST_RANK = 32


def dense_bytes(proto: SparseTensorProto) -> int:
    """The memory that a sparse tensor takes once it is dense."""
    dtype = proto.values.data_type
    item_bytes = dtypes.to_numpy(dtype).itemsize if dtype in dtypes.KNOWN else 1
    return abs(math.prod(proto.dims)) * item_bytes


class Weights:
    """Reads the tensors of one model."""

    def __init__(self, model_path: Path | None) -> None:
        self._model = model_path
        self._locations: dict[str, Path] = {}
        self._dense_bytes = 0
        self.files: dict[Path, int] = {}
        """Every file that was found to hold weights, with its size."""
        self.links: list[Path] = []
        """The paths by which those files were reached, before their links were followed."""

    def tensor(self, proto: TensorProto) -> Tensor:
        dtype, shape = proto.data_type, tuple(proto.dims)
        if dtype not in dtypes.KNOWN or len(shape) > MOST_RANK or (shape and min(shape) < 0):
            raise self._damaged(proto, "an invalid type or shape")
        if proto.external_data and (proto.data_location or proto.external_data[0].value == IN_PLACE):
            return self._external(proto, dtype, shape)
        try:
            raw = proto.raw_data
            if raw and dtypes.bits(dtype) >= 8:
                return Tensor(dtype, shape, np.frombuffer(raw, dtypes.to_numpy(dtype)).reshape(shape))
            if proto.data_location:
                raise ValueError
            return Tensor(dtype, shape, numpy_helper.to_array(proto))
        except (ValueError, TypeError, OverflowError, MemoryError):
            raise self._damaged(proto, "data that does not fit its shape") from None

    def sparse(self, proto: SparseTensorProto) -> Tensor:
        """The tensor, made dense."""
        values, indices = self.tensor(proto.values).numpy(), self.tensor(proto.indices).numpy()
        shape = tuple(proto.dims)
        self.reserve_dense(dense_bytes(proto))
        try:
            dense: Array = np.zeros(shape, values.dtype)
            dense.reshape(-1)[np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices] = values
        except (ValueError, IndexError, TypeError):
            raise self._damaged(proto.values, "indices that do not fit its shape") from None
        return Tensor.of(dense)

    def reserve_dense(self, size: int) -> None:
        """Count bytes of sparse tensors against the limit, which holds for the model as a whole."""
        self._dense_bytes += size
        if self._dense_bytes > MOST_SPARSE_BYTES:
            raise InputError("the model's sparse tensors are past the limit of 2 GiB when they are made dense")

    def _external(self, proto: TensorProto, dtype: int, shape: tuple[int, ...]) -> Tensor:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        if location not in self._locations:
            self._locations[location] = self._locate(location)
        path = self._locations[location]
        offset, length = entries.get("offset") or "0", entries.get("length") or "0"
        if not all(isinstance(n, str) and n.isdecimal() and len(n) < 20 for n in (offset, length)):
            raise self._damaged(proto, "an invalid place in its weights file")
        tensor = Tensor(dtype, shape, Extent(path, int(offset)))
        if dtype == dtypes.STRING or int(length) not in (0, tensor.nbytes):
            raise self._damaged(proto, "data that does not fit its shape")
        if int(offset) + tensor.nbytes > self.files[path]:
            raise InputError(
                f"the weights file {location!r} is too short for tensor {proto.name!r} "
                f"({self.files[path]} bytes, needs {int(offset) + tensor.nbytes}): copy or download it again"
            )
        if tensor.nbytes < LARGE:
            return Tensor.of(tensor.numpy().copy() if tensor.size else np.zeros(shape, dtypes.to_numpy(dtype)))
        return tensor

    def _locate(self, location: str) -> Path:
        """The real path of a weights file. One that is missing or outside the model's folder is refused."""
        if self._model is None:
            raise InputError("the model keeps its weights in a file: give its path, or load them into it first")
        model = self._model.resolve()
        if location == IN_PLACE:
            self.files[model] = model.stat().st_size
            return model
        if not isinstance(location, str) or not location or "\0" in location:
            raise InputError(f"{self._model} is damaged: a tensor names no valid weights file. Export it again")
        spelled = PureWindowsPath(location)
        outside = InputError(
            f"the weights file {location!r} lies outside the model's folder, so it is not read: "
            "save the model again with its weights beside it"
        )
        if spelled.anchor or ".." in spelled.parts:
            raise outside
        try:
            folders = [self._model.parent.resolve(), model.parent]
            found = next((p for p in (f.joinpath(*spelled.parts) for f in folders) if p.exists()), None)
            if found is None:
                raise InputError(f"the weights file {location!r} is missing: put it in {self._model.parent}")
            self.links.append(found)
            path = found.resolve()
            # A hub cache links both files into one store. A link to anywhere else could expose any file.
            if not (path.is_relative_to(folders[0]) or path.parent == model.parent):
                raise outside
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise InputError(f"the weights file {location!r} is not a regular file: copy it again")
            path.open("rb").close()
        except OSError as error:
            raise InputError(f"cannot read the weights file {location!r}: {error.strerror}") from None
        self.files[path] = status.st_size
        return path

    def _damaged(self, proto: TensorProto, what: str) -> InputError:
        return InputError(f"{self._model or 'the model'} is damaged: tensor {proto.name!r} has {what}. Export it again")
