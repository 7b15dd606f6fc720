"""`trtready build-all`."""

import itertools

import click

_EXAMPLES = """\b
Examples:
  trtready build-all plan.toml -o engines --junit engines.xml
  trtready build-all plan.toml -o /shared/engines --ray head-node:6379

\b
A plan:
  [matrix]
  precisions = ["fp32", "fp16"]
  gpus = ["L4", "A100"]
  [[model]]
  path = "bert.onnx"
  dim = "batch=1:8:32"

Exit status: 0; 1 a build failed; 2 bad input; 3 this machine or cluster cannot do it.
"""


@click.command("build-all", epilog=_EXAMPLES)
@click.argument("plan", type=click.Path())
@click.option("-o", "--output", type=click.Path(), metavar="DIR", help="Default: ./<plan stem>.trtready.")
@click.option("--ray", metavar="ADDRESS", help="Build on this Ray cluster: HOST:PORT, or auto.")
@click.option("--no-cache", is_flag=True, help="Neither read nor fill the cache.")
@click.option("--triton", type=click.Path(), metavar="REPO", help="Write the engines into this Triton repository.")
@click.option("--junit", type=click.Path(), metavar="FILE", help="Also write the summary as JUnit XML.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON; all else goes to standard error.")
@click.option("-q", "--quiet", is_flag=True, help="Print nothing until the end.")
def command(
    plan: str,
    output: str | None,
    ray: str | None,
    no_cache: bool,
    triton: str | None,
    junit: str | None,
    as_json: bool,
    quiet: bool,
) -> int:
    """Build many models, precisions and GPU types from a plan file."""
    from trtready.farm import build_all
    from trtready.render.farm import progress_line, summary
    from trtready.report.builds import Build
    from trtready.report.codec import to_json

    done = itertools.count(1)

    def announce(build: Build, total: int) -> None:
        if not quiet:
            click.echo(progress_line(build, next(done), total), err=True)

    result = build_all(plan, output, cache=not no_cache, ray=ray, junit=junit, triton=triton, on_build=announce)
    click.echo(summary(result), err=as_json)
    if as_json:
        click.echo(to_json(result), nl=False)
    return result.exit_status
