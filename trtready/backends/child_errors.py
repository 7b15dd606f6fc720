"""How a call in a child process fails, and whose fault each failure is.

A library's refusal, crash or time-out is a `ChildError`: evidence about the model. Nothing else is. A bug of ours is
an `InternalError`, and no memory, a full disk or a signal from outside is a `MachineError`.
"""

import contextlib
import errno
import re
import signal
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

from trtready.errors import NO_ROOM, MachineError, OutOfMemory, TrtreadyError, internal_fault

EXIT_BUG = 70
"""A child's exit status when it could not unpickle a request."""
EXIT_NO_MEMORY = 71
"""A child's exit status when a request did not fit in its memory."""

_LIBRARIES = re.compile(r"(onnxruntime|onnx|tensorrt\w*|polygraphy|cuda|pynvml|importlib)\b")
_NO_MEMORY = re.compile(
    r"bad_alloc|bad allocation|out[ _]?of[ _]?memory|failed to allocate memory|cannot allocate memory|_ALLOC_FAILED"
    r"|failed to map (file to memory|segment)",
    re.IGNORECASE,
)
_NO_THREADS = re.compile(r"Resource temporarily unavailable|can't start new thread")
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGTRAP")


class LibraryError(RuntimeError):
    """Raised on purpose in a child, to report that a library refused. The parent gets a `ChildError`."""


class ChildError(Exception):
    """A library refused the work. The message is the library's own."""


class ChildDied(ChildError):
    """The process crashed in native code, or was stopped for taking too long."""


class ChildTimeout(ChildDied):
    """The process was stopped for taking too long."""


class ChildCancelled(Exception):
    """We stopped the call ourselves, so it shows nothing about the model or the machine."""


@contextlib.contextmanager
def native_call() -> Iterator[None]:
    """Mark a direct call into C++, whose exceptions have no frame of the library's to be known by."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError, OverflowError) as error:  # pybind11's translations.
        raise LibraryError(str(error)) from error


def raise_if_machine_fault(message: str) -> None:
    """Raise if a library's message says that memory, threads or disk space ran out."""
    if fault := machine_fault_in(message):
        raise fault


def machine_fault_in(message: str) -> MachineError | None:
    """The error for a message from a library or from Python that says that the machine ran short, if it does."""
    if found := _NO_MEMORY.search(message):
        return _out_of_memory(found[0])
    if found := _NO_THREADS.search(message):
        return MachineError(f"this machine allows no more threads ({found[0]}): raise its limit on memory or processes")
    if "No space left on device" in message:
        return MachineError("the disk is full: free some space, also in the temporary folder")
    return None


def _out_of_memory(cause: str) -> OutOfMemory:
    return OutOfMemory(f"this machine ran out of memory ({cause}): narrow the profile, or use a larger machine")


@dataclass
class Failure:
    """An exception on its way from the child to the parent."""

    kind: str
    """The name of its class."""
    message: str
    trace: str
    """The formatted traceback."""
    error: Exception | None
    """What the parent raises. It is None for a bug of ours."""

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        trace = "".join(traceback.format_exception(error))
        return cls(type(error).__name__, str(error), trace, _classify(error))

    def exception(self, where: str) -> Exception:
        """In the parent, the exception to raise. A bug of ours is logged on the way."""
        error = self.error or type(self.kind, (Exception,), {})(self.message)
        error.add_note(f"In the child process:\n{self.trace}")
        return error if self.error else internal_fault(where, error)


def _classify(error: Exception) -> Exception | None:
    if isinstance(error, TrtreadyError):
        return error
    if isinstance(error, MemoryError):
        return _out_of_memory(str(error)[:200] or "MemoryError")
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return _out_of_memory(str(error.strerror))
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        return MachineError(f"cannot write {error.filename or 'a file'} ({error.strerror}): free some space")
    if _from_library(error):
        return machine_fault_in(str(error)) or ChildError(str(error) or type(error).__name__)
    return machine_fault_in(str(error)) if isinstance(error, RuntimeError) else None


def _from_library(error: Exception) -> bool:
    """Whether a library raised it: it has a library's type, or left our code through a library's frame."""
    if isinstance(error, LibraryError) or _LIBRARIES.match(type(error).__module__):
        return True
    if isinstance(error, ImportError):
        return not (error.name or "").startswith("trtready")
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("trtready."):
            return False
        if _LIBRARIES.match(module):
            return True
    return False


def cause_of_death(status: int, output: str, where: str) -> Exception:
    """The exception for a child that ended by itself or by another's signal. `output` is what it printed."""
    last_words = "\n".join(output.splitlines()[-3:])
    if status == EXIT_BUG:
        return Failure("ChildProcessError", last_words, output, None).exception(where)
    if status == EXIT_NO_MEMORY:
        return _out_of_memory("MemoryError")
    if status >= 0:
        return machine_fault_in(last_words) or ChildDied(f"crashed (exit {status})")
    title = signal.strsignal(-status)
    if -status in (getattr(signal, name, None) for name in _CRASHES):
        return machine_fault_in(last_words) or ChildDied(f"crashed ({title})")
    hint = "if memory ran out, narrow the profile or use a larger machine"
    return MachineError(f"a child process was stopped from outside ({title}): {hint}")
