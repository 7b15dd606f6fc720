"""Reuse finished work. Prepared models and engines are kept apart, so that each serves wherever it is the same.

A prepared model, with the checks that it passed, is keyed by all that went into it.
An engine is keyed by the prepared model's own bytes, so it is reused even when the checks must run again.
"""

import dataclasses
import functools
import hashlib
import json
import platform
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from google.protobuf.message import EncodeError

from trtready.backends.machine import Gpu, Machine, installed_version, rtx_capabilities
from trtready.checks.inputs import Arrays
from trtready.errors import MachineError
from trtready.graph.dtypes import Array
from trtready.options import SPECS, path
from trtready.output.store import Store, digest_of, version_of
from trtready.pipeline.job import ENGINE, MODEL, Job
from trtready.report import Engine, Report
from trtready.report.codec import report_from_json, to_json
from trtready.report.findings import Stage

_MODEL_FILES = (MODEL, f"{MODEL}.data")


class Cache:
    """`digests` are those of the files in the staging folder, as far as they are known."""

    def __init__(self, job: Job, sources: Collection[Path]) -> None:
        self._job, self._store = job, Store()
        self._sources = {source: version_of(source) for source in sources}
        self._earlier = Path(job.report.folder or "")
        self._machine: Machine | None = None
        self._key = self._engine_key = self._release = ""
        self._reused = self._adopted = False
        self.digests: dict[str, str] = {}

    @property
    def _gpu(self) -> Gpu | None:
        return self._machine.gpu if self._machine else None

    def restore(self, hashes: Collection[str]) -> bool:
        """Fill the staging folder and the report, if all that is left to do is a build. `hashes` are the sources'."""
        job = self._job
        try:
            if job.options.build:
                self._machine = job.workers.machine.result()
                self._release = installed_version(job.workers.target) or job.workers.builder.version
            self._key = self._model_key(hashes)
        except (MachineError, EncodeError):
            return False
        job.listener("Looking in the cache", None)
        with self._optional():
            if found := self._store.fetch(self._key, job.staging, self._earlier):
                self.digests = found.digests
                stored = report_from_json(found.text)
                if not job.options.build or self._restore_engine(stored):
                    self._adopt(stored)
                    return True
        for name in (*self.digests, ENGINE):
            (job.staging / name).unlink(missing_ok=True)
        self.digests, self._reused = {}, False
        return False

    def engine(self) -> Engine | None:
        """Put the engine for the staged model into the staging folder, if there is one."""
        self.digests, self._reused = self._model_digests(), False
        return self._fetch_engine(self._job.report, None)

    def keep(self) -> None:
        """Only a success is kept, and its model only if no check is left that another run might be able to make."""
        job, report = self._job, self._job.report
        if not self._key or report.exit_status or any(version_of(s) != was for s, was in self._sources.items()):
            return
        with self._optional():
            if report.engine and not self._reused:
                self._store.keep(self._engine_key, [job.staging / ENGINE], to_json(report.engine))
            if not self._adopted and self._is_checked(report):
                files = [job.staging / name for name in _MODEL_FILES if name in report.files]
                self._store.keep(self._key, files, to_json(dataclasses.replace(report, benchmark=None)))
        if self._reused and not self._adopted:
            job.note("The engine came from the cache.")

    def _restore_engine(self, stored: Report) -> bool:
        """An engine that was checked on a GPU must be that very engine. Any other can be built now."""
        job, on_gpu = self._job, self._gpu is not None
        stored.engine, seconds = self._fetch_engine(stored, self._earlier), 0.0
        if on_gpu:
            return stored.engine is not None and self.digests[ENGINE] == stored.hashes[ENGINE]
        if stored.engine is None:
            started = time.perf_counter()
            job.listener("Building the engine", None)
            if job.workers.builder.parse(job.staging / MODEL).faults:
                return False
            stored.engine = job.workers.builder.build(stored.profiles, job.staging / ENGINE).engine
            seconds = round(time.perf_counter() - started, 3)
        if stored.engine and self._machine:
            job.record(Stage("build", "passed", f"for {stored.engine.runs_on}", seconds))
            if job.options.verify:
                job.record(Stage("engine_check", "skipped", self._machine.why_not))
        return stored.engine is not None

    def _fetch_engine(self, report: Report, earlier: Path | None) -> Engine | None:
        job, gpu = self._job, self._gpu
        target = job.workers.target
        self._engine_key = _digest(
            self._setting("engine", without="compute_capability"),
            [self.digests.get(name) for name in _MODEL_FILES],
            to_json(report.profiles),
            self._release,
            rtx_capabilities(job.options, gpu) if target == "rtx" else str(gpu),
        )
        with self._optional():
            if self._key and (found := self._store.fetch(self._engine_key, job.staging, earlier)):
                self.digests |= found.digests
                self._reused = True
                return Engine(**json.loads(found.text) | {"gpu": gpu.name if gpu else None})
        return None

    def _adopt(self, stored: Report) -> None:
        """Take what was found about the model. Paths, options and times belong to this run."""
        job, report, fresh = self._job, self._job.report, self._job.report.stages
        stored.source.path, stored.source.from_folder = report.source.path, report.source.from_folder
        for field in dataclasses.fields(Report):
            if field.name not in ("folder", "options", "hashes"):
                setattr(report, field.name, getattr(stored, field.name))
        report.stages = [dataclasses.replace(stage, seconds=0.0) for stage in stored.stages]
        report.files = [name for name in (*_MODEL_FILES, ENGINE) if name in stored.files]
        self._adopted = True
        report.cached = self._reused or not job.options.build
        for stage in fresh:
            job.record(stage)
        job.note(f"The prepared model{', the engine' * self._reused} and the checks came from the cache.")
        self._time()

    def _time(self) -> None:
        job = self._job
        if self._machine and self._machine.gpu and job.options.benchmark:
            from trtready.pipeline.timing import time_again

            time_again(job, self._machine)
        else:
            reason = "timings are never cached, and the CPU's is not repeated"
            job.record(Stage("benchmark", "skipped", reason if job.options.benchmark else "--no-benchmark was given"))

    def _is_checked(self, report: Report) -> bool:
        options, on_gpu = self._job.options, self._gpu is not None
        possible = {
            "repair_check": True,
            "precision": options.precision or options.io_precision,
            "parse_check": options.build and options.parse_check and not on_gpu,
            "engine_check": on_gpu,
        }
        return not options.verify or all(s.status == "passed" for s in report.stages if possible.get(s.name))

    def _model_key(self, hashes: Collection[str]) -> str:
        """A surgery script can read anything, so what counts is the model that it made."""
        job, gpu = self._job, self._gpu
        in_memory = job.options.surgery or job.source.path is None
        return _digest(
            self._setting("graph", "checks", *["engine"] * bool(gpu)),
            job.options.build,
            list(hashes),
            in_memory and hashlib.sha256(job.source.proto.SerializeToString(deterministic=True)).hexdigest(),
            [(feed.label, _arrays(feed.arrays)) for feed in job.feeds],
            job.report.versions,
            self._release,
            str(gpu),
        )

    def _setting(self, *effects: str, without: str = "") -> object:
        """The options with these effects, and the code. Files count by their content, never by their path."""
        options = self._job.options
        chosen = {
            name: value
            for name, value in options.changed().items()
            if SPECS[name].affects in effects and SPECS[name].read is not path and name not in ("target", without)
        }
        plugins = [digest_of(Path(library)) for library in options.plugin]
        return self._job.workers.target, chosen, plugins, _own_code(), platform.system(), platform.machine()

    def _model_digests(self) -> dict[str, str]:
        return {name: digest_of(self._job.staging / name) for name in _MODEL_FILES if name in self._job.report.files}

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._job.note(f"The cache in {self._store.root} was not used: {error.strerror}.")


@functools.cache
def _own_code() -> str:
    """The version number alone would not tell two checkouts apart."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _arrays(arrays: Arrays) -> list[object]:
    return [
        (name, str(array.dtype), array.shape, array.tolist() if array.dtype.hasobject else _bytes(array))
        for name, array in sorted(arrays.items())
    ]


def _bytes(array: Array) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()
