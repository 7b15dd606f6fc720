"""`trtready prepare`."""

from typing import Any

import click

from trtready.cli.common import option_flags, options_of, output_flags, show
from trtready.options import SPECS
from trtready.render.progress import ProgressDisplay

_EXAMPLES = """\b
Examples:
  trtready prepare model.onnx
  trtready prepare model.onnx --dim batch=1:8:32 --fp16 --inputs real.npz
  trtready prepare model.onnx --shapes images:1x3x640x640 -o out
  trtready prepare model.onnx --target tensorrt --no-build

\b
Exit status: 0 ready (or prepared, with --no-build); 1 blocked or mismatch;
2 bad input; 3 this machine cannot do it.
"""


@click.command(
    "prepare",
    params=[click.Argument(["model"], type=click.Path()), *option_flags(SPECS), *output_flags()],
    epilog=_EXAMPLES,
)
def command(model: str, **values: Any) -> int:
    """Repair a model, build its engine, check it and time it."""
    options = options_of(values)
    with ProgressDisplay(not values["quiet"]) as progress:
        from trtready.api.prepare import run_prepare

        report = run_prepare(model, options, progress)
    return show(report, values)
