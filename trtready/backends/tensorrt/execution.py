"""Run a loaded engine on buffers that last from one run to the next. `trtready.Engine` and `bench` both use this."""

import ctypes
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtready.backends import cuda
from trtready.backends.child_errors import LibraryError
from trtready.backends.placed import Placed
from trtready.backends.tensorrt.loaded import Feed, LoadedEngine
from trtready.errors import InputError, OutOfMemory

_ALIGNMENT = 256
"""TensorRT asks for addresses that are multiples of this."""


class Execution:
    """An execution context with its buffers. Its card must be in use during every call."""

    def __init__(self, loaded: LoadedEngine, stream: cuda.Stream, waits_for_kernels: bool) -> None:
        self.loaded, self._stream, self._buffers = loaded, stream, cuda.Buffers()
        library, engine = loaded.library, loaded.engine
        self.shape_inputs = {name for name, own in loaded.inputs.items() if engine.is_shape_inference_io(own)}
        """The inputs whose values decide shapes. TensorRT reads them on the host."""
        self._on_host = {
            name for name in loaded.outputs if engine.get_tensor_location(name) == library.trt.TensorLocation.HOST
        }
        self._aliased = {name: library.aliased_input(engine, name) for name in loaded.outputs}
        self._allocator = _allocator(library.trt, self._buffers)
        self._outputs: dict[str, Placed | None] = {}
        self._allocated_by_callback: set[str] = set()
        """TensorRT keeps an output's allocator, and asks it in every later run, whatever the profile."""
        self._profile: int | None = None
        self.context = loaded.new_context(waits_for_kernels)

    @property
    def sized_by_data(self) -> list[str]:
        """The outputs whose size is known only after the run."""
        return [name for name, output in self._outputs.items() if output is None]

    def bind(self, feed: Mapping[str, NDArray[Any] | Placed]) -> None:
        """Choose the profile, and give each tensor its place. The inputs have the engine's own types."""
        given = {name: self._readable(name, value) for name, value in feed.items()}
        profile = self.loaded.interface.profile_for(given)
        if profile != self._profile:
            self._require(self.context.set_optimization_profile_async(profile, self._stream.handle))
            self._profile = profile
        addresses = {own: self._place(name, given[name]) for name, own in self.loaded.inputs.items()}
        for name, own in self.loaded.inputs.items():
            self._require(self.context.set_input_shape(own, given[name].shape))
            self._require(self.context.set_tensor_address(own, addresses[own]))
        self._allocator.shapes.clear()
        self._outputs = {name: self._bind_output(name, addresses) for name in self.loaded.outputs}

    def enqueue(self, stream: int) -> None:
        self._require(self.context.execute_async_v3(stream))

    def outputs(self) -> dict[str, Placed]:
        """Return where the last run's outputs lie. The next run overwrites them."""
        return {name: output or self._allocated(name) for name, output in self._outputs.items()}

    def run(self, feed: Mapping[str, NDArray[Any] | Placed], wanted: Collection[str]) -> Feed:
        """Run once, and return these outputs as new arrays."""
        try:
            self.bind(feed)
            self.enqueue(self._stream.handle)
        except BaseException:
            with suppress(LibraryError):  # What was enqueued still reads the caller's tensors, and our buffers.
                self._stream.wait()
            raise
        self._stream.wait()
        outputs = self.outputs()
        return {name: self._fetched(outputs[name]) for name in wanted}

    def close(self) -> None:
        self.context = None
        self._buffers.close()

    def _allocated(self, name: str) -> Placed:
        address = self._buffers.get(("output", name), 0)
        return Placed(address, self._allocator.shapes[name], np.dtype(self.loaded.outputs[name]))

    def _readable(self, name: str, value: NDArray[Any] | Placed) -> NDArray[Any] | Placed:
        return self._fetched(value) if isinstance(value, Placed) and name in self.shape_inputs else value

    def _place(self, name: str, value: NDArray[Any] | Placed) -> int:
        """Return the address at which TensorRT is to read an input."""
        if isinstance(value, Placed) and value.address and not value.address % _ALIGNMENT:
            return value.address
        address = self._buffers.get(("input", name), value.nbytes, on_host=name in self.shape_inputs)
        if isinstance(value, Placed):
            if value.nbytes and self.loaded.inputs[name] in self._aliased.values():
                raise InputError(f"{name!r} is updated in place, so its address must be a multiple of {_ALIGNMENT}")
            cuda.copy(address, value.address, value.nbytes, self._stream.handle)
        elif name in self.shape_inputs:
            ctypes.memmove(address, value.tobytes(), value.nbytes)
        else:  # A copy from pageable memory has read its source when it returns.
            dense = np.ascontiguousarray(value)
            cuda.upload(address, dense.ctypes.data, dense.nbytes, self._stream.handle)
        return address

    def _bind_output(self, name: str, inputs: Mapping[str, int]) -> Placed | None:
        shape = self._shape_of(name)
        if -1 in shape or name in self._allocated_by_callback:
            self._allocated_by_callback.add(name)
            # An address that is left from another run may have been freed.
            self._require(self.context.set_tensor_address(name, 0))
            self._require(self.context.set_output_allocator(name, self._allocator))
            return None
        output = Placed(0, shape, np.dtype(self.loaded.outputs[name]), name in self._on_host)
        aliased = self._aliased[name]
        address = inputs[aliased] if aliased else self._buffers.get(("output", name), output.nbytes, output.on_host)
        self._require(self.context.set_tensor_address(name, address))
        return replace(output, address=address)

    def _shape_of(self, output: str) -> tuple[int, ...]:
        """Sizes that contradict each other give a shape whose length is negative."""
        try:
            return tuple(self.context.get_tensor_shape(output))
        except ValueError:
            raise InputError(f"the inputs' shapes do not go together: {self.loaded.why_it_failed()}") from None

    def _fetched(self, placed: Placed) -> NDArray[Any]:
        array = np.empty(placed.shape, placed.dtype)
        if placed.on_host:
            ctypes.memmove(array.ctypes.data, placed.address, array.nbytes)
        else:
            cuda.download(array.ctypes.data, placed.address, array.nbytes, self._stream.handle)
            self._stream.wait()
        return array

    def _require(self, succeeded: bool) -> None:
        failure, self._allocator.failure = self._allocator.failure, None
        if not succeeded:
            raise failure or LibraryError(self.loaded.why_it_failed())


def _allocator(trt: Any, buffers: cuda.Buffers) -> Any:
    """Return the allocator for outputs whose size depends on the data."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.shapes: dict[str, tuple[int, ...]] = {}
            self.failure: OutOfMemory | None = None  # TensorRT swallows what a callback raises.

        def reallocate_output_async(self, name: str, memory: Any, size: int, alignment: int, stream: Any) -> int:
            try:
                return buffers.get(("output", name), size)
            except OutOfMemory as error:
                self.failure = error
                return 0

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()
