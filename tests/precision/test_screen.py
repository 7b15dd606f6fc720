"""The screen turns down only what the whole check would."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from tests import support
from trtready.checks.runnable import Runnable
from trtready.checks.tolerance import Tolerance
from trtready.graph.save import save
from trtready.inputs import Feed
from trtready.precision.screen import Screen

TEXT = (
    "(float[64] x) => (float[64] y) { s = Mul(x, gain) \n c = Greater(s, limit) \n n = Neg(x) \n y = Where(c, x, n) }"
)


@pytest.mark.parametrize(("gain", "limit", "passes"), [(2, 1, True), (3, 1000, True), (3, 1, False)])
def test_wrong_scores_are_turned_down_only_if_an_output_is_wrong_too(tmp_path, gain, limit, passes):
    def opened(part):
        save(part, tmp_path / "part.onnx")
        run = support.runner(tmp_path / "part.onnx")
        return nullcontext(SimpleNamespace(run=lambda feed: dict(zip(part.output_names, run(feed), strict=True))))

    def with_gain(gain):
        proto = support.model(TEXT, gain=np.float32(gain), limit=np.float32(limit))
        return Runnable("the model", support.prepared(proto).work.model, opened)

    screen = Screen.of(
        with_gain(2), Feed("ramp", {"x": np.linspace(-1, 1, 64, dtype=np.float32)}), Tolerance("float16")
    )
    assert screen.passes(with_gain(gain)) == passes
