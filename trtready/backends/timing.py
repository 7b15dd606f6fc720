"""Time an engine, the CUDA provider or the CPU provider. Each function here is the whole work of one child."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trtready.backends.child import LibraryError
from trtready.backends.machine import Target
from trtready.backends.onnxruntime import nodes_on_cpu, open_session
from trtready.backends.stopwatch import Method, Samples, measure
from trtready.backends.tensorrt.engine import Feed, Loaded
from trtready.options import Options
from trtready.serialised import SerialisedModel

if TYPE_CHECKING:
    from trtready.backends.cuda import Stream

_BFLOAT16 = 16


class _Copies:
    """Buffers that are allocated once, and the copies that a real request would add to each run."""

    def __init__(self) -> None:
        from trtready.backends import cuda

        self._device = cuda
        self._inputs: list[tuple[int, int, int]] = []
        self._outputs: list[tuple[int, int, int]] = []

    def add_input(self, content: bytes, stream: "Stream") -> int:
        size = len(content)
        entry = (self._device.on_device(size), self._device.pinned(size, content), size)
        self._device.upload(*entry, stream.handle)
        stream.wait()
        self._inputs.append(entry)
        return entry[0]

    def add_output(self, address: int, size: int) -> None:
        self._outputs.append((self._device.pinned(size), address, size))

    def around(self, enqueue: Callable[[int], None]) -> Callable[[int], None]:
        def with_copies(stream: int) -> None:
            for entry in self._inputs:
                self._device.upload(*entry, stream)
            enqueue(stream)
            for entry in self._outputs:
                self._device.download(*entry, stream)

        return with_copies


def _time(enqueue: Callable[[int], None], copies: _Copies, stream: "Stream", method: Method) -> Samples:
    samples = measure(enqueue, stream, method)
    samples.with_copies = measure(copies.around(enqueue), stream, method.brief()).compute
    return samples


def time_engine(target: Target, path: Path, options: Options, feed: Feed, method: Method) -> Samples:
    from trtready.backends import cuda

    stream = cuda.Stream()
    free = cuda.free_mib()
    loaded, copies = Loaded(target, path, options), _Copies()
    context, feed = loaded.new_context(), loaded.interface.named(feed)

    def require(done: object) -> None:
        if not done:
            raise LibraryError(loaded.reason())

    def enqueue(handle: int) -> None:
        require(context.execute_async_v3(handle))

    require(context.set_optimization_profile_async(loaded.interface.profile_for(feed), stream.handle))
    addresses = {}
    for name in loaded.interface.types:
        content = loaded.raw(name, feed[name]).tobytes()
        on_host = loaded.engine.is_shape_inference_io(name)
        addresses[name] = cuda.pinned(len(content), content) if on_host else copies.add_input(content, stream)
        require(context.set_input_shape(name, feed[name].shape) and context.set_tensor_address(name, addresses[name]))
    allocator, late = _allocator(loaded.library.trt, cuda.on_device), []
    for name, kind in loaded.outputs.items():
        shape = list(context.get_tensor_shape(name))
        if -1 in shape:
            require(context.set_output_allocator(name, allocator))
            late.append(name)
            continue
        size = int(np.prod(shape)) * np.dtype(kind).itemsize
        if loaded.engine.get_tensor_location(name) == loaded.library.trt.TensorLocation.HOST:
            address = cuda.pinned(size)
        else:
            address = addresses.get(loaded.engine.get_aliased_input_tensor(name)) or cuda.on_device(size)
            copies.add_output(address, size)
        require(context.set_tensor_address(name, address))
    enqueue(stream.handle)
    stream.wait()
    for name in late:
        size = int(np.prod(allocator.shapes[name])) * np.dtype(loaded.outputs[name]).itemsize
        copies.add_output(allocator.buffers.get(name, (0, 0))[0], size)
    graph = stream.capture(enqueue) if not late and loaded.library.can_capture(context, stream.handle) else None
    loaded.library.take_errors()
    samples = _time(graph or enqueue, copies, stream, method)
    samples.memory_mib, samples.cuda_graph = free - cuda.free_mib(), graph is not None
    return samples


def _allocator(trt: Any, allocate: Callable[[int], int]) -> Any:
    """For outputs whose size depends on the data. A buffer is kept for as long as it is large enough."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.buffers: dict[str, tuple[int, int]] = {}
            self.shapes: dict[str, list[int]] = {}

        def reallocate_output_async(self, name: str, memory: Any, size: int, alignment: int, stream: Any) -> int:
            if name not in self.buffers or self.buffers[name][1] < size:
                self.buffers[name] = (allocate(size), size)
            return self.buffers[name][0]

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = list(shape)

    return Allocator()


def time_cuda_provider(model: SerialisedModel, tf32: bool, feed: Feed, method: Method) -> tuple[Samples, list[str]]:
    """Also return the nodes that ran on the CPU. The provider works on our stream, so the same events time it."""
    import onnxruntime

    from trtready.backends import cuda

    stream = cuda.Stream()
    free = cuda.free_mib()
    session, copies = open_session(model, "cuda", tf32=tf32, optimise=True, stream=stream.handle), _Copies()
    binding, settings = session.io_binding(), onnxruntime.RunOptions()
    settings.add_run_config_entry("disable_synchronize_execution_providers", "1")
    for name in (entry.name for entry in session.get_inputs()):
        array = feed[name]
        kind = _BFLOAT16 if array.dtype.name == "bfloat16" else array.dtype.type
        binding.bind_input(name, "cuda", 0, kind, list(array.shape), copies.add_input(array.tobytes(), stream))
    for entry in session.get_outputs():
        binding.bind_output(entry.name, "cuda", 0)
    # The first run allocates the outputs, and the binding keeps them for every later one.
    session.run_with_iobinding(binding)
    outputs = binding.get_outputs()
    for value in outputs:
        copies.add_output(value.data_ptr(), value.tensor_size_in_bytes())
    samples = _time(lambda _: session.run_with_iobinding(binding, settings), copies, stream, method)
    samples.memory_mib = free - cuda.free_mib()
    return samples, nodes_on_cpu(session)


def time_cpu_provider(model: SerialisedModel, feed: Feed, seconds: float) -> Samples:
    """The first run is a warm-up, unless it is a long one that spent next to no time on fetching its weights."""
    session = open_session(model)
    given = {entry.name: feed[entry.name] for entry in session.get_inputs()}

    def run() -> float:
        before = time.perf_counter()
        session.run(None, given)
        return time.perf_counter() - before

    start = os.times()
    times = [run()]
    user, system = (after - before for before, after in zip(start[:2], os.times()[:2], strict=True))
    while sum(times) < seconds or (len(times) == 1 and system > user / 8):
        times.append(run())
    times = times[1:] or times
    return Samples(compute=[1000 * each for each in times], seconds=sum(times))
