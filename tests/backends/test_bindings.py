"""`scripts/check_bindings.py` also covers TensorRT 10 and 11. This shows that it can fail."""

import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "check_bindings.py"))
trt = pytest.importorskip("tensorrt_rtx")


def test_every_use_fits_the_installed_bindings():
    assert not SCRIPT["check"]("tensorrt_rtx")


@pytest.mark.parametrize(
    "source",
    [
        "trt.BuilderFlag.FP16",
        "self.engine.device_memory_size",
        "context.execute_async_v3()",
        "config.set_timing_cache(cache, ignore=True)",
        "class Monitor(trt.IProgressMonitor):\n def phase_begin(self): ...",
    ],
)
def test_a_wrong_use_is_found(source):
    assert any(SCRIPT["faults_in_source"](source, trt, rtx=True))
