"""`trtready doctor`."""

import click

_EXAMPLES = """\b
Examples:
  trtready doctor
  trtready doctor --json

Exit status: 0, or 3 if there is a problem. Having no GPU is not one.
"""


@click.command("doctor", epilog=_EXAMPLES)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON; all else goes to standard error.")
def command(as_json: bool) -> int:
    """Say what is installed, what works, and what fixes the rest."""
    from trtready.api.doctor import doctor
    from trtready.render.doctor import summary
    from trtready.report.codec import to_json

    health = doctor()
    click.echo(summary(health), err=as_json)
    if as_json:
        click.echo(to_json(health), nl=False)
    return health.exit_status
