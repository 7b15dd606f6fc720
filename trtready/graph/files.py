"""Open a model file, and say what it is when it is no model."""

import codecs
import re
import stat
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from trtready.errors import InputError
from trtready.graph import wire

_EXPORT = "export it to ONNX first"
_ENGINE = "is a TensorRT engine, not an ONNX model: give the .onnx file, or time the engine with `trtready bench`"
_PAGE = "is a web page, not an ONNX model: download the raw file"
_TEXT_FORM = re.compile(rb'\s*[<{]?\s*"?(ir_?version|opset_import)"?\s*:', re.IGNORECASE)
_SIGNATURES = (
    (0, b"version https://git-lfs", "is a Git LFS pointer, not the model: run `git lfs pull`"),
    (0, b"PK\x03\x04", f"is a zip archive, such as a PyTorch checkpoint: unpack it, or {_EXPORT} (torch.onnx.export)"),
    (0, b"\x80\x02", f"is a pickle, such as a PyTorch checkpoint: {_EXPORT} (torch.onnx.export)"),
    (0, b"\x80\x04", f"is a pickle: {_EXPORT}"),
    (0, b"\x1f\x8b", "is a gzip archive: unpack it first"),
    (0, b"\x89HDF", f"is an HDF5 file, such as a Keras model: {_EXPORT}"),
    (0, b"GGUF", f"is a GGUF file: {_EXPORT}"),
    (0, b"\x93NUMPY", "is a NumPy array, not a model: give inputs with --inputs"),
    (0, b"ftrt", _ENGINE),
    (0, b"ptrt", _ENGINE),
    (4, b"ORTM", "is in ONNX Runtime's .ort format, which cannot be turned back: give the original .onnx file"),
    (4, b"TFL3", f"is a TensorFlow Lite model: {_EXPORT}"),
    (8, b'{"', f"is a safetensors file, which holds weights and no graph: {_EXPORT}"),
    (0, b"<", _PAGE),
    (0, b"\xef\xbb\xbf<", _PAGE),
)


@dataclass(frozen=True)
class Source:
    """A parsed model whose large tensors are still in `path`, or beside it. A model from memory has no path."""

    proto: onnx.ModelProto
    path: Path | None

    def __str__(self) -> str:
        return str(self.path or "the model")


def open_model(path: Path) -> Source:
    """Parse a model file without reading its large tensors. Raises InputError, with what the file is instead."""
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            inside = next(iter(sorted(path.glob("*.onnx"))), None)
            raise InputError(f"{path} is a folder: give the .onnx file" + (f", such as {inside}" if inside else ""))
        if not stat.S_ISREG(mode):
            raise InputError(f"{path} is not a regular file: save the model to a file first")
        with path.open("rb") as file:
            head = file.read(256)
            try:
                proto = onnx.ModelProto.FromString(wire.skeleton(file))
            except (wire.WireError, DecodeError) as error:
                raise InputError(f"{path} {_identify(head, error)}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not proto.HasField("graph"):
        raise InputError(f"{path} {_identify(head, None)}")
    return Source(proto, path)


def _identify(head: bytes, error: Exception | None) -> str:
    """What a file that does not parse is, from its first bytes, as the rest of a sentence about it."""
    if not head:
        return "is empty: export or download it again"
    if _TEXT_FORM.match(head.removeprefix(codecs.BOM_UTF8)):
        return "is ONNX in a text format: convert it with onnx.save(onnx.load(path), 'model.onnx')"
    for offset, magic, verdict in _SIGNATURES:
        if head.startswith(magic, offset) or (not offset and head.lstrip().startswith(magic)):
            return verdict
    if isinstance(error, wire.TooDeep) or "MaxDepth" in str(error):
        return f"nests subgraphs more than {wire.MOST_NESTING} deep, which is past the limit: flatten the model"
    if head.startswith(b"\x08") and (error is None or isinstance(error, wire.Truncated)):
        return "is truncated: download or export it again"
    return "is not an ONNX model, or is damaged: export or download it again"
