"""Read arrays from files, as people save them. Nothing is ever unpickled."""

import base64
import io
import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from trtready.errors import InputError
from trtready.graph.dtypes import Array
from trtready.graph.weights import Weights
from trtready.inputs import Arrays
from trtready.inputs.folders import FORMATS, numbered_tensors

MOST_BYTES = 1 << 33


def to_polygraphy(arrays: Arrays) -> str:
    """The text that `polygraphy run --load-inputs` reads."""

    def encode(array: Array) -> dict[str, str]:
        np.save(buffer := io.BytesIO(), array, allow_pickle=False)
        return {"array": base64.b64encode(buffer.getvalue()).decode(), "polygraphy_class": "ndarray"}

    return json.dumps([{name: encode(array) for name, array in arrays.items()}])


@dataclass(frozen=True)
class StoredArray:
    """An array that stays in its .npy or .npz file, and is read a few rows at a time."""

    path: Path
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        with _reading(self.path), self.open() as file:
            return _read_npy(file)

    def pieces(self, rows: int) -> Iterator[Array]:
        """Yield the array in pieces of this many rows."""
        shape = rows, *self.shape[1:]
        with _reading(self.path), self.open() as file:
            _read_header(file)
            for _ in range(self.shape[0] // rows):
                yield np.frombuffer(file.read(_checked_bytes(shape, self.dtype)), self.dtype).reshape(shape)


def read_arrays(path: Path, names: list[str], streams: bool = False) -> Sequence[Arrays | Array]:
    """Return the sets of inputs, or the lone array, in a file or a test_data_set_N folder.

    With `streams`, NumPy's files give a `StoredArray` in the place of each array that can be read by rows.
    """
    read = _stored if streams else _whole
    with _reading(path):
        if path.is_dir():
            return [_read_folder(path, names)]
        with path.open("rb") as file:
            head = file.read(8)
            file.seek(0)
            if head.startswith(b"\x93NUMPY"):
                return [read(path, lambda: path.open("rb"))]
            if head.startswith(b"PK"):
                members = _members(file, path, names)
                return [{name: read(path, partial(_open_member, path, member)) for name, member in members.items()}]
            if path.suffix.lower() == ".pb":
                return [_read_proto(path)[1]]
            return _read_json(json.loads(file.read()), names)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong with the file into one line."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not {FORMATS} (as JSON, line {error.lineno}: {error.msg})") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not {FORMATS}") from None
    except _UNREADABLE as error:
        raise InputError(f"{path} cannot be read as inputs: {error}") from None


_UNREADABLE = (
    *(ValueError, TypeError, EOFError, OverflowError, RecursionError, NotImplementedError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error, DecodeError),
)


def _whole(_: Path, opened: Callable[[], AbstractContextManager[IO[bytes]]]) -> Array:
    with opened() as file:
        return _read_npy(file)


def _stored(path: Path, opened: Callable[[], AbstractContextManager[IO[bytes]]]) -> Array:
    with opened() as file:
        shape, is_by_columns, dtype = _read_header(file)
    return _whole(path, opened) if is_by_columns or not shape else cast(Array, StoredArray(path, opened, shape, dtype))


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape, whether the order is Fortran's, and the type."""
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    try:
        shape, is_by_columns, dtype = read(file)
    except Exception:  # NumPy lets its tokenizer's errors through.
        raise ValueError("an array's header is damaged") from None
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which are not loaded. Save plain arrays with numpy.savez(**inputs)")
    return shape, is_by_columns, dtype


def _checked_bytes(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    size = math.prod(shape) * dtype.itemsize
    if size > MOST_BYTES:
        raise ValueError(f"an array is past the limit of {MOST_BYTES >> 30} GiB")
    return size


def _read_npy(file: IO[bytes]) -> Array:
    shape, _, dtype = _read_header(file)
    _checked_bytes(shape, dtype)
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


@contextmanager
def _open_member(path: Path, member: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        yield file


def _members(file: IO[bytes], path: Path, names: list[str]) -> dict[str, str]:
    """Return the members of an .npz file, by the input that each is for."""
    with zipfile.ZipFile(file) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy") and not name.startswith("__MACOSX")]
    if not members:
        raise InputError(f"{path} is an archive with no arrays, such as torch.save writes: use numpy.savez")
    if members == [f"arr_{index}.npy" for index in range(len(names))]:
        return dict(zip(names, members, strict=True))
    return {member.removesuffix(".npy"): member for member in members}


def _read_proto(path: Path) -> tuple[str, Array]:
    proto = onnx.TensorProto.FromString(path.read_bytes())
    return proto.name, Weights(None).tensor(proto).numpy()


def _read_folder(folder: Path, names: list[str]) -> Arrays:
    tensors = [_read_proto(path) for path in numbered_tensors(folder)]
    by_position = len(tensors) == len(names) and {name for name, _ in tensors} != set(names)
    return dict(zip(names, (array for _, array in tensors), strict=True)) if by_position else dict(tensors)


def _read_json(data: Any, names: list[str]) -> Sequence[Arrays | Array]:
    """Polygraphy's list of feeds, or plain JSON: names with nested lists of numbers."""
    if isinstance(data, dict) and "lst" in data and "lst" not in names:
        raise ValueError("it holds Polygraphy's outputs. Give the file from --save-inputs")
    feeds = [data] if isinstance(data, dict) else data
    if not isinstance(feeds, list) or not feeds:
        raise ValueError("it holds no inputs")
    if not all(isinstance(feed, dict) for feed in feeds):
        return [_json_array(data)]
    return [{name: _json_array(content) for name, content in feed.items()} for feed in feeds]


def _json_array(content: Any) -> Array:
    if isinstance(content, dict) and isinstance(content.get("array"), str):
        return _read_npy(io.BytesIO(base64.b64decode(content["array"])))
    array = np.array(content)
    if array.dtype.hasobject:
        raise ValueError("an input is not an array of numbers")
    return array
