"""Keys for finished work, and its way into and out of the store. Nothing here builds or times.

A prepared model, with the checks that it passed, is keyed by all that went into it.
An engine is keyed by the prepared model's own bytes, so it is reused even when the checks must run again.
"""

import functools
import hashlib
import json
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from trtready.backends.machine import Gpu, Product, rtx_capabilities
from trtready.inputs.selection import Selection
from trtready.option_values import path, release_of
from trtready.options import SPECS, Options
from trtready.output.folder import ENGINE, MODEL, MODEL_FILES
from trtready.output.store import Store, digest_of
from trtready.report import Engine, Report
from trtready.report.codec import engine_from_json, report_from_json, to_json
from trtready.report.findings import Profile

_FINAL_SKIPS = (None, "not_asked", "not_needed", "no_gpu")
"""A check that was skipped for another reason might run next time, so its result is not kept."""


@dataclass(frozen=True)
class Ingredients:
    """All that a result depends on."""

    target: Product
    options: Options
    sources: Sequence[str]
    """The digests of the model and its weights, and the sizes that its config files state."""
    inputs: Selection
    versions: Mapping[str, str]
    release: str
    """TensorRT's version, if an engine is built."""
    gpu: Gpu | None
    idle: Gpu | None = None
    """The card that is built for, if its driver cannot run the engine."""


class Cache:
    """The cache as one run sees it. A cache that cannot be used costs a note, and nothing else."""

    def __init__(self, ingredients: Ingredients, staging: Path, earlier: Path) -> None:
        """`earlier` is the output folder, whose files are linked instead of copied where they are the same."""
        self._ingredients, self._staging, self._earlier = ingredients, staging, earlier
        self._store = Store()
        self._model_key = model_key(ingredients)
        self._engine_key = ""
        self._reused_model = False
        self.reused_engine = False
        self.digests: dict[str, str] = {}
        """Those of the files in the staging folder, as far as they are known."""
        self.notes: list[str] = []

    def fetch_model(self) -> Report | None:
        """Put the prepared model into the staging folder, and return the report of the run that made it."""
        with self._optional():
            if found := self._store.fetch(self._model_key, self._staging, self._earlier):
                self.digests, self._reused_model = found.digests, True
                return report_from_json(found.text)
        return None

    def fetch_engine(self, profiles: Sequence[Profile]) -> Engine | None:
        """Put the engine for the staged model into the staging folder, if there is one."""
        if not self._reused_model:
            self.digests = {name: digest_of(self._staging / name) for name in self._staged_model_files()}
        self._engine_key, self.reused_engine = engine_key(self._ingredients, self.digests, profiles), False
        gpu = self._ingredients.gpu or self._ingredients.idle
        # A retry may write the engine again, which must not reach a file that is linked from the output folder.
        earlier = self._earlier if self._reused_model else None
        with self._optional():
            if found := self._store.fetch(self._engine_key, self._staging, earlier):
                self.digests |= found.digests
                self.reused_engine = True
                return replace(engine_from_json(found.text), gpu=gpu.name if gpu else None)
        return None

    def discard_fetched(self) -> None:
        for name in (*self.digests, ENGINE):
            (self._staging / name).unlink(missing_ok=True)
        self.digests, self._reused_model, self.reused_engine = {}, False, False

    def keep(self, report: Report) -> None:
        """Store what a successful run made."""
        if report.exit_status:
            return
        checks = [stage for stage in report.stages if stage.name != "benchmark"]
        with self._optional():
            if report.engine and not self.reused_engine:
                self._store.keep(self._engine_key, [self._staging / ENGINE], to_json(report.engine))
            if not self._reused_model and all(stage.skip in _FINAL_SKIPS for stage in checks):
                files = [self._staging / name for name in MODEL_FILES if name in report.files]
                self._store.keep(self._model_key, files, to_json(replace(report, benchmark=None)))
        if self.reused_engine and not self._reused_model:
            self.notes.append("The engine came from the cache.")

    def _staged_model_files(self) -> list[str]:
        return [name for name in MODEL_FILES if name == MODEL or (self._staging / name).exists()]

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.notes.append(f"The cache in {self._store.root} was not used: {error.strerror}.")


def model_key(made_of: Ingredients) -> str:
    """With a GPU the checks include the engine's, so the builder's options count too."""
    effects = ("graph", "checks", "engine") if made_of.gpu else ("graph", "checks")
    return _digest(
        _setting(made_of, effects),
        made_of.options.build,
        list(made_of.sources),
        made_of.inputs.digest(),
        [feed.label for feed in made_of.inputs.feeds],
        list(made_of.inputs.left_out),
        list(made_of.inputs.notes),
        made_of.versions,
        made_of.release,
        str(made_of.gpu),
    )


def engine_key(made_of: Ingredients, digests: Mapping[str, str], profiles: Sequence[Profile]) -> str:
    gpu = made_of.gpu or made_of.idle
    return _digest(
        _setting(made_of, ("engine",), without="compute_capability"),
        [digests.get(name) for name in MODEL_FILES],
        to_json(profiles),
        made_of.release,
        rtx_capabilities(made_of.options, gpu) if made_of.target == "rtx" else str(gpu),
    )


def _setting(made_of: Ingredients, effects: Sequence[str], without: str = "") -> object:
    """Return the options with these effects, and the code. Files count by their content, never by their path."""
    chosen = {
        name: value
        for name, value in made_of.options.changed().items()
        if SPECS[name].affects in effects and SPECS[name].read is not path and name not in ("target", without)
    }
    plugins = [digest_of(Path(library)) for library in made_of.options.plugin]
    return (
        made_of.target,
        release_of(made_of.options.target),
        chosen,
        plugins,
        _own_code(),
        platform.system(),
        platform.machine(),
    )


@functools.cache
def _own_code() -> str:
    """The version number alone would not tell two checkouts apart."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()
