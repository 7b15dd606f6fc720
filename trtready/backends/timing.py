"""Time an engine or the CUDA provider by trtexec's method, and the CPU provider by the clock.

Each `time_*` function runs in a child process, which frees the GPU's memory as it ends.
"""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trtready.backends.child import LibraryError
from trtready.backends.machine import Product
from trtready.backends.onnxruntime import nodes_on_cpu, open_session
from trtready.backends.tensorrt.compat import RENAMED
from trtready.backends.tensorrt.engine import Feed, LoadedEngine
from trtready.backends.tensorrt.layers import kernels_in
from trtready.errors import OutOfMemory
from trtready.options import Options
from trtready.report.timing import LayerTime
from trtready.serialised import SerialisedModel

if TYPE_CHECKING:
    from trtready.backends.cuda import Enqueue, Stream

_ONNX_BFLOAT16 = 16


@dataclass(frozen=True)
class Method:
    """Warm up, then run until both `seconds` and `runs` are reached. The defaults are trtexec's."""

    warm_up: float = 0.2
    seconds: float = 3.0
    runs: int = 10


@dataclass
class Samples:
    """What one timing measured. Each list has the milliseconds of each run."""

    compute: list[float] = field(default_factory=list)
    enqueue: list[float] = field(default_factory=list)
    seconds: float = 0.0
    """The wall time of all the runs."""
    with_copies: list[float] = field(default_factory=list)
    memory_mib: float | None = None
    cuda_graph: bool = False


def measure(
    enqueue: "Enqueue", stream: "Stream", method: Method, now: Callable[[], float] = time.perf_counter
) -> Samples:
    """Time work on a CUDA stream, with an event before and after each run."""
    _repeat(enqueue, stream, method.warm_up, 1, now)
    return _repeat(enqueue, stream, method.seconds, method.runs, now)


def _repeat(enqueue: "Enqueue", stream: "Stream", seconds: float, runs: int, now: Callable[[], float]) -> Samples:
    # Each run is enqueued before the previous one is waited for, so the GPU does not idle while Python works.
    current = (stream.new_event(), stream.new_event())
    previous = (stream.new_event(), stream.new_event())
    samples = Samples()
    began = now()
    while len(samples.enqueue) < runs or now() - began < seconds:
        start, end = current
        stream.record(start)
        before = now()
        enqueue(stream.handle)
        samples.enqueue.append((now() - before) * 1000)
        stream.record(end)
        if len(samples.enqueue) > 1:
            samples.compute.append(stream.between(*previous))
        current, previous = previous, current
    samples.compute.append(stream.between(*previous))
    samples.seconds = now() - began
    return samples


class _Harness:
    """A stream, buffers that are allocated once, and the copies that a real request would add to each run."""

    def __init__(self) -> None:
        from trtready.backends import cuda

        self.cuda = cuda
        self.stream = cuda.Stream()
        self._free_mib = cuda.free_mib()
        self._uploads: list[tuple[int, int, int]] = []
        self._downloads: list[tuple[int, int, int]] = []

    def add_input(self, content: bytes) -> int:
        """Put an input on the GPU, and return its address."""
        size = len(content)
        device, host = self.cuda.on_device(size), self.cuda.pinned(size, content)
        self.cuda.upload(device, host, size, self.stream.handle)
        self.stream.wait()
        self._uploads.append((device, host, size))
        return device

    def add_output(self, device: int, size: int) -> None:
        self._downloads.append((self.cuda.pinned(size), device, size))

    def time(self, enqueue: "Enqueue", method: Method) -> Samples:
        """Time the work alone, and then for a quarter as long with the copies."""

        def with_copies(stream: int) -> None:
            for upload in self._uploads:
                self.cuda.upload(*upload, stream)
            enqueue(stream)
            for download in self._downloads:
                self.cuda.download(*download, stream)

        samples = measure(enqueue, self.stream, method)
        shorter = replace(method, warm_up=method.warm_up / 4, seconds=method.seconds / 4)
        samples.with_copies = measure(with_copies, self.stream, shorter).compute
        samples.memory_mib = self._free_mib - self.cuda.free_mib()
        return samples


class _BoundEngine:
    """An execution context whose inputs and outputs all have their buffers. It has run once."""

    def __init__(self, loaded: LoadedEngine, feed: Feed, harness: _Harness) -> None:
        self._loaded = loaded
        self._harness = harness
        self._allocator = _allocator(loaded.library.trt, harness.cuda.on_device)
        self.context = loaded.new_context()
        profile = loaded.interface.profile_for(feed)
        self._require(self.context.set_optimization_profile_async(profile, harness.stream.handle))
        addresses = {own: self._bind_input(name, feed[name]) for name, own in loaded.inputs.items()}
        self.sized_by_data = [name for name in loaded.outputs if -1 in self.context.get_tensor_shape(name)]
        """The outputs whose size is known only after a run."""
        for name in loaded.outputs:
            self._bind_output(name, addresses)
        self.enqueue(harness.stream.handle)
        harness.stream.wait()
        for name in self.sized_by_data:
            harness.add_output(self._allocator.addresses.get(name, 0), self._bytes(name, self._allocator.shapes[name]))

    def enqueue(self, stream: int) -> None:
        self._require(self.context.execute_async_v3(stream))

    def _bind_input(self, name: str, value: np.ndarray) -> int:
        own = self._loaded.inputs[name]
        content = self._loaded.raw(name, value).tobytes()
        if self._loaded.engine.is_shape_inference_io(own):
            address: int = self._harness.cuda.pinned(len(content), content)
        else:
            address = self._harness.add_input(content)
        self._require(self.context.set_input_shape(own, value.shape))
        self._require(self.context.set_tensor_address(own, address))
        return address

    def _bind_output(self, name: str, input_addresses: dict[str, int]) -> None:
        if name in self.sized_by_data:
            self._require(self.context.set_output_allocator(name, self._allocator))
            return
        library, engine = self._loaded.library, self._loaded.engine
        size = self._bytes(name, list(self.context.get_tensor_shape(name)))
        if engine.get_tensor_location(name) == library.trt.TensorLocation.HOST:
            address = self._harness.cuda.pinned(size)
        else:
            aliased = library.aliased_input(engine, name)
            address = input_addresses[aliased] if aliased else self._harness.cuda.on_device(size)
            self._harness.add_output(address, size)
        self._require(self.context.set_tensor_address(name, address))

    def _bytes(self, output: str, shape: list[int]) -> int:
        return math.prod(shape) * np.dtype(self._loaded.outputs[output]).itemsize

    def _require(self, succeeded: bool) -> None:
        if not succeeded:
            raise self._allocator.failure or LibraryError(self._loaded.why_it_failed())


def _allocator(trt: Any, allocate: Callable[[int], int]) -> Any:
    """An allocator for outputs whose size depends on the data. It keeps a buffer for as long as it is large enough."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.addresses: dict[str, int] = {}
            self.shapes: dict[str, list[int]] = {}
            self.failure: OutOfMemory | None = None  # TensorRT swallows what a callback raises.
            self._sizes: dict[str, int] = {}

        def reallocate_output_async(self, name: str, memory: Any, size: int, alignment: int, stream: Any) -> int:
            if size > self._sizes.get(name, -1):
                try:
                    self.addresses[name] = allocate(size)
                except OutOfMemory as error:
                    self.failure = error
                    return 0
                self._sizes[name] = size
            return self.addresses[name]

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = list(shape)

    return Allocator()


def time_engine(target: Product, path: Path, options: Options, feed: Feed, method: Method) -> Samples:
    """Time an engine, as a CUDA graph where it can be captured."""
    harness = _Harness()
    loaded = LoadedEngine(target, path, options)
    bound = _BoundEngine(loaded, loaded.interface.named(feed), harness)
    graph = None
    if not bound.sized_by_data and loaded.library.can_capture(bound.context, harness.stream.handle):
        graph = harness.stream.capture(bound.enqueue)
    loaded.library.take_errors()  # A capture that failed is no fault.
    samples = harness.time(graph or bound.enqueue, method)
    samples.cuda_graph = graph is not None
    return samples


def time_layers(target: Product, path: Path, options: Options, feed: Feed, method: Method) -> list[LayerTime]:
    """Return each layer's mean time in a run. The profiler waits for every layer, so this is a pass of its own."""
    harness = _Harness()
    loaded = LoadedEngine(target, path, options)
    bound = _BoundEngine(loaded, loaded.interface.named(feed), harness)
    _repeat(bound.enqueue, harness.stream, method.warm_up, 1, time.perf_counter)
    totals: dict[str, float] = {}

    class Profiler(loaded.library.trt.IProfiler):  # type: ignore[name-defined,misc]
        def report_layer_time(self, layer_name: str, ms: float) -> None:
            totals[layer_name] = totals.get(layer_name, 0) + ms

    bound.context.profiler = profiler = Profiler()  # noqa: F841 - It must outlive the runs.
    runs = len(_repeat(bound.enqueue, harness.stream, method.seconds, method.runs, time.perf_counter).compute)
    nodes = {kernel.name: kernel.nodes for kernel in kernels_in(loaded.library.inspect(loaded.engine))}
    return [LayerTime(name, total / runs, nodes.get(name, [])) for name, total in totals.items()]


def time_cuda_provider(model: SerialisedModel, tf32: bool, feed: Feed, method: Method) -> tuple[Samples, list[str]]:
    """Time the CUDA provider on our own stream, and return also the nodes that it left to the CPU."""
    import onnxruntime

    harness = _Harness()
    session = open_session(model, "cuda", tf32=tf32, optimise=True, stream=harness.stream.handle)
    binding = session.io_binding()
    for entry in session.get_inputs():
        # A model's own input `__x`, beside an output `x`, looks to an engine like an input `x` that was renamed.
        array = feed[entry.name if entry.name in feed else entry.name.removeprefix(RENAMED)]
        kind = _ONNX_BFLOAT16 if array.dtype.name == "bfloat16" else array.dtype.type
        binding.bind_input(entry.name, "cuda", 0, kind, list(array.shape), harness.add_input(array.tobytes()))
    for entry in session.get_outputs():
        binding.bind_output(entry.name, "cuda", 0)
    # The first run allocates the outputs, and the binding keeps them for every later one.
    session.run_with_iobinding(binding)
    outputs = binding.get_outputs()
    for value in outputs:
        harness.add_output(value.data_ptr(), value.tensor_size_in_bytes())
    without_waiting = onnxruntime.RunOptions()
    without_waiting.add_run_config_entry("disable_synchronize_execution_providers", "1")
    samples = harness.time(lambda _: session.run_with_iobinding(binding, without_waiting), method)
    return samples, nodes_on_cpu(session)


def time_cpu_provider(model: SerialisedModel, feed: Feed, seconds: float) -> Samples:
    """Time the CPU provider. The first run is a warm-up, unless it fills `seconds` and hardly waited for the disk."""
    session = open_session(model)
    given = {entry.name: feed[entry.name] for entry in session.get_inputs()}

    def run() -> float:
        before = time.perf_counter()
        session.run(None, given)
        return time.perf_counter() - before

    start = os.times()
    times = [run()]
    end = os.times()
    paged_in_weights = end.system - start.system > (end.user - start.user) / 8
    while sum(times) < seconds or (len(times) == 1 and paged_in_weights):
        times.append(run())
    times = times[1:] or times
    return Samples(compute=[1000 * each for each in times], seconds=sum(times))
