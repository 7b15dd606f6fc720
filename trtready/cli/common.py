"""Turn `Options` into flags, the flags' values back into `Options`, and a report into output."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trtready.errors import InputError
from trtready.option_values import QUANTISED_TYPES, path, switch
from trtready.options import DEFAULTS, SPECS, Options, Spec, flag

if TYPE_CHECKING:
    from trtready.report import Report

_PRECISION_SHORTHANDS = ("fp16", "bf16", *QUANTISED_TYPES)
_ALIAS = "__alias"
"""Ends the name of the hidden parameter that takes an option's spellings from trtexec and Polygraphy."""


def option_flags(names: Collection[str]) -> list[click.Parameter]:
    """The Click parameters for these fields of `Options`."""
    return [parameter for name in names for parameter in _flags_of(name)]


def _flags_of(name: str) -> Iterator[click.Option]:
    spec = SPECS[name]
    settings = _click_settings(spec)
    on_by_default = DEFAULTS[name] is True
    spelling = flag(f"no_{name}" if on_by_default else name)
    long_aliases = [alias for alias in spec.aliases if alias.startswith("--")]
    short_aliases = [alias for alias in spec.aliases if alias not in long_aliases]
    yield click.Option([name, spelling, *short_aliases], help=spec.help, metavar=spec.metavar, **settings)
    if long_aliases:
        yield click.Option([name + _ALIAS, *long_aliases], hidden=True, **settings)
    if name == "precision":
        for precision in _PRECISION_SHORTHANDS:
            yield click.Option([f"--{precision}"], is_flag=True, help=f"The same as --precision {precision}.")


def _click_settings(spec: Spec) -> dict[str, Any]:
    if spec.read is switch:
        return {"is_flag": True}
    settings: dict[str, Any] = {"multiple": spec.many}
    if spec.allowed:
        settings["type"] = click.Choice(spec.allowed, case_sensitive=False)
    elif spec.read is path:
        settings["type"] = click.Path()
    return settings


def output_flags() -> list[click.Parameter]:
    """The parameters that `show` reads."""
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
    """The options that Click's parsed values stand for."""
    return Options(**{name: _value_of(name, values) for name in SPECS})


def _value_of(name: str, values: Mapping[str, Any]) -> Any:
    """One option's value over all of its spellings, or None for its default."""
    spec = SPECS[name]
    given = [values.get(name), values.get(name + _ALIAS)]
    if spec.read is switch:
        return not DEFAULTS[name] if any(given) else None
    if spec.many:
        return [item for items in given for item in items or ()]
    if name == "precision":
        given += [precision for precision in _PRECISION_SHORTHANDS if values.get(precision)]
    distinct = sorted({value for value in given if value is not None})
    if len(distinct) > 1:
        raise InputError(f"{flag(name)}: {' and '.join(distinct)} were both asked for: choose one")
    return distinct[0] if distinct else None


def show(report: "Report", values: Mapping[str, Any]) -> int:
    """Print the report as the output flags ask, and return its exit status."""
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
