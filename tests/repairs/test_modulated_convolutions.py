import numpy as np
import pytest

import trtready
from tests.repairs.forms import check
from tests.repairs.positions import POSITIONS, check_at
from tests.support import assert_left_alone, model, normal, run, write

WINDOW = "pads=[1,0,1,2], strides=[2,1]"


def modulated(kind="Conv", window=WINDOW, exported=1, groups=1, batch="n", bias=False):
    """4 channels in and 6 out. Each sample's kernel is scaled by its own style."""
    kernel = normal(4, 6 // groups, 3, 2) if kind == "ConvTranspose" else normal(6, 4 // groups, 3, 2)
    text = f"""(float[{batch},4,5,5] x, float[{batch},{len(kernel)}] style) => (float[{batch},6,?,?] y) {{
        s = Unsqueeze(style, last) \n m = Mul(kernel, s) \n w = Reshape(m, stacked) \n b = Reshape(style, flat)
        r = Reshape(x, folded) \n c = {kind}<group={exported * groups}, {window}>(r, w{", b" * bias})
        n = Shape<end=1>(x) \n g = Shape<start=2>(c) \n t = Concat<axis=0>(n, six, g) \n y = Reshape(c, t) }}"""
    shapes = {"stacked": [-1, *kernel.shape[1:]], "folded": [1, -1, 5, 5], "flat": [-1], "six": [6]}
    proto = model(text, kernel=kernel, last=[2, 3, 4], **shapes)

    def by_rows(**feed):
        parts = range(0, len(feed["x"]), exported)
        return [np.concatenate([run(proto, {k: v[i : i + exported] for k, v in feed.items()})[0] for i in parts])]

    return proto, by_rows


@pytest.mark.parametrize(
    "options",
    [
        {"groups": 2, "bias": True},
        {"exported": 2, "window": "dilations=[2,1]"},
        {"window": 'auto_pad="SAME_UPPER"'},
        {"kind": "ConvTranspose", "window": f"{WINDOW}, output_padding=[1,0]"},
    ],
)
def test_variants(options):
    check("baked_batch", *modulated(**options), n=4, atol=1e-4)


@pytest.mark.parametrize("position", POSITIONS)
def test_positions(position):
    check_at(position, "baked_batch", *modulated(), atol=1e-4)


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(("batch", "exported"), [("n", 1), (1, 1), (2, 2)])
def test_a_batch_equals_its_rows(kind, batch, exported, tmp_path):
    source = write(modulated(kind, exported=exported, batch=batch)[0])
    report = trtready.prepare(source, output=tmp_path / "out", target="rtx", build=False, dynamic_batch=batch != "n")
    assert report.status == "prepared"
    assert "baked_batch" in [repair.rule for repair in report.repairs]


def test_every_sample_against_every_kernel_keeps_its_meaning():
    text = "(float[n,4,5,5] x) => (float y) { w = Tanh(x) \n y = Conv(x, w) }"
    assert_left_alone("baked_batch", model(text))


@pytest.mark.parametrize("exported", [1, 2])
def test_a_generator_that_starts_from_a_repeated_constant_takes_any_batch(exported, tmp_path):
    text = f"""(float[batch,4] z) => (float[batch,4,7,7] y) {{
        n = Shape<end=1>(z) \n repeats = Concat<axis=0>(n, ones) \n rank = Shape(repeats)
        same = ConstantOfShape<value=int64[1] {{1}}>(rank) \n one = Expand(start, same) \n x = Tile(one, repeats)
        s = Reshape(z, styles) \n m = Mul(kernel, s) \n w = Reshape(m, stacked) \n r = Reshape(x, folded)
        c = ConvTranspose<group={exported}>(r, w) \n y = Reshape(c, unfolded) }}"""
    shapes = {"styles": [exported, 4, 1, 1, 1], "folded": [1, 4 * exported, 5, 5], "unfolded": [exported, 4, 7, 7]}
    weights = {"start": normal(1, 4, 5, 5), "kernel": normal(4, 4, 3, 3), "ones": [1, 1, 1], "stacked": [-1, 4, 3, 3]}
    report = trtready.prepare(
        write(model(text, **shapes, **weights)), output=tmp_path / "out", target="rtx", build=False
    )
    assert report.status == "prepared" and report.profiles[0]["z"].max[0] > exported
