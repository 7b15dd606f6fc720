"""A model together with the means to run it, or any part of it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from trtready.backends.onnxruntime import NAMES, Provider, Runtime
from trtready.checks.inputs import Arrays
from trtready.graph import Model, Value, dtypes
from trtready.graph.clone import clone
from trtready.graph.naming import assign_names
from trtready.graph.save import serialise
from trtready.graph.walk import tensors_of
from trtready.serialised import SerialisedModel


class Runner(Protocol):
    def run(self, feed: Arrays) -> Arrays: ...


Opener = Callable[[Model], AbstractContextManager[Runner]]


@dataclass(eq=False)
class Runnable:
    """`open` raises RunError if the model does not load. `whole` opens the file itself, where there is one."""

    label: str
    model: Model
    open: Opener
    whole: Callable[[], AbstractContextManager[Runner]] | None = None
    on_cpu: list[str] = field(default_factory=list)

    @cached_property
    def tensors(self) -> dict[str, Value]:
        assign_names(self.model)
        return tensors_of(self.model)

    @contextmanager
    def loaded(self) -> Iterator[Callable[[Arrays], Arrays]]:
        with self.whole() if self.whole else self.open(self.model) as runner:
            self.on_cpu = getattr(runner, "on_cpu", [])
            yield lambda feed: runner.run(fit(feed, self.model))

    def part(self, outputs: Iterable[str], inputs: Collection[str] = (), pins: Arrays | None = None) -> Model:
        typed = {name: _as_type(array, self.tensors[name].dtype) for name, array in (pins or {}).items()}
        return clone(self.model, outputs, inputs, typed).model

    def probe(self, outputs: Iterable[str], feed: Arrays, pins: Arrays | None = None) -> Arrays:
        """Run only what makes these tensors, with the tensors in `pins` held at given values."""
        part = self.part(outputs, (), pins) if self.tensors else self.model
        with self.open(part) as runner:
            return runner.run(fit(feed, part))


def on_runtime(
    what: str,
    model: Model,
    runtime: Runtime,
    scratch: Path,
    provider: Provider = "cpu",
    file: SerialisedModel | None = None,
) -> Runnable:
    return Runnable(
        f"{what} on {NAMES[provider]}",
        model,
        lambda part: runtime.load(serialise(part, scratch), provider),
        None if file is None else lambda: runtime.load(file, provider),
    )


def fit(feed: Mapping[str, dtypes.Array], model: Model) -> Arrays:
    """The feed in the model's own input types."""
    return {value.name: _as_type(feed[value.name], value.dtype) for value in model.graph.inputs if value.name in feed}


def _as_type(array: dtypes.Array, dtype: int) -> dtypes.Array:
    with np.errstate(all="ignore"):
        return array.astype(dtypes.to_numpy(dtype), copy=False) if dtype else array
