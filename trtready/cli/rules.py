"""`trtready rules`."""

import shutil
import textwrap

import click

_EXAMPLES = """\b
Examples:
  trtready rules
  trtready rules baked_batch
"""


@click.command("rules", epilog=_EXAMPLES)
@click.argument("name", required=False)
def command(name: str | None) -> None:
    """List the repairs, or explain one."""
    from trtready.api.rules import rules
    from trtready.render.terminal import KINDS

    found = rules(name)
    if name:
        click.echo(f"{click.style(found[0].name, bold=True)} ({KINDS[found[0].kind]})\n\n{found[0].doc}")
        click.echo(f"\nOperators: {', '.join(found[0].operators)}\n" if found[0].operators else "", nl=False)
        return
    column = max(len(rule.name) for rule in found) + 2
    room = max(shutil.get_terminal_size((160, 24)).columns - column - 2, 40)
    for index, rule in enumerate(found):
        if not index or rule.family != found[index - 1].family:
            click.secho(rule.family.replace("_", " "), bold=True)
        click.echo(f"  {rule.name:{column}}{textwrap.shorten(rule.summary, room, placeholder='...')}")
