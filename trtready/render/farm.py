"""Many builds, for a terminal."""

from pathlib import Path

import click

from trtready.render.bench import milliseconds
from trtready.render.table import table
from trtready.render.text import counted, plain, size
from trtready.report.builds import Build, Summary

_HEAD = ("Build", "Status", "Engine", "Median, ms", "Seconds", "")


def progress_line(build: Build, done: int, total: int) -> str:
    return f"[{done}/{total}] {plain(build.name)}: {build.status}{', from the cache' * build.cached}"


def summary(result: Summary) -> str:
    failed = sum(not build.passed for build in result.builds)
    count = counted(len(result.builds), "build")
    verdict = f"{failed} of {count} failed." if failed else f"{count} passed."
    unrun = sum(build.status == "ready" and not build.engine_checked for build in result.builds)
    caveat = f" {counted(unrun, 'engine')} could not be checked on a GPU." if unrun else ""
    if partly := sum(bool(build.gaps) for build in result.builds):
        caveat += f" {counted(partly, 'build')} left something unchecked."
    return "\n".join(
        [
            table(_HEAD, list(map(_row, result.builds)), right=(2, 3, 4), status=1),
            "",
            f"The summary is in {plain(str(Path(result.folder, 'summary.json')), 4000)}",
            click.style(verdict + caveat, fg="red" if failed else "green", bold=True),
        ]
    )


def _row(build: Build) -> list[str]:
    return [
        build.name,
        build.status,
        size(build.engine_bytes) if build.engine_bytes else "",
        milliseconds(build.median_ms),
        f"{build.seconds:.1f}",
        plain(_remark(build), 240),
    ]


def _remark(build: Build) -> str:
    if not build.passed:
        return build.message
    return "; ".join(filter(None, ["from the cache" * build.cached, " ".join(build.gaps)]))
