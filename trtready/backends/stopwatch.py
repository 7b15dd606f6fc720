"""trtexec's way of timing, for anything that can be put on a CUDA stream."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol


class Timeline(Protocol):
    """A stream and its events: see `device.Stream`."""

    handle: int

    def new_event(self) -> Any: ...
    def record(self, event: Any) -> None: ...
    def between(self, start: Any, end: Any) -> float: ...


@dataclass(frozen=True)
class Method:
    """Warm up, then run until both `seconds` and `runs` are reached. The defaults are trtexec's."""

    warm_up: float = 0.2
    seconds: float = 3.0
    runs: int = 10

    def brief(self) -> "Method":
        return replace(self, warm_up=self.warm_up / 4, seconds=self.seconds / 4)


@dataclass
class Samples:
    """Milliseconds for each run, and the wall time of them all in seconds."""

    compute: list[float] = field(default_factory=list)
    enqueue: list[float] = field(default_factory=list)
    seconds: float = 0.0
    with_copies: list[float] = field(default_factory=list)
    memory_mib: float | None = None
    cuda_graph: bool = False


def measure(
    enqueue: Callable[[int], None], stream: Timeline, method: Method, now: Callable[[], float] = time.perf_counter
) -> Samples:
    _run(enqueue, stream, method.warm_up, 1, now)
    return _run(enqueue, stream, method.seconds, method.runs, now)


def _run(
    enqueue: Callable[[int], None], stream: Timeline, seconds: float, runs: int, now: Callable[[], float]
) -> Samples:
    """Each run is enqueued before the last one is waited for, so the GPU does not idle while Python works."""
    pairs = [(stream.new_event(), stream.new_event()) for _ in range(2)]
    samples, count, began = Samples(), 0, now()
    while count < runs or now() - began < seconds:
        start, end = pairs[count % 2]
        stream.record(start)
        before = now()
        enqueue(stream.handle)
        samples.enqueue.append((now() - before) * 1000)
        stream.record(end)
        if count:
            samples.compute.append(stream.between(*pairs[(count - 1) % 2]))
        count += 1
    samples.compute.append(stream.between(*pairs[(count - 1) % 2]))
    samples.seconds = now() - began
    return samples
