"""Run ONNX models on ONNX Runtime or on ONNX's reference evaluator, in a child process."""

import itertools
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from trtready.backends.child import Child, ChildDied, ChildError
from trtready.serialised import SerialisedModel

Arrays = dict[str, NDArray[Any]]
Provider = Literal["cpu", "cuda", "reference"]

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
NAMES: dict[Provider, str] = {
    "cpu": "ONNX Runtime (CPU)",
    "cuda": "ONNX Runtime (CUDA)",
    "reference": "onnx.reference",
}

_loaded: dict[int, Callable[[Arrays], Arrays]] = {}


class RunError(Exception):
    """The runtime refused the model or the inputs, crashed, or took too long."""


def open_session(
    model: SerialisedModel,
    provider: Provider = "cpu",
    *,
    device: int = 0,
    tf32: bool = False,
    optimise: bool = False,
    stream: int = 0,
) -> Any:
    """Call this in a child. It raises rather than let the CUDA provider turn into the CPU in silence."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(model.folder))
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[Any] = [CPU]
    if provider == "cuda":
        onnxruntime.preload_dlls()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        settings = {"device_id": str(device), "use_tf32": str(int(tf32))}
        providers.insert(0, (CUDA, settings | ({"user_compute_stream": str(stream)} if stream else {})))
    session = onnxruntime.InferenceSession(model.content, options, providers=providers, enable_fallback=False)
    if provider == "cuda" and CUDA not in session.get_providers():
        raise RuntimeError("the CUDA provider did not load: `trtready doctor` says why")
    return session


def nodes_on_cpu(session: Any) -> list[str]:
    """Call this in a child, on a CUDA session. Each entry is `name (operator)`."""
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == CPU]
    return [f"{node.name} ({node.op_type})" for part in parts for node in part.get_nodes()]


@dataclass
class Session:
    """A loaded model. `on_cpu` lists the nodes that the CUDA provider left to the CPU."""

    runtime: "Runtime"
    key: int
    model: SerialisedModel
    provider: Provider
    on_cpu: list[str] = field(default_factory=list)
    child: Child | None = None

    def run(self, feed: Arrays) -> Arrays:
        return self.runtime.run(self, feed)

    def close(self) -> None:
        if self.child is not None and self.child.alive:
            self.child.call(_unload, self.key)
        self.child = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):
            self.close()


class Runtime:
    """One child for many sessions. It starts at once, so that its imports overlap other work, and restarts."""

    def __init__(self, timeout: float | None = None, device: int = 0) -> None:
        self._timeout, self._device = timeout, device
        self._keys = itertools.count()
        self._child = self._start()

    def load(self, model: SerialisedModel, provider: Provider = "cpu") -> Session:
        session = Session(self, next(self._keys), model, provider)
        self._open(session)
        return session

    def run(self, session: Session, feed: Arrays) -> Arrays:
        if session.child is not self._child:
            self._open(session)
        outputs: Arrays = self.call(_run, session.key, feed)
        return outputs

    def _start(self) -> Child:
        return Child(self._timeout, preload=(__name__, "onnxruntime"))

    def _open(self, session: Session) -> None:
        arguments = session.key, session.model, session.provider, self._device
        session.on_cpu = self.call(_load, *arguments)
        session.child = self._child

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Run a function in the child."""
        try:
            return self._child.call(function, *arguments)
        except ChildError as error:
            if isinstance(error, ChildDied):
                self._child.close()
                self._child = self._start()
            raise RunError(_tidy(str(error))) from None

    def close(self) -> None:
        self._child.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _tidy(message: str) -> str:
    """Drop ONNX Runtime's error codes and C++ source locations."""
    message = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", message)
    message = re.sub(r"\S+\.(?:cc|h|cu):\d+ .*?\) (?:const )?(?:\[with .*?\] )?", "", message)
    return " ".join(message.split())[:400]


def _load(key: int, model: SerialisedModel, provider: Provider, device: int) -> list[str]:
    if provider == "reference":
        _loaded[key] = _evaluator(model)
        return []
    session = open_session(model, provider, device=device)
    names = [output.name for output in session.get_outputs()]
    wanted = {entry.name for entry in session.get_inputs()}

    def run(feed: Arrays) -> Arrays:
        given = {name: array for name, array in feed.items() if name in wanted}
        return dict(zip(names, session.run(None, given), strict=True))

    _loaded[key] = run
    return nodes_on_cpu(session) if provider == "cuda" else []


def _evaluator(model: SerialisedModel) -> Callable[[Arrays], Arrays]:
    import onnx
    from onnx.reference import ReferenceEvaluator

    proto = onnx.ModelProto.FromString(model.content)
    for tensor in proto.graph.initializer:
        if tensor.external_data:
            place = {entry.key: entry.value for entry in tensor.external_data}
            with (model.folder / place["location"]).open("rb") as file:
                file.seek(int(place["offset"]))
                tensor.raw_data = file.read(int(place["length"]))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    evaluator = ReferenceEvaluator(proto)

    def run(feed: Arrays) -> Arrays:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            results: Any = evaluator.run(None, feed)
        return dict(zip(evaluator.output_names, results, strict=True))

    return run


def _run(key: int, feed: Arrays) -> Arrays:
    """A sequence comes back as its members, `name[0]` and on. An empty optional does not come back."""
    flat: Arrays = {}
    for name, result in _loaded[key](feed).items():
        if isinstance(result, list):
            flat.update({f"{name}[{index}]": np.asarray(item) for index, item in enumerate(result)})
        elif result is not None:
            flat[name] = np.asarray(result)
    return flat


def _unload(key: int) -> None:
    _loaded.pop(key, None)
