"""The child processes of a run. Each starts when first asked for, and may serve several runs with equal options."""

import dataclasses
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from trtready.backends.card_host import CardHost
from trtready.backends.machine import Machine, Product, probe
from trtready.options import Options
from trtready.output.store import digest_of
from trtready.output.versions import Version, version_of

if TYPE_CHECKING:
    from trtready.backends.onnxruntime import Runtime
    from trtready.backends.tensorrt.builder import EngineBuilder

BUILD_SECONDS = 4 * 3600
RUN_SECONDS = 600


class Workers:
    def __init__(self, target: Product, options: Options, model_bytes: int = 0) -> None:
        self.target, self._options, self._model_bytes = target, options, model_bytes
        self._children = ExitStack()
        self._digests: dict[tuple[Path, Version], Future[str]] = {}
        self.card = self._children.enter_context(CardHost(target, options.device, self._end_builder))
        """Where engines and the CUDA provider run. It and the builder take turns on the card."""
        self.threads = ThreadPoolExecutor(3)
        self.builder_thread = ThreadPoolExecutor(1)
        """Parses and builds, in the order asked. A child that it starts lives only as long as this thread."""

    def start(self) -> None:
        """Let the children import their libraries while the graph is worked on."""
        if self._options.build:
            _ = self.machine, self.builder
        if self._options.verify:
            _ = self.runtime

    def digest(self, path: Path) -> Future[str]:
        """Start hashing a file that this run wrote, unless that has been done since it last changed."""
        key = path, version_of(path)
        if key not in self._digests:
            self._digests[key] = self.threads.submit(digest_of, path)
        return self._digests[key]

    def free_card(self) -> None:
        """End every child that may hold the card."""
        self.card.close()
        self._end_builder()

    def _end_builder(self) -> None:
        if "builder" in vars(self):
            self.builder.leave_card()

    @property
    def log(self) -> str:
        """TensorRT's, if it was started."""
        return self.builder.log if "builder" in vars(self) else ""

    @cached_property
    def machine(self) -> Future[Machine]:
        return self.threads.submit(probe, self.target, self._options)

    @cached_property
    def builder(self) -> "EngineBuilder":
        from trtready.backends.tensorrt.builder import EngineBuilder

        options = dataclasses.replace(self._options, timeout=self._options.timeout or BUILD_SECONDS)
        builder = EngineBuilder(self.target, options, make_room=self.card.close, model_bytes=self._model_bytes)
        return self._children.enter_context(builder)

    @cached_property
    def runtime(self) -> "Runtime":
        from trtready.backends.onnxruntime import Runtime

        return self._children.enter_context(Runtime(self._options.timeout or RUN_SECONDS, self.card))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._children.close()
        self.threads.shutdown(cancel_futures=True)
        self.builder_thread.shutdown(cancel_futures=True)
