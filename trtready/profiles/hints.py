"""The sizes that an exporter's metadata, and the config files beside a model, say it was made for."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from trtready.graph.files import Source

CONFIG_FILES = ("genai_config.json", "preprocessor_config.json", "config.json")
"""Where two say the same thing, the first counts."""
MOST_BYTES = 2**22
_LARGEST = 2**24
Topic = Literal[
    "height", "width", "longest", "stride", "batch", "most_rows", "latent", "context", "encoder", "sample_rate"
]
_PATHS: dict[Topic, tuple[str, ...]] = {
    "longest": ("size.longest_edge", "max_size"),
    "stride": ("size_divisor", "ensure_multiple_of"),
    "context": (
        "model.context_length",
        "max_target_positions",
        "max_position_embeddings",
        "n_positions",
        "text_config.max_position_embeddings",
    ),
    "encoder": ("max_source_positions",),
    "sample_rate": ("sampling_rate",),
}
_PICTURES = ("crop_size", "size", "image_size", "vision_config.image_size", "pretrained_cfg.input_size")


class Hint(NamedTuple):
    size: int
    source: str
    """The key and the place that state it, as a report names them."""


Hints = Mapping[Topic, Hint]


def hints_of(source: Source) -> Hints:
    """Return what is stated about sizes. The model's own metadata counts first, and whatever is odd is passed over."""
    found = list(_in_metadata({entry.key: entry.value for entry in source.proto.metadata_props}))
    for name in CONFIG_FILES if source.path else ():
        assert source.path is not None
        config = _read(source.path.parent / name)
        found += [(topic, size, f"{key} in {name}") for topic, size, key in _in_config(config)]
    hints: dict[Topic, Hint] = {}
    for topic, size, where in found:
        if type(size) is int and 0 < size <= _LARGEST:
            hints.setdefault(topic, Hint(size, where))
    return hints


def _read(path: Path) -> Any:
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and path.stat().st_size <= MOST_BYTES:
            return json.loads(path.read_bytes())
    return None


def _in_metadata(metadata: Mapping[str, str]) -> Iterator[tuple[Topic, Any, str]]:
    """Yield what ultralytics writes. With NMS in the graph, its rows past the export's batch return nothing."""

    def numbers(key: str) -> list[int]:
        return [int(word) for word in re.findall(r"\b[0-9]{1,9}\b", str(metadata.get(key, ""))[:100])]

    if not (sides := numbers("imgsz")):
        return
    yield "height", sides[0], "imgsz in the model's metadata"
    yield "width", sides[-1], "imgsz in the model's metadata"
    yield "stride", max(numbers("stride"), default=None), "stride in the model's metadata"
    for batch in numbers("batch")[:1]:
        yield "batch", batch, "batch in the model's metadata"
        if "'nms': True" in str(metadata.get("args")):
            yield "most_rows", batch, "batch and nms in the model's metadata"


def _in_config(config: Any) -> Iterator[tuple[Topic, Any, str]]:
    for topic, keys in _PATHS.items():
        yield from ((topic, _at(config, key), key) for key in keys)
    for key in _PICTURES:
        if key != "crop_size" or _at(config, "do_center_crop") is not False:
            height, width = _sides(_at(config, key))
            yield "height", height, key
            yield "width", width, key
    if _at(config, "latent_channels") is None:  # An autoencoder's sample is the picture.
        yield "latent", _sides(_at(config, "sample_size"))[0], "sample_size"


def _at(config: Any, key: str) -> Any:
    for word in key.split("."):
        config = config.get(word) if isinstance(config, dict) else None
    return config


def _sides(size: Any) -> tuple[Any, Any]:
    if isinstance(size, dict):
        return size.get("height", size.get("shortest_edge")), size.get("width", size.get("shortest_edge"))
    return (size[-2], size[-1]) if isinstance(size, list) and len(size) > 1 else (size, size)
