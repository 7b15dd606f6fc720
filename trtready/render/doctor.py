"""What `doctor` found, for a terminal."""

import click

from trtready.render.table import table
from trtready.render.text import plain
from trtready.report.health import Health


def summary(health: Health) -> str:
    rows = [[finding.subject, finding.condition, finding.detail] for finding in health.findings]
    steps = [
        f"{'To fix' if finding.condition == 'problem' else 'To add'} {finding.subject}: {plain(finding.fix)}"
        for finding in health.findings
        if finding.fix
    ]
    verdict = click.style(health.verdict, bold=True)
    return "\n\n".join(filter(None, [table(("", "", ""), rows, status=1), "\n".join(steps), verdict]))
