"""`verify` and `bench` with each form of input. The GPU is the simulated one."""

import pytest
from PIL import Image

import trtready
from tests.support import model, normal


@pytest.fixture
def folder(simulated_gpu, tmp_path):
    simulated_gpu.set(provider=False)
    proto = model("(float[b,3,h,8] x) => (float[] y) { y = Tanh(x) }")
    ranges = {"b": (1, 2, 4), "h": (4, 6, 8)}
    return trtready.prepare(proto, output=tmp_path / "out", target="rtx", dim=ranges, benchmark=False).folder


def test_verify_and_bench_take_pictures_and_generators(folder, tmp_path):
    Image.new("RGB", (40, 30), "teal").save(tmp_path / "a.png")

    def given():
        return {"inputs": [tmp_path / "a.png", ({"x": normal(n, 3, 5, 8)} for n in (2, 3))], "image_norm": "unit"}

    labels = ["inputs, set 1", "inputs, set 2", "a.png"]
    report = trtready.verify(folder, **given())
    assert report.status == "ready" and [comparison.inputs for comparison in report.comparisons][:3] == labels
    points = trtready.bench(folder, duration=0.05, **given()).benchmark.points
    assert [point.shapes["x"] for point in points] == [[2, 3, 5, 8], [3, 3, 5, 8], [1, 3, 6, 8]]
    swept = trtready.bench(folder, duration=0.05, dim={"b": (1, 2, 3, 4)}).benchmark.points
    assert [point.shapes["x"][0] for point in swept] == [1, 2, 3, 4]
