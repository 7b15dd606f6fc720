"""Keep Python's cycle collector away from a large graph."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A graph is many small objects and no garbage, which the cycle collector would scan again and again."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


def free_recent_copies() -> None:
    """A graph is all cycles, and the command line runs without the collector. A search calls this between trials."""
    gc.collect(0)
