"""What the repair check puts down to rounding, and what it must not."""

import numpy as np
import pytest

from tests.support import model, normal
from trtready.graph import dtypes


def other_rounding(node, op):
    """Softsign, in a formula that rounds differently."""
    return op.Div(op.Mul(node[0], 3), op.Add(op.Abs(op.Mul(node[0], 3)), 3))


@pytest.fixture
def check(prepare, plant):
    """Prepares with every Softsign rounded differently, and every Softplus replaced by `fault` if there is one."""

    def call(proto, fault=None, **options):
        def rule(node, op):
            if node.op == "Softsign":
                return other_rounding(node, op)
            return fault(node, op) if fault and not node.rules else None

        plant("Softsign Softplus", rule)
        return prepare(proto, build=False, **options)

    return call


def relu(node, op):
    return op.Relu(node[0])


def scaled(factor):
    return lambda node, op: op.Mul(op.Softplus(node[0]), factor)


def amplifier(gain, stages=1, ending="[after] y = Softplus(p{last})"):
    lines = [
        f"h{i} = MatMul(p{i}, w) s{i} = Softsign(h{i}) b{i} = Mul(s{i}, gain) p{i + 1} = Sin(b{i})"
        for i in range(stages)
    ]
    text = f"(float[16,16] p0) => (float[16,16] y) {{ {' '.join(lines)} {ending.format(last=stages)} }}"
    return model(text, w=normal(16, 16) / 4, gain=np.float32(gain))


def test_a_model_that_amplifies_rounding_a_little_gets_a_few_times_its_own_noise(check):
    report = check(amplifier(5e4))
    assert (report.status, report.stage("repair_check").gaps) == ("prepared", [])
    assert "within what rounding alone does" in report.comparisons[0].outputs[0].note
    assert check(amplifier(5e4), scaled(1.3)).status == "mismatch"


@pytest.mark.parametrize("gain", [4e6, 3e7])
def test_an_output_that_the_original_cannot_reproduce_is_a_gap_in_the_verdict(check, gain):
    report = check(amplifier(gain))
    assert report.status == "prepared"
    assert "The original cannot reproduce 'y' under other rounding" in report.verdict


@pytest.mark.parametrize("stages", [1, 2, 12])
def test_no_number_of_unstable_points_hides_a_fault_behind_them(check, stages):
    report = check(amplifier(3e7, stages), scaled(1.01))
    assert (report.status, report.divergence.node) == ("mismatch", "after")


def test_what_lies_beside_the_unstable_part_is_compared(check):
    report = check(amplifier(3e7, 6, "[beside] side = Softplus(p0) y = Add(p{last}, side)"), relu)
    assert (report.status, report.divergence.node) == ("mismatch", "beside")


@pytest.mark.parametrize(
    "ending",
    [
        "g = Greater(c, large) t = Sub(c, large) y = Where(g, t, x)",
        "t, at = TopK(c, few) y = Sub(t, large)",
        "t, at = TopK(c, many) y = Sub(t, large)",
        "y = Mod<fmod=1>(c, seven)",
    ],
)
def test_a_decision_on_a_tensor_does_not_hide_its_error_from_other_readers(check, ending):
    text = f"(float[2,5000] x) => (float[] y) {{ [wrong] s = Softplus(x) c = Add(s, large) {ending} }}"
    numbers = {"large": np.float32(2000), "seven": np.float32(7), "few": np.array([4]), "many": np.array([4000])}
    report = check(model(text, **numbers), scaled(1.01))
    assert (report.status, report.divergence.node) == ("mismatch", "wrong")


def test_an_infinity_that_is_rounded_does_not_spoil_a_near_tie(check):
    text = """(float[64,64] x) => (float[64,64] y) {
        s = Softsign(x) g = Greater(s, same) r = Relu(x) l = Log(r) f = Floor(l) m = Max(f, low) y = Where(g, m, x) }"""
    x = normal(64, 64)
    report = check(model(text, same=x / (1 + abs(x)), low=np.float32(-3)), inputs={"x": x})
    assert (report.status, "near tie" in report.comparisons[0].outputs[0].note) == ("prepared", True)


def test_an_explanation_that_cannot_be_run_excuses_nothing(check, monkeypatch):
    from trtready.backends.onnxruntime import RunTimeout

    def too_slow(*_):
        raise RunTimeout("no answer in 1 s")

    monkeypatch.setattr("trtready.checks.excuses.holding.first_wrong_stretch", too_slow)
    assert check(amplifier(3e7)).status == "mismatch"


def test_the_users_tolerance_is_not_widened_by_noise(check):
    assert check(amplifier(5e4), rtol=1e-4, atol=1e-4).status == "mismatch"


def test_narrowing_is_not_excused_as_noise(prepare, tmp_path):
    text = "(double[64] t) => (float[64] y) { a = Mul(t, rate) s = Sin(a) c = Cast<to=1>(s) y = Tanh(c) }"
    for start in (1e5, 1e9):
        np.save(tmp_path / "times.npy", start + np.arange(64) * 1.37)
        assert prepare(model(text, rate=0.37), inputs=tmp_path / "times.npy", build=False).status == "mismatch"


def test_a_model_that_needs_float64_because_it_amplifies_rounding_is_not_excused(prepare):
    text = "(float[16,16] x) => (float[16,16] y) { d = Cast<to=11>(x) h = MatMul(d, w) b = Mul(h, gain) s = Sin(b) y = Cast<to=1>(s) }"
    for gain in (5e4, 3e7):
        assert prepare(model(text, w=normal(16, 16, dtype=np.float64) / 4, gain=gain), build=False).status == "mismatch"


def test_narrowing_is_not_excused_as_a_near_tie(prepare, tmp_path):
    text = "(double[64] t) => (double[64] y) { a = Mul(t, rate) f = Floor(a) y = Mod<fmod=1>(f, week) }"
    np.save(tmp_path / "times.npy", 1e9 + np.arange(64) * 1.37)
    assert prepare(model(text, rate=0.37, week=7.0), inputs=tmp_path / "times.npy", build=False).status == "mismatch"


def many_thresholds(count):
    """Rounding tips each Floor somewhere, and every one feeds the next."""
    lines = [
        f"s{i} = Softsign(v{i}) b{i} = Mul(s{i}, fine) f{i} = Floor(b{i}) v{i + 1} = Sin(f{i})" for i in range(count)
    ]
    text = f"(float[4096] v0) => (float[4096] y) {{ {' '.join(lines)} [after] y = Softplus(v{count}) }}"
    return model(text, fine=np.float32(1e6))


def test_any_number_of_near_ties_is_allowed_and_hides_nothing(check):
    report = check(many_thresholds(12))
    assert (report.status, report.stage("repair_check").gaps) == ("prepared", [])
    assert "near tie" in report.comparisons[0].outputs[0].note
    report = check(many_thresholds(12), scaled(1.01))
    assert (report.status, report.divergence.node) == ("mismatch", "after")


def test_an_error_before_a_threshold_must_be_of_the_size_of_rounding(check):
    text = "(float[4096] x) => (float[4096] y) { [before] s = Softplus(x) b = Mul(s, fine) f = Floor(b) y = Sin(f) }"
    report = check(model(text, fine=np.float32(1e3)), scaled(1.0005))
    assert report.status == "mismatch"


def test_a_wrong_threshold_is_no_near_tie(prepare, plant):
    plant("Round", lambda node, op: op.Floor(node[0]))
    proto = model(
        "(float[4096] x) => (float[4096] y) { b = Mul(x, fine) [wrong] r = Round(b) y = Sin(r) }", fine=np.float32(1e3)
    )
    report = prepare(proto, build=False)
    assert (report.status, report.divergence.node) == ("mismatch", "wrong")


def test_a_narrowing_repair_elsewhere_leaves_near_ties_allowed(check):
    text = """(float[4096] x) => (float[4096] y, float[4096] z) {
        s = Softsign(x) b = Mul(s, fine) f = Floor(b) y = Sin(f)
        d = Cast<to=11>(x) e = Exp(d) z = Cast<to=1>(e) }"""
    report = check(model(text, fine=np.float32(1e6)))
    assert report.status == "prepared" and any(repair.kind == "narrowing" for repair in report.repairs)


def quantised_chain(layers):
    def weights(seed):
        return np.random.default_rng(seed).integers(-127, 128, (16, 16, 3, 3)).astype(np.int8)

    lines = [
        f"[conv{i}] q{i + 1} = QLinearConv<pads=[1,1,1,1]>(q{i}, step, zero, w{i}, unit, zero, step, zero)"
        for i in range(layers)
    ]
    text = f"""(float[4,16,32,32] x) => (float[4,16,32,32] y) {{
        q0 = QuantizeLinear(x, step, zero) {" ".join(lines)} y = DequantizeLinear(q{layers}, step, zero) }}"""
    constants = {"step": np.float32(0.04), "unit": np.float32(0.0011), "zero": np.int8(0)}
    return model(text, **constants, **{f"w{i}": weights(i) for i in range(layers)})


def test_a_quantisation_step_may_fall_the_other_way_but_not_everywhere(prepare, plant):
    report = prepare(quantised_chain(6), build=False)
    assert (report.status, report.stage("repair_check").gaps) == ("prepared", [])

    def one_step_up(node, op):
        if not node.rules and node.origin[0] == "conv3":
            return op.cast(op.Min(op.Add(op.cast(op.redo(node)[0], dtypes.INT32), 1), 127), dtypes.INT8)
        return None

    plant("QLinearConv", one_step_up)
    report = prepare(quantised_chain(6), build=False)
    assert (report.status, report.divergence.node) == ("mismatch", "conv3")
