"""Which inputs and outputs `--io-precision` means, and what it costs to leave a model's state out."""

import os
import shlex
from fnmatch import fnmatchcase

from trtready.errors import InputError, choices
from trtready.graph import Model, dtypes
from trtready.option_values import split_io_precision
from trtready.precision import is_real
from trtready.profiles.state import states_of


def chosen_ports(model: Model, io_precision: str | None) -> set[str]:
    """Return the names of the floating-point inputs and outputs to convert. A state's two ends go together."""
    ports = [value.name for value in model.graph.inputs if is_real(value)]
    ports += [name for name, value in zip(model.output_names, model.graph.outputs, strict=True) if is_real(value)]
    text, _ = split_io_precision(io_precision)
    if not text:
        return set(ports) if io_precision else set()
    chosen: set[str] = set()
    for pattern in [text] if text in ports else filter(None, map(str.strip, text.split(","))):
        matching = [name for name in ports if name == pattern or fnmatchcase(name, pattern)]
        if not matching:
            raise InputError(
                f"--io-precision: no floating-point input or output is {pattern!r}: {choices(pattern, ports)}"
            )
        chosen.update(matching)
    for state in states_of(model):
        if not chosen.isdisjoint((state.input, state.output)):
            chosen |= {state.input, state.output}
    return chosen


def cache_notes(model: Model, precision: str) -> list[str]:
    """Return a note if a model that computes in half precision takes a cache in float32."""
    wide = {value.name for value in model.graph.inputs if value.dtype == dtypes.FLOAT}
    states = states_of(model)
    names = [state.input for state in states if state.input in wide]
    if not any(state.axis is not None and state.input in wide for state in states):
        return []
    pattern = os.path.commonprefix(names) + "*"  # noqa: RUF071 - These are no paths.
    if len(names) == 1 or {name for name in wide if fnmatchcase(name, pattern)} != set(names):
        pattern = ",".join(names)
    cure = shlex.quote(f"{pattern}:{precision}")
    return [f"The cache is float32, so all of it is cast on every step. To keep it in half: --io-precision {cure}"]
