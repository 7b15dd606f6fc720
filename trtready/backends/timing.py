"""Time an engine or the CUDA provider by trtexec's method, and the CPU provider by the clock.

Each `time_*` function runs in a child process, which frees the GPU's memory as it ends.
"""

import ctypes
import math
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trtready.backends.child_errors import LibraryError
from trtready.backends.machine import Product
from trtready.backends.onnxruntime import nodes_on_cpu, open_session
from trtready.backends.placed import Placed
from trtready.backends.tensorrt.compat import RENAMED, Library
from trtready.backends.tensorrt.layers import kernels_in
from trtready.backends.tensorrt.loaded import Feed, LoadedEngine
from trtready.options import Options
from trtready.report.timing import LayerTime
from trtready.serialised import SerialisedModel

if TYPE_CHECKING:
    from trtready.backends.cuda import Enqueue, Stream
    from trtready.backends.tensorrt.execution import Execution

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
        cuda.Card().use()
        self.stream, self._buffers = cuda.Stream(), cuda.Buffers()
        self._free_mib = cuda.free_mib()
        self._uploads: list[tuple[int, int, int]] = []
        self._downloads: list[tuple[int, int, int]] = []

    def add_input(self, array: np.ndarray) -> Placed:
        """Put an input on the GPU."""
        size, name = array.nbytes, ("input", len(self._uploads))
        device, host = self._buffers.get(name, size), self._buffers.get(name, size, on_host=True)
        ctypes.memmove(host, array.tobytes(), size)
        self.cuda.upload(device, host, size, self.stream.handle)
        self.stream.wait()
        self._uploads.append((device, host, size))
        return Placed(device, array.shape, array.dtype)

    def add_output(self, device: int, size: int) -> None:
        self._downloads.append((self._buffers.get(("output", len(self._downloads)), size, on_host=True), device, size))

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


def _bound(target: Product, path: Path, options: Options, feed: Feed, harness: _Harness) -> "Execution":
    """Return the engine with a buffer for each input and output. It has run once."""
    from trtready.backends.tensorrt.execution import Execution

    loaded = LoadedEngine(Library(target, options.plugin), path, options.version_compatible)
    execution = Execution(loaded, harness.stream, waits_for_kernels=True)
    given = loaded.interface.named(feed)
    arrays = {name: np.asarray(given[name], kind) for name, kind in loaded.interface.types.items()}
    execution.bind(
        {name: array if name in execution.shape_inputs else harness.add_input(array) for name, array in arrays.items()}
    )
    execution.enqueue(harness.stream.handle)
    harness.stream.wait()
    for output in execution.outputs().values():
        if not output.on_host:
            harness.add_output(output.address, output.nbytes)
    return execution


def time_engine(target: Product, path: Path, options: Options, feed: Feed, method: Method) -> Samples:
    """Time an engine, as a CUDA graph where it can be captured."""
    harness = _Harness()
    bound = _bound(target, path, options, feed, harness)
    library, graph = bound.loaded.library, None
    if not bound.sized_by_data and library.can_capture(bound.context, harness.stream.handle):
        graph = harness.stream.capture(bound.enqueue)
    library.take_errors()  # A capture that failed is no fault.
    samples = harness.time(graph or bound.enqueue, method)
    samples.cuda_graph = graph is not None
    return samples


def time_layers(target: Product, path: Path, options: Options, feed: Feed, method: Method) -> list[LayerTime]:
    """Return each layer's mean time in a run. The profiler waits for every layer, so this is a pass of its own."""
    harness = _Harness()
    bound = _bound(target, path, options, feed, harness)
    loaded = bound.loaded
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
        array = feed.get(entry.name if entry.name in feed else entry.name.removeprefix(RENAMED))
        if array is None or not (element := re.fullmatch(r"tensor\((b?float\w*|double|u?int\d+|bool)\)", entry.type)):
            raise LibraryError(f"the engine's inputs hold nothing for {entry.name!r}, a {entry.type}")
        try:
            array = array.astype("float32" if element[1] == "float" else element[1], copy=False)
        except TypeError:
            raise LibraryError(f"{entry.name!r} is a {entry.type}, which cannot be bound") from None
        kind = _ONNX_BFLOAT16 if array.dtype.name == "bfloat16" else array.dtype.type
        binding.bind_input(entry.name, "cuda", 0, kind, list(array.shape), harness.add_input(array).address)
    for entry in session.get_outputs():
        binding.bind_output(entry.name, "cuda", 0)
    # The first run allocates the outputs, and the binding keeps them for every later one.
    session.run_with_iobinding(binding)
    outputs = binding.get_outputs()
    for value in outputs:
        harness.add_output(value.data_ptr(), _bytes_of(value))
    without_waiting = onnxruntime.RunOptions()
    without_waiting.add_run_config_entry("disable_synchronize_execution_providers", "1")
    samples = harness.time(lambda _: session.run_with_iobinding(binding, without_waiting), method)
    return samples, nodes_on_cpu(session)


def _bytes_of(value: Any) -> int:
    """The size of an `OrtValue`, which older releases do not give."""
    if hasattr(value, "tensor_size_in_bytes"):
        return int(value.tensor_size_in_bytes())
    bits = {"tensor(float)": 32, "tensor(double)": 64}.get(value.data_type())
    bits = bits or int(next(iter(re.findall(r"\d+", value.data_type())), 8))
    return math.prod(map(int, value.shape())) * bits // 8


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
