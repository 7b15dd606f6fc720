"""Run ONNX models on ONNX Runtime or on ONNX's reference evaluator, in a child process."""

import functools
import itertools
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np

from trtready.backends import mapped
from trtready.backends.arena import Arena, Arrays
from trtready.backends.card_host import CardHost
from trtready.backends.child import Child, ChildError, ChildTimeout, LibraryError, Service
from trtready.backends.closable import Closable
from trtready.serialised import SerialisedModel

Provider = Literal["cpu", "cuda", "reference"]

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
NAMES: dict[Provider, str] = {
    "cpu": "ONNX Runtime (CPU)",
    "cuda": "ONNX Runtime (CUDA)",
    "reference": "onnx.reference",
}

_MANY_WEIGHTS = 1 << 26
_LARGE_OUTPUTS = 1 << 23
"""The parent needs room to compare this many bytes, so the run's memory is given back first."""
_NICENESS = 5
_MOST_THREADS = 32

_loaded: dict[int, Callable[[Arrays], Arrays]] = {}
_weights: dict[int, set[mapped.Region]] = {}
"""Where each large model's weights are mapped. Only those of the one that is running stay in memory."""


class RunError(Exception):
    """The runtime refused the model or the inputs, crashed, or took too long."""


class RunTimeout(RunError):
    """The runtime took too long."""


_arena = functools.cache(Arena)


def open_session(
    model: SerialisedModel,
    provider: Provider = "cpu",
    *,
    tf32: bool = False,
    optimise: bool = False,
    stream: int = 0,
) -> Any:
    """Return an `InferenceSession`, in a child. It raises where the CUDA provider would fall back to the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.fsencode(model.folder))
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # The file's own order frees each tensor soon. The default may make all constants first.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = False
        if sys.platform == "linux":  # Given no number, it pins each thread to a core, which the builder may be using.
            options.intra_op_num_threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        _arena().join(options)
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[Any] = [CPU]
    if provider == "cuda":
        onnxruntime.preload_dlls()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        settings = {"use_tf32": str(int(tf32))}
        providers.insert(0, (CUDA, settings | ({"user_compute_stream": str(stream)} if stream else {})))
    session = onnxruntime.InferenceSession(model.content, options, providers=providers, enable_fallback=False)
    session.disable_fallback()  # Older releases ignore the keyword.
    if provider == "cuda" and CUDA not in session.get_providers():
        raise LibraryError("the CUDA provider did not load: `trtready doctor` says why")
    return session


def nodes_on_cpu(session: Any) -> list[str]:
    """The nodes that a CUDA session left to the CPU, each as `name (operator)`. Older releases do not say."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return []
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == CPU]
    return [f"{node.name} ({node.op_type})" for part in parts for node in part.get_nodes()]


@dataclass(eq=False)
class Session:
    """A loaded model."""

    runtime: "Runtime"
    key: int
    model: SerialisedModel
    provider: Provider
    on_cpu: list[str] = field(default_factory=list)
    """The nodes that the CUDA provider left to the CPU."""
    child: Child | None = None
    """The process that holds it. It is loaded again if that one has been replaced."""

    def run(self, feed: Arrays) -> Arrays:
        return self.runtime.run(self, feed)

    def load_into(self, child: Child) -> None:
        self.on_cpu = child.call(_load, self.key, self.model, self.provider)
        self.child = child

    def close(self) -> None:
        if self.child is not None and self.child.alive:
            self.runtime.unload(self)
        self.child = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):
            self.close()


class Runtime(Closable):
    """ONNX Runtime and onnx.reference, in one child process that serves many sessions.

    Those on the CUDA provider run in the process of `card`.
    """

    def __init__(self, timeout: float | None = None, card: CardHost | None = None) -> None:
        self._timeout, self._card = timeout, card
        self._keys = itertools.count()
        self._service = Service(
            timeout, preload=(__name__, "onnxruntime"), setup=lambda child: child.call(_yield_to_the_builder)
        )

    def load(self, model: SerialisedModel, provider: Provider = "cpu") -> Session:
        session = Session(self, next(self._keys), model, provider)
        self._call_with(session)
        return session

    def run(self, session: Session, feed: Arrays) -> Arrays:
        outputs: Arrays = self._call_with(session, _run, session.key, feed)
        return outputs

    def unload(self, session: Session) -> None:
        if self._card and session.provider == "cuda":
            self._card.unload(session, _unload, session.key)
        else:
            self.call(_unload, session.key)

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Run a function in the child."""
        with _as_run_errors():
            return self._service.call(function, *arguments)

    def close(self) -> None:
        self._service.close()

    def _call_with(self, session: Session, function: Callable[..., Any] | None = None, *arguments: object) -> Any:
        """Load the session where it is not loaded, and run the function in its process."""
        with _as_run_errors():
            if self._card and session.provider == "cuda":
                return self._card.call(session, self._timeout, function, *arguments)
            child = self._service.ready()
            if session.child is not child:
                session.load_into(child)
            return child.call(function, *arguments) if function else None


@contextmanager
def _as_run_errors() -> Iterator[None]:
    try:
        yield
    except ChildTimeout as error:
        raise RunTimeout(str(error)) from None
    except ChildError as error:
        raise RunError(_tidy(str(error))) from None


def _tidy(message: str) -> str:
    """Drop ONNX Runtime's error codes and C++ source locations."""
    message = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", message)
    message = re.sub(r"\S+\.(?:cc|h|cu):\d+ .*?\) (?:const )?(?:\[with .*?\] )?", "", message)
    return " ".join(message.split())[:400]


def _yield_to_the_builder() -> None:
    """The builder, which runs meanwhile on one core, takes longest. So it comes first."""
    if hasattr(os, "nice"):
        os.nice(_NICENESS)


def _load(key: int, model: SerialisedModel, provider: Provider) -> list[str]:
    if provider == "reference":
        _loaded[key] = _evaluator(model)
        return []
    before = mapped.mapped_files()
    session = open_session(model, provider)
    weights = mapped.mapped_files() - before if provider == "cpu" else set()
    if sum(length for _, length in weights) > _MANY_WEIGHTS:
        _weights[key] = weights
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
    """Return the outputs. A sequence becomes its members, `name[0]` and on, and an empty optional is left out."""
    mapped.let_go(region for other, regions in _weights.items() if other != key for region in regions)
    flat: Arrays = {}
    for name, result in _arena().run(_loaded[key], feed).items():
        if isinstance(result, list):
            flat.update({f"{name}[{index}]": np.asarray(item) for index, item in enumerate(result)})
        elif result is not None:
            flat[name] = np.asarray(result)
    if sum(array.nbytes for array in flat.values()) > _LARGE_OUTPUTS:
        _arena().empty()
    return flat


def _unload(key: int) -> None:
    _weights.pop(key, None)
    _loaded.pop(key, None)
    _arena().empty()
