"""Show what is being done once it has taken a second: a bar on a terminal, and plain lines elsewhere."""

import sys
import threading
import time
from typing import TYPE_CHECKING, Self

from trtready.render.text import plain

if TYPE_CHECKING:
    from rich.progress import Progress

_PATIENCE = 1.0
_LINE_EVERY = 30.0


class ProgressDisplay:
    """Call it with the activity, and how far that is from 0 to 1 where known. A thread does the drawing."""

    def __init__(self, enabled: bool = True) -> None:
        self._state: tuple[str, float | None, float] = ("", None, time.monotonic())
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._bar if sys.stderr.isatty() else self._lines, daemon=True)
        self._enabled = enabled

    def __call__(self, activity: str, done: float | None) -> None:
        earlier, _, since = self._state
        self._state = activity, done, since if activity == earlier else time.monotonic()

    def __enter__(self) -> Self:
        if self._enabled:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        if self._enabled:
            self._thread.join()

    def _lines(self) -> None:
        said, when = "", 0.0
        while not self._over.wait(0.2):
            activity, done, since = self._state
            now = time.monotonic()
            if activity and now - since >= _PATIENCE and (activity != said or now - when >= _LINE_EVERY):
                detail = "" if activity != said else f" {now - since:.0f} s" + (f", {done:.0%}" if done else "")
                print(f"{plain(activity)}...{detail}", file=sys.stderr, flush=True)
                said, when = activity, now

    def _bar(self) -> None:
        if self._over.wait(_PATIENCE):
            return
        with _new_bar() as bar:
            shown, task = None, bar.add_task("", total=None)
            while not self._over.is_set():
                activity, done, _ = self._state
                if shown != (activity, done is None):
                    bar.remove_task(task)
                    shown, task = (
                        (activity, done is None),
                        bar.add_task(plain(activity), total=None if done is None else 1),
                    )
                bar.update(task, completed=min(done or 0, 0.99), refresh=True)
                self._over.wait(0.1)


def _new_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    return Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
