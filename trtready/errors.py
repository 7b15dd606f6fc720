"""Failures that end a command with one line and no report."""

import errno
from collections.abc import Iterable

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""The errors of a full disk, a quota and a limit on file size, which are the machine's fault."""


class TrtreadyError(Exception):
    """The message is one line: the cause, then the way out."""

    exit_status = 3

    def __init__(self, cause: str, way_out: str = "") -> None:
        """Give `way_out` apart where a caller shows the two in different places."""
        super().__init__(f"{cause}: {way_out}" if way_out else cause)
        self.cause, self.way_out = cause, way_out


class InputError(TrtreadyError):
    """A bad option, or a file that cannot be read."""

    exit_status = 2


class MachineError(TrtreadyError):
    """This machine cannot do what was asked."""


class OutOfMemory(MachineError):
    """A library could not get the memory that it asked for, on the host or on the GPU."""


class OutOfGpuMemory(OutOfMemory):
    """The memory that ran out is known to be the GPU's."""


class InternalError(TrtreadyError):
    """A bug in trtready itself. `internal_fault` makes one."""


BUGS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    NameError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
)
"""The built-in exceptions that mean a bug, once the input has been checked. No memory and a failing disk are none."""


def internal_fault(where: str, error: BaseException) -> InternalError:
    """Log a bug of our own with its traceback, on the logger "trtready", and return it as one line.

    Raise the result where going on could give a wrong verdict. Where the work is only left undone, and the checks
    still judge the outcome, put its text into the notes.
    """
    import logging

    logger = logging.getLogger("trtready")
    if not logger.handlers:
        logger.addHandler(logging.NullHandler())
    logger.error("internal fault in %s", where, exc_info=error)
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    return InternalError(f"internal fault in {where} ({cause}): please report it, with the output of -v")


def choices(wrong: str, right: Iterable[str], most: int = 12) -> str:
    """Finish a message about a wrong name with the nearest right one and the others."""
    import difflib

    names = list(right)
    if not names:
        return "there are none"
    listed = ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")
    nearest = difflib.get_close_matches(wrong, names, n=1)
    return f"did you mean {nearest[0]!r}? The choices are {listed}" if nearest else f"the choices are {listed}"
