import contextlib
import io
import json
import logging
from dataclasses import dataclass

import pytest

from tests.simulated_gpu.fixture import simulated_gpu  # noqa: F401 - A fixture.
from tests.support import write
from trtready.api.prepare import run_prepare
from trtready.cli import run
from trtready.options import Options
from trtready.pipeline.workers import Workers
from trtready.repairs.catalogue import all_rules
from trtready.rewrite.rule import Phase, Rule
from trtready.target import Target, limits


class _FaultHandler(logging.Handler):
    expected = None

    def emit(self, record):
        if self.expected is None:
            pytest.fail(self.format(record))
        self.expected.append(self.format(record))


@pytest.fixture(autouse=True)
def _internal_faults_fail_the_test():
    handler = _FaultHandler(logging.ERROR)
    logging.getLogger("trtready").addHandler(handler)
    yield handler
    logging.getLogger("trtready").removeHandler(handler)


@pytest.fixture
def internal_faults(_internal_faults_fail_the_test):
    """For a test that plants a bug: the logged tracebacks, which would fail any other test."""
    _internal_faults_fail_the_test.expected = []
    return _internal_faults_fail_the_test.expected


@pytest.fixture(scope="session")
def workers():
    with Workers("rtx", Options()) as shared:
        yield shared


@pytest.fixture
def prepare(workers, tmp_path):
    """The whole pipeline into tmp_path/out, with child processes that the tests share."""

    def call(model, **options):
        path = write(model) if hasattr(model, "graph") else model
        defaults = {"output": tmp_path / "out", "target": "rtx", "benchmark": False}
        return run_prepare(path, Options(**defaults | options), workers=workers)

    return call


@pytest.fixture
def plant(monkeypatch):
    """Adds the rule "planted", which replaces nodes of these operators by what the function returns."""

    def add(ops, function, kind="exact", phase=Phase.PATTERN):
        planted = Rule("planted", kind, "Wrong.", "test", phase, tuple(ops.split()), on_node=function)
        rules = all_rules() | {"planted": planted}
        monkeypatch.setattr("trtready.pipeline.graph_stage.all_rules", lambda: rules)

    return add


@pytest.fixture
def without_silent_limits(monkeypatch):
    """The tables do not know what the parser misreads, so only a check can find it."""
    silent = {limit.name for limit in limits().values() if limit.silent} - {"misread_by_parser"}
    monkeypatch.setattr("trtready.pipeline.graph_stage.Target", lambda name, _: Target(name, silent))


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def report(self):
        return json.loads(self.out)

    def assert_refused(self, *words):
        assert (self.status, self.out, self.err.count("\n")) == (2, "", 1), self
        assert all(word in self.err for word in words), self.err


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """The command line, in this process and in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = run(list(map(str, arguments)))
        return Outcome(status, out.getvalue(), err.getvalue())

    return call
