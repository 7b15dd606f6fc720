"""Read the user's inputs, as people save them. Nothing is ever unpickled."""

import base64
import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from trtready.errors import InputError, choices
from trtready.graph import Claim, dtypes
from trtready.graph.dtypes import Array
from trtready.graph.weights import Weights
from trtready.inputs import Arrays, Feed
from trtready.options import StrPath

MOST_BYTES = 1 << 33
_FORMATS = ".npz, .npy, Polygraphy's JSON or a test_data_set_N folder"


def read_feeds(
    paths: Sequence[StrPath],
    wanted: Mapping[str, Claim],
    listed: Sequence[str],
    any_batch: bool = False,
    optional: Mapping[str, Claim] | None = None,
) -> list[Feed]:
    """Read the files as feeds, each of which holds all the `wanted` inputs, and any of the `optional` ones.

    `listed` names all that the model lists as inputs: the rest of them are passed over.
    Where a model has several inputs, files that hold one array each are taken together, by their names.
    """
    optional = optional or {}
    by_file_name = any(Path(path).stem in optional and Path(path).suffix in (".npy", ".pb") for path in paths)
    found: list[tuple[str, Arrays]] = []
    singles: Arrays = {}
    for path in map(Path, paths):
        for content in _read(path, list(wanted)):
            if isinstance(content, dict):
                found.append((path.name, content))
            elif len(wanted) == 1 and not by_file_name:
                found.append((path.name, dict.fromkeys(wanted, content)))
            elif (path.stem in wanted or path.stem in optional) and path.stem not in singles:
                singles[path.stem] = content
            else:
                raise InputError(
                    f"{path} holds one array, and the model has {len(wanted)} inputs: "
                    f"save them in one .npz, or name one file after each; {choices(path.stem, wanted)}"
                )
    if singles:
        found.append((", ".join(singles), singles))
    feeds = []
    for label, arrays in found:
        claims = {**wanted, **{name: claim for name, claim in optional.items() if name in arrays}}
        feeds.append(Feed(label, _fit(label, arrays, claims, listed, any_batch), real=True))
    return feeds


def to_polygraphy(arrays: Arrays) -> str:
    """The text that `polygraphy run --load-inputs` reads."""

    def encode(array: Array) -> dict[str, str]:
        np.save(buffer := io.BytesIO(), array, allow_pickle=False)
        return {"array": base64.b64encode(buffer.getvalue()).decode(), "polygraphy_class": "ndarray"}

    return json.dumps([{name: encode(array) for name, array in arrays.items()}])


def _read(path: Path, names: list[str]) -> Sequence[Arrays | Array]:
    try:
        if path.is_dir():
            return _read_folder(path, names)
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file: save the inputs to a file first")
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
        raise InputError(f"{path} is not {_FORMATS} (as JSON, line {error.lineno}: {error.msg})") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not {_FORMATS}") from None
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


def _read_folder(folder: Path, names: list[str]) -> list[Arrays]:
    numbered = {int(m[1]): path for path in folder.iterdir() if (m := re.fullmatch(r"input_([0-9]+)\.pb", path.name))}
    if numbered:
        tensors = [_read_proto(numbered[index]) for index in sorted(numbered)]
        by_position = len(tensors) == len(names) and {name for name, _ in tensors} != set(names)
        return [dict(zip(names, (array for _, array in tensors), strict=True)) if by_position else dict(tensors)]
    sets = [path for path in sorted(folder.glob("test_data_set_*")) if path.is_dir() and not path.is_symlink()]
    if not sets:
        raise InputError(f"{folder} holds no input_0.pb: give {_FORMATS}")
    return [arrays for path in sets for arrays in _read_folder(path, names)]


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


def _fit(label: str, arrays: Arrays, wanted: Mapping[str, Claim], listed: Sequence[str], any_batch: bool) -> Arrays:
    for name in arrays:
        if name not in wanted and name not in listed:
            raise InputError(f"{label}: the model has no input {name!r}: {choices(name, wanted)}")
    fitted = {}
    for name, (dtype, shape) in wanted.items():
        if name not in arrays:
            raise InputError(f"{label} has no value for the input {name!r}: it needs {', '.join(map(repr, wanted))}")
        array = arrays[name]
        if shape in ((), (1,)) and array.size == 1:
            array = array.reshape(shape)
        if shape is not None and (
            len(shape) != array.ndim
            or any(isinstance(d, int) and d != n for d, n in list(zip(shape, array.shape, strict=True))[any_batch:])
        ):
            stated = [dim if dim is not None else "?" for dim in shape]
            raise InputError(f"{label}: {name!r} has the shape {list(array.shape)}, and the model takes {stated}")
        fitted[name] = cast(array, dtype, f"{label}: {name!r}") if dtype else array
    return fitted


def cast(array: Array, dtype: int, place: str) -> Array:
    """Rounding to a narrower float is what people mean. Any other loss is refused."""
    target = dtypes.to_numpy(dtype)
    if (
        array.dtype.kind == "V"
        and array.dtype.names is None
        and array.itemsize == target.itemsize
        and target.kind == "V"
    ):
        return array.view(target)  # NumPy saves bfloat16 as raw bytes.
    if dtype == dtypes.STRING and array.dtype.kind in "SUO":
        return array.astype(object)
    if (array.dtype.kind not in "biuf" and array.dtype != target) or dtype == dtypes.STRING:
        held = "text" if array.dtype.kind in "SU" else f"{array.dtype.name} values"
        raise InputError(f"{place} holds {held}, and the model takes {dtypes.name(dtype)}")
    with np.errstate(all="ignore"):
        result = array.astype(target, order="C")
        if dtype in dtypes.FLOATS and array.dtype.kind == "f":
            lost = np.isfinite(array) & ~np.isfinite(result)
        else:
            lost = (result != array) | (result.astype(array.dtype) != array)
    if array.dtype != target and np.any(lost):
        raise InputError(f"{place} holds {array[lost].flat[0]}, which the model's {dtypes.name(dtype)} cannot hold")
    return result
