"""`trtready bench`: time a prepared folder's engine, or a bare one."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from google.protobuf.message import EncodeError

from trtready.api.locate import locate_engine
from trtready.backends import machine
from trtready.backends.tensorrt.engine import EngineRunner
from trtready.backends.tensorrt.loaded import Feed, Interface
from trtready.benchmark import TRTEXEC, Baselines, benchmark_engine, regression, sweep
from trtready.errors import InputError, MachineError
from trtready.graph.files import open_model
from trtready.graph.verbatim import verbatim
from trtready.inputs.reader import Reader
from trtready.inputs.selection import select
from trtready.inputs.signature import Signature
from trtready.option_values import range_texts
from trtready.options import BenchOptions, Options, StrPath
from trtready.output.store import digest_of
from trtready.render.html import to_html
from trtready.report import SCHEMA_VERSION, Report
from trtready.report.timing import Benchmark, BenchResult
from trtready.serialised import SerialisedModel

_DEFAULT_REGRESSION = "5%"
_MOST_SECONDS = 3600
_MOST_SETS = 16


def bench(
    path: StrPath,
    *,
    baseline: StrPath | None = None,
    max_regression: str | float | None = None,
    duration: float = TRTEXEC.seconds,
    profile_layers: bool = False,
    **keywords: Unpack[BenchOptions],
) -> BenchResult:
    """Time the engine at each shape asked for. For a folder, time the original on the CUDA provider too.

    `profile_layers` also times each kernel, and adds those times to the table in a folder's `report.html`.
    Plugins and version-compatible plans run code, so they are loaded only when asked for here, never from a report.
    """
    if unknown := keywords.keys() - BenchOptions.__optional_keys__:
        raise TypeError(f"bench() got an unexpected keyword argument {min(unknown)!r}")
    options = Options(**keywords)
    has_inputs = bool(options.inputs or options.data_loader_script)
    if not 0 < duration <= _MOST_SECONDS:
        raise InputError(f"--duration {duration}: expected seconds, up to {_MOST_SECONDS}")
    if has_inputs and (options.shapes or options.dim):
        raise InputError("--inputs have shapes of their own: leave out --shapes and --dim")
    if max_regression is not None and baseline is None:
        raise InputError("--max-regression needs --baseline: give an earlier report.json")
    sizes = sweep.read_sweep(range_texts(keywords.get("dim") or (), ","))
    allowed = regression.read_share(_DEFAULT_REGRESSION if max_regression is None else max_regression)
    before = regression.read_baseline(Path(baseline).expanduser()) if baseline else None
    engine, report = locate_engine(Path(path).expanduser())
    if report:
        options = replace(options, tf32=report.options.get("tf32") is not False)
    here = _machine(report.target if report and options.target == "auto" else options.target, options)

    with EngineRunner(here.target, engine, options) as runner:
        interface = runner.interface
    for point in before.points if before else ():
        point.shapes = interface.named(point.shapes)
    if has_inputs:
        feeds, notes = _real_feeds(options, interface)
    else:
        feeds, notes = _feeds(interface, options, sizes, report, before), []
    method = replace(TRTEXEC, seconds=duration)
    with tempfile.TemporaryDirectory() as empty:
        baselines = _baselines(engine.parent, report, Path(empty)) if report else None
        after = benchmark_engine(here, engine, baselines, feeds, options, method, profile_layers)
    after.notes += notes
    if report and profile_layers:
        _name_the_users_nodes(after, report)
        after.notes += _show_in_the_page(after, report, engine.with_name("report.html"))

    if before and before.device != after.device:
        after.notes.append(f"The baseline was timed on another card: {before.device}.")
    changes = regression.compare(before, after, allowed) if before else []
    return BenchResult(SCHEMA_VERSION, str(path), after, changes)


def _baselines(folder: Path, report: Report, empty_folder: Path) -> Baselines | None:
    """The original counts only while its file is the one that was prepared, and no option changed its graph."""
    if not (folder / "model.onnx").is_file():
        return None
    prepared = SerialisedModel.read(folder / "model.onnx")
    if any(report.options.get(name) for name in ("surgery", "outputs", "set")):
        return Baselines(prepared, None, "an option changed what the original computes")
    for file in (folder / report.source.from_folder, Path(report.source.path)):
        with suppress(OSError, InputError, EncodeError):
            if file.is_file() and digest_of(file) == report.hashes.get(f"source/{file.resolve().name}"):
                return Baselines(prepared, verbatim(open_model(file), empty_folder))
    return Baselines(prepared, None, "the original is no longer where it was, or has changed")


def _name_the_users_nodes(benchmark: Benchmark, report: Report) -> None:
    """The report lists one profile's kernels. Another's are known by the nodes that they cover."""
    kernels = (report.engine and report.engine.layers) or []
    origins = {tuple(kernel.nodes): kernel.origins for kernel in kernels if kernel.origins}
    for layer in (layer for point in benchmark.points for layer in point.layers):
        layer.nodes = origins.get(tuple(layer.nodes), layer.nodes)


def _show_in_the_page(benchmark: Benchmark, report: Report, page: Path) -> list[str]:
    """Write the result's own page again, with the kernels' times. Return a note if that is not possible."""
    if page.name not in report.files or page.is_symlink():
        return []
    try:
        page.write_text(to_html(report, benchmark.points), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        return [f"The kernels' times are not in {page}: {error.strerror}."]
    return []


def _feeds(
    interface: Interface, options: Options, sizes: list[dict[str, int]], report: Report | None, before: Benchmark | None
) -> dict[str, Feed]:
    """The inputs to time, by label: made-up ones at the shapes asked for, or at the baseline's."""
    if before and not options.shapes and not options.dim:
        return {point.label: sweep.feed_like(interface, point.shapes) for point in before.points}
    if report and report.state and report.state.steps and not options.shapes and not options.dim:
        return sweep.step_feeds(interface, report.state)
    if report:
        names: sweep.Names = interface.named({port.name: port.shape or [] for port in report.inputs})
    else:
        names = sweep.leading_batch(interface)
    return sweep.feeds_for(interface, names, sweep.read_points(options.shapes, interface), sizes)


def _real_feeds(options: Options, interface: Interface) -> tuple[dict[str, Feed], list[str]]:
    """The user's own inputs by label, and the notes on how they were read."""
    reader = Reader(options, Signature.of_engine(interface.types, interface.profiles))
    chosen = select(reader.feeds(), most=_MOST_SETS)
    feeds: dict[str, Feed] = {}
    for number, feed in enumerate(chosen.feeds, 1):
        feeds[f"{feed.label} ({number})" if feed.label in feeds else feed.label] = feed.arrays
    return feeds, [*reader.notes, *chosen.notes]


def _machine(target: str, options: Options) -> machine.Machine:
    driver = machine.ask_driver()
    if not driver.gpus and not driver.version:
        found = f"the card does not answer ({driver.fault})" if driver.fault else "none was found"
        raise MachineError(f"timing an engine needs an NVIDIA GPU, and {found}: run `trtready bench` on the GPU server")
    here = machine.choose_gpu(machine.choose_target(target), options, driver)
    if here.gpu is None:
        raise MachineError(f"the engine cannot be timed here: {here.why_not}")
    return here
