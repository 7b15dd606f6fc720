"""Each setting of the simulated GPU does what it says, so that a test which relies on one can fail."""

import numpy as np
import pytest

from tests import support
from trtready.backends.tensorrt.builder import EngineBuilder
from trtready.backends.tensorrt.engine import EngineRunner
from trtready.options import Options


@pytest.fixture
def build(simulated_gpu, tmp_path):
    """Build a model as it is, with no repair. The result runs the engine under the settings given to it."""

    def build_engine(model, name="model.onnx", **options):
        (tmp_path / name).write_bytes(model.SerializeToString())
        engine = tmp_path / f"{len(simulated_gpu.builds)}.engine"
        with EngineBuilder("rtx", Options(**options)) as builder:
            assert not builder.parse(tmp_path / name).faults
            assert not builder.build([], engine).faults

        def run(feed, **settings):
            simulated_gpu.set(**settings)
            with EngineRunner("rtx", engine, Options()) as runner:
                return runner.run(feed)

        return run

    return build_engine


def test_rounding_is_real_and_tf32_follows_the_build(build):
    model = support.model(
        "(float[1,1] x, float16[1] h) => (float[1,1] y, float16[1] z) { y = MatMul(x, w) s = Add(h, big) z = Sub(s, big) }",
        w=np.ones((1, 1), np.float32),
        big=np.float16([4096]),
    )
    feed = {"x": np.float32([[1 + 2**-13]]), "h": np.float16([1])}
    rounded = build(model)(feed, tf32=True, half=True)
    assert (rounded["y"].item(), rounded["z"].item()) == (1, 0)
    exact = build(model, tf32=False)(feed, tf32=True, half=False)
    assert (exact["y"].item(), exact["z"].item()) == (1 + 2**-13, 1)


def test_a_node_that_the_parser_misreads_gives_a_wrong_engine(build):
    run = build(support.model("(float[3,3] x) => (float[3,3] y) { y = Trilu(x) }"))
    x = support.normal(3, 3)
    assert not np.array_equal(run({"x": x})["y"], np.triu(x))
    assert np.array_equal(run({"x": x}, parsed=False)["y"], np.triu(x))


def test_a_fault_spares_other_engines_unless_it_is_in_all(simulated_gpu, build):
    run = build(support.model("(float[1] x) => (float[1] y) { y = Neg(x) }"), "part.onnx")
    feed = {"x": np.float32([1])}
    assert run(feed, fault="outputs['y'] = inputs['x']")["y"] == -1
    assert run(feed, all_engines=True)["y"] == 1
    assert [(entry.delivered, entry.shapes) for entry in simulated_gpu.runs] == [(False, {"x": [1]})] * 2
