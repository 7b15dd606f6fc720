"""The little of CUDA's driver API that running and timing an engine need."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cuda

from trtready.backends.child import LibraryError
from trtready.backends.machine import out_of_gpu_memory

Enqueue = Callable[[int], None]
"""Puts one run on the stream with this handle, and returns without waiting for it."""


class CudaError(LibraryError):
    """A driver call failed."""


def _checked(result: tuple[Any, ...]) -> Any:
    """The first value that a driver call returned after its status, if any."""
    status, *values = result
    if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise out_of_gpu_memory(status.name)
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise CudaError(status.name)
    return values[0] if values else None


def visible_cards() -> list[tuple[str, int, int]]:
    """The name, compute capability and MiB of each card, in CUDA's order."""
    status = cuda.cuInit(0)
    if status[0] == cuda.CUresult.CUDA_ERROR_NO_DEVICE:
        return []
    _checked(status)
    attribute = cuda.CUdevice_attribute
    cards = []
    for index in range(_checked(cuda.cuDeviceGetCount())):
        card = _checked(cuda.cuDeviceGet(index))
        name = _checked(cuda.cuDeviceGetName(256, card)).split(b"\0")[0].decode()
        major = _checked(cuda.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, card))
        minor = _checked(cuda.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, card))
        cards.append((name, major * 10 + minor, _checked(cuda.cuDeviceTotalMem(card)) >> 20))
    return cards


def free_mib() -> float:
    return float(_checked(cuda.cuMemGetInfo()) / 2**20)


class Buffers:
    """Memory by name, on the GPU or page-locked on the host. Each buffer is kept for as long as it is large enough."""

    def __init__(self) -> None:
        self._held: dict[tuple[Hashable, bool], tuple[int, int]] = {}

    def get(self, name: Hashable, size: int, on_host: bool = False) -> int:
        """Return the address of at least `size` bytes, and at least one: an empty tensor needs an address too."""
        key = name, on_host
        if self._held.get(key, (0, -1))[1] < size:
            self._free(key)
            allocate = cuda.cuMemAllocHost if on_host else cuda.cuMemAlloc
            self._held[key] = int(_checked(allocate(max(size, 1)))), size
        return self._held[key][0]

    def close(self) -> None:
        for key in list(self._held):
            self._free(key)

    def _free(self, key: tuple[Hashable, bool]) -> None:
        if key in self._held:
            (cuda.cuMemFreeHost if key[1] else cuda.cuMemFree)(self._held.pop(key)[0])


def upload(device: int, host: int, size: int, stream: int) -> None:
    if size:
        _checked(cuda.cuMemcpyHtoDAsync(device, host, size, stream))


def download(host: int, device: int, size: int, stream: int) -> None:
    if size:
        _checked(cuda.cuMemcpyDtoHAsync(host, device, size, stream))


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Copy from one place on the GPU to another."""
    if size:
        _checked(cuda.cuMemcpyDtoDAsync(target, source, size, stream))


class Card:
    """A card's primary context, which TensorRT, ONNX Runtime and PyTorch use as well."""

    def __init__(self, index: int = 0) -> None:
        _checked(cuda.cuInit(0))
        self.index, self._card = index, _checked(cuda.cuDeviceGet(index))
        self._context = _checked(cuda.cuDevicePrimaryCtxRetain(self._card))

    def use(self) -> None:
        """Make it this thread's card for good, as a child process may."""
        _checked(cuda.cuCtxSetCurrent(self._context))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make it this thread's card, and afterwards give the caller's back."""
        _checked(cuda.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            cuda.cuCtxPopCurrent()

    def close(self) -> None:
        cuda.cuDevicePrimaryCtxRelease(self._card)


class Stream:
    """A stream on the card that is in use."""

    def __init__(self) -> None:
        self._stream = _checked(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self.handle = int(self._stream)

    def new_event(self) -> Any:
        """An event that is waited for by spinning, which wakes sooner than sleeping."""
        return _checked(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DEFAULT.value))

    def record(self, event: Any) -> None:
        _checked(cuda.cuEventRecord(event, self._stream))

    def between(self, start: Any, end: Any) -> float:
        """Wait for `end`, and return the milliseconds since `start`."""
        _checked(cuda.cuEventSynchronize(end))
        return float(_checked(cuda.cuEventElapsedTime(start, end)))

    def wait(self) -> None:
        _checked(cuda.cuStreamSynchronize(self._stream))

    def close(self) -> None:
        cuda.cuStreamDestroy(self._stream)

    def capture(self, enqueue: Enqueue) -> Enqueue | None:
        """The same work as a CUDA graph, or None if it cannot be captured, as with sizes that depend on data."""
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _checked(cuda.cuStreamBeginCapture(self._stream, mode))
        try:
            enqueue(self.handle)
        except RuntimeError:
            cuda.cuStreamEndCapture(self._stream)
            return None
        try:
            runnable = _checked(cuda.cuGraphInstantiate(_checked(cuda.cuStreamEndCapture(self._stream)), 0))
        except CudaError:
            return None

        def launch(stream: int) -> None:
            _checked(cuda.cuGraphLaunch(runnable, stream))

        return launch
