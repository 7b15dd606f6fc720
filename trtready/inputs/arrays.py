"""Read arrays from files, as people save them. Nothing is ever unpickled."""

import base64
import io
import json
import math
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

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


def read_arrays(path: Path, names: list[str]) -> Sequence[Arrays | Array]:
    """Return the sets of inputs, or the lone array, in a file or a test_data_set_N folder."""
    try:
        if path.is_dir():
            return [_read_folder(path, names)]
        with path.open("rb") as file:
            head = file.read(8)
            file.seek(0)
            if head.startswith(b"\x93NUMPY"):
                return [_read_npy(file)]
            if head.startswith(b"PK"):
                return [_read_npz(file, path, names)]
            if path.suffix.lower() == ".pb":
                return [_read_proto(path)[1]]
            return _read_json(json.loads(file.read()), names)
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


def _read_npy(file: IO[bytes]) -> Array:
    formats = np.lib.format
    version = formats.read_magic(file)
    try:
        shape, _, dtype = (formats.read_array_header_1_0 if version == (1, 0) else formats.read_array_header_2_0)(file)
    except Exception:  # NumPy lets its tokenizer's errors through.
        raise ValueError("an array's header is damaged") from None
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which are not loaded. Save plain arrays with numpy.savez(**inputs)")
    if math.prod(shape) * dtype.itemsize > MOST_BYTES:
        raise ValueError(f"an array is past the limit of {MOST_BYTES >> 30} GiB")
    file.seek(0)
    return formats.read_array(file, allow_pickle=False)


def _read_npz(file: IO[bytes], path: Path, names: list[str]) -> Arrays:
    with zipfile.ZipFile(file) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy") and not name.startswith("__MACOSX")]
        if not members:
            raise InputError(f"{path} is an archive with no arrays, such as torch.save writes: use numpy.savez")
        arrays = {member.removesuffix(".npy"): _read_npy(archive.open(member)) for member in members}
    if list(arrays) == [f"arr_{index}" for index in range(len(names))]:
        return dict(zip(names, arrays.values(), strict=True))
    return arrays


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
