"""Many builds from one plan, on this machine or on a Ray cluster."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trtready.api.preflight import preflight
from trtready.backends.machine import choose_target
from trtready.errors import NO_ROOM, InputError, MachineError, TrtreadyError
from trtready.farm.cluster import run_on_ray
from trtready.farm.junit import junit_xml
from trtready.farm.local import run_here
from trtready.farm.plan import PlannedBuild, read_plan
from trtready.options import StrPath
from trtready.output.scratch import scratch_folder
from trtready.output.triton import deliver
from trtready.report.builds import Build, Summary
from trtready.report.codec import read_report, to_json

_SIGNATURES = (b'{\n "plan": ', b' name="trtready" time=')
"""What the first bytes of our summary, and of our JUnit file, hold."""


def build_all(
    plan: StrPath,
    output: StrPath | None = None,
    *,
    cache: bool = True,
    ray: str | None = None,
    junit: StrPath | None = None,
    triton: StrPath | None = None,
    on_build: Callable[[Build, int], None] | None = None,
) -> Summary:
    """Run every build of the plan, each into its own folder under `output`, and write `summary.json` there.

    `on_build` hears of each build as it ends, and of how many there are in all.
    """
    began, path = time.perf_counter(), Path(plan).expanduser()
    jobs = {job.name: _overridden(job, cache, triton) for job in read_plan(path)}
    for job in jobs.values():
        try:
            preflight(job.options, None if ray else choose_target(job.options.target))
        except InputError as error:
            raise InputError(f"{path}, {job.name}: {error}") from None
    folder = Path(output or f"{path.stem}.trtready").expanduser().absolute()
    results = [folder / "summary.json", *([Path(junit).expanduser()] if junit else [])]
    _make_room(results)
    builds: dict[str, Build] = {}
    running = run_here([*jobs.values()], folder) if ray is None else run_on_ray([*jobs.values()], folder, ray)
    with contextlib.closing(running):
        for build in running:
            builds[build.name] = build
            _deliver(jobs[build.name], build)
            if on_build:
                on_build(build, len(jobs))
    summary = Summary(str(path), str(folder), [builds[name] for name in jobs], time.perf_counter() - began)
    for file, write in zip(results, (to_json, junit_xml), strict=False):
        _write_whole(file, write(summary))
    return summary


def _overridden(job: PlannedBuild, cache: bool, triton: StrPath | None) -> PlannedBuild:
    repository = Path(triton).expanduser().absolute() if triton else job.options.triton
    return replace(job, options=replace(job.options, cache=cache and job.options.cache, triton=repository))


def _make_room(results: list[Path]) -> None:
    """Remove an earlier run's summaries, so that they are never taken for those of a run that was stopped."""
    if len({file.resolve() for file in results}) < len(results):
        raise InputError(f"--junit names {results[0]}, where the summary goes: choose another file")
    for file, signature in zip(results, _SIGNATURES, strict=False):
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            if file.exists() and not _is_replaceable(file, signature):
                raise InputError(f"{file} is there already, and is no result of build-all: choose another place")
            file.unlink(missing_ok=True)
        except OSError as error:
            kind = MachineError if error.errno in NO_ROOM else InputError
            raise kind(f"cannot write {file}: {error.strerror}") from None


def _is_replaceable(file: Path, signature: bytes) -> bool:
    """Whether it is a regular file that is empty, or that we wrote."""
    if file.is_symlink() or not file.is_file():
        return False
    with file.open("rb") as old:
        head = old.read(400)
    return not head or signature in head.replace(b"\r", b"")


def _deliver(job: PlannedBuild, build: Build) -> None:
    if job.options.triton and build.status == "ready":
        folder = Path(build.folder)
        try:
            deliver(read_report(folder / "report.json"), folder / "model.engine", Path(job.options.triton), job.entry)
        except TrtreadyError as error:
            build.status, build.message = "error", str(error)


def _write_whole(file: Path, text: str) -> None:
    try:
        with scratch_folder(file.parent) as scratch:
            (scratch / file.name).write_text(text, "utf-8", "backslashreplace")
            (scratch / file.name).replace(file)
    except OSError as error:
        raise MachineError(f"cannot write {file}: {error.strerror}") from None
