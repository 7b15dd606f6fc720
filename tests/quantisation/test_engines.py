"""The engine of a quantised model: its layer list, and its check and timing on the simulated GPU."""

from dataclasses import replace

import numpy as np
import pytest

import trtready
from tests.quantisation.models import attention, convolutions, layers, pictures, rows, weight
from tests.support import model, write
from trtready.backends.tensorrt.builder import EngineBuilder
from trtready.graph import dtypes
from trtready.pipeline import quantised

SIZES = {"dim": ["n=1:2:4", "t=1:12:32"]}


def test_a_product_that_the_builder_runs_in_float_is_not_counted(prepare, monkeypatch):
    monkeypatch.setattr("trtready.quantisation.writing._is_cut_up", lambda *_: False)
    proto = attention()
    report = prepare(proto, precision="int8", calibration=rows(width=128), **SIZES)
    assert report.status == "mismatch" and "TensorRT does not run it in int8" in report.verdict


def test_int8_convolutions_are_refused_for_a_card_that_runs_them_in_float16(tmp_path, monkeypatch):
    """Not even from the cache, where another card has left the same model."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    options = {"precision": "int8", "calibration": pictures(), "cache": True, "benchmark": False}
    path, options["output"] = write(convolutions()), tmp_path / "out"
    assert trtready.prepare(path, compute_capability=["8.9"], **options).status == "ready"
    assert trtready.prepare(path, compute_capability=["7.5"], **options).status == "mismatch"


def test_an_unknown_layer_list_is_a_gap(prepare, monkeypatch):
    real = EngineBuilder.build

    def without_layers(*arguments):
        built = real(*arguments)
        return replace(built, engine=replace(built.engine, layers=None))

    monkeypatch.setattr(EngineBuilder, "build", without_layers)
    report = prepare(layers(), precision="int8", calibration=rows(), **SIZES)
    assert report.status == "ready" and "does not show whether 3 of the products run in int8" in report.verdict


def on_the_gpu(tmp_path, **options):
    defaults = {"precision": "int8", "calibration": rows(), "benchmark": False, "output": tmp_path / "out"}
    return trtready.prepare(write(layers()), **defaults | SIZES | options)


def test_the_engine_is_compared_and_its_loss_measured(simulated_gpu, tmp_path):
    report = on_the_gpu(tmp_path, calibration=[rows(16), rows(16, length=50)])
    assert report.status == "ready" and "relative RMS" in report.stage("engine_check").reason
    assert trtready.verify(tmp_path / "out").status == "ready"


def test_an_engine_that_rounds_every_result_passes(simulated_gpu, tmp_path):
    simulated_gpu.set(half=True, tf32=True)
    assert on_the_gpu(tmp_path).stage("engine_check").status == "passed"


def test_a_wrong_engine_is_a_mismatch(simulated_gpu, tmp_path):
    simulated_gpu.set(fault="outputs['y'] *= 1.08")
    assert on_the_gpu(tmp_path).status == "mismatch"


def test_an_engine_within_the_tolerance_may_still_lose_too_much(simulated_gpu, tmp_path):
    simulated_gpu.set(fault="outputs['y'] *= 1.2")
    report = on_the_gpu(tmp_path, rtol=[0.5], atol=[0.5])
    assert report.status == "mismatch" and "loses more than the quantised model" in report.verdict


@pytest.mark.parametrize(("factor", "is_slower"), [(2, True), (0.5, False)])
def test_the_float16_engine_is_timed_beside_it(simulated_gpu, tmp_path, factor, is_slower):
    simulated_gpu.set(fault=f"if 'QuantizeLinear' in operators: milliseconds *= {factor}")
    report = on_the_gpu(tmp_path, benchmark=True)
    (point,) = report.benchmark.points
    assert point.subject.median == pytest.approx(factor * point.float16.median)
    assert (report.status, "int8 engine is slower than float16" in report.verdict) == ("ready", is_slower)


def test_the_engine_timed_beside_it_is_in_float16_even_if_the_rest_is_not(simulated_gpu, tmp_path, monkeypatch):
    text = """(float[n,t,64] h0) => (float[n,t,64] y) {
        raised = Add(h0, far) \n bent = Abs(raised) \n back = Sub(bent, far) \n y = MatMul(back, w) }"""
    built, real = [], quantised.build_part
    monkeypatch.setattr(quantised, "build_part", lambda *given: built.append(given[1]) or real(*given))
    path = write(model(text, far=np.float32(1000), w=weight(64, 64)))
    report = trtready.prepare(path, precision="int8", calibration=rows(), output=tmp_path / "out", **SIZES)
    assert any("float16 cost too much" in entry.reason for entry in report.precision.kept)
    assert [node.output.dtype for node in built[0].graph.nodes if node.op == "MatMul"] == [dtypes.FLOAT16]


def test_a_card_without_the_type_is_refused(simulated_gpu, tmp_path):
    simulated_gpu.set(capability="8.6")
    report = on_the_gpu(tmp_path, precision="fp8")
    assert report.exit_status == 3 and "8.9" in report.machine_fault
