"""The one child process in which engines and the CUDA provider run, so that only one process holds the card."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from trtready.backends.child import Child, ChildError
from trtready.backends.closable import Closable
from trtready.backends.machine import Product, on_device
from trtready.errors import OutOfMemory


class Guest(Hashable, Protocol):
    """An engine or a session."""

    def load_into(self, child: Child) -> None: ...


class CardHost(Closable):
    """It starts when it is first needed, and loads each guest again after it has been ended."""

    def __init__(self, target: Product, device: int, make_room: Callable[[], None] = lambda: None) -> None:
        """`make_room` ends whichever other process of ours holds the card."""
        self._environment = on_device(device) | {"POLYGRAPHY_USE_TENSORRT_RTX": str(int(target == "rtx"))}
        self._make_room = make_room
        self._child: Child | None = None
        self._guests: set[Guest] = set()
        self._loads = 0
        """How many guests this process has had. A library may keep memory for one that has gone."""

    def call(self, guest: Guest, timeout: float | None, function: Callable[..., Any] | None = None, *given: Any) -> Any:
        """Load the guest, and call the function if there is one. A guest that finds no room gets the whole card."""
        while True:
            try:
                return self._call(guest, timeout, function, given)
            except OutOfMemory:
                was_alone = self._loads <= 1
                self.close()
                if was_alone:
                    raise

    def unload(self, guest: Guest, function: Callable[..., None], *given: object) -> None:
        """Free a guest's memory with this function, if it is loaded."""
        if guest in self._guests and self._child and self._child.alive:
            self._guests.remove(guest)
            try:
                self._child.call(function, *given)
            except ChildError:
                self.close()

    def close(self) -> None:
        """End the process, which frees the card. A later call starts another."""
        child, self._child, self._loads = self._child, None, 0
        self._guests.clear()
        if child:
            child.close()

    def _call(
        self, guest: Guest, timeout: float | None, function: Callable[..., Any] | None, given: tuple[Any, ...]
    ) -> Any:
        if self._child is None or not self._child.alive:
            self.close()
            self._make_room()
            self._child = Child(environment=self._environment)
        self._child.timeout = timeout
        if guest not in self._guests:
            self._loads += 1
            guest.load_into(self._child)
            self._guests.add(guest)
        try:
            return self._child.call(function, *given) if function else None
        except ChildError:
            self.close()  # After some errors, CUDA fails every later call in that process.
            raise
