"""The speed stage in whole runs: its check, its report, and `--tune`."""

from dataclasses import replace

import click
import numpy as np
import pytest

import trtready
from tests.speed.test_fusion import BIASED, HEADS, MASK, MASKED, MISSPELT, MIX, PLAIN, SCORES, form
from tests.support import write
from trtready.backends.tensorrt.builder import Built, EngineBuilder, Fault
from trtready.render.terminal import summary
from trtready.speed import catalogue

SIZES = {"dim": ["n=1:16:64", "m=2:16:64"]}
CAPPED = MISSPELT["soft_cap"]
TUNED = {"dim": ["n=2:16:64"], "precision": "fp16", "tune": True}


def page_in(folder):
    return (folder / "out/report.html").read_text()


def plant(monkeypatch, change):
    """Make `misspelt_attention` pass its result through a function."""

    def altered(speedup):
        real = speedup.rule.on_node
        rule = replace(speedup.rule, on_node=lambda node, op: (result := real(node, op)) and change(result, op))
        return replace(speedup, rule=rule) if rule.name == "misspelt_attention" else speedup

    monkeypatch.setattr(catalogue, "SPEEDUPS", tuple(map(altered, catalogue.SPEEDUPS)))


def test_a_rewrite_follows_the_precision_and_is_reported_apart(prepare, tmp_path):
    report = prepare(CAPPED.typed(np.float32), precision="fp16", **SIZES)
    assert (report.status, report.repairs, report.stage("speed").status) == ("ready", [], "passed")
    assert [speedup.rule for speedup in report.speedups] == ["misspelt_attention"]
    assert any(comparison.stage == "speed" for comparison in report.comparisons)
    assert "1 of 1 attention fused" in summary(report) and "Sped up" in summary(report)
    page = page_in(tmp_path)
    assert all(words in page for words in ("Rewrites for speed", "The kernels", "Largest tensors", "float16 attention"))


def test_a_miss_is_shown_with_its_cause_and_cure(prepare, tmp_path):
    report = prepare(form(PLAIN.replace("p = ", "[weights] p = ")).typed(np.float32), **SIZES)
    (miss,) = report.engine.misses
    assert (report.stage("speed"), report.engine.attentions, miss.nodes) == (None, 1, ["weights"])
    assert all("Try --fp16." in " ".join(click.unstyle(text).split()) for text in (summary(report), page_in(tmp_path)))
    assert report.engine.largest_tensors[0].shape == [2, 4, 64, 64]


def test_every_layer_fuses_where_they_share_a_fill_that_fits_float16(prepare):
    layer = "s{0} = MatMul({1}, k); h{0} = Where(allowed, s{0}, low); p{0} = Softmax(h{0}); {2} = MatMul(p{0}, v)"
    spelling = form(f"{layer.format(1, 'q', 'u')}; {layer.format(2, 'u', 'y')}", MASKED, low=-10000.0, **MASK)
    feed = {name: a if a.dtype == bool else a.astype(np.float32) for name, a in spelling.feeds()[1].items()}
    report = prepare(spelling.typed(np.float32), precision="fp16", inputs=feed, **SIZES)
    assert (report.engine.attentions, report.engine.fused_attentions) == (2, 2)


def test_scores_far_below_zero_are_not_taken_for_the_mask(prepare):
    spelling = form(f"{SCORES}; a = Add(s, bias); p = Softmax(a); {MIX}", f"{HEADS}, T[2,1,n,m] bias")
    feed = {name: array.astype(np.float32) for name, array in spelling.feeds()[0].items()}
    feed |= {"q": -np.abs(feed["q"]) * 200, "k": np.abs(feed["k"]) * 200}
    report = prepare(spelling.typed(np.float32), precision="fp16", inputs=feed, **SIZES)
    assert (report.status, report.precision.masks) == ("ready", 0)


def test_a_rewrite_can_be_switched_off(prepare):
    report = prepare(CAPPED.typed(np.float16), skip_rule=["misspelt_attention"], **SIZES)
    assert (report.status, report.speedups, report.engine.fused_attentions) == ("ready", [], 0)


def test_a_wrong_rewrite_is_dropped(prepare, monkeypatch):
    plant(monkeypatch, lambda result, op: op.Mul(result, 1.01))
    report = prepare(CAPPED.typed(np.float16), **SIZES)
    assert (report.status, report.speedups, report.engine.fused_attentions) == ("ready", [], 0)
    assert any("were dropped" in note for note in report.notes)


def test_a_rewrite_that_only_fails_when_rounded_is_dropped(prepare, monkeypatch):
    plant(monkeypatch, lambda result, op: op.Sub(op.Add(result, 256.0), 256.0))
    report = prepare(CAPPED.typed(np.float16), **SIZES)
    assert (report.status, report.speedups) == ("ready", [])


def test_large_weights_outlive_a_dropped_rewrite(prepare, monkeypatch, tmp_path):
    plant(monkeypatch, lambda result, op: op.Mul(result, 1.01))
    body = f"{SCORES}; t = Tanh(s); p = Softmax(t); u = MatMul(p, v); y = MatMul(u, wide)"
    report = prepare(form(body, wide=np.full((32, 20000), 0.01)).typed(np.float16), dim=["n=1:2:4", "m=2:4:8"])
    assert (report.status, report.speedups, report.stage("parse_check").status) == ("ready", [], "passed")
    assert any("were dropped" in note for note in report.notes)
    assert (tmp_path / "out/model.onnx.data").stat().st_size == 2 * 32 * 20000
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == sorted(report.files)


@pytest.mark.parametrize(("guard", "is_kept"), [("Where(real, u, zero)", True), ("Identity(u)", False)])
def test_a_nan_in_a_rewritten_tensor_counts_only_if_it_reaches_an_output(prepare, monkeypatch, guard, is_kept):
    plant(monkeypatch, lambda result, op: op.Where(op.IsNaN(result), 0, result))
    body = f"{SCORES}; t = Tanh(s); h = Where(real, t, low); p = Softmax(h); u = MatMul(p, v); y = {guard}"
    spelling = form(body, f"{HEADS}, bool[2,1,n,1] real", low=-np.inf, zero=0.0)
    report = prepare(spelling.typed(np.float16), build=False, **SIZES)
    assert (report.status, bool(report.speedups)) == ("prepared", is_kept)
    assert any("were dropped" in note for note in report.notes) != is_kept


def test_an_input_that_overflows_either_way_does_not_cost_the_rewrite(prepare):
    body = f"{SCORES}; t = Tanh(s); p = Softmax(t); u = MatMul(p, v); g = Mul(u, gain); y = Div(g, gain)"
    spelling = form(body, gain=20000.0)
    quiet = {name: array.astype(np.float32) / 50 for name, array in spelling.feeds()[0].items()}
    loud = quiet | {"v": quiet["v"] * 5000}
    report = prepare(spelling.typed(np.float16), inputs=[quiet, loud], **SIZES)
    assert (report.status, len(report.speedups)) == ("ready", 1)


def test_a_rewrite_that_tensorrt_fails_on_is_dropped(prepare, monkeypatch):
    real = EngineBuilder.build

    def refusing(self, *arguments):
        result = real(self, *arguments)
        return Built([Fault("build", "No.")]) if result.engine and result.engine.fused_attentions else result

    monkeypatch.setattr(EngineBuilder, "build", refusing)
    report = prepare(CAPPED.typed(np.float16), **SIZES)
    assert (report.status, report.speedups) == ("ready", [])
    assert any("TensorRT failed on the model with its rewrites" in note for note in report.notes)


def test_without_a_gpu_the_leanest_plan_is_kept_and_said_not_to_be_timed(prepare, tmp_path):
    report = prepare(BIASED.typed(np.float32), **TUNED)
    plain, trade = report.tuning.candidates
    assert (report.status, report.tuning.timed, plain.kept, trade.kept) == ("ready", False, False, True)
    assert report.engine.kernels == trade.kernels < plain.kernels
    assert any("not timed" in note for note in report.notes)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == sorted(report.files)


def test_large_weights_outlive_the_candidates(prepare):
    wide = BIASED.typed(np.float32)
    wide.graph.node[-1].output[0] = "mixed"
    last = form("y = MatMul(mixed, wide)", wide=np.full((32, 20000), 0.01)).typed(np.float32).graph
    wide.graph.node.extend(last.node)
    wide.graph.initializer.extend(tensor for tensor in last.initializer if tensor.name == "wide")
    report = prepare(wide, **TUNED | {"dim": ["n=2:4:8"]})
    assert report.status == "ready" and "model.onnx.data" in report.files


@pytest.mark.parametrize(
    ("in_the_trade", "kept", "fails"),
    [("milliseconds /= 2", True, False), ("milliseconds *= 2", False, False), ("outputs['y'] += 1", False, True)],
)
def test_with_a_gpu_a_trade_must_be_right_and_faster(simulated_gpu, tmp_path, in_the_trade, kept, fails):
    simulated_gpu.set(fault=f"if 'Pad' in operators: {in_the_trade}")
    report = trtready.prepare(write(BIASED.typed(np.float32)), output=tmp_path / "out", benchmark=False, **TUNED)
    _, trade = report.tuning.candidates
    assert (report.status, report.tuning.timed, trade.kept, bool(report.speedups)) == ("ready", True, kept, kept)
    assert (bool(trade.failure), trade.median_ms is None) == (fails, fails)


def test_each_kernel_is_timed_under_the_users_own_names(simulated_gpu, cli, tmp_path):
    path = write(form(PLAIN.replace("p = ", "[weights] p = ")).typed(np.float16))
    report = trtready.prepare(path, output=tmp_path / "out", benchmark=False, **SIZES)
    stored = (tmp_path / "out/report.json").read_text()
    assert "ms</th>" not in page_in(tmp_path)
    result = cli("bench", "out", "--profile-layers", "--duration", 0.05, "--json")
    layers = result.report["benchmark"]["points"][0]["layers"]
    assert [layer["name"] for layer in layers] == [kernel.name for kernel in report.engine.layers]
    assert sum(layer["ms"] for layer in layers) == pytest.approx(simulated_gpu.settings.engine_ms)
    assert "weights" in next(layer for layer in layers if "mha" in layer["name"])["nodes"]
    assert "weights" in result.err and "ms</th>" in page_in(tmp_path)
    assert (tmp_path / "out/report.json").read_text() == stored


def test_the_kernels_of_a_bare_engine_are_timed(simulated_gpu, tmp_path):
    trtready.prepare(write(form(PLAIN).typed(np.float16)), output=tmp_path / "out", benchmark=False, **SIZES)
    (point,) = trtready.bench(tmp_path / "out/model.engine", profile_layers=True, duration=0.05).benchmark.points
    assert any(layer.nodes for layer in point.layers)


def test_tuning_needs_a_build(cli):
    cli("prepare", write(BIASED.typed(np.float32)), "--tune", "--no-build").assert_refused("--tune", "--no-build")
