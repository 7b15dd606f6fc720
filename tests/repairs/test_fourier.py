import numpy as np
import pytest

from tests.repairs.forms import check
from tests.support import assert_left_alone, assert_same, model, normal, prepared, run_reference


def against_numpy(rule, proto, **given):
    return check(rule, proto, lambda **inputs: run_reference(proto, inputs), atol=1e-3, **given)


@pytest.mark.parametrize(
    ("shape", "node"),
    [
        ("n,12,1", "DFT<onesided=1>(x)"),
        ("n,m,2", "DFT(x)"),
        ("6,n,2", "DFT<inverse=1>(x, , first)"),
        ("n,5,2", "DFT<inverse=1, onesided=1>(x)"),
        ("n,m,1", "DFT(x, eight)"),
        ("n,6000,1", "DFT<onesided=1>(x)"),
        ("n,2048,2", "DFT<inverse=1>(x)"),
    ],
)
def test_transforms(shape, node):
    against_numpy("fourier_transform", model(f"(float[{shape}] x) => (float y) {{ y = {node} }}", first=0, eight=8))


def test_a_large_prime_length_is_declined():
    assert "4099" in prepared(model("(float[1,4099,1] x) => (float y) { y = DFT(x) }")).work.blockers[0].reason


@pytest.mark.parametrize(("parts", "window"), [(2, "w"), (1, "given")])
def test_unusual_short_time_transforms(parts, window):
    text = f"(float[n,40,{parts}] x, float[8] given) => (float y) {{ y = STFT<onesided=0>(x, step, {window}) }}"
    check("unusual_stft", model(text, step=3, w=normal(8)), atol=1e-4)


def test_the_usual_short_time_transform_is_left_alone():
    proto = model("(float[1,40,1] x) => (float y) { y = STFT(x, step, w) }", step=3, w=np.hanning(8).astype("f"))
    assert assert_left_alone("unusual_stft", proto).ops == ["STFT"]


@pytest.mark.parametrize("opset", [17, 29])
def test_a_hamming_window_keeps_the_coefficients_of_its_opset(opset):
    proto = model("(float[8] x) => (float y) { w = HammingWindow(eight) y = Mul(w, x) }", opset, eight=8)
    feed = {"x": np.ones(8, "f")}
    assert_same(prepared(proto).run(feed), run_reference(proto, feed))
