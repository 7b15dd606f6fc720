"""Turn `Options` into flags, and a report into output."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trtready.errors import InputError
from trtready.options import SPECS, Options, flag, path, switch

if TYPE_CHECKING:
    from trtready.report import Report

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Options)}
_SHORTHANDS = ("fp16", "bf16")


def option_flags(names: Collection[str]) -> list[click.Parameter]:
    """A switch that is on by default becomes `--no-...`."""
    flags: list[click.Parameter] = []
    for name in names:
        spec, default = SPECS[name], _DEFAULTS[name]
        spelled = flag(f"no_{name}" if default is True else name)
        declarations = [name, spelled, *(alias for alias in spec.aliases if len(alias) == 2)]
        kind = (
            click.Choice(spec.allowed, case_sensitive=False)
            if spec.allowed
            else click.Path()
            if spec.read is path
            else None
        )
        settings: dict[str, Any] = {"is_flag": True} if spec.read is switch else {"type": kind, "multiple": spec.many}
        flags.append(click.Option(declarations, help=spec.help, metavar=spec.metavar, **settings))
        if others := [alias for alias in spec.aliases if len(alias) > 2]:
            flags.append(click.Option([f"{name}__alias", *others], hidden=True, **settings))
        if name == "precision":
            flags += [click.Option([f"--{s}"], is_flag=True, help=f"The same as --precision {s}.") for s in _SHORTHANDS]
    return flags


def output_flags() -> list[click.Parameter]:
    return [
        click.Option(
            ["as_json", "--json"], is_flag=True, help="Print the report as JSON; all else goes to standard error."
        ),
        click.Option(["-q", "--quiet"], is_flag=True, help="Print only the verdict."),
        click.Option(
            ["-v", "--verbose"], is_flag=True, help="Also print TensorRT's own log, and the cause of an internal fault."
        ),
    ]


def options_of(values: Mapping[str, Any]) -> Options:
    given: dict[str, Any] = {}
    for name, spec in SPECS.items():
        value, alias = values.get(name), values.get(f"{name}__alias")
        value = (*(value or ()), *(alias or ())) if spec.many else alias if value in (None, False) else value
        if spec.read is switch:
            given[name] = _DEFAULTS[name] != bool(value)
        elif value not in (None, ()):
            given[name] = value
    asked = {given.get("precision"), *(shorthand for shorthand in _SHORTHANDS if values.get(shorthand))} - {None}
    if len(asked) > 1:
        raise InputError(f"the precisions {' and '.join(sorted(map(str, asked)))} were both asked for: choose one")
    return Options(**{**given, "precision": next(iter(asked), None)})


def show(report: "Report", values: Mapping[str, Any]) -> int:
    from trtready.render.terminal import headline, summary
    from trtready.render.text import plain
    from trtready.report.codec import to_json

    if values["verbose"] and report.folder and "tensorrt.log" in report.files:
        for line in Path(report.folder, "tensorrt.log").read_text("utf-8").splitlines():
            click.echo(plain(line, 4000), err=True)
    click.echo(headline(report) if values["quiet"] else summary(report), err=values["as_json"])
    if values["as_json"]:
        click.echo(to_json(report), nl=False)
    return report.exit_status
