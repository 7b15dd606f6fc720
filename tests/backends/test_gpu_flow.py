"""The order of events on a GPU, with ONNX Runtime's CPU provider standing in for the engine.

The builds are real. None of this shows that an engine runs: `test_on_gpu.py` does that.
"""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest

import trtready
from tests import support
from trtready.backends import machine
from trtready.backends.child import ChildError
from trtready.backends.machine import Gpu, NvidiaDriver
from trtready.backends.stopwatch import Samples
from trtready.backends.tensorrt.engine import EngineDoesNotLoad, Interface
from trtready.cli import run
from trtready.report.codec import read_report
from trtready.report.findings import ShapeRange

pytestmark = pytest.mark.skipif(not machine.is_installed("rtx"), reason="TensorRT for RTX is not installed")

MODEL = support.model(
    "(float[batch, 8] x) => (float[batch, 8] y) { h = MatMul(x, w) y = Tanh(h) }", w=support.normal(8, 8)
)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Set `fault` to make the engine misbehave, and `median` for its speed."""
    state = SimpleNamespace(fault=None, median=1.0, runs=0, folder=tmp_path / "out")

    class Runner(contextlib.AbstractContextManager):
        interface = Interface({"x": "float32"}, {"x": [-1, 8]}, [{"x": ShapeRange([1, 8], [2, 8], [4, 8])}])

        def __init__(self, target, path, options):
            assert path.stat().st_size
            if state.fault == "load":
                raise EngineDoesNotLoad("the engine does not load")

        def run(self, feed):
            state.runs += 1
            if state.fault == "crash":
                raise ChildError("illegal memory access")
            return {"y": support.run(MODEL, feed)[0] + np.float32(state.fault == "values")}

        def close(self, *_):
            pass

        __exit__ = close

    class Timer(contextlib.nullcontext):
        def __init__(self, *_, **__):
            super().__init__(self)

        def call(self, function, *_):
            if function.__name__ != "time_engine":
                raise ChildError("the CUDA provider did not load")
            return Samples([state.median] * 10, [0.01], 1.0)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    monkeypatch.setattr(machine, "ask_driver", lambda: NvidiaDriver([Gpu(0, "NVIDIA L4", 89, 1)], "580", 13))
    monkeypatch.setattr("trtready.benchmark.Child", Timer)
    for module in ("pipeline.engine_check", "pipeline.timing", "api.bench", "backends.tensorrt.engine"):
        monkeypatch.setattr(f"trtready.{module}.EngineRunner", Runner)
    source = support.write(MODEL)
    state.prepare = lambda **options: trtready.prepare(
        source, output=state.folder, target="rtx", dim="batch=1:2:4", **options
    )
    return state


def test_the_engine_is_compared_and_timed_and_the_reference_is_named(gpu, capsys):
    report = gpu.prepare()
    assert (report.exit_status, report.stage("engine_check").status, gpu.runs) == (0, "passed", 3)
    assert any(
        "The CUDA provider does not run the original" in note and "(CPU) served" in note for note in report.notes
    )
    assert (report.benchmark.on_gpu, report.benchmark.points[0].shapes) == (True, {"x": [2, 8]})
    assert trtready.verify(gpu.folder).stage("engine_check").status == "passed"

    gpu.median = 1.2
    assert run(["bench", str(gpu.folder), "--baseline", str(gpu.folder / "report.json"), "--max-regression", "5%"]) == 1
    assert "from 1.00 to 1.20 ms (+20.0%): past the limit" in capsys.readouterr().out
    assert run(["bench", str(gpu.folder), "--dim", "batch=1,4"]) == 0
    assert "batch=4  TensorRT for RTX  1.20" in capsys.readouterr().out
    np.savez(gpu.folder.parent / "real.npz", x=support.normal(3, 8))
    assert trtready.bench(gpu.folder, inputs=[gpu.folder.parent / "real.npz"]).benchmark.points[0].shapes == {
        "x": [3, 8]
    }

    gpu.fault = "values"
    assert trtready.verify(gpu.folder).status == "mismatch"


@pytest.mark.parametrize(
    ("fault", "options", "outcome"),
    [
        ("values", {}, ("mismatch", 1)),
        ("crash", {}, ("mismatch", 1)),
        ("load", {}, ("prepared", 3)),
        ("load", {"verify": False}, ("prepared", 3)),
    ],
)
def test_a_bad_engine_is_never_delivered(gpu, fault, options, outcome):
    gpu.fault = fault
    report = gpu.prepare(**options)
    assert (report.status, report.exit_status) == outcome
    assert not (gpu.folder / "model.engine").exists()


def test_a_cached_engine_is_checked_once_there_is_a_gpu_and_timed_every_time(gpu, monkeypatch):
    with monkeypatch.context() as laptop:
        laptop.setattr(machine, "ask_driver", NvidiaDriver)
        assert gpu.prepare(cache=True, benchmark=False).stage("engine_check").status == "skipped"
    first = gpu.prepare(cache=True)
    assert (first.stage("engine_check").status, first.notes[-1]) == ("passed", "The engine came from the cache.")
    gpu.median, gpu.runs = 2.0, 0
    gpu.prepare(cache=True)
    second = read_report(gpu.folder / "report.json")
    assert (second.cached, gpu.runs, second.benchmark.points[0].subject.median) == (True, 0, 2.0)


def test_bench_without_a_gpu_says_where_to_run_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    (tmp_path / "model.engine").write_bytes(b"ftrt")
    assert [run(["bench", str(tmp_path / name)]) for name in ("model.engine", "absent")] == [3, 2]
    assert "on the GPU server" in capsys.readouterr().err
