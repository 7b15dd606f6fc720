import json
import os
import subprocess
import sys

import pytest

from trtready.api.doctor import conflicts, doctor
from trtready.backends import machine
from trtready.backends.machine import Gpu, NvidiaDriver

pytestmark = pytest.mark.skipif(not machine.is_installed("rtx"), reason="TensorRT for RTX is not installed")


def test_a_broken_install_is_diagnosed(tmp_path):
    (tmp_path / "numpy.py").write_text("raise ImportError('compiled for another Python')")
    (tmp_path / "tensorrt.py").write_text("import os; os.abort()")
    done = subprocess.run(
        [sys.executable, "-c", "from trtready.cli import main; main()", "doctor", "--json"],
        env={**os.environ, "PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "-1"},
        capture_output=True,
        text=True,
    )
    found = {finding["subject"]: finding for finding in json.loads(done.stdout)["findings"]}
    assert (done.returncode, "Traceback" in done.stderr) == (3, False)
    assert (found["numpy"]["fix"], found["GPU"]["condition"]) == ("pip install --force-reinstall numpy", "absent")
    assert "crashed" in found["TensorRT"]["detail"]
    assert found["TensorRT for RTX"]["condition"] == "works"


@pytest.mark.skipif(machine.is_installed("tensorrt"), reason="classic TensorRT is installed")
def test_a_card_that_rtx_cannot_use_gets_the_install_command(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    monkeypatch.setattr(machine, "ask_driver", lambda: NvidiaDriver([Gpu(0, "NVIDIA H100", 90, 81559)], "580", 13))
    health = doctor()
    fixes = {finding.subject: finding.fix for finding in health.findings if finding.condition == "problem"}
    assert "pip install 'trtready[tensorrt]'" in fixes["TensorRT for RTX"]
    assert fixes["ONNX Runtime, CUDA provider"] == "pip install 'trtready[cuda]'"
    assert health.verdict.startswith("No engine can be built")


def test_two_onnx_runtimes_conflict():
    (found,) = conflicts({"onnxruntime": "1.31", "onnxruntime-gpu": "1.32"})
    assert found.fix == "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu==1.32"
    assert not list(conflicts({"onnxruntime-gpu": "1.32"}))
