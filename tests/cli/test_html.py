"""The report in a real browser."""

import os
import re
import shutil
import subprocess

import pytest

from tests.support import model, normal
from trtready.benchmark.statistics import point
from trtready.render.html import to_html
from trtready.report import Report
from trtready.report.findings import Blocker, Repair
from trtready.report.timing import Benchmark, Timing

ATTACK = "\"'></title></svg></style><script>document.title='hacked'</script><img src=x onerror=alert(1)>"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
needs_browser = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


def browse(page, *flags):
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    profile = f"--user-data-dir={page.parent / 'profile'}"
    command = [CHROMIUM, "--headless", "--disable-gpu", "--no-first-run", profile, *quiet, *root, *flags, page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


def with_every_name_hostile(proto):
    graph = proto.graph
    for entry in (*graph.input, *graph.output, *graph.initializer, *graph.node):
        entry.name = f"{ATTACK}{entry.name}"
    for node in graph.node:
        node.input[:], node.output[:] = ([f"{ATTACK}{name}" for name in names] for names in (node.input, node.output))
        node.op_type += ATTACK * bool(node.domain)
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = ATTACK
    return proto


@needs_browser
@pytest.mark.parametrize(("last", "status"), [("Relu", "ready"), ("ext.Thing", "blocked")])
def test_names_stay_text(prepare, tmp_path, last, status):
    proto = model(
        f"(float[n,3,3] x) => (float[] y) {{ t = Trilu(x) \n m = Mul(t, w) \n y = {last}(m) }}",
        domains={"ext": 1},
        w=normal(3),
    )
    path = tmp_path / "<img src=x>.onnx"
    path.write_bytes(with_every_name_hostile(proto).SerializeToString())
    assert prepare(path, benchmark=True).status == status
    dom = browse(tmp_path / "out/report.html", "--dump-dom")
    outside_attributes = re.sub(r'="[^"]*"', "", dom)
    assert "&lt;script&gt;" in dom and not re.search(r"<(script|img)", outside_attributes)
    assert re.search(f"<body><header class=.{status}.><h1>{status.capitalize()}", dom)
    assert not re.search(r"https?://", dom)


@needs_browser
def test_light_and_dark_differ(tmp_path):
    page = tmp_path / "report.html"
    page.write_text(to_html(Report(verdict="Prepared.")))
    for scheme in (0, 1):
        browse(page, f"--screenshot={tmp_path / f'{scheme}.png'}", f"--blink-settings=preferredColorScheme={scheme}")
    assert (tmp_path / "0.png").read_bytes() != (tmp_path / "1.png").read_bytes()


def test_a_report_on_100_000_nodes_stays_small():
    blockers = [Blocker(f"node{i}", "Op", f"Reason {i % 5000}.", "A hint.") for i in range(100_000)]
    repairs = [Repair("a_rule", "exact", "A summary.", 100_000, [f"node{i}" for i in range(50)])]
    page = to_html(Report(status="blocked", blockers=blockers, repairs=repairs))
    assert len(page) < 200_000 and "4,900 causes" in page


def test_latency_is_a_histogram_and_a_sweep_a_curve():
    def timing(label, ms):
        return Timing(label, 3, *[ms] * 7, 0, 1000 / ms, samples=[ms * 0.9, ms, ms * 1.2])

    points = [point(f"batch={n}", {}, timing("engine", n), timing("CUDA provider", 3 * n)) for n in (1, 2, 4)]
    page = to_html(Report(benchmark=Benchmark("A method", "A card", True, points)))
    assert "Latency histogram" in page and page.count("<polyline") == 2
