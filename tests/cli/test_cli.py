import os
import pty
import subprocess
import sys

import pytest

import trtready
from tests.support import GRAPH_ONLY, dense, model, write
from trtready.cli import COMMANDS


def in_a_process(*arguments, **environment):
    command = [sys.executable, "-X", "importtime", "-m", "trtready", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def imported(done):
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}


@pytest.mark.parametrize("arguments", [["--version"], ["--help"], ["prepare", "--help"]])
def test_help_imports_no_numerical_library(arguments):
    done = in_a_process(*arguments)
    assert done.returncode == 0 and "trtready" in done.stdout
    assert not imported(done) & {"numpy", "onnx", "onnxruntime", "tensorrt_rtx"}


def test_graph_work_touches_no_runtime(cli, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    assert cli("prepare", write(dense()), "-o", "out", *GRAPH_ONLY).status == 0


def test_each_command_is_a_function_with_examples(cli):
    for command in COMMANDS:
        assert "Examples:" in cli(command, "--help").out
        assert callable(getattr(trtready, command.replace("-", "_")))


def test_check_writes_nothing(cli, tmp_path):
    assert cli("check", write(dense())).status == 0
    outcome = cli(
        "check",
        write(model("(float[2] x) => (float[2] y) { y = ext.Thing(x) }", domains={"ext": 1})),
        "--target",
        "rtx",
    )
    assert outcome.status == 1 and "Thing" in outcome.out
    assert not list(tmp_path.iterdir())


def test_json_is_alone_on_standard_output_and_quiet_is_one_line(cli):
    outcome = cli("prepare", write(dense()), "-o", "out", "--json", *GRAPH_ONLY)
    assert outcome.report["status"] == "prepared" and "Prepared" in outcome.err
    assert {stage["status"] for stage in outcome.report["stages"]} == {"passed", "skipped"}
    assert cli("prepare", write(dense()), "-o", "out", "-q", *GRAPH_ONLY).out.count("\n") == 1


def test_other_tools_spellings(cli):
    path = write(model("(float[n] a, float[m] b) => (float[] y) { y = Concat<axis=0>(a, b) }"))
    outcome = cli("check", path, "--minShapes=a:2,b:3", "--trt-max-shapes", "a:[5]", "b:[6]", "--json")
    assert outcome.report["dims"] == [{"n": [2, 5, 5], "m": [3, 6, 6]}]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--saveEngine=a.plan"], "-o DIR"),
        (["--memPoolSize=workspace:10"], "--workspace"),
        (["--sparsityMode"], "trtexec"),
        (["--no-biuld"], "--no-build"),
        (["--fp16", "--precision", "bf16"], "choose one"),
        (["--size-limit", "many"], "whole number"),
        (["--skip-rule", "baked_bach"], "baked_batch"),
    ],
)
def test_a_wrong_flag_gets_our_equal(cli, arguments, words):
    cli("prepare", write(dense()), *GRAPH_ONLY, *arguments).assert_refused(words)


def test_names_cannot_steer_the_terminal(cli):
    proto = model("(float[n] x) => (float[n] y) { y = ext.Thing(x) }", domains={"ext": 1})
    proto.graph.node[0].name = proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "a\x1b]0;b\x07\nReady'"
    out = cli("check", write(proto), "--target", "rtx").out
    assert "\x1b" not in out and "\x07" not in out and "\nReady" not in out and r"a\x1b]0;b" in out


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_on_a_terminal(no_color):
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "trtready", "check", str(write(dense())), "-q"]
    subprocess.run(command, stdout=writer, env=os.environ | {"NO_COLOR": no_color}, check=True)
    assert (b"\x1b[" in os.read(reader, 4096)) == (not no_color)


def test_shell_completion():
    done = in_a_process(_TRTREADY_COMPLETE="bash_complete", COMP_WORDS="trtready prepare --no-b", COMP_CWORD="2")
    assert done.stdout.split() == ["plain,--no-build", "plain,--no-benchmark"]
