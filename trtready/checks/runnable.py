"""A model together with the means to run it, or any part of it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from trtready.backends.onnxruntime import NAMES, Provider, RunError, Runtime, RunTimeout
from trtready.errors import OutOfMemory
from trtready.graph import Model, Value, dtypes
from trtready.graph.clone import clone
from trtready.graph.naming import assign_names
from trtready.graph.save import serialise
from trtready.graph.walk import tensors_of
from trtready.inputs import Arrays
from trtready.serialised import SerialisedModel


class Runner(Protocol):
    def run(self, feed: Arrays) -> Arrays: ...


Opener = Callable[[Model], AbstractContextManager[Runner]]


@dataclass(eq=False)
class Runnable:
    what: str
    """What users call it, such as "the original"."""
    model: Model
    open: Opener
    """Loads the model or a part of it. It raises RunError if the runtime refuses."""
    whole: Callable[[], AbstractContextManager[Runner]] | None = None
    """Loads the thing itself, where that is more than the graph: a file or an engine."""
    provider: Provider | None = None
    is_untouched: bool = False
    """Whether this is the user's model in its own opset, with no repair."""
    on_cpu: list[str] = field(default_factory=list)
    """The nodes that the CUDA provider left to the CPU, once it is loaded."""

    @property
    def label(self) -> str:
        return f"{self.what} on {NAMES[self.provider]}" if self.provider else self.what

    @cached_property
    def tensors(self) -> dict[str, Value]:
        assign_names(self.model)
        return tensors_of(self.model)

    @contextmanager
    def loaded(self) -> Iterator[Runner]:
        with self.whole() if self.whole else self.open(self.model) as runner:
            self.on_cpu[:] = getattr(runner, "on_cpu", self.on_cpu)
            yield _Fitting(runner, self.model)

    def run(self, feed: Arrays) -> Arrays:
        """Load the model for one run."""
        with self.loaded() as runner:
            return runner.run(feed)

    def variant(self, model: Model) -> "Runnable":
        """Return another model on the same runtime."""
        return Runnable(self.what, model, self.open, provider=self.provider)

    def part(self, outputs: Iterable[str], inputs: Collection[str] = (), overrides: Arrays | None = None) -> Model:
        typed = {name: _as_type(array, self.tensors[name].dtype) for name, array in (overrides or {}).items()}
        return clone(self.model, outputs, inputs, typed).model

    def probe(self, outputs: Iterable[str], feed: Arrays, overrides: Arrays | None = None) -> Arrays:
        """Run only what makes these tensors, with the tensors in `overrides` held at given values."""
        return self.variant(self.part(outputs, (), overrides) if self.tensors else self.model).run(feed)


@dataclass
class _Fitting:
    runner: Runner
    model: Model

    def run(self, feed: Arrays) -> Arrays:
        return self.runner.run(fit(feed, self.model))


class FirstThatRuns:
    """Runs a feed on the first of several models that takes it. Each stays loaded until the stack closes."""

    def __init__(self, models: Iterable[Runnable], stack: ExitStack, skips_out_of_memory: bool = False) -> None:
        self._waiting, self._stack, self._skips_out_of_memory = iter(models), stack, skips_out_of_memory
        self._known: list[Runnable] = []
        self._runners: dict[Runnable, Runner | None] = {}
        self._has_run_natively = False
        self.refusals: list[str] = []
        """Why models did not load."""
        self.refused_last_feed = False
        """Whether a model that had loaded failed on the latest feed, for another reason than memory."""
        self.out_of_memory: OutOfMemory | None = None

    def preferred(self) -> Runnable:
        """Return the first model, without loading it."""
        return next(self._each())

    def first(self) -> Runnable | None:
        """Return the first model that loads."""
        return next((model for model in self._each() if self._runner(model)), None)

    def run(self, feed: Arrays) -> tuple[Runnable, Arrays]:
        """A time-out is final, since the next model would take as long.

        Once ONNX Runtime has run the model, inputs that it refuses are invalid, and onnx.reference is not asked.
        """
        errors, self.refused_last_feed = [], False
        for model in self._each():
            if (model.provider == "reference" and self._has_run_natively) or not (runner := self._runner(model)):
                continue
            try:
                outputs = runner.run(feed)
            except RunTimeout:
                raise
            except RunError as error:
                errors.append(str(error))
                self.refused_last_feed = True
            except OutOfMemory as error:
                errors.append(self._note(error))
            else:
                self._has_run_natively |= model.provider != "reference"
                return model, outputs
        raise RunError((errors or self.refusals or ["there is no runtime for it"])[0])

    def _each(self) -> Iterator[Runnable]:
        yield from list(self._known)
        for model in self._waiting:
            self._known.append(model)
            yield model

    def _runner(self, model: Runnable) -> Runner | None:
        if model not in self._runners:
            self._runners[model] = None
            try:
                self._runners[model] = self._stack.enter_context(model.loaded())
            except RunError as error:
                self.refusals.append(str(error))
            except OutOfMemory as error:
                self.refusals.append(self._note(error))
        return self._runners[model]

    def _note(self, error: OutOfMemory) -> str:
        if not self._skips_out_of_memory:
            raise error
        self.out_of_memory = error
        return str(error)


def on_runtime(
    what: str,
    model: Model,
    runtime: Runtime,
    scratch: Path,
    provider: Provider = "cpu",
    file: SerialisedModel | None = None,
) -> Runnable:
    return Runnable(
        what,
        model,
        lambda part: runtime.load(serialise(part, scratch), provider),
        None if file is None else lambda: runtime.load(file, provider),
        provider,
    )


def fit(feed: Mapping[str, dtypes.Array], model: Model) -> Arrays:
    """Return the feed in the model's own input types."""
    return {value.name: _as_type(feed[value.name], value.dtype) for value in model.graph.inputs if value.name in feed}


def _as_type(array: dtypes.Array, dtype: int) -> dtypes.Array:
    with np.errstate(all="ignore"):
        return array.astype(dtypes.to_numpy(dtype), copy=False) if dtype else array
