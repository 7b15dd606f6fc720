import numpy as np
import pytest

from tests.repairs.forms import check
from tests.support import assert_left_alone, model, run_reference

WEIGHTS = {"sizes": [3, 4], "half": np.float32([1, 1, 0.5, 0.6]), "twice": np.float32([2, 1.5])}
WEIGHTS |= {"roi": np.float32([0.1, 0.3, 0.8, 1.2]), "every": np.float32([1, 2, 2, 2])}


def resize(attributes, operands, dtype="float"):
    return model(f"({dtype}[n,2,m,9] x) => ({dtype} y) {{ y = Resize<{attributes}>(x, {operands}) }}", **WEIGHTS)


@pytest.mark.parametrize(
    ("attributes", "operands"),
    [
        ('mode="linear", antialias=1, axes=[2,3]', ", , sizes"),
        ('mode="cubic", antialias=1, exclude_outside=1', ", half"),
        ('mode="linear", coordinate_transformation_mode="half_pixel_symmetric"', ", half"),
        (
            'mode="linear", coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=9.0, axes=[2,3]',
            "roi, , sizes",
        ),
        ('keep_aspect_ratio_policy="not_larger", axes=[2,3]', ", , sizes"),
        ('mode="cubic", coordinate_transformation_mode="align_corners"', ", every"),
        ('mode="linear"', ", every"),
    ],
)
def test_unusual_resizes(attributes, operands):
    proto = resize(attributes, operands)
    check("unusual_resize", proto)


def test_large_integers_survive_a_resize():
    check(
        "unusual_resize",
        resize('mode="nearest"', ", every", "int64"),
        lambda x: x.repeat(2, 1).repeat(2, 2).repeat(2, 3),
    )


def test_the_usual_resize_is_left_alone():
    assert_left_alone("unusual_resize", resize('mode="cubic"', ", half"))
    assert_left_alone("unusual_resize", resize('mode="linear", axes=[3,2]', ", twice"))


def test_a_signal_is_sampled():
    proto = model("(float[n,2,m] x, float[n,5,1] grid) => (float y) { y = GridSample(x, grid) }")
    check("one_dimensional_grid", proto, lambda **inputs: run_reference(proto, inputs))


def test_an_antialiased_image_is_rounded_as_pillow_rounds():
    text = '(uint8[n,2,16,16] x) => (uint8 y) { y = Resize<mode="linear", antialias=1>(x, , scales) }'
    check("unusual_resize", model(text, scales=np.float32([1, 1, 0.5, 0.5])), n=1)
