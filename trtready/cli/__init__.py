"""Arguments in, exit status out. Each command is a module with a `command`, and imports its work only to run."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from trtready.cli.trtexec import explain_flag, join_shape_lists
from trtready.errors import TrtreadyError
from trtready.render.text import plain
from trtready.version import __version__

COMMANDS = ("prepare", "check", "verify", "bench", "build-all", "cache", "rules", "doctor")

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
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name.replace('-', '_')}").command
        return command


@click.group(
    cls=_Commands, epilog=_EXAMPLES, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="trtready", message="%(prog)s %(version)s")
def cli() -> None:
    """From an ONNX file to a checked TensorRT engine, or a diagnosis of what is in the way."""


def run(arguments: Sequence[str]) -> int:
    """Every failure ends in one line."""
    try:
        colour = False if os.environ.get("NO_COLOR") else None
        status = cli.main(join_shape_lists(arguments), "trtready", standalone_mode=False, color=colour)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        return 2
    except click.NoSuchOption as error:
        return _fail(explain_flag(error.option_name) or error.format_message(), 2)
    except click.ClickException as error:
        return _fail(error.format_message(), 2)
    except TrtreadyError as error:
        return _fail(str(error), error.exit_status)
    except (click.Abort, KeyboardInterrupt):
        return _fail("interrupted", 130)
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except MemoryError:
        return _fail("this machine ran out of memory: narrow the profile, or use a larger machine", 3)
    except Exception as error:
        if "-v" in arguments or "--verbose" in arguments:
            sys.excepthook(type(error), error, error.__traceback__)
        return _fail(f"internal fault ({type(error).__name__}: {error}): please report it, with the output of -v", 3)
    return status if isinstance(status, int) else 0


def main() -> NoReturn:
    """The process ends without taking a large graph apart, and so needs no cycle collector either."""
    gc.disable()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)


def _fail(message: str, status: int) -> int:
    click.echo(f"trtready: {plain(message, 1000)}", err=True)
    return status
