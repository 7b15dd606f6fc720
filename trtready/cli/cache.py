"""`trtready cache`."""

import click

_EXAMPLES = """\b
Examples:
  trtready cache
  trtready cache --limit 100G
  trtready cache --clear
"""


@click.command("cache", epilog=_EXAMPLES)
@click.option("--clear", is_flag=True, help="Remove every result.")
@click.option("--limit", metavar="SIZE", help="Keep the cache under this size from now on. At first it is 20G.")
def command(clear: bool, limit: str | None) -> int:
    """Show, limit or clear the cache of finished results."""
    from trtready.api.cache import cache
    from trtready.render.text import counted, plain, size

    usage = cache(clear=clear, limit=limit)
    held = f"{counted(usage.entries, 'result')}, {size(usage.bytes)} of {size(usage.limit_bytes)}"
    click.echo(f"{plain(usage.folder, 4000)}: {held}")
    return 0
