"""What the commands do on a GPU when the engine or the card misbehaves. The GPU is always the simulated one."""

import numpy as np
import pytest

import trtready
from tests import support
from tests.backends.conftest import MODEL
from trtready.report.codec import read_report


def test_the_engine_is_compared_and_timed_and_the_reference_is_named(simulated_gpu, on_gpu, folder):
    simulated_gpu.set(provider=False)
    report = on_gpu()
    assert (report.exit_status, report.stage("engine_check").status) == (0, "passed")
    assert {run.shapes["x"][0] for run in simulated_gpu.runs} >= {1, 2, 4}
    assert any("The CUDA provider does not run" in note and "on ONNX Runtime (CPU)" in note for note in report.notes)
    (point,) = report.benchmark.points
    assert (report.benchmark.on_gpu, point.shapes, point.baseline) == (True, {"x": [2, 8]}, None)

    simulated_gpu.set(fault="outputs['y'] += 1")
    assert trtready.verify(folder).status == "mismatch"


def test_bench_takes_a_baseline_a_sweep_or_real_inputs(simulated_gpu, on_gpu, folder, cli, tmp_path):
    simulated_gpu.set(provider=False)
    on_gpu(verify=False)
    simulated_gpu.set(engine_ms=24)
    slower = cli("bench", folder, "--baseline", folder / "report.json", "--max-regression", "5%")
    assert slower.status == 1
    assert "from 20.0 to 24.0 ms (+20.0%): past the limit" in slower.out
    swept = cli("bench", folder / "model.engine", "--dim", "batch=1,4")
    assert swept.status == 0
    assert "batch=4  TensorRT for RTX, CUDA graph  24.0" in swept.out
    np.savez(tmp_path / "real.npz", x=support.normal(3, 8))
    (point,) = trtready.bench(folder / "model.engine", inputs=[tmp_path / "real.npz"]).benchmark.points
    assert point.shapes == {"x": [3, 8]}


@pytest.mark.parametrize(
    ("planted", "options", "outcome", "cause"),
    [
        ({"fault": "outputs['y'] += 1"}, {}, ("mismatch", 1), "'y'"),
        ({"failure": "run"}, {}, ("mismatch", 1), "illegal memory access"),
        ({"failure": "crash"}, {}, ("mismatch", 1), "crashed"),
        ({"failure": "load"}, {}, ("prepared", 3), "does not load"),
        ({"failure": "load"}, {"verify": False}, ("prepared", 3), "does not load"),
    ],
    ids=["wrong", "fails", "crashes", "does not load", "does not load, unchecked"],
)
def test_a_bad_engine_is_never_delivered(simulated_gpu, on_gpu, folder, planted, options, outcome, cause):
    simulated_gpu.set(**planted)
    report = on_gpu(**options)
    assert (report.status, report.exit_status) == outcome
    assert cause in (report.machine_fault or report.stage("engine_check").reason)
    assert not (folder / "model.engine").exists()


def test_a_cached_engine_is_checked_once_there_is_a_gpu_and_timed_every_time(simulated_gpu, on_gpu, folder):
    simulated_gpu.set(count=0)
    assert on_gpu(cache=True, benchmark=False).stage("engine_check").status == "skipped"
    simulated_gpu.set(count=1)
    first = on_gpu(cache=True)
    assert (first.stage("engine_check").status, len(simulated_gpu.builds)) == ("passed", 1)
    assert "The engine came from the cache." in first.notes
    simulated_gpu.set(engine_ms=32)
    simulated_gpu.clear_log()
    on_gpu(cache=True)
    second = read_report(folder / "report.json")
    assert (second.cached, second.benchmark.points[0].subject.median) == (True, 32)
    assert (simulated_gpu.builds, len(simulated_gpu.runs)) == ([], 1), "only the run that starts the timing"


def test_bench_without_a_gpu_says_where_to_run_it(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    (tmp_path / "model.engine").write_bytes(b"ftrt")
    refused = cli("bench", "model.engine")
    assert (refused.status, cli("bench", "absent").status) == (3, 2)
    assert "on the GPU server" in refused.err


def test_a_card_that_does_not_answer_is_found_before_any_build(simulated_gpu, on_gpu):
    simulated_gpu.set(init_error=999)
    report = on_gpu(verify=False)
    assert (report.exit_status, simulated_gpu.builds) == (3, [])
    assert "does not answer" in report.machine_fault


def test_doctor_tries_the_card(simulated_gpu):
    simulated_gpu.set(count=2, name="Some Card", capability="8.6", memory_mib=512)
    health = trtready.doctor()
    assert "builds, compares and times engines here" in health.verdict
    assert [finding.detail for finding in health.findings if finding.subject == "GPU 1"] == [
        "Some Card (compute capability 8.6), 512 MiB"
    ]


def test_no_memory_is_the_machines_fault_and_never_a_mismatch(simulated_gpu, cli):
    simulated_gpu.set(failure="memory_in_run")
    outcome = cli("prepare", support.write(MODEL), "-o", "out", "--target", "rtx", "--dim", "batch=1")
    assert outcome.status == 3
    assert "the GPU ran out of memory" in " ".join((outcome.out + outcome.err).split())
