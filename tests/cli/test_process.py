"""The program as a process: signals, killed children, closed streams and odd paths."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import GRAPH_ONLY, dense, write
from trtready.backends.machine import is_installed

pytestmark = pytest.mark.skipif(not is_installed("rtx") or sys.platform != "linux", reason="needs RTX on Linux")

COMMAND = [sys.executable, "-m", "trtready"]
HOLD = """import os, time
def edit(graph):
    open("began", "w").close()
    while os.path.exists("began"):
        time.sleep(0.01)
"""


def start(*arguments):
    return subprocess.Popen([*COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, text=True, start_new_session=True)


def wait_for(process, pattern):
    while not list(Path().glob(pattern)):
        assert process.poll() is None
        time.sleep(0.002)


def child_with(process, module):
    for listing in Path(f"/proc/{process.pid}/task").glob("*/children"):
        for pid in listing.read_text().split():
            preloaded = Path(f"/proc/{pid}/cmdline").read_text().split("\0")[4:5]
            if preloaded and preloaded[0].endswith(module):
                return int(pid)
    raise AssertionError(f"no child has loaded {module}")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_to_the_group_during_a_parse_is_130(cli, number):
    cli("prepare", write(dense()), "-o", "out", *GRAPH_ONLY)
    before = contents("out")
    process = start("prepare", write(dense(32)), "-o", "out", "--target", "rtx", "-q")
    wait_for(process, "out/.trtready-*/model.onnx")
    os.kill(child_with(process, "tensorrt_rtx"), signal.SIGSTOP)
    time.sleep(0.5)
    os.killpg(process.pid, number)
    assert (process.communicate()[1].strip(), process.returncode) == ("trtready: interrupted", 130)
    assert contents("out") == before


@pytest.mark.parametrize("module", ["tensorrt_rtx", "onnxruntime"])
def test_a_child_killed_at_work_is_the_machines_fault(cli, module):
    cli("prepare", write(dense()), "-o", "out", *GRAPH_ONLY)
    before = contents("out")
    Path("edit.py").write_text(HOLD)
    process = start("prepare", write(dense(32)), "-o", "out", "--target", "rtx", "--surgery", "edit.py")
    wait_for(process, "began")
    child = child_with(process, module)
    os.kill(child, signal.SIGSTOP)
    Path("began").unlink()
    wait_for(process, "out/.trtready-*/model.onnx")
    time.sleep(1)
    os.kill(child, signal.SIGKILL)
    process.communicate()
    # If the machine was so slow that the child had no work yet, a new one has done it.
    assert process.returncode == 0 or (process.returncode, contents("out")) == (3, before)


def test_an_interrupt_that_becomes_another_exception_is_130(cli):
    Path("edit.py").write_text(
        "import signal\ndef edit(graph):\n    try:\n        signal.raise_signal(signal.SIGTERM)\n"
        "    except KeyboardInterrupt:\n        raise ImportError('a library failed to load')\n"
    )
    process = start("check", write(dense()), "--surgery", "edit.py", "-q")
    assert (process.communicate()[1], process.returncode) == ("trtready: interrupted\n", 130)


def test_a_stopped_build_all_leaves_no_staging_folder(cli):
    Path("edit.py").write_text(HOLD)
    Path("plan.toml").write_text(f'[[model]]\npath = "{write(dense())}"\nsurgery = "edit.py"\ncache = false')
    process = start("build-all", "plan.toml", "-o", "out")
    wait_for(process, "began")
    assert list(Path("out").iterdir())
    process.terminate()
    process.communicate()
    assert (process.returncode, list(Path("out").iterdir())) == (130, [])


@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_standard_streams_do_no_harm(cli, closing):
    command = [*COMMAND, "prepare", write(dense()), "-o", "out", "--no-build", "--no-benchmark"]
    assert subprocess.run(["sh", "-c", f'"$@" {closing}', "sh", *command], check=False).returncode == 0


def test_a_folder_name_that_is_not_utf_8_works(prepare, tmp_path):
    report = prepare(dense(600), output=tmp_path / os.fsdecode(b"caf\xe9") / "out")
    assert report.status == "ready"
    assert [report.stage(name).status for name in ("repair_check", "parse_check")] == ["passed", "passed"]
