"""The build stage: NVIDIA's parser and builder, with their complaints turned into the user's own names."""

import re
import time
from concurrent.futures import Future, wait
from pathlib import Path

from trtready.backends.tensorrt.builder import Built, Fault, Parsed, Port, Progress
from trtready.backends.tensorrt.compat import RENAMED
from trtready.graph import Node, Value, dtypes
from trtready.graph.dims import evaluate
from trtready.pipeline import repro
from trtready.pipeline.graph_stage import Work
from trtready.pipeline.isolate import isolate, part_of, profiles_of
from trtready.pipeline.job import ENGINE, Job
from trtready.repairs.sizes import unbounded_sizes
from trtready.report.findings import Blocker, ShapeRange, Stage
from trtready.rewrite.findings import blocker_at

_MOST_SUSPECTS = 8
_HINT = "repro/ holds the smallest part that shows it. Replace the node with --surgery, or report it."


class Build:
    """Parse, then build in a thread while the checks run."""

    def __init__(self, job: Job, work: Work, model: Path) -> None:
        self.job, self.work = job, work
        self.stage = Stage("build", "failed")
        self._progress: Progress | None = None
        self._future: Future[Built] | None = None
        job.listener("Parsing", None)
        started = time.perf_counter()
        self.parsed: Parsed = job.workers.builder.parse(model)
        self.stage.seconds = time.perf_counter() - started
        for name in (value.name for value in work.model.graph.inputs if value.name in work.model.output_names):
            job.note(f"The engine calls the input {name!r} {RENAMED + name!r}, because an output has the same name.")
        self.blockers = [] if self.parsed.faults else self._give_values()

    @property
    def can_start(self) -> bool:
        return not self.parsed.faults and not self.blockers

    def start(self) -> None:
        if self.can_start and self._future is None:
            self._future = self.job.workers.threads.submit(self._build)

    def cancel(self) -> None:
        while self._future and not self._future.done():
            self.job.workers.builder.cancel()
            wait([self._future], 0.05)

    def finish(self) -> None:
        """Wait for the engine, and record the stage with its blockers."""
        job, faults = self.job, self.parsed.faults
        while self._future and not wait([self._future], 0.1).done:
            job.listener("Building the engine", self._progress.done if self._progress else None)
        if self._future:
            built = self._future.result()
            faults, job.report.engine = built.faults, built.engine
        self.blockers += self._blame(faults) if faults else self._misread_boundary()
        job.report.blockers += self.blockers
        if self.blockers:
            self.stage.reason = self.blockers[0].reason
        elif job.report.engine:
            self.stage.status, self.stage.reason = "passed", f"for {job.report.engine.runs_on}"
        self.stage.seconds = round(self.stage.seconds, 3)
        job.record(self.stage)

    def _build(self) -> Built:
        started = time.perf_counter()
        job, engine = self.job, self.job.cached_engine()
        built = (
            Built([], engine)
            if engine
            else job.workers.builder.build(job.report.profiles, job.staging / ENGINE, self._hear)
        )
        self.stage.seconds += time.perf_counter() - started
        return built

    def _hear(self, progress: Progress) -> None:
        self._progress = progress

    def _give_values(self) -> list[Blocker]:
        """An input whose values decide a shape needs their range in the profile, and only the user knows it."""
        blockers = []
        inputs = {value.name: value for value in self.work.model.graph.inputs}
        for port in self.parsed.inputs:
            if port.is_shape_tensor and port.name in self.work.declared.values:
                low, best, high = self.work.declared.values[port.name]
                for profile in self.job.report.profiles:
                    profile[port.name] = ShapeRange(low, best, high, values=True)
            elif port.is_shape_tensor:
                reason = f"The values of the input {port.name!r} decide a shape, so TensorRT needs their range."
                hint = f"Give it with --min-shapes, --opt-shapes and --max-shapes, as {port.name}:VALUExVALUE."
                blockers.append(_at_port(port.name, next(iter(inputs[port.name].consumers()), None), reason, hint))
        return blockers

    def _misread_boundary(self) -> list[Blocker]:
        model = self.work.model
        values = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
        ports = {port.name: port for port in (*self.parsed.inputs, *self.parsed.outputs)}
        hint = "TensorRT reads the model otherwise than ONNX does. Replace the node with --surgery, or report it."
        blockers = []
        for name, value in values.items():
            if name in ports and (difference := self._difference(value, ports[name])):
                blockers.append(_at_port(name, value.node, f"TensorRT gives {name!r} the {difference}.", hint))
            elif name not in ports and name in model.output_names and self.can_start:
                blockers.append(_at_port(name, value.node, f"The engine would have no output {name!r}.", hint))
        return blockers

    def _difference(self, value: Value, port: Port) -> str:
        if value.dtype and port.dtype != dtypes.name(value.dtype):
            return f"type {port.dtype}, not {dtypes.name(value.dtype)}"
        if value.shape is None or port.shape is None:
            return ""
        for point in (point for points in self.work.plan.points for point in points):
            sizes = [evaluate(dim, point) for dim in value.dims]
            if len(sizes) != len(port.shape) or any(
                theirs >= 0 and ours not in (None, theirs) for ours, theirs in zip(sizes, port.shape, strict=True)
            ):
                return f"shape {port.shape}, not {list(value.dims)}"
        return ""

    def _blame(self, faults: list[Fault]) -> list[Blocker]:
        job, work = self.job, self.work
        nodes = {node.name: node for node in work.model.graph.walk()}
        blockers: dict[tuple[str, str], Blocker] = {}
        shown: list[Node] = []
        for fault in faults:
            reason = f"TensorRT's {'parser' if fault.stage == 'parse' else 'builder'} refuses it: {fault.message}"
            reason = fault.message if fault.stage in ("crash", "timeout") else reason
            suspects = [nodes[name] for name in fault.nodes if name in nodes][:_MOST_SUSPECTS]
            if fault.stage == "timeout":
                return [Blocker("", "", reason, "Allow more time with --timeout, or narrow the profile.")]
            if re.search("checkVolume|bound >= 0", fault.message) and (unbounded := unbounded_sizes(work.model)):
                return [_needs_a_bound(value) for value in unbounded]
            if not suspects and not blockers and work.model.graph.nodes:
                shown = isolate(job, work, fault)
                suspects = shown[-_MOST_SUSPECTS:][::-1]
                if len(shown) > 1:
                    reason += (
                        f" (The message names no node. These are the last of {len(shown)} that still fail together.)"
                    )
            shown = shown or suspects[:1]
            for blocker in [blocker_at(node, reason, _HINT) for node in suspects] or [Blocker("", "", reason, _HINT)]:
                blocker.tensor = next(iter(fault.tensors), None)
                blockers.setdefault((blocker.node, reason), blocker)
        write_repro(job, work, shown)
        return list(blockers.values())


def write_repro(job: Job, work: Work, nodes: list[Node]) -> None:
    """A node inside a subgraph is shown with the whole of its outermost owner."""
    wanted = set(nodes)
    owners = [n for n in work.model.graph.nodes if n in wanted or any(wanted & set(g.walk()) for g in n.subgraphs)]
    if owners:
        part = part_of(work, owners)
        repro.of_blocker(job, part, profiles_of(work, part, job.report.profiles))


def _needs_a_bound(size: Value) -> Blocker:
    reason = "The builder needs a bound for this size, which is computed from data, and the graph gives none."
    return _at_port(
        size.name, size.node, reason, "Give one with --size-limit N. A run that passes it gives NaN, or fails."
    )


def _at_port(name: str, node: Node | None, reason: str, hint: str) -> Blocker:
    blocker = blocker_at(node, reason, hint) if node and node.outputs else Blocker(name, "", reason, hint)
    blocker.tensor = name
    return blocker
