"""Build, run and time engines: on the machine's own GPU, or else on the simulated one, which shows control flow only.

Each test runs for every TensorRT that can use the card.
"""

import functools
import statistics

import ml_dtypes
import numpy as np
import pytest

import trtready
from trtready.backends import machine
from trtready.backends.child import Child
from trtready.backends.tensorrt.builder import EngineBuilder
from trtready.backends.tensorrt.engine import EngineRunner
from trtready.options import Options
from trtready.report.codec import to_json
from trtready.report.findings import ShapeRange

pytestmark = pytest.mark.gpu

DENSE = "g (float[batch, 512] x) => (float[batch, 512] y) { h = MatMul(x, w) y = Relu(h) }"
WEIGHTS = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)

# Copies that take about 1 ms each are timed by the harness, and all together between one pair of events.
OVERHEAD = """
from cuda.bindings import driver
from trtready.backends import cuda
from trtready.backends.child import tell
from trtready.backends.timing import Method, measure

cuda.Card().use()
stream, buffers, most = cuda.Stream(), cuda.Buffers(), 1 << 30
source, target = buffers.get(0, most), buffers.get(1, most)
def plain(size, count):
    start, end = stream.new_event(), stream.new_event()
    stream.record(start)
    for _ in range(count):
        driver.cuMemcpyDtoDAsync(target, source, size, stream.handle)
    stream.record(end)
    return stream.between(start, end) / count
size = int(most / max(plain(most, 50), 1))
timed = measure(lambda handle: driver.cuMemcpyDtoDAsync(target, source, size, handle), stream, Method(seconds=1))
tell((timed.compute, plain(size, 1000)))
"""


@functools.cache
def has_a_card():
    """A card that does not answer counts, so that its tests are never simulated in silence."""
    driver = machine.ask_driver()
    return bool(driver.gpus or driver.fault)


@pytest.fixture(params=["tensorrt", "rtx"])
def here(request):
    if not has_a_card():
        if request.param == "tensorrt":
            pytest.skip("classic TensorRT needs a real GPU")
        request.getfixturevalue("simulated_gpu").set(tf32=True, half=True)
        return machine.probe("rtx", Options(require_gpu=True))
    try:
        return machine.probe(request.param, Options(require_gpu=True))
    except trtready.MachineError as error:
        pytest.skip(str(error))


@pytest.fixture
def engine(here, saved, tmp_path):
    def build(text, profiles=()):
        with EngineBuilder(here.target, Options(), here.gpu) as builder:
            assert not builder.parse(saved(text)).faults
            assert not builder.build(list(profiles), tmp_path / "model.engine").faults
        return EngineRunner(here.target, tmp_path / "model.engine", Options())

    return build


@pytest.mark.parametrize(
    "options",
    [{}, {"tf32": False}, {"precision": "fp16"}, {"precision": "int8", "calibration": {"x": WEIGHTS[:64]}}],
    ids=["tf32", "float32", "fp16", "int8"],
)
def test_prepare_compares_and_times_the_engine(here, saved, tmp_path, options):
    model, folder = saved(DENSE, 21, w=WEIGHTS), tmp_path / "out"
    report = trtready.prepare(model, output=folder, target=here.target, dim="batch=1:8:32", require_gpu=True, **options)
    assert (report.exit_status, report.stage("engine_check").status) == (0, "passed")
    assert "CUDA" in report.stage("engine_check").reason
    (point,) = report.benchmark.points
    assert report.benchmark.on_gpu
    assert 0 < point.subject.min <= point.subject.median <= point.subject.with_copies
    assert point.baseline.median > 0
    assert trtready.verify(folder).stage("engine_check").status == "passed"


def test_bench_sweeps_and_catches_a_regression(here, saved, tmp_path):
    folder = tmp_path / "out"
    trtready.prepare(
        saved(DENSE, 21, w=WEIGHTS), output=folder, target=here.target, dim="batch=1:8:32", benchmark=False
    )
    result = trtready.bench(folder / "model.engine", target=here.target, dim="batch=1,32", duration=0.2)
    assert [point.shapes["x"] for point in result.benchmark.points] == [[1, 512], [32, 512]]
    assert result.benchmark.points[0].subject.cuda_graph
    result.benchmark.points[1].subject.median /= 10
    (tmp_path / "baseline.json").write_text(to_json(result))
    assert trtready.bench(folder, baseline=tmp_path / "baseline.json", duration=0.2).exit_status == 1


def test_shape_inputs_empty_outputs_and_several_profiles(engine):
    text = "g (float[N] x, int64[1] k) => (float[M] y) <int64[1] zero = {0}> { y = Slice(x, zero, k) }"
    count = ShapeRange([0], [1], [2], values=True)
    profiles = [{"x": ShapeRange([n], [n], [2 * n]), "k": count} for n in (2, 8)]
    with engine(text, profiles) as runner:
        for size, k in ((3, 2), (9, 1), (3, 0)):
            x = np.arange(1, size + 1, dtype=np.float32)
            np.testing.assert_array_equal(runner.run({"x": x, "k": np.array([k])})["y"], x[:k], strict=True)


def test_bfloat16_crosses_the_boundary(here, engine):
    if here.gpu.capability < 80:
        pytest.skip("this GPU has no bfloat16")
    x = np.array([1.5, -3e30], ml_dtypes.bfloat16)
    with engine("g (bfloat16[2] x) => (bfloat16[2] y) { y = Neg(x) }") as runner:
        assert runner.run({"x": x})["y"].tobytes() == (-x).tobytes()


def test_a_size_that_depends_on_the_data(here, saved, tmp_path):
    model = saved("g (float[64] x) => (int64[1, K] y) { r = Relu(x) y = NonZero(r) }", 21)
    report = trtready.prepare(model, output=tmp_path / "out", target=here.target, require_gpu=True)
    assert (report.exit_status, report.benchmark.points[0].subject.cuda_graph) == (0, False)


def test_the_harness_adds_under_one_per_cent():
    if not has_a_card():
        pytest.skip("only a real GPU can be timed")
    heard = []
    with Child(listener=heard.append) as child:
        child.call(exec, OVERHEAD, {})
    samples, plain = heard[0]
    assert statistics.median(samples) == pytest.approx(plain, rel=0.01)
