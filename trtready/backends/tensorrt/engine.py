"""Run a built engine on the GPU, through Polygraphy's runner, in a child process."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import ml_dtypes  # noqa: F401 - It teaches NumPy the name "bfloat16".
import numpy as np
from numpy.typing import NDArray

from trtready.backends.child import Child, ChildError, LibraryError
from trtready.backends.machine import TITLES, Target, on_device
from trtready.backends.tensorrt.compat import RENAMED, Library, type_name
from trtready.backends.tensorrt.faults import clean
from trtready.errors import InputError, MachineError
from trtready.options import Options
from trtready.report.findings import Profile, ShapeRange

Feed = dict[str, NDArray[Any]]


class EngineDoesNotLoad(MachineError):
    """The installed TensorRT refuses the engine on this GPU."""


@dataclass
class Interface:
    """An engine's inputs: NumPy types, shapes with -1 where dynamic, and ranges in each profile, even if static."""

    types: dict[str, str]
    shapes: dict[str, list[int]]
    profiles: list[Profile]

    def named(self, feed: Feed) -> Feed:
        """The feed under the engine's own names."""
        return {RENAMED + name: value for name, value in feed.items() if RENAMED + name in self.types} | feed

    def profile_for(self, feed: Feed) -> int:
        """The first profile that admits the feed."""
        if missing := [name for name in self.types if name not in feed]:
            raise InputError(f"the engine has an input {missing[0]!r}, and no value was given for it")
        misfits = []
        for index, profile in enumerate(self.profiles):
            misfit = next(filter(None, (_misfit(name, feed[name], profile[name]) for name in profile)), None)
            if misfit is None:
                return index
            misfits.append(misfit)
        raise InputError(f"outside the engine's profile: {'; '.join(misfits)}")


def _misfit(name: str, value: NDArray[Any], ranges: ShapeRange) -> str | None:
    given = value.ravel().tolist() if ranges.values else list(value.shape)
    if len(given) == len(ranges.min) and all(
        low <= size <= high for low, size, high in zip(ranges.min, given, ranges.max, strict=True)
    ):
        return None
    return f"{name!r} is {given}, and may be {ranges.min} to {ranges.max}"


class EngineRunner:
    """Raises EngineDoesNotLoad on creation. `run` raises ChildError if the engine fails or crashes."""

    def __init__(self, target: Target, path: Path, options: Options) -> None:
        environment = {**on_device(options.device), "POLYGRAPHY_USE_TENSORRT_RTX": str(int(target == "rtx"))}
        self._child = Child(options.timeout, environment=environment)
        try:
            self.interface = self._child.call(_open, target, path.absolute(), options)
        except BaseException as error:
            self.close()
            if isinstance(error, ChildError):
                raise EngineDoesNotLoad(_refusal(target, str(error))) from None
            raise

    def run(self, feed: Feed) -> Feed:
        return self._child.call(_run, feed)

    def close(self) -> None:
        self._child.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _refusal(target: Target, reason: str) -> str:
    return (
        f"the engine does not load in {TITLES[target]} on this GPU ({reason}): "
        "build it here with `trtready prepare`, or run `trtready doctor`"
    )


class Loaded:
    """A deserialised engine, in the child."""

    def __init__(self, target: Target, path: Path, options: Options) -> None:
        self.library = Library(target, options.plugin)
        try:
            plan = path.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        self._runtime = self.library.new_runtime(trusted=options.version_compatible)
        self.engine = self._runtime.deserialize_cuda_engine(plan)
        if self.engine is None:
            raise EngineDoesNotLoad(_refusal(target, self.reason()))
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        inputs = [name for name in names if self.engine.get_tensor_mode(name) == self.library.trt.TensorIOMode.INPUT]
        self.outputs = {name: self._type(name) for name in names if name not in inputs}
        profiles = range(self.engine.num_optimization_profiles)
        self.interface = Interface(
            {name: self._type(name) for name in inputs},
            {name: list(self.engine.get_tensor_shape(name)) for name in inputs},
            [{name: self._range(name, profile) for name in inputs} for profile in profiles],
        )

    def reason(self) -> str:
        errors = self.library.take_errors()
        return clean(errors[0]) if errors else "TensorRT gave no reason"

    def new_context(self) -> Any:
        context = self.library.new_context(self.engine)
        if context is None:
            raise EngineDoesNotLoad(_refusal(self.library.target, self.reason()))
        return context

    def raw(self, name: str, value: NDArray[Any]) -> NDArray[np.uint8]:
        """An input's bytes, in the engine's own type."""
        return np.ascontiguousarray(value, self.interface.types[name]).reshape(-1).view(np.uint8)

    def _type(self, name: str) -> str:
        kind = type_name(self.engine.get_tensor_dtype(name))
        if kind in ("int4", "float4_e2m1fn"):
            raise MachineError(f"{name!r} has the packed type {kind}, which trtready cannot pass to an engine")
        return kind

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
    loaded: Loaded
    runner: Any = None


def _open(target: Target, path: Path, options: Options) -> Interface:
    _State.loaded = Loaded(target, path, options)
    return _State.loaded.interface


def _run(feed: Feed) -> Feed:
    """Tensors cross as bytes, because Polygraphy has no NumPy type for bfloat16."""
    from polygraphy.common import FormattedArray
    from polygraphy.exception import PolygraphyException

    loaded = _State.loaded
    feed = loaded.interface.named(feed)
    profile = loaded.interface.profile_for(feed)
    given = {name: FormattedArray(loaded.raw(name, feed[name]), feed[name].shape) for name in loaded.interface.types}
    try:
        results = _runner(profile).infer(given, check_inputs=False, return_raw_buffers=True)
    except PolygraphyException as error:
        raise LibraryError(loaded.reason() if loaded.library.errors else str(error)) from None
    return {
        name: np.frombuffer(results[name].array.tobytes(), kind).reshape(tuple(results[name].shape)).copy()
        for name, kind in loaded.outputs.items()
    }


def _runner(profile: int) -> Any:
    """Each profile gets a new context, so that no input shape is left over from another."""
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
    """Polygraphy reads these variables itself, and does not know where the CUDA 13 wheel keeps its library."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    if found := load_nvidia_dynamic_lib("cudart").abs_path:
        variable = "PATH" if os.name == "nt" else "LD_LIBRARY_PATH"
        os.environ[variable] = os.pathsep.join(filter(None, [str(Path(found).parent), os.environ.get(variable)]))
