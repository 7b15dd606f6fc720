"""The memory of the models that one child runs on the CPU. Fresh pages can cost more than the arithmetic on them."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtready.backends.child_errors import machine_fault_in
from trtready.backends.smoke import RELU
from trtready.errors import OutOfMemory

Arrays = dict[str, NDArray[Any]]

_AS_REQUESTED = 1
"""The arena grows by what is asked for, and not by doubling."""
_MOST_SHAPES = 4
"""Each new set of sizes may add blocks that fit no other, so the arena is emptied after this many."""


class Arena:
    """ONNX Runtime's arena, shared by the sessions that `join` it."""

    def __init__(self) -> None:
        import onnxruntime

        kind, place = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
        settings = onnxruntime.OrtArenaCfg({"arena_extend_strategy": _AS_REQUESTED})
        onnxruntime.create_and_register_allocator(onnxruntime.OrtMemoryInfo("Cpu", kind, 0, place), settings)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.join(options)
        # Only the end of a run can empty an arena, so a model of one node is kept for that.
        self._session = onnxruntime.InferenceSession(RELU, options, ["CPUExecutionProvider"])
        self._emptying = onnxruntime.RunOptions()
        self._emptying.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        self._sizes: dict[Hashable, int] = {}

    def join(self, session_options: Any) -> None:
        session_options.add_session_config_entry("session.use_env_allocators", "1")

    def run(self, model: Callable[[Arrays], Arrays], feed: Arrays) -> Arrays:
        """Run a model. Blocks that earlier runs left may be too small for it, and must not take the memory it needs."""
        shapes, size = frozenset(array.shape for array in feed.values()), sum(array.size for array in feed.values())
        is_full = shapes not in self._sizes and len(self._sizes) == _MOST_SHAPES
        if is_full or size > max(self._sizes.values(), default=size):
            self.empty()
        was_empty = not self._sizes
        self._sizes[shapes] = size
        try:
            return model(feed)
        except Exception as error:
            if was_empty or not isinstance(machine_fault_in(str(error)), OutOfMemory):
                raise
        self.empty()
        return self.run(model, feed)

    def empty(self) -> None:
        """Give the system back all that is not in use."""
        self._sizes.clear()
        self._session.run(None, {"x": np.zeros(1, np.float32)}, self._emptying)
