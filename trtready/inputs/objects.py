"""Read sets of inputs that Python code makes: the caller's own, or a data loader script's."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trtready.errors import InputError
from trtready.graph.dtypes import Array
from trtready.inputs import Arrays
from trtready.options import Options
from trtready.user_code import Script


def loader_of(options: Options) -> tuple[Path, str]:
    """Return the file and the function that `--data-loader-script script.py:function` names."""
    given = os.fspath(options.data_loader_script or "")
    match = re.fullmatch(r"(.{2,}):(\w+)", given, re.DOTALL)
    if match is None:
        return Path(given), options.data_loader_func_name or "load_data"
    if options.data_loader_func_name not in (None, match[2]):
        raise InputError("--data-loader-script and --data-loader-func-name name two functions: keep one")
    return Path(match[1]), match[2]


def loaded_sets(path: Path, function: str) -> Iterator[tuple[str, Arrays]]:
    """Yield each set that the script's function gives, with its label. The script runs only as far as is asked."""
    with Script("--data-loader-script", path) as script:
        with script.running():
            load = script.load().get(function)
            if not callable(load):
                raise InputError(f"--data-loader-script {path}: define {function}(), which yields dicts of arrays")
            sets = labelled_sets(load(), path.name)
        while True:
            with script.running():
                found = next(sets, None)
            if found is None:
                return
            yield found


def labelled_sets(sets: object, origin: str) -> Iterator[tuple[str, Arrays]]:
    """Yield a dict of arrays, or each of an iterable of them, with a label."""
    if isinstance(sets, str | bytes) or not isinstance(sets, Iterable):
        raise InputError(f"{origin} gives a {type(sets).__name__}: give dicts of arrays by input name")
    number = 0
    for number, found in enumerate([sets] if isinstance(sets, Mapping) else sets, 1):
        label = f"{origin}, set {number}"
        if not isinstance(found, Mapping) or not all(isinstance(name, str) for name in found):
            raise InputError(f"{label} is a {type(found).__name__}: give a dict of arrays by input name")
        yield label, {name: _as_array(value, f"{label}: {name!r}") for name, value in found.items()}
    if not number:
        raise InputError(f"{origin} gives no set of inputs: it is empty, or a generator that was used up")


def _as_array(value: Any, place: str) -> Array:
    """Take what NumPy can convert, a PyTorch tensor on any device, or one of Polygraphy's device arrays."""
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
        return np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{place} is no array: {error}") from None
