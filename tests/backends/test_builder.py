import os
import shlex
import signal

import pytest

from trtready.backends.machine import Gpu, is_installed
from trtready.backends.tensorrt.builder import EngineBuilder, Port
from trtready.backends.tensorrt.faults import clean, named_in, nodes_of
from trtready.backends.tensorrt.trtexec import trtexec_line
from trtready.errors import InputError, MachineError
from trtready.options import Options
from trtready.report.findings import ShapeRange

pytestmark = pytest.mark.skipif(not is_installed("rtx"), reason="TensorRT for RTX is not installed")

RELU = "g (float[N, 4] x) => (float[N, 4] y) { [relu] y = Relu(x) }"
BATCHES = [{"x": ShapeRange([1, 4], [2, 4], [8, 4])}]


def test_builds_an_engine_and_reports_progress(builder, saved, tmp_path):
    parsed, heard = builder.parse(saved(RELU)), []
    assert (parsed.inputs, parsed.outputs) == (
        [Port("x", "float32", [-1, 4], False)],
        [Port("y", "float32", [-1, 4], False)],
    )
    built = builder.build(BATCHES * 2, tmp_path / "model.engine", heard.append)
    assert built.engine.bytes == (tmp_path / "model.engine").stat().st_size > 0
    assert "not classic TensorRT or Triton" in built.engine.runs_on
    assert 0 <= heard[0].done < heard[-1].done <= 1
    assert "[I] " in builder.log


def test_the_parser_names_every_unknown_operator(builder, saved):
    text = "g (float[2] x) => (float[2] y) { [first] a = custom.One(x) [second] y = custom.Two(a) }"
    faults = builder.parse(saved(text)).faults
    assert [(fault.nodes, fault.op) for fault in faults] == [(["first"], "One"), (["second"], "Two")]
    assert faults[0].message == "TensorRT has no importer or plugin for One"


def test_a_parser_message_is_only_the_cause(builder, saved):
    (fault,) = builder.parse(saved("g (uint8[2] x) => (uint8[2] y) { [sum] y = Add(x, x) }")).faults
    assert fault.nodes == ["sum"]
    assert fault.message.endswith("But type is UInt8.")
    assert "Error Code" not in fault.message


def test_a_builder_fault_names_its_node(builder, saved, tmp_path):
    text = """g (float[1, 6, 4] boxes, float[1, 1, 6] scores) => (int64[K, 3] y) <int64[1] most = {3}> {
        [pick] y = NonMaxSuppression(boxes, scores, most) }"""
    assert not builder.parse(saved(text)).faults
    built = builder.build([], tmp_path / "model.engine")
    assert (built.engine, built.faults[0].stage, built.faults[0].nodes) == (None, "build", ["pick"])
    assert not (tmp_path / "model.engine").exists()


@pytest.mark.parametrize("profile", [{}, {"x": ShapeRange([4, 4], [2, 4], [1, 4])}])
def test_a_missing_or_impossible_range_names_the_input(builder, saved, profile):
    builder.parse(saved(RELU))
    assert builder.build([profile]).faults[0].tensors == ["x"]


def test_a_shape_input_takes_a_range_of_values(builder, saved):
    text = "g (float[1] x, int64[1] size) => (float[N] y) { y = Expand(x, size) }"
    assert [port.is_shape_tensor for port in builder.parse(saved(text)).inputs] == [False, True]
    assert "range of its values" in builder.build([]).faults[0].message
    assert builder.build([{"size": ShapeRange([1], [2], [9], values=True)}]).engine


def test_a_crash_is_a_fault_and_the_next_call_works(builder, saved):
    builder.parse(saved(RELU))
    crashed = builder.build(BATCHES, None, lambda _: os.kill(builder._service.child.pid, signal.SIGSEGV))
    assert crashed.faults[0].stage == "crash"
    assert "Segmentation fault" in crashed.faults[0].message
    assert builder.build(BATCHES).engine


def test_a_hang_is_a_fault(saved):
    with EngineBuilder("rtx", Options(timeout=3)) as builder:
        builder.parse(saved(RELU))
        hung = builder.build(BATCHES, None, lambda _: os.kill(builder._service.child.pid, signal.SIGSTOP))
    assert hung.faults[0].stage == "timeout"
    assert "no answer in 3 s" in hung.faults[0].message


def test_build_options_reach_the_builder(saved, tmp_path):
    options = Options(compute_capability=["8.9", 86], tf32=False, workspace="1G", optimization_level=1)
    with EngineBuilder("rtx", options) as builder:
        builder.parse(saved(RELU))
        assert builder.build(BATCHES).engine.compute_capabilities == [86, 89]


def test_a_turing_card_gets_an_engine_of_its_own(saved):
    with EngineBuilder("rtx", Options(), Gpu(0, "Tesla T4", 75, 15360)) as builder:
        builder.parse(saved(RELU))
        assert builder.build(BATCHES).engine.compute_capabilities == [75]


def test_a_broken_plugin_library_is_bad_input(saved, tmp_path):
    (tmp_path / "plugin.so").write_text("text")
    with (
        EngineBuilder("rtx", Options(plugin=tmp_path / "plugin.so")) as builder,
        pytest.raises(InputError, match="does not load"),
    ):
        builder.parse(saved(RELU))


@pytest.mark.skipif(is_installed("tensorrt"), reason="classic TensorRT is installed")
def test_a_missing_tensorrt_names_its_install_command(saved):
    with EngineBuilder("tensorrt", Options()) as builder, pytest.raises(MachineError, match=r"trtready\[tensorrt\]"):
        builder.parse(saved(RELU))


def test_names_are_found_whole():
    owners = {"conv": ["conv"], "conv_1": ["conv"], "/a/Add": ["/a/Add"], "Add": ["Add"]}
    assert named_in("{ForeignNode[/a/Add...conv_1]} in convolution", owners) == ["/a/Add", "conv"]
    assert nodes_of("[ONNX Layer: a[0]]\x1e[ONNX Layer: b]") == ["a[0]", "b"]
    assert len(clean("x" * 5000)) == 600


def test_the_trtexec_line_survives_a_shell():
    profile = {"in:0": ShapeRange([1, 3], [2, 3], [4, 3]), "$(a b)": ShapeRange([], [], [])}
    options = Options(tf32=False, workspace="2G", hardware_compatible="same-compute-capability")
    words = shlex.split(trtexec_line("tensorrt", options, [profile, profile]))
    assert words[:2] == ["trtexec", "--stronglyTyped"]
    assert words[4:6] == ["--profile=0", "--minShapes='in:0':1x3,$(a b):scalar"]
    assert words[-3:] == [
        "--memPoolSize=workspace:2048M",
        "--hardwareCompatibilityLevel=sameComputeCapability",
        "--noTF32",
    ]
