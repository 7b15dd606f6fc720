"""Running and timing an engine, on the simulated GPU."""

import shlex

import numpy as np
import pytest

import trtready
from tests import support
from trtready.backends import machine
from trtready.backends.child import ChildError
from trtready.backends.tensorrt.compat import Library
from trtready.backends.tensorrt.engine import EngineRunner
from trtready.backends.timing import Method
from trtready.benchmark import Baselines, benchmark_engine
from trtready.errors import OutOfMemory
from trtready.options import Options
from trtready.report.codec import to_json
from trtready.serialised import SerialisedModel

MIB = 2**20 // 4
"""The float32 elements in one MiB."""
HERE = machine.Machine("rtx", machine.Gpu(0, "Simulated GPU", 89, 2048))


@pytest.fixture
def engine_of(simulated_gpu, tmp_path):
    def build(text, **options):
        model = support.write(support.model(text))
        trtready.prepare(model, output=tmp_path / "out", target="rtx", verify=False, benchmark=False, **options)
        return tmp_path / "out" / "model.engine"

    return build


def timed(engine, feed, model=None):
    return benchmark_engine(HERE, engine, model and Baselines(model, model), {"": feed}, Options(), Method(0, 0, 2))


def test_every_way_to_run_out_of_memory_says_so(simulated_gpu, engine_of):
    engine = engine_of("(float[n] x) => (float[n] y) { y = Neg(x) }", dim=f"n=1:1:{3 * MIB}")
    for failure, size in [
        ("memory_at_load", 1),
        ("memory_for_context", 1),
        ("memory_in_run", 1),
        ("", 3 * MIB),  # The input does not fit.
        ("", MIB),  # The output does not.
    ]:
        simulated_gpu.set(failure=failure, memory_mib=2)
        feed = {"x": np.ones(size, np.float32)}
        with pytest.raises(OutOfMemory, match="the GPU"), EngineRunner("rtx", engine, Options()) as runner:
            runner.run(feed)
        with pytest.raises(OutOfMemory, match="the GPU"):
            timed(engine, feed)


def test_no_memory_for_an_output_that_is_sized_by_data(simulated_gpu, engine_of):
    engine = engine_of("(float[4] x) => (int64[1, k] y) { y = NonZero(x) }")
    simulated_gpu.set(memory_mib=4, fault="outputs['y'] = np.zeros((1, 2**20))")
    with pytest.raises(OutOfMemory, match="the GPU"):
        timed(engine, {"x": np.ones(4, np.float32)})


def test_the_engine_runs_again_after_a_crash(simulated_gpu, engine_of):
    engine = engine_of("(float[1] x) => (float[1] y) { y = Neg(x) }")
    simulated_gpu.set(failure="crash")
    with EngineRunner("rtx", engine, Options()) as runner:
        with pytest.raises(ChildError, match="crashed"):
            runner.run({"x": np.float32([1])})
        simulated_gpu.set(failure="")
        assert runner.run({"x": np.float32([1])})["y"] == -1


def test_timing_goes_on_without_a_cuda_graph_and_without_the_provider(simulated_gpu, engine_of):
    """The provider needs room for the tensor in the middle, which a simulated engine does not."""
    text = (
        f"(float[1] x) => (float[1] y) <int64[1] n = {{{8 * MIB}}}> {{ e = Expand(x, n) s = Sin(e) y = ReduceMax(s) }}"
    )
    engine = engine_of(text)
    simulated_gpu.set(capturable=False, memory_mib=4)
    result = timed(engine, {"x": np.float32([1])}, SerialisedModel.read(engine.with_name("model.onnx")))
    (point,) = result.points
    assert (point.subject.median, point.subject.cuda_graph, point.baseline) == (20, False, None)
    assert "memory" in result.notes[0]


def test_an_input_that_is_also_an_output_keeps_its_name(simulated_gpu, tmp_path):
    model = support.write(support.model("(float[n, 2] x) => (float[n, 2] y, float[n, 2] x) { y = Neg(x) }"))
    folder = tmp_path / "out"
    report = trtready.prepare(model, output=folder, target="rtx", dim="n=1:2:4")
    assert (report.status, report.stage("engine_check").status) == ("ready", "passed")
    assert "--optShapes=__x:2x2" in shlex.split(report.trtexec)

    result = trtready.bench(folder, baseline=folder, dim="n=2")
    (point,) = result.benchmark.points
    assert (point.shapes, point.speedup, result.exit_status) == ({"x": [2, 2]}, 2, 0)

    point.shapes = {"__x": [3, 2]}  # Older baselines hold the engine's name.
    (tmp_path / "old.json").write_text(to_json(result))
    again = trtready.bench(folder / "model.engine", baseline=tmp_path / "old.json", shapes="__x:3x2")
    assert (again.benchmark.points[0].shapes, len(again.changes)) == ({"x": [3, 2]}, 1)


def test_a_release_without_aliased_tensors_has_none():
    assert Library.aliased_input(None, object(), "y") is None


def test_bench_refuses_an_option_of_prepare():
    with pytest.raises(TypeError, match="precision"):
        trtready.bench("model.engine", precision="fp16")
