"""`trtready bench`: time a prepared folder's engine, or a bare one."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtready.backends import machine
from trtready.backends.tensorrt.engine import EngineRunner, Feed, Interface
from trtready.benchmark import TRTEXEC, benchmark_engine, regression, sweep
from trtready.checks.inputs import read_feeds
from trtready.errors import InputError, MachineError
from trtready.graph import Claim, dtypes
from trtready.options import Options, StrPath
from trtready.report import SCHEMA_VERSION, Report
from trtready.report.codec import read_report
from trtready.report.timing import BenchResult
from trtready.serialised import SerialisedModel


def bench(
    path: StrPath,
    *,
    shapes: str | Sequence[str] = (),
    dim: str | Sequence[str] = (),
    inputs: Sequence[StrPath] = (),
    baseline: StrPath | None = None,
    max_regression: str | float | None = None,
    duration: float = TRTEXEC.seconds,
    target: str = "auto",
    device: int = 0,
    plugin: Sequence[StrPath] = (),
    version_compatible: bool = False,
    timeout: int | None = None,
) -> BenchResult:
    """Time the engine at each shape asked for. For a folder, time its model on the CUDA provider too.

    Plugins and version-compatible plans run code, so they are loaded only when asked for here, never from a report.
    """
    options = Options(
        shapes=shapes,
        dim=dim,
        inputs=inputs,
        target=target,
        device=device,
        plugin=plugin,
        version_compatible=version_compatible,
        timeout=timeout,
    )
    if not 0 < duration <= 3600:
        raise InputError(f"--duration {duration}: expected seconds, up to 3600")
    if options.inputs and (options.shapes or options.dim):
        raise InputError("--inputs have shapes of their own: leave out --shapes and --dim")
    if max_regression is not None and baseline is None:
        raise InputError("--max-regression needs --baseline: give an earlier report.json")
    sizes, allowed = (
        sweep.read_sweep(options.dim),
        regression.read_share(5 if max_regression is None else max_regression),
    )
    before = regression.read_baseline(Path(baseline).expanduser()) if baseline else None
    engine, report = _locate(Path(path).expanduser())
    if report:
        options = replace(options, tf32=report.options.get("tf32") is not False)
    here = _machine(report.target if report and target == "auto" else target, options)
    with EngineRunner(here.target, engine, options) as runner:
        interface = runner.interface
    names = {port.name: port.shape or [] for port in report.inputs} if report else sweep.leading_batch(interface)
    if options.inputs:
        feeds = _real_feeds(options, interface)
    elif before and not options.shapes and not options.dim:
        feeds = {point.label: sweep.feed_like(interface, point.shapes) for point in before.points}
    else:
        feeds = sweep.feeds_for(interface, names, sweep.read_points(options.shapes, interface), sizes)
    model = engine.with_name("model.onnx")
    serialised = SerialisedModel.read(model) if report and model.is_file() else None
    after = benchmark_engine(here, engine, serialised, feeds, options, replace(TRTEXEC, seconds=duration))
    if before and before.device != after.device:
        after.notes.append(f"The baseline was timed on another card: {before.device}.")
    return BenchResult(SCHEMA_VERSION, str(path), after, regression.compare(before, after, allowed) if before else [])


def _real_feeds(options: Options, interface: Interface) -> dict[str, Feed]:
    wanted = {
        name: Claim(dtypes.from_numpy(np.dtype(kind)), tuple(None if n < 0 else n for n in interface.shapes[name]))
        for name, kind in interface.types.items()
    }
    return {feed.label: feed.arrays for feed in read_feeds(options.inputs, wanted, list(wanted))}


def _locate(path: Path) -> tuple[Path, Report | None]:
    if path.is_dir():
        report = read_report(path / "report.json")
        if not (path / "model.engine").is_file():
            raise InputError(f"{path} has no engine (its status is {report.status}): build one with `trtready prepare`")
        return path / "model.engine", report
    if not path.is_file():
        raise InputError(f"cannot read {path}: give a folder that `trtready prepare` wrote, or an engine file")
    if path.suffix.lower() in (".onnx", ".json"):
        raise InputError(f"{path} is no engine: run `trtready prepare` on the model, then time its output folder")
    return path, None


def _machine(target: str, options: Options) -> machine.Machine:
    chosen, driver = machine.choose_target(target), machine.ask_driver()
    if not driver.gpus:
        found = f"the card does not answer ({driver.fault})" if driver.fault else "none was found"
        raise MachineError(f"timing an engine needs an NVIDIA GPU, and {found}: run `trtready bench` on the GPU server")
    return machine.choose_gpu(chosen, options, driver)
