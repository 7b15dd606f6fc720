"""`trtready bench`."""

from typing import Any

import click

from trtready.cli.common import option_flags, options_of
from trtready.options import BenchOptions
from trtready.render.progress import ProgressDisplay

_KEYWORDS = list(BenchOptions.__annotations__)
_SHARED = [name for name in _KEYWORDS if name not in ("shapes", "dim")]
"""The flags that mean the same as in `prepare`."""
_EXAMPLES = """\b
Examples:
  trtready bench model.trtready --dim batch=1,2,4,8
  trtready bench model.engine --shapes images:8x3x224x224
  trtready bench model.trtready --baseline old/report.json --max-regression 5%

Exit status: 0; 1 slower than the baseline allows; 2 bad input; 3 no GPU.
"""


@click.command("bench", params=option_flags(_SHARED), epilog=_EXAMPLES)
@click.argument("path", type=click.Path(), metavar="DIR|ENGINE")
@click.option("--shapes", multiple=True, metavar="SHAPES", help="Input shapes to time: a:8x3x224x224,b:8x1.")
@click.option("--dim", multiple=True, metavar="NAME=SIZES", help="Sizes of a dimension to sweep: batch=1,2,4,8.")
@click.option("--baseline", type=click.Path(), metavar="FILE", help="An earlier report.json, or `bench --json`.")
@click.option("--max-regression", metavar="PERCENT", help="How much slower than the baseline may pass. Default: 5%.")
@click.option("--duration", type=float, default=3.0, metavar="SECONDS", help="Time each point this long. Default: 3.")
@click.option("--profile-layers", is_flag=True, help="Also time each kernel, and add the times to report.html.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON; all else goes to standard error.")
def command(
    path: str,
    as_json: bool,
    baseline: str | None,
    max_regression: str | None,
    duration: float,
    profile_layers: bool,
    **values: Any,
) -> int:
    """Time an engine: latency and throughput, by trtexec's method."""
    options = options_of(values)
    keywords = {name: getattr(options, name) for name in _KEYWORDS}
    with ProgressDisplay() as progress:
        from trtready.api.bench import bench
        from trtready.render.bench import summary
        from trtready.report.codec import to_json

        progress("Timing", None)
        result = bench(
            path,
            baseline=baseline,
            max_regression=max_regression,
            duration=duration,
            profile_layers=profile_layers,
            **keywords,
        )
    click.echo(summary(result), err=as_json)
    if as_json:
        click.echo(to_json(result), nl=False)
    return result.exit_status
