"""A deserialised engine, and what it takes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes  # noqa: F401 - It teaches NumPy the name "bfloat16".
import numpy as np
from numpy.typing import NDArray

from trtready.backends.child_errors import raise_if_machine_fault
from trtready.backends.machine import Product, out_of_gpu_memory
from trtready.backends.tensorrt.compat import RENAMED, Library, type_name
from trtready.backends.tensorrt.faults import clean
from trtready.errors import InputError, MachineError, OutOfMemory
from trtready.report import TITLES
from trtready.report.findings import Profile, ShapeRange

Feed = dict[str, NDArray[Any]]
T = TypeVar("T")


class EngineDoesNotLoad(MachineError):
    """The installed TensorRT refuses the engine on this GPU."""


@dataclass
class Interface:
    """An engine's inputs, under the names that they have in the model."""

    types: dict[str, str]
    """NumPy's name for each input's type."""
    shapes: dict[str, list[int]]
    """A dynamic dimension is -1."""
    profiles: list[Profile]
    """Each has a range for every input, static ones too."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The model's name for each input that the engine calls otherwise, because an output has the same name."""

    def named(self, by_input: Mapping[str, T]) -> dict[str, T]:
        """The same entries, with the engine's own names replaced by the model's."""
        return {self.renamed.get(name, name): value for name, value in by_input.items()}

    def profile_for(self, feed: Mapping[str, Any]) -> int:
        """The index of the profile that admits the feed, and of several the one that is tuned for the nearest sizes."""
        if missing := [name for name in self.types if name not in feed]:
            raise InputError(f"the engine has an input {missing[0]!r}, and no value was given for it")
        reasons, distances = [], {}
        for index, profile in enumerate(self.profiles):
            given = {name: _sizes(feed[name], ranges) for name, ranges in profile.items()}
            if misfit := next((name for name, ranges in profile.items() if not _admits(ranges, given[name])), None):
                ranges = profile[misfit]
                reasons.append(f"{misfit!r} is {given[misfit]}, and may be {ranges.min} to {ranges.max}")
            else:
                distances[index] = sum(_distance(given[name], ranges.opt) for name, ranges in profile.items())
        if not distances:
            raise InputError(f"outside the engine's profile: {'; '.join(reasons)}")
        return min(distances, key=distances.__getitem__)


def _sizes(value: Any, ranges: ShapeRange) -> list[int]:
    return list(value.ravel().tolist() if ranges.values else value.shape)


def _admits(ranges: ShapeRange, sizes: list[int]) -> bool:
    bounds = zip(ranges.min, sizes, ranges.max, strict=True)
    return len(sizes) == len(ranges.min) and all(low <= size <= high for low, size, high in bounds)


def _distance(sizes: list[int], best: list[int]) -> float:
    return sum(abs(math.log((abs(size) + 1) / (abs(opt) + 1))) for size, opt in zip(sizes, best, strict=True))


def does_not_load(target: Product, reason: str) -> EngineDoesNotLoad:
    return EngineDoesNotLoad(
        f"the engine does not load in {TITLES[target]} on this GPU ({reason}): "
        "build it here with `trtready prepare`, or run `trtready doctor`"
    )


class LoadedEngine:
    """A deserialised engine. Only a `trusted` file may be a version-compatible plan, which carries code."""

    def __init__(self, library: Library, path: Path, trusted: bool) -> None:
        self.library = library
        try:
            plan = path.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        self._runtime = self.library.new_runtime(trusted)
        self.engine = self._runtime.deserialize_cuda_engine(plan)
        if self.engine is None:
            raise does_not_load(library.target, self.why_it_failed())
        self._runtime_config: Any = None
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        for name in names:
            if (layout := self.engine.get_tensor_format(name)) != self.library.trt.TensorFormat.LINEAR:
                raise InputError(
                    f"the engine lays {name!r} out as {layout.name}, and trtready passes only row-major tensors",
                    "build it without --inputIOFormats and --outputIOFormats",
                )
        inputs = [name for name in names if self.engine.get_tensor_mode(name) == self.library.trt.TensorIOMode.INPUT]
        self.outputs = {name: self._type(name) for name in names if name not in inputs}
        """NumPy's name for each output's type."""
        renamed = {RENAMED + name: name for name in self.outputs if RENAMED + name in inputs}
        self.inputs = {renamed.get(name, name): name for name in inputs}
        """The engine's name for each input of the model."""
        self.interface = Interface(
            {name: self._type(own) for name, own in self.inputs.items()},
            {name: list(self.engine.get_tensor_shape(own)) for name, own in self.inputs.items()},
            [self._profile(index) for index in range(self.engine.num_optimization_profiles)],
            renamed,
        )

    def why_it_failed(self, otherwise: str = "TensorRT gave no reason") -> str:
        """The first error that TensorRT has logged. Raises `OutOfMemory` if any of them says that memory ran out."""
        errors = self.library.take_errors()
        for error in errors:
            try:
                raise_if_machine_fault(error)
            except OutOfMemory:
                raise out_of_gpu_memory(clean(error)) from None
        return clean(errors[0]) if errors else otherwise

    def new_context(self, waits_for_kernels: bool = True) -> Any:
        """A check or a timing waits for the kernels that suit each new shape. A program's own runs need not."""
        if waits_for_kernels and self._runtime_config is None:
            self._runtime_config = self.library.new_runtime_config(self.engine)
        context = self.library.new_context(self.engine, self._runtime_config if waits_for_kernels else None)
        if context is None:
            raise does_not_load(self.library.target, self.why_it_failed())
        return context

    def close(self) -> None:
        """Free the engine, once its contexts are gone. It must go before its runtime."""
        self._runtime_config = self.engine = None
        self._runtime = None

    def raw(self, name: str, value: NDArray[Any]) -> NDArray[np.uint8]:
        """An input's bytes, in the engine's own type."""
        return np.ascontiguousarray(value, self.interface.types[name]).reshape(-1).view(np.uint8)

    def _type(self, name: str) -> str:
        kind = type_name(self.engine.get_tensor_dtype(name))
        if kind in ("int4", "float4_e2m1fn"):
            raise MachineError(f"{name!r} has the packed type {kind}, which trtready cannot pass to an engine")
        return kind

    def _profile(self, index: int) -> Profile:
        return {name: self._range(own, index) for name, own in self.inputs.items()}

    def _range(self, name: str, profile: int) -> ShapeRange:
        if self.engine.is_shape_inference_io(name):
            # The bindings name these two parameters the wrong way round.
            low, best, high = map(list, self.engine.get_tensor_profile_values(profile, name))
            return ShapeRange(low, best, high, values=True)
        shape = list(self.engine.get_tensor_shape(name))
        if -1 not in shape:
            return ShapeRange(shape, shape, shape)
        low, best, high = map(list, self.engine.get_tensor_profile_shape(name, profile))
        return ShapeRange(low, best, high)
