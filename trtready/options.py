"""The options of `prepare`, defined once for the command line, plan files and the Python API."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypedDict

from trtready.errors import InputError, choices
from trtready.option_values import (
    PRECISIONS,
    QUANTISED_TYPES,
    InMemory,
    capability,
    image_norm,
    input_items,
    io_precision,
    mebibytes,
    path,
    profile_texts,
    range_texts,
    settings,
    switch,
    target_name,
    text,
    tolerance,
    whole,
)

StrPath = str | os.PathLike[str]
Effect = Literal["graph", "engine", "checks", "none"]
Ranges = str | Mapping[str, int | str | Sequence[int]]
Inputs = StrPath | Mapping[str, Any] | Iterable[Mapping[str, Any]] | Sequence["StrPath | Mapping[str, Any] | InMemory"]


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
            "Which TensorRT to build for. auto: classic if it is installed, else TensorRT for RTX. "
            "tensorrt:10.3 names a release of classic TensorRT; without one, the model suits all from 10.3 on.",
            "graph",
            target_name,
            "auto|tensorrt[:RELEASE]|rtx",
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
        default=(),
        metadata=_spec("Switch off a repair or a rewrite for speed by name.", "graph", text, "RULE", many=True),
    )
    precision: str | None = field(
        default=None,
        metadata=_spec("The type to compute in. Default: the model's own.", "graph", allowed=PRECISIONS),
    )
    calibration: Inputs = field(
        default=(),
        metadata=_spec(
            "Real samples for int8, fp8 and int4, in any form of --inputs. An array's first axis counts them.",
            "graph",
            path,
            "FILE",
            many=True,
            gather=input_items,
        ),
    )
    max_error: Sequence[str | float] = field(
        default=(),
        metadata=_spec(
            "The loss that quantising may cost. Default: a KL of 0.02 for logits, else a relative RMS of 0.1.",
            "graph",
            tolerance,
            "[OUTPUT:]X",
            many=True,
        ),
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
    tune: bool = field(
        default=False,
        metadata=_spec("Build with and without each rewrite that trades costs, and keep the best.", "graph", switch),
    )
    in_place_cache: bool = field(
        default=False,
        metadata=_spec("Update caches in place. Each input must then share its output's buffer.", "graph", switch),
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
        default=None, metadata=_spec("Give up on a build or a check after this long.", "checks", whole(1), "SECONDS")
    )
    cache: bool = field(default=False, metadata=_spec("Reuse and keep results in the cache.", "none", switch))
    triton: StrPath | None = field(
        default=None, metadata=_spec("Write the engine into this Triton model repository.", "none", path, "REPO")
    )
    triton_batching: bool = field(
        default=False, metadata=_spec("Let Triton join requests: no row depends on another.", "none", switch)
    )

    def __post_init__(self) -> None:
        for name in SPECS:
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, normalise(name, value))
            except ValueError as error:
                is_data = SPECS[name].gather is input_items
                shown = f"({type(value).__name__})" if is_data and not isinstance(value, str) else repr(value)
                raise InputError(f"{flag(name)} {shown}: {error}") from None

    @property
    def quantises(self) -> bool:
        return self.precision in QUANTISED_TYPES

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
