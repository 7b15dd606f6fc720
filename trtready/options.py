"""The options of `prepare`, defined once for the command line, plan files and the Python API."""

import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypedDict

from trtready.errors import InputError, choices

StrPath = str | os.PathLike[str]
Effect = Literal["graph", "engine", "checks", "none"]
Ranges = str | Mapping[str, int | str | Sequence[int]]
Inputs = StrPath | Mapping[str, Any] | Iterable[Mapping[str, Any]] | Sequence["StrPath | Mapping[str, Any] | InMemory"]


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


@dataclass(frozen=True)
class Spec:
    """How an option is spelled and read."""

    help: str
    affects: Effect
    """The earliest result that depends on it, which decides the cache keys that it is part of."""
    read: Callable[[Any], Any]
    """Checks and converts one value, or raises ValueError."""
    metavar: str | None = None
    many: bool = False
    """Whether it may be repeated."""
    aliases: tuple[str, ...] = ()
    """Other spellings on the command line."""
    allowed: tuple[str, ...] = ()
    """The only values that it takes, if there is such a list."""
    gather: Callable[[Any], tuple[object, ...]] | None = None
    """Reads the whole of a repeatable option that has further forms in Python and in plans."""


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("expected text")
    return value


def path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value) or "\0" in str(value):
        raise ValueError("expected a path")
    return Path(os.path.expanduser(value))  # noqa: PTH111 - Path.expanduser raises on an unknown user.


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


def _spec(
    help: str,
    affects: Effect,
    read: Callable[[Any], Any] = text,
    metavar: str | None = None,
    *,
    many: bool = False,
    aliases: tuple[str, ...] = (),
    allowed: tuple[str, ...] = (),
    gather: Callable[[Any], tuple[object, ...]] | None = None,
) -> dict[str, Spec]:
    return {"spec": Spec(help, affects, read, metavar, many, aliases, allowed, gather)}


def _shapes(help: str, *aliases: str) -> dict[str, Spec]:
    return _spec(help, "graph", text, "SHAPES", many=True, aliases=aliases)


PRECISIONS = ("fp32", "fp16", "bf16")


def split_io_precision(value: str | None) -> tuple[str, str]:
    """Return the names in `--io-precision`, which may be none, and the type."""
    names, _, kind = (value or "").rpartition(":")
    return names.strip(), kind.strip().lower()


def io_precision(value: object) -> str:
    names, kind = split_io_precision(text(value))
    if kind not in PRECISIONS:
        raise ValueError(f"write the type last, as in fp16 or 'past*:fp16': {choices(kind, PRECISIONS)}")
    return f"{names}:{kind}" if names else kind


@dataclass(frozen=True, kw_only=True)
class Options:
    """Every option of `prepare`. Values are checked and normalised on construction: paths become `Path`."""

    output: StrPath | None = field(
        default=None,
        metadata=_spec("Output folder. Default: ./<model stem>.trtready.", "none", path, "DIR", aliases=("-o",)),
    )
    target: str = field(
        default="auto",
        metadata=_spec(
            "Which TensorRT to build for. auto: classic if it is installed, else TensorRT for RTX.",
            "graph",
            allowed=("auto", "tensorrt", "rtx"),
        ),
    )
    min_shapes: Sequence[str] = field(
        default=(), metadata=_shapes("Smallest input shapes: a:1x3x224x224,b:1x8.", "--minShapes", "--trt-min-shapes")
    )
    opt_shapes: Sequence[str] = field(
        default=(), metadata=_shapes("The input shapes to tune for.", "--optShapes", "--trt-opt-shapes")
    )
    max_shapes: Sequence[str] = field(
        default=(), metadata=_shapes("Largest input shapes.", "--maxShapes", "--trt-max-shapes")
    )
    shapes: Sequence[str] = field(
        default=(), metadata=_shapes("One shape per input, as min, opt and max.", "--input-shapes")
    )
    dim: Ranges | Sequence[Ranges] = field(
        default=(),
        metadata=_spec(
            "Range of a dimension by name: batch=1:8:32. One number fixes it, and total=past+new ties it.",
            "graph",
            text,
            "NAME=SIZES",
            many=True,
            gather=range_texts,
        ),
    )
    profile: Ranges | Sequence[Ranges] = field(
        default=(),
        metadata=_spec(
            "One of several profiles in the engine, as dimension ranges: sequence=1,past=1:64:512.",
            "graph",
            text,
            "RANGES",
            many=True,
            gather=profile_texts,
        ),
    )
    dynamic_batch: bool = field(
        default=False, metadata=_spec("Free the first axis of a model exported with a fixed batch.", "graph", switch)
    )
    inputs: Inputs = field(
        default=(),
        metadata=_spec(
            "Real inputs: .npz, .npy, Polygraphy's JSON, a picture, a WAV file, or a folder.",
            "graph",
            path,
            "FILE",
            many=True,
            aliases=("--load-inputs",),
            gather=input_items,
        ),
    )
    image_norm: str | Sequence[float | Sequence[float]] | None = field(
        default=None,
        metadata=_spec(
            "How pictures are scaled: imagenet, unit, signed, raw, or MEAN/DEVIATION.", "graph", image_norm, "NORM"
        ),
    )
    data_loader_script: StrPath | None = field(
        default=None,
        metadata=_spec("A script whose load_data() yields dicts of real inputs.", "graph", path, "FILE[:FUNCTION]"),
    )
    data_loader_func_name: str | None = field(
        default=None, metadata=_spec("That script's function, if it is not load_data.", "graph", text, "FUNCTION")
    )
    set: Sequence[str] | Mapping[str, Any] = field(
        default=(),
        metadata=_spec(
            "Fix an input's value, and fold what follows: sr=16000.", "graph", settings, "NAME=VALUE", many=True
        ),
    )
    outputs: Sequence[str] = field(
        default=(), metadata=_spec("Cut the graph at these tensors.", "graph", text, "NAMES", many=True)
    )
    surgery: StrPath | None = field(
        default=None,
        metadata=_spec("A script whose edit(graph) changes an onnx-graphsurgeon graph first.", "graph", path, "FILE"),
    )
    size_limit: int | None = field(
        default=None,
        metadata=_spec("Bound for a size computed from data, where the builder needs one.", "graph", whole(1), "N"),
    )
    skip_rule: Sequence[str] = field(
        default=(), metadata=_spec("Switch off a repair by name.", "graph", text, "RULE", many=True)
    )
    precision: str | None = field(
        default=None,
        metadata=_spec("Floating-point type to compute in. Default: the model's own.", "graph", allowed=PRECISIONS),
    )
    io_precision: str | None = field(
        default=None,
        metadata=_spec(
            "Type of floating-point inputs and outputs, or of some by name: 'past*:fp16'. Default: their own.",
            "graph",
            io_precision,
            "[NAMES:]fp32|fp16|bf16",
        ),
    )
    keep_fp32: Sequence[str] = field(
        default=(),
        metadata=_spec(
            "Keep nodes in float32 whose name or operator matches this glob.", "graph", text, "PATTERN", many=True
        ),
    )
    build: bool = field(default=True, metadata=_spec("Do not build an engine.", "engine", switch))
    verify: bool = field(default=True, metadata=_spec("Do not compare outputs.", "checks", switch))
    parse_check: bool = field(
        default=True, metadata=_spec("Do not read TensorRT's parsed network back and compare it.", "checks", switch)
    )
    benchmark: bool = field(default=True, metadata=_spec("Do not time the result.", "none", switch))
    rtol: Sequence[str | float] = field(
        default=(),
        metadata=_spec("Relative tolerance, for all outputs or one.", "checks", tolerance, "[OUTPUT:]X", many=True),
    )
    atol: Sequence[str | float] = field(
        default=(),
        metadata=_spec("Absolute tolerance, for all outputs or one.", "checks", tolerance, "[OUTPUT:]X", many=True),
    )
    require_gpu: bool = field(
        default=False, metadata=_spec("Fail where a GPU stage would be skipped.", "checks", switch)
    )
    plugin: Sequence[StrPath] = field(
        default=(),
        metadata=_spec("Load a TensorRT plugin library.", "graph", path, "LIB", many=True, aliases=("--plugins",)),
    )
    device: int = field(default=0, metadata=_spec("Index of the GPU to use.", "none", whole(0), "N"))
    workspace: int | str | None = field(
        default=None, metadata=_spec("Builder scratch memory: MiB, or 4G.", "engine", mebibytes, "SIZE")
    )
    optimization_level: int | None = field(
        default=None,
        metadata=_spec("Builder effort, 0 to 5.", "engine", whole(0, 5), "N", aliases=("--builderOptimizationLevel",)),
    )
    timing_cache: StrPath | None = field(
        default=None,
        metadata=_spec("Read and update this timing cache.", "none", path, "FILE", aliases=("--timingCacheFile",)),
    )
    version_compatible: bool = field(
        default=False,
        metadata=_spec(
            "Build or load a plan that later releases load.", "engine", switch, aliases=("--versionCompatible",)
        ),
    )
    hardware_compatible: str | None = field(
        default=None,
        metadata=_spec("Build a plan that other GPUs load.", "engine", allowed=("ampere+", "same-compute-capability")),
    )
    compute_capability: Sequence[str | int | float] = field(
        default=(),
        metadata=_spec("GPU generation to build for with RTX, such as 8.9.", "engine", capability, "CC", many=True),
    )
    tf32: bool = field(
        default=True, metadata=_spec("Build a strict float32 engine.", "engine", switch, aliases=("--noTF32",))
    )
    timeout: int | None = field(
        default=None, metadata=_spec("Give up on a build or a check after this long.", "none", whole(1), "SECONDS")
    )
    cache: bool = field(default=False, metadata=_spec("Reuse and keep results in the cache.", "none", switch))
    triton: StrPath | None = field(
        default=None, metadata=_spec("Write the engine into this Triton model repository.", "none", path, "REPO")
    )

    def __post_init__(self) -> None:
        for name in SPECS:
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, normalise(name, value))
            except ValueError as error:
                shown = f"({type(value).__name__})" if name == "inputs" and not isinstance(value, str) else repr(value)
                raise InputError(f"{flag(name)} {shown}: {error}") from None

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "Options":
        """Options from keywords. A wrong key is refused, with the nearest right one."""
        for key in values:
            if key not in SPECS:
                raise InputError(f"no option {key!r}: {choices(key, SPECS)}")
        return cls(**values)

    def changed(self) -> dict[str, Any]:
        """The options that differ from their defaults, as JSON values."""

        def plain(value: object) -> object:
            if isinstance(value, tuple):
                return [plain(item) for item in value]
            return str(value) if isinstance(value, Path | InMemory) else value

        return {f.name: plain(getattr(self, f.name)) for f in fields(self) if getattr(self, f.name) != f.default}


SPECS: dict[str, Spec] = {f.name: f.metadata["spec"] for f in fields(Options)}
DEFAULTS: dict[str, Any] = {f.name: f.default for f in fields(Options)}


class BenchOptions(TypedDict, total=False):
    """The fields of `Options` that `bench` takes."""

    shapes: str | Sequence[str]
    dim: Ranges | Sequence[Ranges]
    inputs: Inputs
    image_norm: str | Sequence[float | Sequence[float]] | None
    data_loader_script: StrPath | None
    data_loader_func_name: str | None
    target: str
    device: int
    plugin: Sequence[StrPath]
    version_compatible: bool
    timeout: int | None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def normalise(name: str, value: object) -> object:
    """An option's value as `Options` holds it, with None for the default. Raises ValueError for a wrong one."""
    spec = SPECS[name]
    if spec.gather and value is not None:
        return spec.gather(value)
    if value is None or (spec.many and isinstance(value, Mapping) and not value):
        return DEFAULTS[name]
    if spec.many:
        return tuple(map(spec.read, value if isinstance(value, list | tuple) else [value]))
    value = spec.read(value)
    if spec.allowed:
        value = str(value).strip().lower()
        if value not in spec.allowed:
            raise ValueError(choices(value, spec.allowed))
    return value
