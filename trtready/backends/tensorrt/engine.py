"""Run a built engine on the GPU, through Polygraphy's runner, in a child process."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes  # noqa: F401 - It teaches NumPy the name "bfloat16".
import numpy as np
from numpy.typing import NDArray

from trtready.backends.child import Child, ChildError, LibraryError, Service
from trtready.backends.child_errors import raise_if_machine_fault
from trtready.backends.closable import Closable
from trtready.backends.machine import Product, on_device, out_of_gpu_memory
from trtready.backends.tensorrt.compat import RENAMED, Library, polygraphy_environment, type_name
from trtready.backends.tensorrt.faults import clean
from trtready.errors import InputError, MachineError, OutOfMemory
from trtready.options import Options
from trtready.report import TITLES
from trtready.report.findings import Profile, ShapeRange

Feed = dict[str, NDArray[Any]]
T = TypeVar("T")

_CUDA_ERROR_MEMORY_ALLOCATION = 2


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

    def profile_for(self, feed: Feed) -> int:
        """The index of the first profile that admits the feed."""
        if missing := [name for name in self.types if name not in feed]:
            raise InputError(f"the engine has an input {missing[0]!r}, and no value was given for it")
        reasons = []
        for index, profile in enumerate(self.profiles):
            misfits = [misfit for name in profile if (misfit := _misfit(name, feed[name], profile[name]))]
            if not misfits:
                return index
            reasons.append(misfits[0])
        raise InputError(f"outside the engine's profile: {'; '.join(reasons)}")


def _misfit(name: str, value: NDArray[Any], ranges: ShapeRange) -> str | None:
    """Why an input lies outside its range, if it does."""
    given = value.ravel().tolist() if ranges.values else list(value.shape)
    bounds = zip(ranges.min, given, ranges.max, strict=True)
    if len(given) == len(ranges.min) and all(low <= size <= high for low, size, high in bounds):
        return None
    return f"{name!r} is {given}, and may be {ranges.min} to {ranges.max}"


class EngineRunner(Closable):
    """An engine, loaded on the GPU in a child process.

    Creating one raises `EngineDoesNotLoad`, and `run` raises `ChildError` if the engine fails or crashes.
    Either raises `OutOfMemory` if the card is too small, which says nothing about the engine.
    """

    interface: Interface

    def __init__(self, target: Product, path: Path, options: Options) -> None:
        path = path.absolute()

        def load(child: Child) -> None:
            try:
                self.interface = child.call(_open, target, path, options)
            except ChildError as error:
                raise _does_not_load(target, str(error)) from None

        environment = on_device(options.device) | polygraphy_environment(target)
        self._service = Service(options.timeout, environment=environment, setup=load)
        try:
            self._service.ready()
        except BaseException:
            self.close()
            raise

    def run(self, feed: Feed) -> Feed:
        try:
            return self._service.call(_run, feed)
        except (ChildError, OutOfMemory):
            self._service.restart()  # After some errors, CUDA fails every later call in that process.
            raise

    def close(self) -> None:
        self._service.close()


def _does_not_load(target: Product, reason: str) -> EngineDoesNotLoad:
    return EngineDoesNotLoad(
        f"the engine does not load in {TITLES[target]} on this GPU ({reason}): "
        "build it here with `trtready prepare`, or run `trtready doctor`"
    )


class LoadedEngine:
    """A deserialised engine, in the child."""

    def __init__(self, target: Product, path: Path, options: Options) -> None:
        self.library = Library(target, options.plugin)
        try:
            plan = path.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        self._runtime = self.library.new_runtime(trusted=options.version_compatible)
        self.engine = self._runtime.deserialize_cuda_engine(plan)
        if self.engine is None:
            raise _does_not_load(target, self.why_it_failed())
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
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

    def new_context(self) -> Any:
        context = self.library.new_context(self.engine)
        if context is None:
            raise _does_not_load(self.library.target, self.why_it_failed())
        return context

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


class _State:
    """What the child keeps between calls."""

    loaded: LoadedEngine
    runner: Any = None


def _open(target: Product, path: Path, options: Options) -> Interface:
    _State.loaded = LoadedEngine(target, path, options)
    return _State.loaded.interface


def _run(feed: Feed) -> Feed:
    """Run the engine once. Tensors pass through Polygraphy as bytes, because it has no NumPy type for bfloat16."""
    from polygraphy.common import FormattedArray
    from polygraphy.cuda.cuda import wrapper
    from polygraphy.exception import PolygraphyException

    loaded = _State.loaded
    feed = loaded.interface.named(feed)
    profile = loaded.interface.profile_for(feed)
    given = {own: FormattedArray(loaded.raw(name, feed[name]), feed[name].shape) for name, own in loaded.inputs.items()}
    try:
        results = _runner(profile).infer(given, check_inputs=False, return_raw_buffers=True)
    except PolygraphyException as error:
        # Polygraphy gives CUDA's errors as numbers, and those in its output allocator are swallowed by TensorRT.
        if wrapper().handle.cudaPeekAtLastError() == _CUDA_ERROR_MEMORY_ALLOCATION:
            raise out_of_gpu_memory("no room for the inputs and outputs") from None
        raise LibraryError(loaded.why_it_failed(otherwise=str(error))) from None
    outputs = {}
    for name, kind in loaded.outputs.items():
        flat = np.frombuffer(results[name].array.tobytes(), kind)
        outputs[name] = flat.reshape(tuple(results[name].shape)).copy()
    return outputs


def _runner(profile: int) -> Any:
    """Polygraphy's runner for a profile. Each gets a new context, so that no input shape is left from another."""
    from polygraphy.backend.trt import TrtRunner

    if _State.runner is None:
        show_cudart_to_polygraphy()
    elif _State.runner.optimization_profile == profile:
        return _State.runner
    else:
        _State.runner.deactivate()
    _State.runner = TrtRunner(_State.loaded.new_context(), optimization_profile=profile)
    _State.runner.activate()
    return _State.runner


def show_cudart_to_polygraphy() -> None:
    """Add the CUDA runtime's folder to the path that Polygraphy searches: it does not know the CUDA 13 wheel's."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    if found := load_nvidia_dynamic_lib("cudart").abs_path:
        variable = "PATH" if os.name == "nt" else "LD_LIBRARY_PATH"
        os.environ[variable] = os.pathsep.join(filter(None, [str(Path(found).parent), os.environ.get(variable)]))
