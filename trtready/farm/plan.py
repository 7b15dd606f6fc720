"""Read a plan file into jobs. Every fault is found before the first build starts."""

import itertools
import re
import tomllib
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from trtready import option_values
from trtready.errors import InputError, choices
from trtready.farm.gpus import GpuType
from trtready.options import SPECS, Options, normalise
from trtready.output.triton import model_name

T = TypeVar("T")

MOST_BYTES = 1 << 20
MOST_BUILDS = 10_000
_AXES = ("precisions", "gpus")
_OWN = {"output": "give -o to build-all", "device": "name GPU types under `gpus`"}
_OPTIONS = tuple(name for name in SPECS if name not in _OWN)
_SPELLINGS = {"models": "model", "gpu": "gpus", "gpu_types": "gpus"}


@dataclass(frozen=True)
class PlannedBuild:
    """One model, at one precision, for one GPU type."""

    name: str
    """The name of its output folder."""
    entry: str
    """The name of its Triton entry, which leaves out the GPU type."""
    model: Path
    gpu: GpuType | None
    options: Options


def read_plan(path: Path) -> list[PlannedBuild]:
    """The builds that a plan file asks for. Relative paths start at its folder."""
    plan = _keys(_load(path), ("model", "matrix", "defaults"), str(path))
    matrix = _keys(plan.get("matrix", {}), _AXES, f"{path}, [matrix]", {"precision": "precisions"})
    defaults = _keys(plan.get("defaults", {}), _OPTIONS, f"{path}, [defaults]")
    folder = path.absolute().parent
    _options(defaults, folder, f"{path}, [defaults]")
    _axes(matrix, f"{path}, [matrix]")
    if not isinstance(plan.get("model"), list) or not plan["model"]:
        raise InputError(f'{path} lists no model: add a table [[model]], with two brackets, and path = "model.onnx"')
    jobs: dict[str, PlannedBuild] = {}
    for number, table in enumerate(plan["model"], 1):
        place = f"{path}, [[model]] {number}"
        for job in _jobs(_keys(table, ("path", "name", *_AXES, *_OPTIONS), place), matrix, defaults, folder, place):
            if jobs.setdefault(job.name.casefold(), job) is not job:
                raise InputError(f"{place}: another build is also called {job.name!r}: give this model its own `name`")
            if len(jobs) > MOST_BUILDS:
                raise InputError(f"{path} asks for more than {MOST_BUILDS} builds: split it")
    return list(jobs.values())


def _load(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise InputError(f"{path} is larger than 1 MiB, so it is no plan: give a TOML file of [[model]] tables")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save the plan as UTF-8") from None
    except (ValueError, RecursionError) as error:
        hint = ": write a Windows path in single quotes" if re.search(r"hex value|Unescaped", str(error)) else ""
        raise InputError(f"{path} is not valid TOML: {error}{hint}") from None


def _keys(table: object, known: Iterable[str], place: str, spellings: Mapping[str, str] = {}) -> dict[str, Any]:
    """A table under its keys' own names. They may be spelled as on the command line: `max-shapes`, `no-verify`."""
    if not isinstance(table, dict):
        raise InputError(f"{place}: expected a table of keys")
    known, result = tuple(known), {}
    for key, value in table.items():
        name = key.replace("-", "_")
        name = spellings.get(name) or _SPELLINGS.get(name, name)
        if name.startswith("no_") and name[3:] in known and SPECS[name[3:]].read is option_values.switch:
            name, value = name[3:], not value if isinstance(value, bool) else value
        if name not in known:
            raise InputError(f"{place}: no key {key!r} here: {_advice(name, known)}")
        if name in result:
            raise InputError(f"{place}: {name!r} is given twice")
        result[name] = value
    return result


def _advice(name: str, known: tuple[str, ...]) -> str:
    if name in _OWN:
        return _OWN[name]
    if name in _AXES or name in _OPTIONS:
        return f"put it under [{'matrix' if name in _AXES else 'defaults'}], or in a [[model]]"
    return choices(name, known)


def _options(values: Mapping[str, Any], folder: Path, place: str) -> Options:
    """A table's options, with paths taken from the plan's folder. `place` names the table in messages."""
    values = {"cache": True, **values}
    for name, value in values.items():
        try:
            normalise(name, value)
        except ValueError as error:
            raise InputError(f"{place}: {name} = {value!r}: {error}") from None
    options = Options(**values)
    for name in ("inputs", "calibration"):
        if not all(isinstance(item, Path) for item in option_values.input_items(getattr(options, name))):
            raise InputError(f'{place}: `{name}` takes paths, as in {name} = ["samples/a.npz"]')
    paths: dict[str, Any] = {
        name: [folder / item for item in value] if SPECS[name].many else folder / value
        for name in values
        if SPECS[name].read is option_values.path and (value := getattr(options, name))
    }
    return replace(options, **paths)


def _precision(value: object) -> str | None:
    if (name := str(value).strip().lower()) not in option_values.PRECISIONS:
        raise ValueError(choices(name, option_values.PRECISIONS))
    return name


def _axes(table: Mapping[str, Any], place: str) -> tuple[list[str | None], list[GpuType | None]]:
    def axis(key: str, read: Callable[[object], T]) -> list[T | None]:
        given, values = table.get(key, []), []
        for value in given if isinstance(given, list) else [given]:
            try:
                values.append(read(value))
            except ValueError as error:
                raise InputError(f"{place}: {key} has {value!r}: {error}") from None
        return list(dict.fromkeys(values)) or [None]

    return axis("precisions", _precision), axis("gpus", GpuType.read)


def _jobs(
    table: dict[str, Any], matrix: dict[str, Any], defaults: dict[str, Any], folder: Path, place: str
) -> Iterable[PlannedBuild]:
    try:
        model = folder / option_values.path(table.get("path"))
    except ValueError:
        raise InputError(f'{place}: give the model\'s file, as path = "model.onnx"') from None
    name = table.get("name", model_name(model))
    name = unicodedata.normalize("NFC", name) if isinstance(name, str) else name
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w .+-]{0,99}", name) or name.endswith(".json"):
        raise InputError(f"{place}: name = {name!r}: it becomes a folder's name, so use letters, digits, - and _")
    options = _options(defaults | {key: table[key] for key in table if key in SPECS}, folder, place)
    if "precision" in table and "precisions" in table:
        raise InputError(f"{place}: both `precision` and `precisions` are given: keep one")
    own = {"precisions": [options.precision]} if "precision" in table else {}
    precisions, gpus = _axes(matrix | own | table, place)
    for precision, gpu in itertools.product(precisions, gpus):
        if gpu and gpu.capability and gpu.capability not in (options.compute_capability or [gpu.capability]):
            raise InputError(f"{place}: `gpus` has {gpu}, which `compute_capability` leaves out: keep one of them")
        entry = "-".join(filter(None, [name, precision]))
        chosen = replace(options, precision=precision or options.precision)
        if not chosen.quantises:  # One table may serve fp16 and int8 alike.
            chosen = replace(chosen, calibration=(), max_error=())
        yield PlannedBuild(f"{entry}-{gpu.slug}" if gpu else entry, entry, model, gpu, chosen)
