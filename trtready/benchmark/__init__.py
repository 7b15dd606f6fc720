"""Latency and throughput: of an engine against the CUDA provider, or of the prepared model on the CPU."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from trtready.backends import timing
from trtready.backends.child import Child, ChildError
from trtready.backends.machine import Machine, Product, on_device
from trtready.backends.onnxruntime import RunError, Runtime
from trtready.backends.tensorrt.loaded import Feed
from trtready.benchmark.statistics import point, summarise
from trtready.errors import MachineError, OutOfMemory
from trtready.options import Options
from trtready.report import TITLES
from trtready.report.state import FIRST_TOKEN, NEXT_TOKEN
from trtready.report.timing import Benchmark, Timing
from trtready.serialised import SerialisedModel

T = TypeVar("T")
TRTEXEC = timing.Method()
CPU_SECONDS = 0.05


class NotTimed(MachineError):
    """The thing to be timed does not run here. The message says why."""


@dataclass(frozen=True)
class Baselines:
    """What the CUDA provider runs: the original, since the prepared model has lost ONNX Runtime's fused operators."""

    prepared: SerialisedModel
    original: SerialisedModel | None
    why_not: str = ""
    """Why there is no `original`."""


def benchmark_engine(
    machine: Machine,
    engine: Path,
    baselines: Baselines | None,
    feeds: Mapping[str, Feed],
    options: Options,
    method: timing.Method = TRTEXEC,
    profile_layers: bool = False,
) -> Benchmark:
    """Time one point for each labelled feed. Each runtime has the GPU to itself, in a process of its own."""
    if machine.gpu is None:
        raise NotTimed(machine.why_not)
    result = Benchmark(
        f"{method.warm_up * 1000:g} ms of warm-up, then at least {method.seconds:g} s and {method.runs} runs; "
        "CUDA events around each run, without copies; "
        "the CUDA provider with its optimisations, IO binding and no CUDA graph",
        str(machine.gpu),
        on_gpu=True,
    )

    def apart(timer: Callable[[Product, Path, Options, Feed, timing.Method], T], feed: Feed) -> T:
        try:
            with Child(options.timeout, environment=on_device(options.device)) as child:
                return child.call(timer, machine.target, engine.absolute(), options, feed, method)
        except ChildError as error:
            raise NotTimed(f"the engine does not run: {_brief(error)}") from None

    for label, feed in feeds.items():
        subject = summarise(TITLES[machine.target], apart(timing.time_engine, feed))
        baseline, notes = _time_provider(baselines, feed, options, method) if baselines else (None, [])
        result.notes += [note for note in notes if note not in result.notes]
        result.points.append(point(label, feed, subject, baseline))
        if profile_layers:
            result.points[-1].layers = apart(timing.time_layers, feed)
    if profile_layers and not any(timed.layers for timed in result.points):
        result.notes.append("TensorRT's profiler reported no layers.")
    medians = {timed.label: timed.subject.median for timed in result.points}
    result.first_token_ms, result.per_token_ms = medians.get(FIRST_TOKEN), medians.get(NEXT_TOKEN)
    return result


def _time_provider(
    baselines: Baselines, feed: Feed, options: Options, method: timing.Method
) -> tuple[Timing | None, list[str]]:
    """The CUDA provider's timing, if it runs either model, and notes on what it could not do."""
    why_not = baselines.why_not
    for model in filter(None, (baselines.original, baselines.prepared)):
        try:
            with Child(options.timeout, environment=on_device(options.device)) as child:
                samples, on_cpu = child.call(timing.time_cuda_provider, model, options.tf32, feed, method)
        except (ChildError, OutOfMemory) as error:
            failure = _brief(error)
            why_not = f"it does not run the original ({failure})"
            continue
        notes = [f"The CUDA provider left {len(on_cpu)} nodes to the CPU, such as {on_cpu[0]}."] if on_cpu else []
        if model is baselines.original:
            return summarise("CUDA provider", samples), notes
        notes.append(f"The CUDA provider ran the prepared model, which may overstate the speed-up, since {why_not}.")
        return summarise("CUDA provider, prepared model", samples), notes
    return None, [f"The CUDA provider was not timed: {failure}"]


def benchmark_cpu(
    runtime: Runtime, original: SerialisedModel, prepared: SerialisedModel, feed: Feed, original_feed: Feed
) -> Benchmark:
    """Time the prepared model and the original briefly on the CPU. That says nothing about the engine."""
    result = Benchmark(
        f"ONNX Runtime on the CPU without its optimisations, not the engine: {CPU_SECONDS:g} s of runs, by the clock",
        f"CPU ({os.cpu_count()} cores)",
    )
    try:
        subject = summarise("prepared model", runtime.call(timing.time_cpu_provider, prepared, feed, CPU_SECONDS))
    except RunError as error:
        raise NotTimed(f"the prepared model does not run on the CPU provider: {error}") from None
    baseline = None
    try:
        baseline = summarise("original", runtime.call(timing.time_cpu_provider, original, original_feed, CPU_SECONDS))
    except RunError:
        result.notes.append("The original does not run on ONNX Runtime, so it was not timed.")
    result.points.append(point("", feed, subject, baseline))
    return result


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
