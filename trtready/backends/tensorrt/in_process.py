"""An engine in the caller's own process, which shares the GPU and TensorRT with whatever else runs there."""

import functools
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtready.backends import cuda
from trtready.backends.child_errors import LibraryError
from trtready.backends.machine import Product
from trtready.backends.placed import Placed, borrowed, is_on_gpu
from trtready.backends.tensorrt.compat import Library
from trtready.backends.tensorrt.execution import Execution
from trtready.backends.tensorrt.loaded import Feed, LoadedEngine
from trtready.errors import InputError, MachineError


@functools.cache
def _library(target: Product) -> Library:
    """TensorRT keeps the first logger that it is given, so that one must serve every engine and never be freed."""
    return Library(target, ())


class OpenEngine:
    """A loaded engine with one context. Runs from several threads take turns."""

    def __init__(self, target: Product, path: Path, device: int, plugins: Sequence[Path], trusted: bool) -> None:
        self._lock, self._card = threading.Lock(), _card(device)
        self._held = ExitStack()
        self._is_open = True
        try:
            self._library = _library(target)
            with self._turn():
                for plugin in plugins:
                    self._library.load_plugin(plugin)
                self.loaded = LoadedEngine(self._library, path, trusted)
                self._held.callback(self.loaded.close)
                self._stream = cuda.Stream()
                self._held.callback(self._stream.close)
                self._execution = Execution(self.loaded, self._stream, waits_for_kernels=False)
                self._held.callback(self._execution.close)
        except BaseException:
            self.close()
            raise

    def run(self, feed: Mapping[str, Any], wanted: Collection[str]) -> Feed:
        """Raises LibraryError if the run fails."""
        with self._turn():
            return self._execution.run({name: self._typed(name, value) for name, value in feed.items()}, wanted)

    def close(self) -> None:
        with self._lock:
            if self._is_open:
                self._is_open = False
                # After a kernel's fault CUDA refuses every call, which must not hide the error of that run.
                with self._held, suppress(LibraryError), self._card.in_use():
                    self._held.close()
                self._card.close()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            if not self._is_open:
                raise InputError("the engine is closed")
            self._library.forget_log()
            with self._card.in_use():
                yield

    def _typed(self, name: str, value: Any) -> NDArray[Any] | Placed:
        """Rounding to a narrower float is what people mean. Any other loss is refused."""
        dtype = np.dtype(self.loaded.interface.types[name])
        if is_on_gpu(value):
            tensor = borrowed(name, value, self._card.index, self._stream.handle)
            if tensor.dtype != dtype:
                raise InputError(f"{name!r} is {tensor.dtype} on the GPU, and the engine takes {dtype}: convert it")
            return tensor
        array = np.asarray(value)
        if array.dtype == dtype:
            return array
        if array.dtype.kind not in "biuf" and "float" not in array.dtype.name:
            raise InputError(f"{name!r} holds {array.dtype} values, and the engine takes {dtype}")
        with np.errstate(all="ignore"):
            result = array.astype(dtype)
            lost = np.isfinite(array) & ~np.isfinite(result) if "float" in dtype.name else result != array
        if lost.any():
            raise InputError(f"{name!r} holds {array[lost].flat[0]}, which the engine's {dtype} cannot hold")
        return result


def _card(device: int) -> cuda.Card:
    try:
        return cuda.Card(device)
    except (LibraryError, RuntimeError, OSError) as error:  # Without a driver, its library does not load.
        reason = " ".join(str(error).split())[:200]
        raise MachineError(
            f"an engine needs an NVIDIA GPU, and GPU {device} does not answer ({reason})", "run `trtready doctor`"
        ) from None
