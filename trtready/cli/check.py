"""`trtready check`."""

from typing import Any

import click

from trtready.cli.common import option_flags, options_of, output_flags, show
from trtready.options import SPECS
from trtready.render.progress import ProgressDisplay

_OF_PRECISION = ("precision", "io_precision", "keep_fp32", "calibration", "max_error")
_OPTIONS = [name for name, spec in SPECS.items() if spec.affects == "graph" and name not in _OF_PRECISION]
_EXAMPLES = """\b
Examples:
  trtready check model.onnx
  trtready check model.onnx --target tensorrt --json
"""


@click.command(
    "check",
    params=[click.Argument(["model"], type=click.Path()), *option_flags(_OPTIONS), *output_flags()],
    epilog=_EXAMPLES,
)
def command(model: str, **values: Any) -> int:
    """Say what would be repaired and what blocks. Writes nothing."""
    options = options_of(values)
    with ProgressDisplay(not values["quiet"]) as progress:
        from trtready.api.prepare import run_check

        report = run_check(model, options, progress)
    return show(report, values)
