"""Run a built engine on the GPU, through Polygraphy's runner, in a child process."""

import functools
import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np

from trtready.backends.card_host import CardHost
from trtready.backends.child import Child, ChildError, LibraryError
from trtready.backends.closable import Closable
from trtready.backends.machine import Product, out_of_gpu_memory
from trtready.backends.tensorrt.compat import Library
from trtready.backends.tensorrt.loaded import Feed, Interface, LoadedEngine, does_not_load
from trtready.errors import MachineError
from trtready.options import Options

_CUDA_ERROR_MEMORY_ALLOCATION = 2
_keys = itertools.count()
_library = functools.cache(Library)
"""TensorRT keeps the first logger that it is given, so one serves every engine in the child."""


class EngineRunner(Closable):
    """An engine, loaded on the GPU in a child process: that of `host`, or else one of its own.

    Creating one raises `EngineDoesNotLoad`, and `run` raises `ChildError` if the engine fails or crashes.
    Either raises `OutOfMemory` if the card is too small, which says nothing about the engine.
    """

    interface: Interface

    def __init__(self, target: Product, path: Path, options: Options, host: CardHost | None = None) -> None:
        self._target, self._path, self._options, self._key = target, path.absolute(), options, next(_keys)
        self._host, self._owns_host = host or CardHost(target, options.device), host is None
        try:
            self._host.call(self, options.timeout)
        except BaseException:
            self.close()
            raise

    def load_into(self, child: Child) -> None:
        try:
            self.interface = child.call(_open, self._key, self._target, self._path, self._options)
        except ChildError as error:
            raise does_not_load(self._target, str(error)) from None

    def run(self, feed: Feed) -> Feed:
        outputs: Feed = self._host.call(self, self._options.timeout, _run, self._key, feed)
        return outputs

    def close(self) -> None:
        if self._owns_host:
            self._host.close()
        else:
            self._host.unload(self, _close, self._key)


_engines: dict[int, LoadedEngine] = {}
_runners: dict[int, Any] = {}


def _open(key: int, target: Product, path: Path, options: Options) -> Interface:
    plugins = tuple(map(str, options.plugin))
    _engines[key] = LoadedEngine(_library(target, plugins), path, options.version_compatible)
    return _engines[key].interface


def _close(key: int) -> None:
    if key in _runners:
        _runners.pop(key).deactivate()
    _engines.pop(key).close()


def _run(key: int, feed: Feed) -> Feed:
    """Run the engine once. Tensors pass through Polygraphy as bytes, because it has no NumPy type for bfloat16."""
    from polygraphy.common import FormattedArray
    from polygraphy.exception import PolygraphyException

    loaded, cudart = _engines[key], load_cudart()
    feed = loaded.interface.named(feed)
    profile = loaded.interface.profile_for(feed)
    given = {own: FormattedArray(loaded.raw(name, feed[name]), feed[name].shape) for name, own in loaded.inputs.items()}
    try:
        results = _runner(key, profile).infer(given, check_inputs=False, return_raw_buffers=True)
    except PolygraphyException as error:
        # Polygraphy gives CUDA's errors as numbers, and those in its output allocator are swallowed by TensorRT.
        if cudart.cudaPeekAtLastError() == _CUDA_ERROR_MEMORY_ALLOCATION:
            raise out_of_gpu_memory("no room for the inputs and outputs") from None
        raise LibraryError(loaded.why_it_failed(otherwise=str(error))) from None
    outputs = {}
    for name, kind in loaded.outputs.items():
        flat = np.frombuffer(results[name].array.tobytes(), kind)
        outputs[name] = flat.reshape(tuple(results[name].shape)).copy()
    return outputs


def _runner(key: int, profile: int) -> Any:
    """Polygraphy's runner for a profile. Each gets a new context, so that no input shape is left from another."""
    from polygraphy.backend.trt import TrtRunner

    if key in _runners and _runners[key].optimization_profile != profile:
        _runners.pop(key).deactivate()
    if key not in _runners:
        _runners[key] = TrtRunner(_engines[key].new_context(), optimization_profile=profile)
        _runners[key].activate()
    return _runners[key]


@functools.cache
def load_cudart() -> Any:
    """Return Polygraphy's CUDA runtime. It finds CUDA 12's by itself, but not the folder of CUDA 13's wheel."""
    from cuda.bindings import driver
    from cuda.pathfinder import load_nvidia_dynamic_lib
    from polygraphy.cuda.cuda import wrapper
    from polygraphy.exception import PolygraphyException

    major = driver.cuDriverGetVersion()[1] // 1000
    try:
        if major > 12 and (found := load_nvidia_dynamic_lib("cudart").abs_path):
            variable = "PATH" if os.name == "nt" else "LD_LIBRARY_PATH"
            os.environ[variable] = os.pathsep.join(filter(None, [str(Path(found).parent), os.environ.get(variable)]))
        cudart = wrapper().handle
    except (OSError, RuntimeError, PolygraphyException):
        cudart = None
    if cudart is None or cudart.cudaSetDevice(0):
        package = "nvidia-cuda-runtime" if major > 12 else "nvidia-cuda-runtime-cu12"
        raise MachineError(f"no CUDA runtime starts on this CUDA {major} driver", f"run `pip install {package}`")
    return cudart
