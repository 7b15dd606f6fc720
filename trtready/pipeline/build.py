"""The build stage: NVIDIA's parser and builder, which work in the background while the checks run."""

import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any, Self

from trtready.backends.child import ChildCancelled
from trtready.backends.tensorrt.builder import Built, Parsed, Port, Progress
from trtready.backends.tensorrt.compat import RENAMED
from trtready.backends.tensorrt.readback.network import Network
from trtready.errors import TrtreadyError
from trtready.graph import Value, dtypes
from trtready.graph.dims import evaluate
from trtready.outcome import Narrowing, Outcome
from trtready.output.folder import ENGINE, MODEL
from trtready.pipeline.blame import at_port, blame
from trtready.pipeline.card_limits import refused_on_turing
from trtready.pipeline.context import Context
from trtready.report import Engine
from trtready.report.findings import Blocker, Profile, ShapeRange
from trtready.report.precision import Precision
from trtready.rewrite.prepared import Prepared
from trtready.speed.findings import explained


@dataclass(frozen=True)
class _Parse:
    """What the parser made of the model."""

    parsed: Parsed
    profiles: list[Profile]
    """The plan's profiles, with the ranges of the inputs that turned out to be shape tensors."""
    blockers: list[Blocker]
    version: str
    seconds: float

    @property
    def can_build(self) -> bool:
        return not self.parsed.faults and not self.blockers


class Build:
    """One model on its way through the builder. Leaving the `with` block cancels what is unfinished."""

    def __init__(self, context: Context, prepared: Prepared) -> None:
        self._context, self._prepared = context, prepared
        self._parse: Future[_Parse] | None = None
        self._network: Future[Network | None] | None = None
        self._built: Future[tuple[Built, float]] | None = None
        self._progress: float | None = None
        self._reads_back = False

    @property
    def started(self) -> bool:
        return self._parse is not None

    @property
    def profiles(self) -> list[Profile]:
        parse = self._parse_if_done()
        return parse.profiles if parse else self._prepared.plan.profiles()

    @property
    def versions(self) -> dict[str, str]:
        parse = self._parse_if_done()
        return {self._context.workers.target: parse.version} if parse else {}

    def start(self, read_back: bool) -> None:
        """Parse and build. With `read_back` and no GPU to run the engine, copy the parsed network in between."""
        queue = self._context.workers.builder_thread
        self._reads_back = read_back
        self._parse = queue.submit(self._run_parser)
        self._network = queue.submit(self._read_network_first)
        self._built = queue.submit(self._run_builder)

    def reads_back_first(self) -> bool:
        """Wait for the parser, and say whether the parse check is to run before the engine is finished."""
        if self._parse is None or not self._reads_back:
            return False
        wait([self._parse])
        parse = self._parse_if_done()
        return parse is not None and parse.can_build and self._context.workers.machine.result().gpu is None

    def parsed_network(self) -> Network:
        """Return the layers that the parser made. Raises Unreadable."""
        if self._network and (network := self._network.result()):
            return network
        builder = self._context.workers.builder
        builder.parse(self._context.staging / MODEL)
        return builder.read_network()

    def finish(self, precision: Precision | None = None) -> Outcome[Engine]:
        """Wait for the engine. `precision` says what a conversion did to the model."""
        assert self._parse and self._built
        while not wait([self._built], 0.1).done:
            self._context.listener("Building the engine", self._progress)
        parse, (built, seconds) = self._parse.result(), self._built.result()
        seconds += parse.seconds
        model = self._prepared.model
        notes = [
            f"The engine calls the input {value.name!r} {RENAMED + value.name!r}, because an output has the same name."
            for value in model.graph.inputs
            if value.name in model.output_names
        ]
        if any(fault.stage != "timeout" for fault in built.faults) and (narrower := self._without_tiny_sizes(parse)):
            return narrower
        if faults := parse.parsed.faults or built.faults:
            return blame(self._context, self._prepared, parse.profiles, faults, seconds)
        if blockers := parse.blockers + misread_boundary(self._prepared, parse.parsed):
            return Outcome("blocked", blockers[0].reason, blockers=blockers, seconds=seconds)
        assert built.engine
        engine = explained(built.engine, self._prepared, precision)
        return Outcome("passed", f"for {engine.runs_on}", engine, notes=notes, seconds=seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        futures: list[Future[Any]] = [future for future in (self._built, self._network, self._parse) if future]
        running = [future for future in futures if not future.cancel()]
        while wait(running, 0.05).not_done:
            self._context.workers.builder.cancel()

    def _without_tiny_sizes(self, parse: _Parse) -> Outcome[Engine] | None:
        """Return a refusal with narrower profiles, if the builder objects only to a proposed min such as one pixel."""
        plan, context = self._prepared.plan, self._context
        real = [plan.sizing.point_of(shapes) for shapes in context.examples]
        usual = []
        for low, best, high in plan.points:
            most = {
                symbol: min([best[symbol], *(point.get(symbol, size) for point in real)])
                for symbol, size in best.items()
            }
            usual.append([plan.least_telling(low, most), best, high])
        raised = plan.with_given_sizes(usual)
        if raised is None or raised == plan.points:
            return None
        pairs = zip(parse.profiles, replace(plan, points=raised).profiles(), strict=True)
        profiles = [old | new for old, new in pairs]
        builder = context.workers.builder
        if builder.parse(context.staging / MODEL).faults or builder.build(profiles).faults:
            return None
        least = ", ".join(f"{s.name}={size}" for s, size in raised[0][0].items() if size != plan.points[0][0][s])
        reason = "TensorRT's builder refuses the smallest sizes that were proposed"
        blocker = Blocker("", "", f"{reason}.", f"Give ranges with --dim that start at {least}.")
        narrowing = Narrowing.of(raised, f"{reason}, so the profile starts at {least}.")
        return Outcome("blocked", reason, blockers=[blocker], narrowing=narrowing)

    def _parse_if_done(self) -> _Parse | None:
        if self._parse is None or not self._parse.done() or self._parse.cancelled():
            return None
        try:
            return self._parse.result()
        except (TrtreadyError, ChildCancelled):  # `finish` reports the first, and the second is no failure.
            return None

    def _run_parser(self) -> _Parse:
        workers = self._context.workers
        workers.builder.gpu = workers.machine.result().built_for
        version, started = workers.builder.version, time.perf_counter()
        parsed = workers.builder.parse(self._context.staging / MODEL)
        profiles, blockers = _with_shape_inputs(self._prepared, parsed)
        blockers += refused_on_turing(self._context, self._prepared.model)
        return _Parse(parsed, profiles, blockers, version, time.perf_counter() - started)

    def _read_network_first(self) -> Network | None:
        return self._context.workers.builder.read_network() if self.reads_back_first() else None

    def _run_builder(self) -> tuple[Built, float]:
        assert self._parse
        parse, context, started = self._parse.result(), self._context, time.perf_counter()
        if not parse.can_build:
            return Built([]), 0.0
        if context.cache and (engine := context.cache.fetch_engine(parse.profiles)):
            built = Built([], engine)
        else:
            built = context.workers.builder.build(parse.profiles, context.staging / ENGINE, self._hear)
        return built, time.perf_counter() - started

    def _hear(self, progress: Progress) -> None:
        self._progress = progress.done


def _with_shape_inputs(prepared: Prepared, parsed: Parsed) -> tuple[list[Profile], list[Blocker]]:
    """An input whose values decide a shape needs their range in the profile, and only the user knows it."""
    profiles, blockers = prepared.plan.profiles(), []
    inputs = {value.name: value for value in prepared.model.graph.inputs}
    for port in (port for port in parsed.inputs if port.is_shape_tensor):
        if port.name in prepared.declared.values:
            low, best, high = prepared.declared.values[port.name]
            for profile in profiles:
                profile[port.name] = ShapeRange(low, best, high, values=True)
        else:
            reason = f"The values of the input {port.name!r} decide a shape, so TensorRT needs their range."
            hint = f"Give it with --min-shapes, --opt-shapes and --max-shapes, as {port.name}:VALUExVALUE."
            blockers.append(at_port(port.name, next(iter(inputs[port.name].consumers()), None), reason, hint))
    return profiles, blockers


def misread_boundary(prepared: Prepared, parsed: Parsed) -> list[Blocker]:
    """Return a blocker for each input or output that TensorRT gives another type or shape, or leaves out."""
    model = prepared.model
    values = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
    ports = {port.name: port for port in (*parsed.inputs, *parsed.outputs)}
    hint = "TensorRT reads the model otherwise than ONNX does. Replace the node with --surgery, or report it."
    blockers = []
    for name, value in values.items():
        if name in ports and (difference := _difference(prepared, value, ports[name])):
            blockers.append(at_port(name, value.node, f"TensorRT gives {name!r} the {difference}.", hint))
        elif name not in ports and name in model.output_names:
            blockers.append(at_port(name, value.node, f"The engine would have no output {name!r}.", hint))
    return blockers


def _difference(prepared: Prepared, value: Value, port: Port) -> str:
    if value.dtype and port.dtype != dtypes.name(value.dtype):
        return f"type {port.dtype}, not {dtypes.name(value.dtype)}"
    if value.shape is None or port.shape is None:
        return ""
    for point in (point for points in prepared.plan.points for point in points):
        sizes = [evaluate(dim, point) for dim in value.dims]
        if len(sizes) != len(port.shape) or any(
            theirs >= 0 and ours not in (None, theirs) for ours, theirs in zip(sizes, port.shape, strict=True)
        ):
            return f"shape {port.shape}, not {list(value.dims)}"
    return ""
