"""The delivered engine's own outputs are judged. Each fault is planted in it alone, on a simulated GPU with TF32."""

import numpy as np
import pytest

import trtready
from tests.support import model, normal, write

BODY = "h = MatMul(x, w) t = Tanh(h) g = MatMul(t, v) u = Tanh(g)"
WEIGHTS = {"w": normal(32, 64) / 6, "v": normal(64, 64, seed=1) / 8}


def network(outputs, ending, **weights):
    return model(f"(float[n, 32] x) => ({outputs}) {{ {BODY} {ending} }}", **WEIGHTS, **weights)


DETECTOR = network(
    "float[m, 4] boxes, float[m] scores, int64[m] labels",
    """raw = MatMul(u, for_boxes) unit = Sigmoid(raw) all_boxes = Mul(unit, side)
    logits = MatMul(u, for_classes) p = Sigmoid(logits) best = ReduceMax<keepdims=0>(p, last) class = ArgMax<axis=1, keepdims=0>(p)
    top, at = TopK(best, k) keep = Greater(top, least) kept = Compress(at, keep)
    scores = Gather(best, kept) boxes = Gather(all_boxes, kept) labels = Gather(class, kept)""",
    for_boxes=normal(64, 4) / 4,
    for_classes=normal(64, 5) / 8,
    side=np.float32(640),
    last=[1],
    k=[400],
    least=np.float32(0.55),
)

CASES = {
    "labels": (
        network("int64[n] y", "s = MatMul(u, z) y = ArgMax<axis=1, keepdims=0>(s)", z=normal(64, 21)),
        ["outputs['y'][:] = (outputs['y'] + 1) % 21", "outputs['y'][-1] = (outputs['y'][-1] + 1) % 21"],
    ),
    "transposed labels": (
        network(
            "float[4, n] y",
            "r = Reshape(u, to) a = ArgMax<axis=2, keepdims=0>(r) c = Cast<to=1>(a) y = Transpose(c)",
            to=[-1, 4, 16],
        ),
        ["outputs['y'][0] = (outputs['y'][0] + 1) % 16"],
    ),
    "mask": (
        network("bool[n, 64] y", "y = Greater(u, least)", least=np.float32(0.1)),
        ["outputs['y'][:] = ~outputs['y']", "outputs['y'][:, 0] = False"],
    ),
    "boxes beside scores": (
        network(
            "float[n, 12] y",
            "a = MatMul(u, p) b = Sigmoid(a) c = Mul(b, side) d = Gemm(u, q, prior) e = Sigmoid(d) y = Concat<axis=1>(c, e)",
            p=normal(64, 4) / 4,
            q=normal(64, 8) / 4,
            prior=np.full(8, -9, np.float32),
            side=np.float32(640),
        ),
        ["outputs['y'][:, 4:] = 0"],
    ),
    "logits": (
        network("float[n, 200] y", "y = Gemm(u, z, level)", z=normal(64, 200) / 2, level=np.full(200, -30, np.float32)),
        [
            "outputs['y'] *= 1.018",
            "outputs['y'][-1] = outputs['y'][-1, ::-1].copy()",
            "outputs['y'][:, 7] += 1.9",
            "outputs['y'] += len(inputs['x']) == ranges['x'][2][0]",
        ],
    ),
    "detections": (
        DETECTOR,
        [
            "outputs['boxes'][:] = 0",
            "outputs['scores'][:] = 0",
            "outputs['labels'][:] = (outputs['labels'] + 1) % 5",
            "outputs['boxes'][0] += 30",
            "outputs.update({name: array[1:] for name, array in outputs.items()})",
            "outputs.update({name: np.concatenate([array[:1], array]) for name, array in outputs.items()})",
            "outputs.update({name: array[::-1].copy() for name, array in outputs.items()})",
        ],
    ),
}


@pytest.fixture
def prepare(simulated_gpu, tmp_path):
    simulated_gpu.set(tf32=True)

    def call(proto, **options):
        defaults = {"output": tmp_path / "out", "target": "rtx", "benchmark": False, "dim": "n=500:2000:4000"}
        return trtready.prepare(write(proto), **defaults | options)

    return call


@pytest.mark.parametrize("name", CASES)
def test_rounding_passes_and_a_wrong_engine_does_not(prepare, simulated_gpu, tmp_path, name):
    proto, faults = CASES[name]
    report = prepare(proto)
    assert (report.status, report.stage("engine_check").status, report.stage("engine_check").gaps) == (
        "ready",
        "passed",
        [],
    )
    assert any(error.max_abs for c in report.comparisons if c.stage == "engine_check" for error in c.outputs)
    assert len(simulated_gpu.builds) == 1
    assert trtready.verify(tmp_path / "out").verdict == report.verdict
    for fault in faults:
        simulated_gpu.set(fault=fault)
        assert trtready.verify(tmp_path / "out").status == "mismatch", fault


def test_engines_for_parts_only_explain_and_are_few(prepare, simulated_gpu):
    simulated_gpu.set(fault="outputs['boxes'][:] = 0")
    report = prepare(DETECTOR)
    assert (report.status, report.stage("engine_check").status) == ("mismatch", "failed")
    assert report.comparisons[-1].stage == "engine_check" and report.comparisons[-1].outputs[0].max_abs > 100
    assert len(simulated_gpu.builds) <= 7


def test_verify_allows_a_near_tie_in_a_model_with_a_weights_file(prepare, tmp_path):
    proto = network(
        "bool[n, 4200] y", "s = MatMul(u, z) y = Greater(s, least)", z=normal(64, 4200), least=np.float32(0)
    )
    assert "model.onnx.data" in prepare(proto, dim="n=8:16:64").files
    report = trtready.verify(tmp_path / "out")
    assert report.status == "ready" and any("near a tie" in c.outputs[0].note for c in report.comparisons)


def test_an_engine_that_amplifies_rounding_is_a_gap_and_its_other_outputs_are_compared(
    prepare, simulated_gpu, tmp_path
):
    proto = network("float[n, 64] y, float[n, 64] u", "b = Mul(g, gain) y = Sin(b)", gain=np.float32(1e5))
    report = prepare(proto, dim="n=4:8:16")
    assert report.status == "ready" and "cannot reproduce 'y'" in report.verdict
    simulated_gpu.set(fault="outputs['u'] *= 1.018")
    assert trtready.verify(tmp_path / "out").status == "mismatch"


def test_the_engine_runs_at_its_max_shape_even_where_no_reference_does(prepare, simulated_gpu, monkeypatch, tmp_path):
    from trtready.backends.onnxruntime import Runtime
    from trtready.errors import OutOfMemory

    run = Runtime.run

    def small_only(runtime, session, feed):
        if len(feed["x"]) == 16:
            raise OutOfMemory("no memory")
        return run(runtime, session, feed)

    prepare(CASES["logits"][0], dim="n=4:8:16")
    monkeypatch.setattr(Runtime, "run", small_only)
    simulated_gpu.clear_log()
    report = trtready.verify(tmp_path / "out")
    assert [16, 32] in [run.shapes["x"] for run in simulated_gpu.runs]
    assert report.status == "ready" and "n=16 (max), but no reference did" in report.verdict


def test_a_freed_batch_may_round_differently_from_its_rows(prepare, plant):
    plant("Softsign", lambda node, op: op.Div(op.Mul(node[0], 3), op.Add(op.Abs(op.Mul(node[0], 3)), 3)))
    text = (
        "(float[1, 64, 32] x) => (float[1, 64, 64] y) { h = MatMul(x, w) s = Softsign(h) b = Mul(s, gain) y = Sin(b) }"
    )
    report = prepare(model(text, w=WEIGHTS["w"], gain=np.float32(5e4)), dynamic_batch=True, dim=(), build=False)
    assert report.status == "prepared" and "a batch equals its rows" in report.stage("repair_check").reason
