"""Old drivers, old and small cards, exclusive cards and the oldest TensorRT, all on the simulated GPU."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import trtready
from tests import support
from trtready.backends import machine
from trtready.backends.onnxruntime import Runtime
from trtready.backends.tensorrt.engine import EngineRunner
from trtready.errors import InputError, MachineError
from trtready.options import Options
from trtready.serialised import SerialisedModel

NEGATION = support.model("(float[batch, 65536] x) => (float[batch, 65536] y) { y = Neg(x) }")
HAS_CUDA_12_WHEELS = machine.cuda_of("rtx") == 12 and machine.package_version("cuda-bindings").startswith("12.")


@pytest.mark.skipif(not HAS_CUDA_12_WHEELS, reason="the wheels for CUDA 13 are installed")
def test_the_cuda_12_wheels_run_on_driver_535(simulated_gpu, on_gpu, folder):
    simulated_gpu.set(cuda="12.2", driver="535.54.03")
    report = on_gpu()
    assert "using ONNX Runtime (CUDA)" in report.stage("engine_check").reason
    assert (report.stage("engine_check").status, report.benchmark.points[0].speedup) == ("passed", 2)
    np.savez(folder.with_name("x.npz"), x=support.normal(3, 8))
    command = ["-m", "trtready", "run", folder, "--inputs", folder.with_name("x.npz"), "-o", folder.with_name("y.npz")]
    assert subprocess.run([sys.executable, *command]).returncode == 0
    assert "builds, compares and times" in trtready.doctor().verdict


@pytest.mark.skipif(HAS_CUDA_12_WHEELS, reason="the wheels for CUDA 12 are installed")
def test_a_driver_too_old_for_the_wheels_gets_an_engine_for_its_card_that_is_not_run(simulated_gpu, on_gpu, folder):
    simulated_gpu.set(cuda="12.2", driver="535.54.03", capability="7.5")
    for _ in ("built", "from the cache"):
        report = on_gpu(NEGATION, cache=True)
        assert (report.status, report.exit_status, report.engine.compute_capabilities) == ("ready", 0, [75])
        assert "driver 535.54.03 supports CUDA 12" in report.verdict and "pip install" in report.verdict
        assert (report.stage("parse_check").status, simulated_gpu.runs) == ("passed", [])
    assert report.cached
    with pytest.raises(MachineError, match="supports CUDA 12"):
        trtready.bench(folder)


def test_a_7_5_card_is_told_of_float32_before_any_build(simulated_gpu, on_gpu):
    simulated_gpu.set(capability="7.5", name="Tesla T4")
    report = on_gpu()
    assert (report.exit_status, simulated_gpu.builds) == (3, [])
    assert all(words in report.machine_fault for words in ("Tesla T4", "--fp16", "--target tensorrt"))
    (finding,) = (finding for finding in trtready.doctor().findings if "7.5" in finding.detail and finding.fix)
    assert "--fp16" in finding.fix and "--target tensorrt" in finding.fix
    half = on_gpu(precision="fp16", benchmark=False)
    assert (half.stage("engine_check").status, half.engine.compute_capabilities) == ("passed", [75])


def test_a_build_for_7_5_from_afar_is_blocked_at_the_product(simulated_gpu, on_gpu):
    simulated_gpu.set(count=0)
    (blocker,) = on_gpu(compute_capability="7.5", verify=False).blockers
    assert (blocker.op, "--fp16" in blocker.hint, simulated_gpu.builds) == ("MatMul", True, [])


def test_a_card_that_is_too_small_names_sizes_that_then_fit(simulated_gpu, on_gpu):
    simulated_gpu.set(memory_mib=12, provider=False)
    report = on_gpu(NEGATION, dim="batch=1:2:64")
    assert (report.status, report.exit_status) == ("prepared", 3)
    assert "about 32 MiB, and the card has 12 MiB, so end the profile at batch=16" in report.machine_fault
    assert on_gpu(NEGATION, dim="batch=1:2:16", benchmark=False).stage("engine_check").status == "passed"


def test_the_engine_and_the_provider_take_turns_where_only_one_fits(simulated_gpu, on_gpu):
    """Each needs 6 MiB for the weights."""
    model = support.model("(float[1, 1024] x) => (float[1, 1536] y) { y = MatMul(x, w) }", w=support.normal(1024, 1536))
    simulated_gpu.set(memory_mib=11)
    check = on_gpu(model, dim=None, benchmark=False).stage("engine_check")
    assert (check.status, "(CUDA)" in check.reason, "(CPU)" in check.reason) == ("passed", True, False)


@pytest.mark.skipif(HAS_CUDA_12_WHEELS, reason="the CPU kernel that stands in for CUDA's truncates in QuantizeLinear")
def test_calibration_takes_its_turn_on_the_card(simulated_gpu, on_gpu, tmp_path):
    simulated_gpu.set(exclusive=True)
    np.savez(tmp_path / "samples.npz", x=support.normal(64, 8))
    report = on_gpu(precision="int8", calibration=tmp_path / "samples.npz", max_error="0.5")
    assert "(CUDA)" in report.stage("engine_check").reason
    assert report.benchmark.points[0].float16 and report.benchmark.points[0].baseline


def test_one_process_at_a_time_holds_the_card(simulated_gpu, on_gpu):
    """The simulator logs an error, which fails the test, if a second one asks for it."""
    simulated_gpu.set(exclusive=True)
    report = on_gpu()
    assert ("(CUDA)" in report.stage("engine_check").reason, report.benchmark.points[0].speedup) == (True, 2)
    simulated_gpu.set(fault="outputs['y'] += 1")
    assert on_gpu().status == "mismatch"
    assert any(not build.delivered for build in simulated_gpu.builds), "the builder and the engines took turns"


def test_the_simulator_refuses_a_second_process_on_an_exclusive_card(simulated_gpu, on_gpu, folder):
    simulated_gpu.set(exclusive=True)
    on_gpu(verify=False, benchmark=False)
    with EngineRunner("rtx", folder / "model.engine", Options()), pytest.raises(MachineError, match="does not load"):
        EngineRunner("rtx", folder / "model.engine", Options())
    assert simulated_gpu.errors
    simulated_gpu.clear_log()


def test_the_calls_that_tensorrt_10_3_lacks_are_not_needed(simulated_gpu, on_gpu):
    model = support.model(
        "(float[batch, 8] x) => (float[batch, 8] y) { y = LayerNormalization(x, s, b) }",
        s=support.normal(8),
        b=support.normal(8),
    )
    simulated_gpu.set(oldest_calls=True)
    report = on_gpu(model)
    assert (report.stage("engine_check").status, report.benchmark.on_gpu) == ("passed", True)
    simulated_gpu.set(count=0)
    assert on_gpu(model, benchmark=False).stage("parse_check").status == "passed"


def test_the_speed_up_is_over_the_original_while_that_is_at_hand(on_gpu, folder, tmp_path):
    """The prepared model takes float16, and the original float32."""
    report = on_gpu(precision="fp16", io_precision="fp16", verify=False)
    for result in (report, trtready.bench(folder)):
        assert (result.benchmark.points[0].baseline.label, result.benchmark.notes) == ("CUDA provider", [])
    (tmp_path / "net.onnx").write_bytes(NEGATION.SerializeToString())
    benchmark = trtready.bench(folder).benchmark
    assert benchmark.points[0].baseline.label == "CUDA provider, prepared model"
    assert "may overstate the speed-up" in benchmark.notes[0]


def test_a_shape_input_outside_its_range_is_a_gap_and_no_error(on_gpu):
    model = support.model("(float[1] x, int64[1] n) => (float[a] y) { y = Expand(x, n) }")
    ranges = {"min_shapes": "n:1", "opt_shapes": "n:2", "max_shapes": "n:4", "dim": None}
    report = on_gpu(model, inputs={"x": np.float32([1]), "n": np.int64([9])}, benchmark=False, **ranges)
    check = report.stage("engine_check")
    assert (check.status, "outside the profile" in check.gaps[0]) == ("passed", True)
    assert any("will refuse them: n [9]" in note for note in report.notes)


def test_the_lowest_opset_keeps_the_cuda_providers_kernels(on_gpu, tmp_path):
    """From opset 22 on, the provider has no MaxPool."""
    graph = "g (float[1, 2, 4, 4] x) => (float[1, 2, 3, 3] y) { y = MaxPool<kernel_shape = [2, 2]>(x) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 22]> {graph}')
    assert on_gpu(model, dim=None, verify=False, benchmark=False).source.prepared_opset == 21
    with Runtime() as runtime:
        assert runtime.load(SerialisedModel.read(tmp_path / "out" / "model.onnx"), "cuda").on_cpu == []


def test_an_engine_with_a_vectorised_layout_is_refused(simulated_gpu, on_gpu, folder):
    on_gpu(verify=False, benchmark=False)
    simulated_gpu.set(failure="packed")
    with pytest.raises(InputError, match="CHW32"):
        trtready.bench(folder / "model.engine")
