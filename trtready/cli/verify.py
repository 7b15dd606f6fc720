"""`trtready verify`."""

from typing import Any

import click

from trtready.cli.common import option_flags, options_of, output_flags, show
from trtready.render.progress import ProgressDisplay

_OPTIONS = (
    *("inputs", "image_norm", "data_loader_script", "data_loader_func_name"),
    *("rtol", "atol", "plugin", "version_compatible", "device", "timeout"),
)
_EXAMPLES = """\b
Examples:
  trtready verify model.trtready
  trtready verify model.trtready --inputs real.npz --json
"""


@click.command(
    "verify",
    params=[click.Argument(["folder"], type=click.Path()), *option_flags(_OPTIONS), *output_flags()],
    epilog=_EXAMPLES,
)
def command(folder: str, **values: Any) -> int:
    """Run a prepared folder's engine against its model, on this GPU."""
    options = options_of(values)
    with ProgressDisplay(not values["quiet"]) as progress:
        from trtready.api.verify import run_verify

        report = run_verify(folder, options, progress)
    return show(report, values)
