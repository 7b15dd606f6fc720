"""`trtready run`."""

from typing import Any

import click

from trtready.cli.common import option_flags, options_of
from trtready.render.text import plain

_OPTIONS = (
    *("inputs", "image_norm", "data_loader_script", "data_loader_func_name"),
    *("target", "device", "plugin", "version_compatible"),
)
_EXAMPLES = """\b
Examples:
  trtready run model.trtready --inputs x.npz -o y.npz
  trtready run model.trtready --inputs photos/ --image-norm imagenet -o scores.npz

Exit status: 0; 2 bad input; 3 no GPU.
"""


@click.command("run", params=option_flags(_OPTIONS), epilog=_EXAMPLES)
@click.argument("path", type=click.Path(), metavar="DIR|ENGINE")
@click.option("-o", "--output", type=click.Path(), metavar="FILE", help="The .npz to write. Several are numbered.")
def command(path: str, **values: Any) -> int:
    """Run an engine on your inputs, and save its outputs."""
    options = options_of(values)
    from trtready.api.run import run_engine

    run_engine(path, options, lambda line: click.echo(plain(line, 1000)))
    return 0
