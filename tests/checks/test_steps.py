"""A model with state is checked as it is used: over several steps, each model feeding its own state back."""

import numpy as np
import onnx
import pytest

import trtready
from tests.support import model, normal, write
from trtready.graph import dtypes

DECODER = model(
    """(int64[batch,new] ids, int64[batch,total] attention_mask, int64[batch,new] position_ids, float[batch,past,16] past_key)
    => (float[batch,new,16] y, float[batch,total,16] present_key) {
        word = Gather(words, ids) place = Gather(places, position_ids) h = Add(word, place)
        k = MatMul(h, w) [append] present_key = Concat<axis=1>(past_key, k)
        t = Transpose<perm=[0,2,1]>(present_key) s = MatMul(h, t)
        keep = Cast<to=1>(attention_mask) gone = Sub(one, keep) fill = Mul(gone, low) row = Unsqueeze(fill, axis)
        masked = Add(s, row) p = Softmax(masked) y = MatMul(p, present_key) }""",
    words=normal(50, 16),
    places=normal(128, 16),
    w=normal(16, 16) / 8,
    one=np.float32(1),
    low=np.float32(-1e4),
    axis=[1],
)
PROFILES = ["batch=1:1:2,new=1:8:16,past=0:0:16,total=1:8:32", "batch=1:1:2,new=1:1:1,past=1:16:63,total=2:17:64"]

STREAM = """(float[2,16] x, float[2,16] state) => (float[2,16] y, float[2,16] new_state) {
    h = MatMul(x, w) [keep] kept = Mul(state, gain) new_state = Add(kept, h) y = Tanh(new_state) }"""


def stream(gain):
    return model(STREAM, w=normal(16, 16) / 4, gain=np.float32(gain))


def steps_of(report, stage):
    return [c.inputs for c in report.comparisons if c.stage == stage and "first step" in c.inputs]


def test_a_decoder_runs_from_an_empty_past_with_padding_on_either_side(prepare):
    report = prepare(DECODER, profile=PROFILES)
    assert (report.status, report.coverage.gaps) == ("ready", [])
    assert [(pair.input, pair.output, pair.axis) for pair in report.state.pairs] == [("past_key", "present_key", 1)]
    for stage in ("repair_check", "parse_check"):
        labels = steps_of(report, stage)
        assert len(labels) == 8 and all("past=0" in label for label in labels)
        assert sum("left, step 4" in label or "right, step 4" in label for label in labels) == 2


def test_each_step_gets_the_mask_and_the_positions_of_the_one_before(simulated_gpu, tmp_path):
    options = {"output": tmp_path / "out", "target": "rtx", "benchmark": False, "profile": PROFILES}
    assert len(steps_of(trtready.prepare(write(DECODER), **options), "engine_check")) == 8
    after_left_padding = (
        "inputs['attention_mask'].tolist() == [[1] * 8, [0, 0] + [1] * 6]"
        " and inputs['position_ids'].tolist() == [[7], [5]] and inputs['past_key'].shape == (2, 7, 16)"
    )
    simulated_gpu.set(fault=f"outputs['y'] += {after_left_padding}")
    report = trtready.verify(tmp_path / "out")
    assert report.status == "mismatch" and "padded on the left, step 3" in report.verdict


def test_an_error_that_only_adds_up_over_steps_is_caught(prepare, plant):
    plant("Mul", lambda node, op: None if node.rules else op.Mul(op.Mul(node[0], 1.0004), node[1]))
    report = prepare(stream(2), build=False, rtol=1e-3, atol=1e-2)
    assert report.status == "mismatch" and ", step " in report.verdict
    assert all(error.passed for c in report.comparisons[:-1] for error in c.outputs)


def test_the_users_inputs_are_followed_by_further_steps(prepare, tmp_path):
    np.savez(tmp_path / "real.npz", x=normal(2, 16), state=np.zeros((2, 16)))
    report = prepare(stream(0.5), inputs=tmp_path / "real.npz", build=False)
    assert report.status == "prepared" and "real.npz, step 9" in [c.inputs for c in report.comparisons]


def types_in(folder):
    graph = onnx.load(folder / "model.onnx").graph
    return {port.name: port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)}


def test_a_float32_cache_is_named_with_the_option_that_converts_it(prepare, tmp_path):
    report = prepare(DECODER, profile=PROFILES, precision="fp16", build=False)
    (note,) = [note for note in report.notes if "cast on every step" in note]
    assert note.endswith("--io-precision past_key:fp16")
    report = prepare(DECODER, profile=PROFILES, precision="fp16", io_precision="past*:fp16")
    found = types_in(tmp_path / "out")
    assert (report.status, report.precision.io_type) == ("ready", "fp16")
    assert [found[name] for name in ("past_key", "present_key", "y")] == [dtypes.FLOAT16, dtypes.FLOAT16, dtypes.FLOAT]
    assert not any("cast on every step" in note for note in report.notes)


@pytest.mark.parametrize(("value", "words"), [("pst_key:fp16", "did you mean 'past_key'"), ("fp16:past*", "type last")])
def test_io_precision_names_what_is_wrong_with_it(prepare, value, words):
    with pytest.raises(trtready.InputError, match=words):
        prepare(DECODER, profile=PROFILES, io_precision=value, build=False)


def test_a_decoder_is_timed_to_its_first_token_and_per_token(simulated_gpu, cli, tmp_path):
    report = trtready.prepare(write(DECODER), output=tmp_path / "out", target="rtx", profile=PROFILES)
    for benchmark in (report.benchmark, trtready.bench(tmp_path / "out").benchmark):
        first, later = benchmark.points
        assert (first.shapes["ids"], first.shapes["past_key"], first.shapes["attention_mask"]) == (
            [1, 8],
            [1, 0, 16],
            [1, 8],
        )
        assert (later.shapes["ids"], later.shapes["past_key"]) == ([1, 1], [1, 16, 16])
        assert (benchmark.first_token_ms, benchmark.per_token_ms) == (first.subject.median, later.subject.median)
    assert "ms to the first token and" in cli("bench", tmp_path / "out").out
