"""A proposed min that the model, or the builder, may not take."""

import numpy as np
import pytest

from tests.support import model, prepared
from trtready.backends.tensorrt.builder import Built, EngineBuilder
from trtready.backends.tensorrt.faults import Fault

PICTURE = "(float[1,3,height,width] x) => (float[] y) { y = Relu(x) }"


@pytest.fixture
def fussy_builder(monkeypatch):
    """The real builder, which also refuses a side below 40."""
    build = EngineBuilder.build

    def refusing(self, profiles, *rest):
        is_tiny = any(min(profile["x"].min[2:]) < 40 for profile in profiles)
        return Built([Fault("build", "too small")]) if is_tiny else build(self, profiles, *rest)

    monkeypatch.setattr(EngineBuilder, "build", refusing)


def test_a_proposed_min_rises_where_the_builder_refuses_it(prepare, fussy_builder):
    report = prepare(model(PICTURE), verify=False)
    assert (report.status, report.profiles[0]["x"].min) == ("ready", [1, 3, 64, 64])
    assert any("starts at height=64, width=64" in note for note in report.notes)


def test_a_given_min_stays(prepare, fussy_builder):
    assert prepare(model(PICTURE), verify=False, dim="height=8:64").status == "blocked"


def test_a_picture_that_is_resized_by_a_computed_factor_starts_at_32():
    proto = model(
        """(float[1,3,height,width] x) => (float[] y) { shape = Shape<start=2>(x) sides = Cast<to=1>(shape)
        longest = ReduceMax(sides) factor = Div(side, longest) scales = Concat<axis=0>(ones, factor, factor)
        y = Resize(x, , scales) }""",
        side=np.float32([100]),
        ones=np.float32([1, 1]),
    )
    assert prepared(proto).profiles[0]["x"].min == [1, 3, 32, 32]
