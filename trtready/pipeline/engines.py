"""Give the engine check its engines: the delivered one, and others built for parts of the model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from trtready.backends.child import ChildError
from trtready.backends.onnxruntime import RunError
from trtready.backends.tensorrt.engine import EngineRunner
from trtready.checks.engine import Engines
from trtready.checks.runnable import Runner
from trtready.graph import Model
from trtready.inputs import Arrays
from trtready.outcome import Outcome
from trtready.pipeline.blame import build_part
from trtready.pipeline.context import Context
from trtready.report.findings import Profile


def engines_of(context: Context, delivered: Path, profiles: Sequence[Profile]) -> Engines:
    @contextmanager
    def open_part(part: Model) -> Iterator[Runner]:
        engine = context.scratch / "part.engine"
        if faults := build_part(context, part, profiles, engine):
            raise RunError(faults[0].message)
        with _opened(context, engine) as runner:
            yield runner

    return Engines(lambda: _opened(context, delivered), open_part)


def load_engine(context: Context, engine: Path) -> Outcome[None]:
    """Stand in for the engine check under --no-verify. An engine that does not load on this GPU is never ready."""
    with _opened(context, engine):
        return Outcome("skipped", "--no-verify was given", skip="not_asked")


class _Engine:
    def __init__(self, runner: EngineRunner) -> None:
        self._runner = runner

    def run(self, feed: Arrays) -> Arrays:
        try:
            return self._runner.run(feed)
        except ChildError as error:
            raise RunError(str(error)) from None


@contextmanager
def _opened(context: Context, engine: Path) -> Iterator[Runner]:
    with EngineRunner(context.workers.target, engine, context.options, context.workers.card) as runner:
        yield _Engine(runner)
