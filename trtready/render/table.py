"""Aligned columns for a terminal."""

from collections.abc import Collection, Sequence

import click

from trtready.render.text import plain

_COLOURS = {"ready": "green", "prepared": "cyan", "works": "green", "absent": "yellow"}


def table(head: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int] = (), status: int = -1) -> str:
    """Columns with no content are left out. `right` lists those with numbers, and `status` is the one in colour."""
    cells = [[plain(cell) for cell in row] for row in ([head] if any(head) else []) + list(rows)]
    widths = {at: max(len(row[at]) for row in cells) for at in range(len(head)) if any(row[at] for row in rows)}
    lines = []
    for number, row in enumerate(cells):
        parts = {at: row[at].rjust(width) if at in right else row[at].ljust(width) for at, width in widths.items()}
        is_head = any(head) and not number
        if status in parts and not is_head:
            parts[status] = click.style(parts[status], fg=_COLOURS.get(row[status], "red"))
        line = "  ".join(parts.values()).rstrip()
        lines.append(click.style(line, bold=True) if is_head else line)
    return "\n".join(lines)
