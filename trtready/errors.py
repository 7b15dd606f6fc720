"""Failures that end a command with one line and no report."""

from collections.abc import Iterable


class TrtreadyError(Exception):
    """The message is one line: the cause, then the way out."""

    exit_status = 3


class InputError(TrtreadyError):
    """A bad option, or a file that cannot be read."""

    exit_status = 2


class MachineError(TrtreadyError):
    """This machine cannot do what was asked."""


def choices(wrong: str, right: Iterable[str], most: int = 12) -> str:
    """Finish a message about a wrong name with the nearest right one and the others."""
    import difflib

    names = list(right)
    if not names:
        return "there are none"
    listed = ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")
    nearest = difflib.get_close_matches(wrong, names, n=1)
    return f"did you mean {nearest[0]!r}? The choices are {listed}" if nearest else f"the choices are {listed}"
