"""How a long stage tells the caller what it is doing."""

from collections.abc import Callable

Listener = Callable[[str, float | None], None]
"""Hears what is being done, and how far it is from 0 to 1 where that is known."""


def silent(activity: str, done: float | None) -> None:
    """The listener of a run that nobody watches."""
