"""Parse and build. This is the child's side of `builder.EngineBuilder`."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtready.backends.child import native_call, tell
from trtready.backends.child_errors import raise_if_machine_fault
from trtready.backends.machine import Gpu, Product
from trtready.backends.tensorrt.compat import RENAMED, Library, type_name
from trtready.backends.tensorrt.faults import Fault, clean, named_in, nodes_of
from trtready.backends.tensorrt.layers import LAYER_LIST, dropped_capabilities
from trtready.backends.tensorrt.readback.network import Network
from trtready.backends.tensorrt.readback.snapshot import snapshot
from trtready.errors import MachineError
from trtready.options import Options
from trtready.report.findings import Profile


@dataclass
class Port:
    """An input or output as TensorRT sees it."""

    name: str
    dtype: str
    """NumPy's name for the type."""
    shape: list[int] | None
    """A dynamic dimension is -1."""
    is_shape_tensor: bool


@dataclass
class Parsed:
    """The network's boundary, which is empty if there are faults."""

    faults: list[Fault] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    layers: int = 0


@dataclass
class Progress:
    """The builder's current phase, and an estimate from 0 to 1 of how far it is."""

    phase: str
    done: float


@dataclass
class Plan:
    """A serialised engine's size, and what TensorRT said of it."""

    bytes: int = 0
    log: list[str] = field(default_factory=list)
    layer_list: str = ""
    dropped: set[int] = field(default_factory=set)
    """The compute capabilities that the builder left out."""


class _State:
    library: Library
    options: Options
    model: Path
    network: Any = None
    parser: Any = None  # It owns the weights, so it must live as long as the network.


def start(target: Product, options: Options) -> str:
    _State.library, _State.options = Library(target, options.plugin), options
    return _State.library.version


def take_log() -> list[str]:
    lines, _State.library.lines[:] = list(_State.library.lines), []
    return lines


def parse(model: Path) -> Parsed:
    library = _State.library
    _State.parser = _State.network = None
    library.take_errors()
    network = library.new_network()
    parser = library.trt.OnnxParser(network, library.logger)
    with native_call():
        parsed = parser.parse_from_file(os.fsencode(model))
    if not parsed:
        logged = library.take_errors()
        raise_if_machine_fault("\n".join(logged))
        return Parsed(_parser_faults(parser, logged))
    _State.model, _State.network, _State.parser = model, network, parser
    return Parsed([], list(map(_port, _inputs(network))), list(map(_port, _outputs(network))), network.num_layers)


def build(
    profiles: list[Profile], path: Path | None, gpu: Gpu | None, report_progress: bool
) -> tuple[list[Fault], Plan]:
    library, network = _State.library, _State.network
    library.remarks.clear()
    config = library.new_config(_State.options, gpu)
    for profile in profiles or [{}]:
        native_profile = library.builder.create_optimization_profile()
        for tensor in _inputs(network):
            if problem := _set_range(native_profile, tensor, profile):
                return [Fault("build", problem, tensors=[tensor.name])], Plan()
        config.add_optimization_profile(native_profile)
    if report_progress:
        config.progress_monitor = monitor = _monitor(library.trt)  # noqa: F841 - It must outlive the build.
    with library.timing_cache(config, _State.options.timing_cache), native_call():
        plan = library.builder.build_serialized_network(network, config)
    if plan is None:
        return _builder_faults(network, library.take_errors()), Plan()
    if path:
        try:
            path.write_bytes(plan)
        except OSError as error:
            raise MachineError(f"cannot write the engine to {path}: {error.strerror}") from None
    logged = next((remark for remark in library.remarks if LAYER_LIST in remark), "")
    layer_list = logged or (_inspect(plan) if gpu else "")
    return [], Plan(plan.nbytes, list(library.lines), layer_list, dropped_capabilities(library.remarks))


def _inspect(plan: Any) -> str:
    """The layer list from the engine inspector, or nothing if the engine is not for this GPU."""
    library = _State.library
    runtime = library.new_runtime(trusted=_State.options.version_compatible)
    engine = runtime.deserialize_cuda_engine(plan)
    library.take_errors()
    return "" if engine is None else library.inspect(engine)


def read_network() -> Network:
    """The parsed network as data. The errors that reading logs, for attributes that an input overrides, are dropped."""
    library = _State.library
    try:
        return snapshot(library.trt, _State.network, _State.model.parent)
    finally:
        library.errors.clear()
        library.lines.clear()


def _inputs(network: Any) -> list[Any]:
    return [network.get_input(index) for index in range(network.num_inputs)]


def _outputs(network: Any) -> list[Any]:
    return [network.get_output(index) for index in range(network.num_outputs)]


def _port(tensor: Any) -> Port:
    dims = tensor.shape
    shape = list(dims) if dims.__len__() >= 0 else None
    return Port(tensor.name, type_name(tensor.dtype), shape, tensor.is_shape_tensor)


def _set_range(native_profile: Any, tensor: Any, profile: Profile) -> str | None:
    """Give an input its range in an optimisation profile. Return what is wrong, if anything."""
    given = profile.get(tensor.name) or profile.get(tensor.name.removeprefix(RENAMED))
    try:
        if tensor.is_shape_tensor:
            if not given or not given.values:
                return f"input '{tensor.name}' decides a shape, so the profile must give the range of its values"
            native_profile.set_shape_input(tensor.name, given.min, given.opt, given.max)
        elif -1 in tensor.shape:
            if not given or given.values:
                return f"input '{tensor.name}' is dynamic, so the profile must give the range of its shapes"
            native_profile.set_shape(tensor.name, given.min, given.opt, given.max)
    except (ValueError, RuntimeError, TypeError) as error:
        return clean("; ".join(_State.library.take_errors()) or str(error))
    return None


def _parser_faults(parser: Any, logged: list[str]) -> list[Fault]:
    faults = []
    for complaint in map(parser.get_error, range(parser.num_errors)):
        name, op, message = complaint.node_name(), complaint.node_operator(), clean(complaint.desc())
        if message in ("false", "") or "Plugin not found" in message:
            message = f"TensorRT has no importer or plugin for {op}"
        on_node = bool(op) and complaint.node() >= 0
        fault = Fault("parse", message, [name] if on_node and name else [], op, complaint.node() if on_node else None)
        if fault not in faults:
            faults.append(fault)
    return faults or [Fault("parse", clean("; ".join(logged)) or "the parser gave no reason")]


def _builder_faults(network: Any, logged: list[str]) -> list[Fault]:
    """The fault that the builder logged. The first message is the cause, though a later one may name the layer."""
    owners: dict[str, list[str]] = {}
    for layer in map(network.get_layer, range(network.num_layers)):
        nodes = nodes_of(layer.metadata)
        owners.update({node: [node] for node in nodes})
        owners.setdefault(layer.name, nodes)
    logged = [message for message in logged if "cudaError 35" not in message] or logged  # RTX needs no driver.
    raise_if_machine_fault(logged[0] if logged else "")
    said = "\n".join(logged)
    boundary = {tensor.name: [tensor.name] for tensor in _inputs(network) + _outputs(network)}
    message = clean(logged[0]) if logged else "the builder gave no reason"
    return [Fault("build", message, named_in(said, owners), tensors=named_in(message, boundary))]


def _monitor(trt: Any) -> Any:
    phases: dict[str, tuple[int, int]] = {}

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            phases[phase_name] = (0, max(num_steps, 1))
            self._report(phase_name)

        def step_complete(self, phase_name: str, step: int) -> bool:
            if phase_name in phases:
                phases[phase_name] = (step + 1, phases[phase_name][1])
                self._report(phase_name)
            return True

        def phase_finish(self, phase_name: str) -> None:
            phases.pop(phase_name, None)

        def _report(self, phase_name: str) -> None:
            done = 0.0
            for step, steps in reversed(list(phases.values())):
                done = min((step + done) / steps, 1.0)
            tell(Progress(phase_name, done))

    return Monitor()
