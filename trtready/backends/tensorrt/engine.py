"""Run a built engine on the GPU, through Polygraphy's runner, in a child process."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from trtready.backends.child import Child, ChildError, LibraryError, Service
from trtready.backends.closable import Closable
from trtready.backends.machine import Product, on_device, out_of_gpu_memory
from trtready.backends.tensorrt.compat import Library, polygraphy_environment
from trtready.backends.tensorrt.loaded import Feed, Interface, LoadedEngine, does_not_load
from trtready.errors import OutOfMemory
from trtready.options import Options

_CUDA_ERROR_MEMORY_ALLOCATION = 2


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
                raise does_not_load(target, str(error)) from None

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


class _State:
    """What the child keeps between calls."""

    loaded: LoadedEngine
    runner: Any = None


def _open(target: Product, path: Path, options: Options) -> Interface:
    _State.loaded = LoadedEngine(Library(target, options.plugin), path, options.version_compatible)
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
