"""Read the value of each kind of option, as people type it or pass it. A wrong one raises ValueError."""

import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtready.errors import choices

Release = tuple[int, int]
"""A release of TensorRT, as its major and minor number."""
OLDEST_RELEASE: Release = (10, 3)


@dataclass(frozen=True, eq=False, repr=False)
class InMemory:
    """Inputs that were given in Python: a dict of arrays, or an iterable of them, which is read once."""

    sets: object = ()

    def __repr__(self) -> str:
        """What a report says in their place."""
        return "<arrays>"

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """The child processes get the options, but have no use for the arrays, and a generator cannot be sent."""
        return InMemory, ()


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("expected text")
    return value


def path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value) or "\0" in str(value):
        raise ValueError("expected a path")
    return Path(os.path.expanduser(value))  # noqa: PTH111 - Path.expanduser raises on an unknown user.


def read_release(version: str) -> Release:
    """Read a version such as 10.3 or 10.3.0.30."""
    match = re.fullmatch(r"([0-9]{1,3})\.([0-9]{1,3})(\.[0-9a-z.]+)?", version)
    if match is None:
        raise ValueError("expected a release with its minor number, as in tensorrt:10.3")
    return int(match[1]), int(match[2])


def product_of(target: str) -> str:
    return target.partition(":")[0]


def release_of(target: str) -> Release | None:
    _, colon, version = target.partition(":")
    return read_release(version.strip()) if colon else None


def target_name(value: object) -> str:
    """Read a product, which for classic TensorRT may be followed by a release."""
    given, products = text(value).strip().lower(), ("auto", "tensorrt", "rtx")
    if product_of(given) not in products:
        raise ValueError(choices(product_of(given), products))
    if ":" in given and product_of(given) != "tensorrt":
        raise ValueError("only classic TensorRT takes a release, as in tensorrt:10.3")
    release = release_of(given)
    if release and release < OLDEST_RELEASE:
        raise ValueError("the oldest supported release is {}.{}".format(*OLDEST_RELEASE))
    return "tensorrt:{}.{}".format(*release) if release else given


def switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("expected true or false")
    return value


def whole(least: int, most: int = 2**31 - 1) -> Callable[[object], int]:
    def read(value: object) -> int:
        if not re.fullmatch(r"\s*[0-9]{1,18}\s*", str(value)) or not least <= int(str(value)) <= most:
            raise ValueError(f"expected a whole number from {least} to {most}")
        return int(str(value))

    return read


def mebibytes(value: object) -> int:
    """Read a size as trtexec does: a bare number counts MiB."""
    match = re.fullmatch(r"\s*([0-9]{1,12}(?:\.[0-9]+)?)\s*(?:([MG])i?B?)?\s*", str(value), re.IGNORECASE)
    if not match:
        raise ValueError("expected a size such as 512M or 4G")
    return round(float(match[1]) * (1024 if (match[2] or "M").upper() == "G" else 1))


def tolerance(value: object) -> str:
    number = float(str(value).rpartition(":")[2])
    if not 0 <= number < float("inf"):
        raise ValueError("expected a number that is not negative")
    return str(value)


def capability(value: object) -> int:
    """Read 8.9, 89 or sm_89."""
    match = re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])", str(value).strip().lower())
    if not match:
        raise ValueError("expected a compute capability such as 8.9")
    return int(match[1] + match[2])


def split_settings(value: str) -> list[tuple[str, Any]]:
    """Read `flag=true,sizes=[1,2]` as names with their values. A list needs no brackets."""
    found: list[tuple[str, Any]] = []
    rest = value.strip()
    while rest or not found:
        match = re.match(r"([^=]+?)\s*=([^=]+?)(?:[,;\s]+(?=[^=,;\s]+\s*=)|$)", rest)
        if match is None:
            raise ValueError("write NAME=VALUE, as in sr=16000")
        found.append((match[1].strip("'\""), _numbers(match[2])))
        rest = rest[match.end() :]
    return found


def _numbers(value: str) -> Any:
    """Read a boolean, a number, or lists of them that form an array."""
    import numpy as np  # Here, so that --help does not wait for it.

    def as_json(word: re.Match[str]) -> str:
        if word[0] in ("true", "false"):
            return word[0]
        return json.dumps(int(word[0]) if re.fullmatch(r"[+-]?[0-9]+", word[0]) else float(word[0]))

    plain = value.lower().strip(" ,;'\"").replace("(", "[").replace(")", "]")
    try:
        items = json.loads("[" + re.sub(r"[^\s,\[\]]+", as_json, plain) + "]")
        array = np.array(items)
    except (ValueError, RecursionError):
        raise ValueError("a value is true, false, a number, or a list such as [1,2]") from None
    if not array.size or array.dtype.hasobject or np.isnan(array).any():
        raise ValueError("a value cannot be empty, NaN, or a whole number past 64 bits")
    return items[0] if len(items) == 1 else items


def settings(value: object) -> str:
    """Read `--set`, as text or a dict, and return it in one spelling."""
    if isinstance(value, Mapping):
        plain = {name: item.tolist() if hasattr(item, "tolist") else item for name, item in value.items()}
        value = ",".join(f"{name}={item}" for name, item in plain.items())
    pairs = split_settings(text(value))
    return ",".join(f"{name}={json.dumps(item, separators=(',', ':'))}" for name, item in pairs)


def input_items(value: object) -> tuple[Path | InMemory, ...]:
    """Read paths, and sets of arrays, which are not looked at yet."""
    if isinstance(value, Iterator):  # It may as well be one of paths, such as `Path.glob` returns.
        first = list(itertools.islice(value, 1))
        is_paths = first and isinstance(first[0], str | os.PathLike)
        value = [*first, *value] if is_paths else InMemory(itertools.chain(first, value))
    items = value if isinstance(value, list | tuple) else [value]
    if sets := [item for item in items if isinstance(item, Mapping)]:
        items = [*(item for item in items if not isinstance(item, Mapping)), InMemory(sets)]
    return tuple(map(_input_item, items))


def _input_item(item: object) -> Path | InMemory:
    if isinstance(item, InMemory):
        return item
    if isinstance(item, Iterable) and not isinstance(item, str | bytes) and not hasattr(item, "shape"):
        return InMemory(item)
    if not isinstance(item, str | os.PathLike):
        raise ValueError("expected a path, or a dict of arrays by input name")
    return path(item)


def range_texts(value: object, separator: str = ":") -> tuple[str, ...]:
    """Read ranges as text, or as dicts such as {"batch": (1, 8, 32)}, each entry of which becomes one text."""
    if isinstance(value, list | tuple):
        return tuple(found for item in value for found in range_texts(item, separator))
    if not isinstance(value, Mapping):
        return (text(value),)
    texts = []
    for name, given in value.items():
        sizes = given.tolist() if hasattr(given, "tolist") else given
        sizes = sizes if isinstance(sizes, list | tuple) else [sizes]
        if not sizes or not all(isinstance(size, str) or hasattr(size, "__index__") for size in sizes):
            raise ValueError(f"expected whole numbers for {name!r}, such as [1, 8, 32]")
        texts.append(f"{name}={separator.join(map(str, sizes))}")
    return tuple(texts)


def profile_texts(value: object) -> tuple[str, ...]:
    """Read one profile or a list of them, each as text or a dict."""
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(",".join(range_texts(item)) if isinstance(item, Mapping) else text(item) for item in items)


IMAGE_NORMS = {"imagenet": "0.485,0.456,0.406/0.229,0.224,0.225", "unit": "0/1", "signed": "0.5/0.5", "raw": "0/1"}


def image_norm(value: object) -> str:
    """Read a name, MEAN/DEVIATION, or a pair of the two."""
    if isinstance(value, list | tuple):
        value = "/".join(str(part.tolist() if hasattr(part, "tolist") else part) for part in value)
    norm = re.sub(r"[\s\[\]()]+", " ", text(value)).strip().lower()
    norm = re.sub(r"[ ,]+", ",", re.sub(r"[ ,]*[/:][ ,]*", "/", norm)).strip(",")
    mean_and_deviation(norm)
    return norm


def mean_and_deviation(norm: str) -> tuple[list[float], list[float]]:
    """Return both for pixels of 0 to 255. They are written for pixels of 0 to 1, unless one of them is above 1."""
    try:
        mean, deviation = ([float(word) for word in part.split(",")] for part in IMAGE_NORMS.get(norm, norm).split("/"))
    except ValueError:
        raise ValueError(f"write MEAN/DEVIATION, as in 0.5/0.25, or a name: {choices(norm, IMAGE_NORMS)}") from None
    if not all(map(math.isfinite, mean + deviation)) or min(deviation) <= 0:
        raise ValueError("the numbers must be finite, and a deviation above 0")
    scale = 1 if norm == "raw" or max(mean + deviation) > 1 else 255
    return [number * scale for number in mean], [number * scale for number in deviation]


FLOAT_TYPES = ("fp32", "fp16", "bf16")
QUANTISED_TYPES = ("int8", "fp8", "int4")
PRECISIONS = (*FLOAT_TYPES, *QUANTISED_TYPES)


def split_io_precision(value: str | None) -> tuple[str, str]:
    """Return the names in `--io-precision`, which may be none, and the type."""
    names, _, kind = (value or "").rpartition(":")
    return names.strip(), kind.strip().lower()


def io_precision(value: object) -> str:
    names, kind = split_io_precision(text(value))
    if kind not in FLOAT_TYPES:
        raise ValueError(f"write the type last, as in fp16 or 'past*:fp16': {choices(kind, FLOAT_TYPES)}")
    return f"{names}:{kind}" if names else kind
