import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

import trtready
from trtready.backends.machine import is_installed
from trtready.cli import run
from trtready.report.codec import read_report

pytestmark = pytest.mark.skipif(not is_installed("rtx") or sys.platform != "linux", reason="needs RTX on Linux")

DEFAULTS = '[defaults]\ntarget = "rtx"\nbenchmark = false\n'
DENSE = '[[model]]\npath = "dense.onnx"\n'


def write_plan(folder, text):
    (folder / "plan.toml").write_text(DEFAULTS + text)
    return str(folder / "plan.toml")


def start(*arguments, **settings):
    return subprocess.Popen([sys.executable, "-c", "from trtready.cli import main; main()", *arguments], **settings)


def wait_for(condition, process):
    while not (found := condition()):
        assert process.poll() is None
        time.sleep(0.01)
    return found


def test_one_failure_does_not_stop_the_rest(models, capsys):
    text = f'[[model]]\npath = "broken.onnx"\n[[model]]\npath = "absent.onnx"\n{DENSE}gpus = ["L4", "8.6"]'
    arguments = ["build-all", write_plan(models, text), "-o", str(models / "out"), "--junit", str(models / "ci.xml")]
    assert run([*arguments, "--json"]) == 1
    printed = capsys.readouterr()
    assert printed.out == (models / "out/summary.json").read_text()
    statuses = {build["name"]: build["status"] for build in json.loads(printed.out)["builds"]}
    assert statuses == {"broken": "blocked", "absent": "error", "dense-L4": "ready", "dense-sm86": "ready"}
    assert "2 of 4 builds failed. 2 engines could not be checked on a GPU." in printed.err
    suite = ElementTree.parse(models / "ci.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["4", "1", "1"]
    assert "odd" in suite.find("testcase/failure").get("message")
    first, second = (read_report(models / "out" / name / "report.json") for name in ("dense-L4", "dense-sm86"))
    assert (first.engine.compute_capabilities, second.engine.compute_capabilities) == ([89], [86])
    assert "The prepared model and the checks came from the cache." in second.notes


def test_a_killed_run_leaves_nothing_in_the_way(models):
    plan, out = write_plan(models, DENSE), models / "out"
    process = start("build-all", plan, "-o", str(out))
    wait_for(lambda: list(out.glob(".trtready-*/model.onnx")), process)
    process.kill()
    process.wait()
    results = [trtready.build_all(plan, out, cache=cache).builds[0] for cache in (True, True, False)]
    assert [(build.status, build.cached) for build in results] == [("ready", False), ("ready", True), ("ready", False)]
    assert sorted(path.name for path in out.iterdir()) == ["dense", "summary.json"]


def test_a_file_of_the_user_is_not_replaced_by_the_summary(models):
    with pytest.raises(trtready.InputError, match="no result of build-all"):
        trtready.build_all(write_plan(models, DENSE), models / "out", junit=models / "dense.onnx")


# Ray's API server asks cloud metadata services where it runs, and reports that. The jobs do not need it.
CLUSTER = """
import sys, unittest.mock, ray.cluster_utils
with unittest.mock.patch("ray._private.node.Node.start_api_server"):
    cluster = ray.cluster_utils.Cluster()
    for card in ("L4", "A10G"):
        cluster.add_node(num_gpus=1, resources={"accelerator_type:" + card: 1}, env_vars={"TEST_NODE": card},
                         include_dashboard=False)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
# The script runs inside each build. It notes where, and holds the first build until the test has killed its worker.
SURGERY = """
import os, pathlib, time
def edit(graph):
    folder = pathlib.Path(__file__).parent
    with (folder / "nodes").open("a") as file:
        print(os.environ["TEST_NODE"], file=file)
    if os.environ["TEST_NODE"] == "L4" and not (folder / "worker").exists():
        (folder / "worker.new").write_text(str(os.getppid()))
        (folder / "worker.new").rename(folder / "worker")
        time.sleep(600)
"""


@pytest.fixture
def cluster(models, monkeypatch):
    """Two nodes on loopback, which declare GPUs that they do not have."""
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    with tempfile.TemporaryDirectory() as short:  # Socket paths are limited to about 100 characters.
        monkeypatch.setenv("RAY_TMPDIR", short)
        environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        with subprocess.Popen(
            [sys.executable, "-c", CLUSTER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        ) as process:
            yield process.stdout.readline().strip()


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="the nodes' declared GPUs would clash with the real one")
def test_ray_places_each_build_and_retries_one_whose_worker_dies(models, cluster):
    (models / "edit.py").write_text(SURGERY)
    plan = write_plan(models, f'{DENSE}surgery = "edit.py"\ngpus = ["L4", "A10G"]')
    process = start("build-all", plan, "-o", str(models / "out"), "--ray", cluster)
    try:
        wait_for((models / "worker").exists, process)
        os.kill(int((models / "worker").read_text()), signal.SIGKILL)
        assert process.wait(120) == 0
    finally:
        process.kill()
    assert sorted((models / "nodes").read_text().split()) == ["A10G", "L4", "L4"]
    reports = [read_report(models / "out" / f"dense-{card}" / "report.json") for card in ("L4", "A10G")]
    assert [report.engine.compute_capabilities for report in reports] == [[89], [86]]

    plan = write_plan(models, f'{DENSE}gpus = "H100"')
    refused = start("build-all", plan, "-o", str(models / "out"), "--ray", cluster, stderr=subprocess.PIPE, text=True)
    assert "no node of the Ray cluster has the GPU type H100; it has A10G, L4" in refused.communicate(timeout=60)[1]
    assert refused.returncode == 3


def test_a_dead_ray_address_is_an_error_at_once(models):
    pytest.importorskip("ray")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(trtready.MachineError, match="no Ray cluster answers"):
            trtready.build_all(write_plan(models, DENSE), models / "out", ray=f"127.0.0.1:{unheard.getsockname()[1]}")


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="the nodes' declared GPUs would clash with the real one")
def test_sigterm_on_ray_is_an_interrupt(models, cluster):
    (models / "edit.py").write_text(SURGERY)
    plan = write_plan(models, f'{DENSE}surgery = "edit.py"\ngpus = "L4"')
    process = start("build-all", plan, "-o", str(models / "out"), "--ray", cluster, stderr=subprocess.PIPE, text=True)
    try:
        wait_for((models / "worker").exists, process)
        process.terminate()
        said = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 130 and said.endswith("trtready: interrupted\n") and "SIGTERM" not in said
