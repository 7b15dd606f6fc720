"""Cut the large tensors out of a serialised model without reading them.

The walk follows protobuf's wire format through the few messages that can hold a tensor.
Each large payload is replaced by a reference to its place in the file.
"""

import os
from typing import BinaryIO

from trtready.graph.tensor import LARGE

IN_PLACE = "\0"
"""The `location` of a tensor that lies in the model file itself. No path can be spelled so."""
MOST_NESTING = 30

# Message -> field number -> the message that the field holds.
_CHILDREN = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
_FLOAT_DATA, _RAW_DATA, _DOUBLE_DATA, _EXTERNAL_DATA = 4, 9, 10, 13
_EXTERNAL = b"\x70\x01"
_WINDOW = 1 << 14


class WireError(Exception):
    """The bytes are not a protobuf message."""


class Truncated(WireError):
    """A field runs past the end of the file."""


class TooDeep(WireError):
    """Subgraphs are nested past the limit."""


def skeleton(file: BinaryIO) -> bytes:
    """The serialised model, with each large payload replaced by a reference to its place in the file."""
    size = os.fstat(file.fileno()).st_size
    return _Walk(file, size).message("model", 0, size, 0)


class _Walk:
    """A walk over protobuf fields. It reads through a small window, since a mapping would count as our memory."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.file, self.size = file, size
        self.window, self.base = b"", 0

    def read(self, start: int, end: int) -> bytes:
        self.file.seek(start)
        return self.file.read(end - start)

    def varint(self, position: int) -> tuple[int, int]:
        index = position - self.base
        if not 0 <= index <= len(self.window) - 10:
            self.window, self.base, index = self.read(position, position + _WINDOW), position, 0
        value = shift = 0
        for byte in self.window[index : index + 10]:
            value |= (byte & 127) << shift
            shift += 7
            if byte < 128:
                return value, position + shift // 7
        raise Truncated if position + 10 > self.size else WireError

    def message(self, kind: str, start: int, end: int, depth: int) -> bytes:
        if depth > MOST_NESTING + 1:
            raise TooDeep
        parts: list[bytes] = []
        payloads: list[tuple[int, int]] = []
        kept = position = start
        while position < end:
            field = position
            tag, position = self.varint(position)
            number, form = tag >> 3, tag & 7
            length = 0
            if form == 0:
                _, position = self.varint(position)
            elif form == 2:
                length, position = self.varint(position)
            elif form in (1, 5):
                position += 8 if form == 1 else 4
            if form not in (0, 1, 2, 5) or not number:
                raise WireError
            body, position = position, position + length
            if position > end:
                raise Truncated if position > self.size and number == 7 else WireError
            if length < LARGE:
                continue
            if kind == "tensor" and number in (_FLOAT_DATA, _RAW_DATA, _DOUBLE_DATA):
                payloads.append((body, length))
                entries = {b"location": IN_PLACE.encode(), b"offset": b"%d" % body, b"length": b"%d" % length}
                pairs = (_field(_EXTERNAL_DATA, _field(1, key) + _field(2, text)) for key, text in entries.items())
                replacement = b"".join(pairs) + _EXTERNAL
            elif child := _CHILDREN.get(kind, {}).get(number):
                replacement = _field(number, self.message(child, body, position, depth + (child == "graph")))
            else:
                continue
            parts += self.read(kept, field), replacement
            kept = position
        if len(payloads) > 1:  # Data in several runs is left to protobuf.
            return self.read(start, end)
        return b"".join([*parts, self.read(kept, end)])


def _field(number: int, content: bytes) -> bytes:
    head, length = bytearray([number << 3 | 2]), len(content)
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    head.append(length)
    return bytes(head) + content
