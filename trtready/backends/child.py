"""Call functions in a child process, because native builders and runtimes crash and hang.

A function and its arguments travel by pickle, so the function must be defined at the top of a module.
That module imports its native library inside the function, which keeps the library out of the parent.
`child_errors` says what a call can raise.
"""

import contextlib
import ctypes
import functools
import importlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, ParamSpec, TypeVar, cast

from trtready.backends.child_errors import (
    EXIT_BUG,
    EXIT_NO_MEMORY,
    ChildCancelled,
    ChildDied,
    ChildError,
    ChildTimeout,
    Failure,
    LibraryError,
    cause_of_death,
    native_call,
)
from trtready.backends.closable import Closable
from trtready.errors import MachineError, internal_fault

__all__ = [
    "Child",
    "ChildCancelled",
    "ChildDied",
    "ChildError",
    "ChildTimeout",
    "LibraryError",
    "Service",
    "native_call",
    "tell",
]

P = ParamSpec("P")
T = TypeVar("T")

_START = "import sys; sys.path[:] = sys.argv[2:]; from trtready.backends.child import serve; serve()"
_GREETING = b"trtready's replies follow\n"
"""Separates the replies from whatever a site hook printed while Python started."""
_SECONDS_TO_EXIT = 30
_PR_SET_PDEATHSIG = 1
_PIPE_BYTES = 1 << 20
_replies: IO[bytes] | None = None
_replying = threading.Lock()


class _BrokenChannel(Exception):
    """A request could not be sent, or a reply could not be read."""


class Child(Closable):
    """A Python process that keeps its state between calls, and ends with the thread that made it."""

    def __init__(
        self,
        timeout: float | None = None,
        listener: Callable[[Any], None] | None = None,
        environment: Mapping[str, str] | None = None,
        preload: Sequence[str] = (),
    ) -> None:
        """`timeout` bounds each call. `listener` receives whatever the function passes to `tell`.

        The modules in `preload` are imported at once, while the parent does other work.
        """
        self.timeout = timeout
        self._listener = listener
        self._greeted = False
        self._stopped_for: Exception | None = None
        """Why we killed the process, if we did."""
        try:
            self._output = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, ",".join(preload), *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._output,
                env={**os.environ, **(environment or {}), "ORT_DISABLE_TELEMETRY": "1"},
            )
        except OSError as error:
            raise MachineError(f"cannot start a child process: {error.strerror}") from None
        _widen(self._process.stdin, self._process.stdout)

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Return the function's result in the child."""
        where = f"{function.__module__}.{function.__name__}"
        timer = threading.Timer(self.timeout or 0, self._expire)
        timer.daemon = True
        try:
            if self.timeout:
                timer.start()
            kind, content = self._exchange((function, args, kwargs))
        except _BrokenChannel as error:
            raise self._why_silent(where, error) from None
        except BaseException:
            self.kill()  # Its reply would be taken for that of the next call.
            raise
        finally:
            timer.cancel()
        if kind == "raised":
            raise cast(Failure, content).exception(where)
        return cast(T, content)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._stopped_for is None and self._process.poll() is None

    def output(self) -> str:
        """What the process has printed."""
        self._output.seek(0)
        return self._output.read().decode(errors="replace")

    def kill(self) -> None:
        """End the process. A call that another thread is waiting for raises `ChildCancelled`."""
        self._stop(ChildCancelled("cancelled"))

    def close(self) -> None:
        self.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._output):
            with contextlib.suppress(OSError):
                assert stream
                stream.close()

    def _exchange(self, request: object) -> tuple[str, Any]:
        """Send a request, pass progress to the listener, and return the final reply."""
        self._send(request)
        while True:
            kind, content = self._receive()
            if kind != "told":
                return kind, content
            if self._listener:
                self._listener(content)

    def _send(self, request: object) -> None:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        try:
            self._greeted = self._greeted or any(line.endswith(_GREETING) for line in replies)
            pickle.dump(request, requests, pickle.HIGHEST_PROTOCOL)
            requests.flush()
        except (OSError, ValueError) as error:
            raise _BrokenChannel(error) from error

    def _receive(self) -> tuple[str, Any]:
        assert self._process.stdout
        try:
            return cast(tuple[str, Any], pickle.load(self._process.stdout))
        except (EOFError, OSError, ValueError, pickle.UnpicklingError) as error:
            raise _BrokenChannel(error) from error

    def _expire(self) -> None:
        self._stop(ChildTimeout(f"no answer in {self.timeout:g} s"))

    def _stop(self, reason: Exception) -> None:
        self._stopped_for = self._stopped_for or reason
        self._process.kill()

    def _why_silent(self, where: str, error: _BrokenChannel) -> Exception:
        try:
            status = self._process.wait(_SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            self.kill()
            return internal_fault(where, error)
        return self._stopped_for or cause_of_death(status, self.output(), where)


def _widen(*pipes: IO[bytes] | None) -> None:
    """Let large tensors pass in few turns. A user who has used up the system's share keeps narrow pipes."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            for pipe in filter(None, pipes):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


class Service(Closable):
    """A child that is replaced when it has died. The first starts at once, so that its imports overlap other work."""

    def __init__(
        self,
        timeout: float | None = None,
        listener: Callable[[Any], None] | None = None,
        environment: Mapping[str, str] | None = None,
        preload: Sequence[str] = (),
        setup: Callable[[Child], None] = lambda _: None,
    ) -> None:
        """`setup` runs before the first call to each child, to give it the state that its predecessor had."""
        self._start = functools.partial(Child, timeout, listener, environment, preload)
        self._setup = setup
        self._set_up: Child | None = None
        self._closed = False
        self._replacing = threading.Lock()
        self.child = self._start()
        """The latest child, which may be dead."""

    def ready(self) -> Child:
        """Return a child that is alive and set up."""
        with self._replacing:
            if self._closed:
                raise ChildCancelled("closed")
            if not self.child.alive:
                self.child.close()
                self.child = self._start()
            child = self.child
        if self._set_up is not child:
            self._setup(child)
            self._set_up = child
        return child

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Return the function's result in the child. A call that ends the child is not repeated."""
        return self.ready().call(function, *args, **kwargs)

    def restart(self) -> None:
        """End the child, from any thread. A call in progress raises `ChildCancelled`; the next gets a new child."""
        self.child.kill()

    def close(self) -> None:
        """End the child for good, from any thread."""
        with self._replacing:
            self._closed = True
            self.child.close()


def tell(message: object) -> None:
    """In a child, pass a message to the parent's listener."""
    _reply("told", message)


def _reply(kind: str, content: object) -> None:
    if _replies is not None:
        with _replying:
            pickle.dump((kind, content), _replies, pickle.HIGHEST_PROTOCOL)
            _replies.flush()


def serve() -> None:
    """The child's main loop."""
    global _replies
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # Native code may hold the interpreter lock, and so keep `_listen` from running.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    _replies.write(_GREETING)
    _replies.flush()
    for module in filter(None, sys.argv[1].split(",")):
        with contextlib.suppress(Exception):  # The call that needs the module reports why it fails.
            importlib.import_module(module)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    while True:
        function, args, kwargs = requests.get()
        try:
            _reply("returned", function(*args, **kwargs))
        except Exception as error:
            _reply("raised", Failure.of(error))
        del function, args, kwargs


def _listen(requests: queue.SimpleQueue[Any]) -> None:
    """Read requests until the pipe closes, which it does however the parent ends. Then end the process."""
    status = 1
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    except EOFError:
        pass
    except MemoryError:
        status = EXIT_NO_MEMORY
    except Exception:
        status = EXIT_BUG
        traceback.print_exc()
    finally:
        os._exit(status)
