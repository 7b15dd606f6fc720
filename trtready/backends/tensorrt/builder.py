"""NVIDIA's parser and builder, in a child process that is started early and replaced when it dies."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, TypeVar

from trtready.backends.child import Child, ChildDied, ChildError, ChildTimeout, Service
from trtready.backends.closable import Closable
from trtready.backends.machine import (
    MODULES,
    RTX_CAPABILITIES,
    Gpu,
    Product,
    dotted,
    on_device,
    rtx_capabilities,
)
from trtready.backends.tensorrt import build_child
from trtready.backends.tensorrt.build_child import Parsed, Plan, Port, Progress
from trtready.backends.tensorrt.faults import Fault, clean
from trtready.backends.tensorrt.layers import with_log
from trtready.backends.tensorrt.readback.network import Network, Unreadable
from trtready.errors import MachineError
from trtready.options import Options
from trtready.report import TITLES, Engine
from trtready.report.findings import Profile

__all__ = ["Built", "EngineBuilder", "Fault", "Parsed", "Port", "Progress", "Unreadable"]

_LARGE_MODEL = 200 << 20
"""The builder copies the weights several times. Past this many bytes, huge pages make that faster; below, slower."""

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class Built:
    """The result of a build."""

    faults: list[Fault]
    engine: Engine | None = None
    """Set exactly when there are no faults."""


class EngineBuilder(Closable):
    """TensorRT's parser and builder. Call `parse`, then `read_back` and `build` in any order, as often as needed.

    A model's faults come back as data, crashes and time-outs included. The machine's and our own are raised.
    """

    def __init__(
        self,
        target: Product,
        options: Options,
        gpu: Gpu | None = None,
        make_room: Callable[[], None] = lambda: None,
        model_bytes: int = 0,
    ) -> None:
        """`gpu` is the card that `machine.probe` found. It may be set later, before `build`.

        `make_room` ends whichever other process of ours holds the card.
        """
        self._make_room, self._may_hold_card = make_room, False
        self.target = target
        self.gpu = gpu
        self._options = options
        self._listener: Callable[[Progress], None] | None = None
        self._model: Path | None = None
        self._lines: list[str] = []
        self._version = ""
        environment = on_device(options.device)
        if model_bytes > _LARGE_MODEL:
            environment["GLIBC_TUNABLES"] = os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
        preload = (build_child.__name__, MODULES[target])
        self._service = Service(options.timeout, self._hear, environment, preload, self._set_up)

    @property
    def version(self) -> str:
        if not self._version:
            self._service.ready()
        return self._version

    @property
    def log(self) -> str:
        """What TensorRT has logged so far."""
        return "".join(line + "\n" for line in self._lines)

    def parse(self, model: Path) -> Parsed:
        self._model = None
        try:
            parsed = self._call(build_child.parse, model.absolute())
        except ChildError as error:
            return Parsed([self._crash("parser", error)])
        self._model = None if parsed.faults else model
        return parsed

    def build(
        self, profiles: list[Profile], engine: Path | None = None, listener: Callable[[Progress], None] | None = None
    ) -> Built:
        """Build the model that was parsed last. Without a path, the engine is thrown away."""
        self._listener = listener
        try:
            faults, plan = self._call(
                build_child.build, profiles, engine and engine.absolute(), self.gpu, listener is not None
            )
        except ChildError as error:
            faults, plan = [self._crash("builder", error)], Plan()
        return Built(faults, None if faults else self._describe(plan))

    def read_network(self) -> Network:
        """Return the parsed network's layers as plain data."""
        try:
            return self._call(build_child.read_network)
        except ChildError as error:
            raise Unreadable(f"the network cannot be read back: {error}") from None

    def read_back(self, destination: Path) -> None:
        """Write the parsed network as an ONNX model, which finds its weights only in the parsed model's folder."""
        from trtready.backends.tensorrt.readback.translate import write_model

        write_model(self.read_network(), destination)

    def cancel(self) -> None:
        """Stop a build that another thread is waiting for. That thread gets `ChildCancelled`."""
        self._service.restart()

    def leave_card(self) -> None:
        """End the child if it has worked, since TensorRT keeps the card until then. The next call must be `parse`."""
        if self._may_hold_card:
            self._model, self._may_hold_card = None, False
            self._service.child.close()

    def close(self) -> None:
        self._service.close()

    def _hear(self, progress: Progress) -> None:
        if self._listener:
            self._listener(progress)

    def _set_up(self, child: Child) -> None:
        """Load TensorRT in a new child, and parse the model that the last one had."""
        try:
            self._version = child.call(build_child.start, self.target, self._options)
        except ChildError as error:
            raise MachineError(f"{TITLES[self.target]} does not start ({error}): run `trtready doctor`") from None
        if self._model:
            child.call(build_child.parse, self._model.absolute())

    def _call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a function in the child, and collect what TensorRT logged meanwhile."""
        self._make_room()
        self._may_hold_card = True
        child = self._service.ready()
        try:
            return child.call(function, *args, **kwargs)
        finally:
            if child.alive:  # It is not after an interrupt, so nothing raised here can hide one.
                self._lines += child.call(build_child.take_log)

    def _crash(self, who: str, error: ChildError) -> Fault:
        if isinstance(error, ChildDied):
            self._lines += self._service.child.output().splitlines()[-20:]
        message = f"TensorRT's {who} stopped: {clean(str(error))}"
        return Fault("timeout" if isinstance(error, ChildTimeout) else "crash", message)

    def _describe(self, plan: Plan) -> Engine:
        options, version = self._options, self._version
        if self.target == "rtx":
            asked = rtx_capabilities(options, self.gpu) or RTX_CAPABILITIES[1:]
            capabilities = [capability for capability in asked if capability not in plan.dropped]
            where = (
                f"TensorRT for RTX {version} on compute capability {', '.join(map(dotted, capabilities))}; "
                "not classic TensorRT or Triton"
            )
        else:
            capabilities = [self.gpu.capability] if self.gpu else []
            cards = {
                "ampere+": "Ampere and later GPUs",
                "same-compute-capability": "GPUs of the same compute capability",
            }
            card = cards.get(options.hardware_compatible or "", str(self.gpu or "the GPU that built it"))
            where = f"TensorRT {version}{' or later' if options.version_compatible else ''} on {card}"
        engine = Engine(self.target, version, where, plan.bytes, self.gpu.name if self.gpu else None, capabilities)
        return with_log(engine, plan.log, plan.layer_list)
