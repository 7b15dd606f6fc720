"""`verify`: the engine check again, from what a result's folder holds. The folder is only read."""

import dataclasses
import tempfile
from pathlib import Path

from trtready.api.keywords import with_keywords_of
from trtready.backends import machine
from trtready.checks.engine import check_engine
from trtready.errors import InputError, MachineError
from trtready.graph.files import open_model
from trtready.graph.naming import assign_names
from trtready.options import Options, StrPath
from trtready.output.folder import ENGINE, MODEL, NAMES, REPORT
from trtready.output.store import digest_of
from trtready.pipeline.assemble import Result, Run, assemble
from trtready.pipeline.card_limits import naming_what_fits
from trtready.pipeline.check_setup import check_setup
from trtready.pipeline.context import Context
from trtready.pipeline.engines import engines_of
from trtready.pipeline.graph_stage import analyse
from trtready.pipeline.source import user_feeds, watch_sources
from trtready.pipeline.stages import Stages
from trtready.pipeline.workers import Workers
from trtready.progress import Listener, silent
from trtready.report import TITLES, Report
from trtready.report.codec import read_report

_REBUILD = "run `trtready prepare` again"


@with_keywords_of(Options)
def verify(folder: StrPath, options: Options) -> Report:
    """Run the engine in an output folder against the folder's model. Raises `MachineError` without a GPU."""
    return run_verify(folder, options)


def run_verify(place: StrPath, options: Options, listener: Listener = silent) -> Report:
    """Plugins and version-compatible plans run code, so a report cannot ask for them: only the caller can."""
    folder = Path(place)
    with watch_sources(folder / MODEL, options) as watched:
        watched.note(folder / name for name in NAMES)
        report = _verify(folder, options, listener)
        watched.finish()
    return report


def _verify(folder: Path, options: Options, listener: Listener) -> Report:
    stored = _whole_result(folder)
    assert stored.engine
    target = machine.choose_target(stored.engine.builder)
    kept: dict[str, object] = {
        name: stored.options[name] for name in ("tf32", "rtol", "atol", "set") if name in stored.options
    }
    asked = {name: getattr(options, name) for name in options.changed()}
    options = Options.from_mapping({**kept, **asked, "target": target, "require_gpu": False})
    _check_version(stored, target, options)
    found = machine.probe(target, options)
    if found.gpu is None:
        raise MachineError(f"the folder's files are intact, but its engine cannot be run here: {found.why_not}")
    source = open_model(folder / MODEL)
    stages = Stages(options, listener)
    with tempfile.TemporaryDirectory() as staging, Workers(target, options) as workers:
        given = user_feeds(source, options, lambda: stored.profiles)
        context = Context(source, options, given.feeds, workers, Path(staging).resolve(), listener)
        prepared = analyse(source, target, stored.profiles, context.examples)
        assign_names(prepared.model)
        setup = dataclasses.replace(check_setup(context, prepared), precision=stored.precision)
        engines = engines_of(context, folder / ENGINE, stored.profiles)
        outcome = stages.run("engine_check", naming_what_fits(check_engine, found.gpu, stored.engine), setup, engines)
    if outcome.result == "skipped":
        stages.record("engine_check", dataclasses.replace(outcome, result="fault"))
    about = Run(
        stored.target,
        stored.options,
        stored.versions,
        stored.source.path,
        stored.source.from_folder,
        stored.folder,
        hashes=stored.hashes,
        trtexec=stored.trtexec,
        provider_options=stored.provider_options,
    )
    return assemble(about, Result(dataclasses.replace(stored, comparisons=[], notes=[*given.notes]), stages.outcomes))


def _whole_result(folder: Path) -> Report:
    """The report, once every file is known to be the one that it describes."""
    if not (folder / REPORT).is_file():
        raise InputError(f"{folder} holds no {REPORT}: give the output folder of `trtready prepare`")
    report = read_report(folder / REPORT)
    if report.status != "ready" or report.engine is None or ENGINE not in report.hashes:
        raise InputError(f"{folder} holds no engine, since its status is {report.status}: {_REBUILD}")
    for name in (name for name in NAMES if name in report.hashes):
        try:
            digest = digest_of(folder / name)
        except OSError as error:
            raise InputError(f"cannot read {folder / name} ({error.strerror}): copy the whole folder again") from None
        if digest != report.hashes[name]:
            raise InputError(f"{folder / name} does not belong to this result, or is damaged: {_REBUILD}")
    return report


def _check_version(report: Report, target: machine.Product, options: Options) -> None:
    assert report.engine
    built, installed = (v.split(".")[:3] for v in (report.engine.version, machine.installed_version(target)))
    if installed != [""] and built != installed and not options.version_compatible:
        raise MachineError(
            f"the engine was built with {TITLES[target]} {report.engine.version}, and "
            f"{'.'.join(installed)} is installed: install that release, or {_REBUILD} here"
        )
