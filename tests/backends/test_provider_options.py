"""The report's options for ONNX Runtime's TensorRT provider."""

import mmap
from pathlib import Path

import onnxruntime
import pytest

from tests.support import model
from trtready.backends.tensorrt.provider import provider_options
from trtready.options import Options
from trtready.report.findings import ShapeRange

PROFILE = {"x": ShapeRange([1, 3], [2, 3], [8, 3])}


def test_the_report_has_the_first_profile_of_every_dynamic_input(prepare, tmp_path):
    proto = model("(float[n,3] a, float[n,1] b, float k) => (float[n,3] y) { s = Add(a, b) \n y = Mul(s, k) }")
    report = prepare(proto, build=False, verify=False, profile=["n=1:2:8", "n=9:16:32"], precision="fp16")
    assert report.provider_options == {
        "trt_profile_min_shapes": "a:1x3,b:1x1",
        "trt_profile_opt_shapes": "a:2x3,b:2x1",
        "trt_profile_max_shapes": "a:8x3,b:8x1",
    }
    assert "a:8x3,b:8x1" in (tmp_path / "out/report.html").read_text()


def test_a_name_that_the_provider_would_misread_leaves_the_profile_out():
    assert provider_options(Options(), [PROFILE | {"in:0": PROFILE["x"]}]) == {}


def test_the_providers_library_knows_every_name():
    library = Path(onnxruntime.__file__).with_name("capi") / "libonnxruntime_providers_tensorrt.so"
    if not library.exists():
        pytest.skip("this build of ONNX Runtime has no TensorRT provider")
    options = Options(workspace="1G", optimization_level=5, hardware_compatible="ampere+", plugin=["a.so"], device=1)
    settings = provider_options(options, [PROFILE])
    assert (len(settings), settings["trt_max_workspace_size"]) == (8, str(2**30))
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary:
        assert [name for name in settings if binary.find(f"{name}\0".encode()) < 0] == []
