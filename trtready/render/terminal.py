"""The summary of a run, on one screen: what was wrong, what was done, what was checked, and what to do next."""

import shlex
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path

import click

from trtready.render.engine import engine_lines
from trtready.render.ranges import range_notes
from trtready.render.text import counted, plain, size
from trtready.report import Report
from trtready.report.findings import Blocker, Repair, Stage

_COLOURS = {"ready": "green", "prepared": "cyan", "passed": "green", "skipped": "yellow"}
_MOST_ROWS = 8
_MOST_NAMES = 3
_LABEL = 10
SCRIPT_TITLE = "A start for --surgery edit.py:"
STAGE_TITLES = {
    "load": "Load",
    "fold": "Shapes and folding",
    "repair": "Repairs",
    "repair_check": "Repair check",
    "precision": "Precision",
    "speed": "Speed check",
    "build": "Build",
    "parse_check": "Parse check",
    "engine_check": "Engine check",
    "benchmark": "Benchmark",
}
KINDS = {
    "exact": "exact",
    "rounding": "equal up to rounding",
    "narrowing": "narrows a type",
    "interpretation": "interprets an invalid file",
}


def summary(report: Report) -> str:
    sections = {
        "Model": _model(report),
        "Repaired": _cut([_repair(repair) for repair in report.repairs], "repair"),
        "Sped up": [_repair(speedup) for speedup in report.speedups],
        "Blocked": _blockers(report.blockers),
        "Mismatch": _mismatch(report),
        "Profile": _profile(report),
        "Checked": _checks(report),
        "Engine": engine_lines(report.engine) if report.engine else [],
        "Notes": _cut(report.notes, "note"),
        "Files": _files(report),
        "Next": _next(report),
    }
    width = min(max(shutil.get_terminal_size((120, 24)).columns, 60), 140) - _LABEL
    lines = []
    for title, entries in sections.items():
        rows = [row for entry in entries for row in _wrap(entry, width, whole=title in ("Files", "Next", "Profile"))]
        lines += [click.style(f"{title * (not index):{_LABEL}}", bold=True) + row for index, row in enumerate(rows)]
    return "\n".join([*lines, "", headline(report)])


def headline(report: Report) -> str:
    return click.style(plain(report.verdict), fg=_COLOURS.get(report.status, "red"), bold=True)


def _wrap(entry: str, width: int, whole: bool) -> list[str]:
    """Commands and paths stay on one line, so that they can be copied."""
    text = plain(entry, 4000 if whole else 600)
    indent = " " * (len(text) - len(text.lstrip()) + 2)
    return [text] if whole else textwrap.wrap(text, width, subsequent_indent=indent, break_on_hyphens=False)


def _cut(rows: list[str], noun: str) -> list[str]:
    rest = len(rows) - _MOST_ROWS
    return rows if rest <= 1 else [*rows[:_MOST_ROWS], f"and {rest} more {noun}s, in the report"]


def _names(names: list[str], count: int) -> str:
    rest = count - min(len(names), _MOST_NAMES)
    return ", ".join(plain(name, 60) for name in names[:_MOST_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def model_line(report: Report) -> str:
    source = report.source
    before = f"{counted(source.nodes, 'node')} at opset {source.opset}"
    return f"{source.path or 'From memory'}: {before}, now {source.prepared_nodes:,} at opset {source.prepared_opset}"


def _model(report: Report) -> Iterator[str]:
    yield model_line(report)
    changed = [(side, p) for side in ("input", "output") for p in getattr(report, f"{side}s") if p.original_type]
    yield from _cut([f"The {side} {p.name!r} is now {p.type}, not {p.original_type}." for side, p in changed], "type")


def _repair(repair: Repair) -> str:
    places = (
        f"{counted(repair.count, 'place')}, such as {plain(repair.nodes[0], 60)}"
        if repair.count > 1
        else repair.nodes[0]
    )
    return f"{repair.rule} ({KINDS[repair.kind]}): {places}"


def grouped(blockers: list[Blocker]) -> list[list[Blocker]]:
    """By cause."""
    groups: dict[str, list[Blocker]] = {}
    for blocker in blockers:
        groups.setdefault(blocker.reason, []).append(blocker)
    return list(groups.values())


def operators(group: list[Blocker]) -> str:
    ops = list(dict.fromkeys(blocker.op for blocker in group))
    return "/".join(ops[:_MOST_NAMES]) + "/..." * (len(ops) > _MOST_NAMES)


def _blockers(blockers: list[Blocker]) -> Iterator[str]:
    groups, hinted = grouped(blockers), set()
    for first, *others in groups[:_MOST_ROWS]:
        names = _names([blocker.node for blocker in (first, *others)], len(others) + 1)
        yield f"{operators([first, *others])} {names}: {first.reason}".lstrip(" :")
        script = [SCRIPT_TITLE, *first.script.split("\n")] if first.script else []
        if first.hint not in hinted:
            yield from (f"  {line}" for line in (first.hint, *script))
        hinted.add(first.hint)
    if len(groups) > _MOST_ROWS:
        yield f"and {len(groups) - _MOST_ROWS} more causes, in the report"


def _mismatch(report: Report) -> Iterator[str]:
    if (first := report.divergence) is not None:
        yield f"The first tensor that differs is {first.tensor!r}" + (
            f", from {first.op} {first.node}." if first.op else "."
        )
        if first.rules:
            yield f"Repairs there: {', '.join(first.rules)}."


def _profile(report: Report) -> Iterator[str]:
    flag = "--dim" if len(report.dims) == 1 else "--profile"
    for ranges in filter(None, report.dims):
        spelled = [f"{name}={':'.join(map(str, sizes))}" for name, sizes in ranges.items()]
        yield f"{flag} {shlex.quote(','.join(spelled))}"
    if report.proposed_dims:
        names = _names(report.proposed_dims, len(report.proposed_dims))
        yield f"(min:opt:max, proposed for {names}. Pass the line with your own sizes to change it.)"
    yield from (f"  {line}" for line in range_notes(report))


def _checks(report: Report) -> Iterator[str]:
    for stage in report.stages:
        if stage.name in ("load", "fold", "repair") or stage.skip in ("not_asked", "earlier_failure"):
            continue
        if stage.name == "benchmark" and not _is_about_the_engine(report, stage):
            continue
        reason = stage.reason
        if stage.name == "benchmark" and report.benchmark:
            from trtready.render.bench import headline as timed

            reason = timed(report.benchmark)
        yield f"{STAGE_TITLES[stage.name]} {stage.status}" + (
            f": {reason}" if reason and stage.status != "failed" else ""
        )


def _is_about_the_engine(report: Report, benchmark: Stage) -> bool:
    """A timing on the CPU is only in the report."""
    return (
        report.benchmark.on_gpu if report.benchmark else bool(report.engine and report.engine.gpu and benchmark.reason)
    )


def _files(report: Report) -> Iterator[str]:
    if report.folder and report.files:
        names = dict.fromkeys(name.split("/")[0] + "/" * ("/" in name) for name in report.files)
        engine = f" ({size(report.engine.bytes)})" if report.engine else ""
        yield f"{report.folder}: " + ", ".join(name + engine * (name == "model.engine") for name in names)


def _next(report: Report) -> Iterator[str]:
    if report.folder is None or not report.files:
        return
    folder, engine = shlex.quote(report.folder), report.stage("engine_check")
    if report.status == "ready" and (engine is None or engine.status != "passed"):
        yield f"On a machine with a GPU: trtready verify {folder}"
    elif report.status == "ready":
        yield f"trtready bench {folder}"
        yield f"In Python: trtready.Engine({report.folder!r}).run(inputs)"
    elif report.status == "prepared":
        model = shlex.quote(str(Path(report.folder, "model.onnx")))
        ranges = "".join(f" {line}" for line in _profile(report) if line.startswith("--"))
        asked = str(report.options.get("target", ""))
        target = shlex.quote(asked) if ":" in asked else report.target
        yield f"To build and check it: trtready prepare {model} --target {target}{ranges} -o built"
        yield f"Or, in that folder: {report.trtexec}"
    else:
        yield f"Open {Path(report.folder, 'report.html')}"
