"""Many builds from one plan, on this machine or on a Ray cluster."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trtready.backends.machine import choose_target
from trtready.errors import InputError, MachineError, TrtreadyError
from trtready.farm.cluster import run_on_ray
from trtready.farm.junit import junit_xml
from trtready.farm.local import run_here
from trtready.farm.plan import PlannedBuild, read_plan
from trtready.options import StrPath
from trtready.output.triton import check_triton, deliver
from trtready.report.builds import Build, Summary
from trtready.report.codec import read_report, to_json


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
        # On a cluster, `auto` is settled by each node.
        check_triton(
            "tensorrt" if ray and job.options.target == "auto" else choose_target(job.options.target), job.options
        )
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
    """An earlier run's summary goes first, so that it is never taken for that of a run that was stopped."""
    for file, mark in zip(results, (b'{\n "plan": ', b"<testsuite"), strict=False):
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            if file.exists():
                with file.open("rb") as old:
                    head = old.read(400)
                if head and mark not in head.replace(b"\r", b""):
                    raise InputError(f"{file} is there already, and is no result of build-all: choose another place")
                file.unlink()
        except OSError as error:
            raise InputError(f"cannot write {file}: {error.strerror}") from None


def _deliver(job: PlannedBuild, build: Build) -> None:
    if job.options.triton and build.status == "ready":
        folder = Path(build.folder)
        try:
            deliver(read_report(folder / "report.json"), folder / "model.engine", Path(job.options.triton), job.entry)
        except TrtreadyError as error:
            build.status, build.message = "error", str(error)


def _write_whole(file: Path, text: str) -> None:
    partial = file.with_name(f".{file.name}.partial")
    try:
        partial.write_text(text, "utf-8")
        partial.replace(file)
    except OSError as error:
        raise MachineError(f"cannot write {file}: {error.strerror}") from None
