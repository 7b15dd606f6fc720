"""Call functions in a child process, because native builders and runtimes crash and hang.

A function and its arguments travel by pickle, so the function must be defined at the top of a module.
That module imports its native library inside the function, which keeps the library out of the parent.
"""

import contextlib
import ctypes
import importlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, ParamSpec, Self, TypeVar, cast

from trtready.errors import TrtreadyError

P = ParamSpec("P")
T = TypeVar("T")

_START = "import sys; sys.path[:] = sys.argv[2:]; from trtready.backends.child import serve; serve()"
_PR_SET_PDEATHSIG = 1
_replies: IO[bytes] | None = None
_replying = threading.Lock()


class ChildError(Exception):
    """The function raised. The message is that of its exception."""


class ChildDied(ChildError):
    """The process crashed, or was stopped for taking too long."""


class Child:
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
        self._timeout = timeout
        self._listener = listener
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, ",".join(preload), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env={**os.environ, **(environment or {})},
        )

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        late = threading.Event()

        def expire() -> None:
            late.set()
            self._process.kill()

        timer = threading.Timer(self._timeout or 0, expire)
        timer.daemon = True
        if self._timeout:
            timer.start()
        try:
            pickle.dump((function, args, kwargs), requests, pickle.HIGHEST_PROTOCOL)
            requests.flush()
            while (reply := pickle.load(replies))[0] == "told":
                if self._listener:
                    self._listener(reply[1])
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self._process.kill()
            status = self._process.wait()
            if late.is_set():
                raise ChildDied(f"no answer in {self._timeout:g} s") from None
            raise ChildDied(f"crashed ({signal.strsignal(-status) if status < 0 else f'exit {status}'})") from None
        finally:
            timer.cancel()
        if reply[0] == "raised":
            raise reply[1]
        return cast(T, reply[1])

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def output(self) -> str:
        """What the process has printed."""
        self._output.seek(0)
        return self._output.read().decode(errors="replace")

    def kill(self) -> None:
        """Stop a call that another thread is waiting for."""
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._output):
            with contextlib.suppress(OSError):
                assert stream
                stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def tell(message: object) -> None:
    """In a child, pass a message to the parent's listener."""
    _reply("told", message)


def _reply(kind: str, content: object) -> None:
    if _replies is not None:
        with _replying:
            pickle.dump((kind, content), _replies, pickle.HIGHEST_PROTOCOL)
            _replies.flush()


def serve() -> None:
    global _replies
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # Native code may hold the interpreter lock, and so keep `listen` from running.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        """The pipe closes when the parent ends, however it ends."""
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(1)

    for module in filter(None, sys.argv[1].split(",")):
        with contextlib.suppress(Exception):  # The call that needs the module reports why it fails.
            importlib.import_module(module)
    threading.Thread(target=listen, daemon=True).start()
    while True:
        function, args, kwargs = requests.get()
        try:
            _reply("returned", function(*args, **kwargs))
        except TrtreadyError as error:
            _reply("raised", error)
        except Exception as error:
            _reply("raised", ChildError(str(error) or type(error).__name__))
        del function, args, kwargs
