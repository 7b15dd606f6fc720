"""The little of CUDA's driver API that timing needs. Runs in a child process, which frees everything as it ends."""

import ctypes
from collections.abc import Callable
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


def on_device(size: int) -> int:
    """The address of new GPU memory. It has at least one byte, since an empty tensor needs an address too."""
    return int(_checked(cuda.cuMemAlloc(max(size, 1))))


def pinned(size: int, content: bytes = b"") -> int:
    """The address of new page-locked host memory, which starts with `content`."""
    address = int(_checked(cuda.cuMemAllocHost(max(size, 1))))
    ctypes.memmove(address, content, len(content))
    return address


def upload(device: int, host: int, size: int, stream: int) -> None:
    if size:
        _checked(cuda.cuMemcpyHtoDAsync(device, host, size, stream))


def download(host: int, device: int, size: int, stream: int) -> None:
    if size:
        _checked(cuda.cuMemcpyDtoHAsync(host, device, size, stream))


class Stream:
    """A stream in the first visible card's primary context, which TensorRT and ONNX Runtime use as well."""

    def __init__(self) -> None:
        _checked(cuda.cuInit(0))
        card = _checked(cuda.cuDeviceGet(0))
        _checked(cuda.cuCtxSetCurrent(_checked(cuda.cuDevicePrimaryCtxRetain(card))))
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
