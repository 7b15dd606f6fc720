"""Arguments in, exit status out. Each command is a module with a `command`, and imports its work only to run."""

import gc
import importlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import click

from trtready.cli.trtexec import explain_flag, join_shape_lists
from trtready.errors import NO_ROOM, TrtreadyError, internal_fault
from trtready.render.text import plain
from trtready.version import __version__

COMMANDS = ("prepare", "check", "verify", "run", "bench", "build-all", "cache", "rules", "doctor")
_MODULES = {"run": "run_engine", "build-all": "build_all"}
_INTERRUPTED = 130
_ECHO_SECONDS = 0.5

_EXAMPLES = """\b
Examples:
  trtready prepare model.onnx
  trtready check model.onnx
  trtready verify model.trtready

\b
Shell completion (bash; zsh and fish likewise):
  eval "$(_TRTREADY_COMPLETE=bash_source trtready)"
"""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name.endswith(".onnx"):
            raise click.UsageError(f"name a command first, as in `trtready prepare {cmd_name}`")
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{_MODULES.get(cmd_name, cmd_name)}").command
        return command


@click.group(
    cls=_Commands, epilog=_EXAMPLES, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="trtready", message="%(prog)s %(version)s")
def cli() -> None:
    """From an ONNX file to a checked TensorRT engine, or a diagnosis of what is in the way."""


class _Interrupts:
    """The handler of SIGINT and SIGTERM. It remembers them, since a library may turn one into another exception."""

    last: float | None = None
    """When the last one came, by the monotonic clock."""

    @classmethod
    def handle(cls, *_: object) -> None:
        now = time.monotonic()
        # A signal to the whole group often comes twice, and the second must not cut the cleaning up short.
        if cls.last is None or now - cls.last > _ECHO_SECONDS:
            cls.last = now
            raise KeyboardInterrupt


def run(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status. Every failure ends in one line."""
    with _showing_tracebacks("-v" in arguments or "--verbose" in arguments):
        try:
            colour = False if os.environ.get("NO_COLOR") else None
            status = cli.main(join_shape_lists(arguments), "trtready", standalone_mode=False, color=colour)
        except click.exceptions.NoArgsIsHelpError as error:
            click.echo(error.format_message(), err=True)
            return 2
        except SystemExit as stop:
            return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        except (Exception, KeyboardInterrupt) as error:
            return _fail(*_explain(error))
    return status if isinstance(status, int) else 0


def main() -> NoReturn:
    """The program's entry point. It ends without taking a large graph apart, and so needs no cycle collector."""
    gc.disable()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, in every process that imports NumPy.
    try:
        _handle_interrupts(_Interrupts.handle)
        _prepare_streams()
        status = run(sys.argv[1:])
        _handle_interrupts(signal.SIG_IGN)
    except KeyboardInterrupt:
        status = _fail("interrupted", _INTERRUPTED)
    gc.freeze()
    sys.exit(status if _Interrupts.last is None else _INTERRUPTED)


def _handle_interrupts(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As for a job in the background of a script.
            signal.signal(number, handler)


def _prepare_streams() -> None:
    """Send a closed standard stream to the null device, and let any name be printed on an open one."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
        getattr(sys, name).reconfigure(errors="backslashreplace")


@contextmanager
def _showing_tracebacks(verbose: bool) -> Iterator[None]:
    """With -v, print what `internal_fault` logs."""
    if not verbose:
        yield
        return
    import logging

    logger, handler = logging.getLogger("trtready"), logging.StreamHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _explain(error: BaseException) -> tuple[str, int]:
    """The message and the exit status for an exception that ended a command."""
    if isinstance(error, click.Abort | KeyboardInterrupt) or _Interrupts.last is not None:
        return "interrupted", _INTERRUPTED
    if isinstance(error, click.NoSuchOption):
        return explain_flag(error.option_name) or error.format_message(), 2
    if isinstance(error, click.ClickException):
        return error.format_message(), 2
    if isinstance(error, MemoryError):
        return "this machine ran out of memory: narrow the profile, or use a larger machine", 3
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        return f"cannot write {error.filename or 'the output'} ({error.strerror}): free some space", 3
    if isinstance(error, RuntimeError):
        from trtready.backends.child_errors import machine_fault_in

        error = machine_fault_in(str(error)) or error
    failure = error if isinstance(error, TrtreadyError) else internal_fault("the command", error)
    return str(failure), failure.exit_status


def _fail(message: str, status: int) -> int:
    click.echo(f"trtready: {plain(message, 1000)}", err=True)
    return status
