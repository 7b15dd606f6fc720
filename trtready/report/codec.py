"""Reports to and from JSON."""

import dataclasses
import json
import math
import types
import typing
from pathlib import Path
from typing import Any

from trtready.errors import InputError
from trtready.report import SCHEMA_VERSION, Engine, Report


def to_json(result: object) -> str:
    """Strict JSON for any dataclass: infinities and NaN are written as strings."""
    return json.dumps(_plain(result), indent=1, allow_nan=False) + "\n"


def read_report(path: Path) -> Report:
    try:
        data = json.loads(path.read_bytes())
        if data["schema_version"] > SCHEMA_VERSION:
            raise InputError(f"{path} was written by a newer trtready: upgrade to read it")
        report: Report = _typed(data, Report)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(f"{path} is not a trtready report: run `trtready prepare` again") from None
    return report


def report_from_json(text: str) -> Report:
    """For text that this release wrote."""
    report: Report = _typed(json.loads(text), Report)
    return report


def engine_from_json(text: str) -> Engine:
    """For text that this release wrote."""
    engine: Engine = _typed(json.loads(text), Engine)
    return engine


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def _typed(value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        options = [option for option in arguments if option is not types.NoneType]
        return value if value is None or len(options) > 1 else _typed(value, options[0])
    if origin is list:
        return [_typed(item, arguments[0]) for item in value]
    if origin is dict:
        return {key: _typed(item, arguments[1]) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{name: _typed(item, hints[name]) for name, item in value.items() if name in hints})
    if kind in (str, int, bool) and not isinstance(value, kind):
        raise TypeError(kind)
    return float(value) if kind is float else value
