import numpy as np
import pytest

from tests.repairs.forms import check, integers
from tests.support import model, normal, prepared, run

WEIGHTS = {"g": normal(2), "w": normal(3, 2, 2, 2), "b": normal(3), "scales": np.float32([1, 1, 2, 2])}
INPUTS = "float[n,2,4,5] x, float[n,3,3,2] grid, float[n,8,3,4] offsets, float[n,4,3,4] mask"
DOMAINS = {"mmdeploy": 1, "mmcv": 1}


def graph(node):
    return model(f"({INPUTS}) => (float y) {{ y = {node} }}", 22, DOMAINS, **WEIGHTS)


@pytest.mark.parametrize(
    ("rule", "plugin", "standard"),
    [
        (
            "plugin_with_standard_equal",
            "mmdeploy.grid_sampler<interpolation_mode=1, padding_mode=1, align_corners=1>(x, grid)",
            'GridSample<mode="nearest", padding_mode="border", align_corners=1>(x, grid)',
        ),
        (
            "plugin_with_standard_equal",
            "mmdeploy.TRTInstanceNormalization<epsilon=0.1>(x, g, g)",
            "InstanceNormalization<epsilon=0.1>(x, g, g)",
        ),
        (
            "plugin_with_standard_equal",
            "mmdeploy.TRTBicubicInterpolate<scale_factor=[2.0, 2.0]>(x)",
            'Resize<mode="cubic">(x, , scales)',
        ),
        (
            "plugin_with_standard_equal",
            "mmcv.MMCVCornerPool<mode=0>(x)",
            "MaxPool<kernel_shape=[4,1], pads=[0,0,3,0]>(x)",
        ),
        (
            "plugin_deformable_convolution",
            "mmdeploy.MMCVModulatedDeformConv2d<stride=[1,1], padding=[0,0], deform_groups=1>(x, offsets, mask, w, b)",
            "DeformConv(x, w, offsets, b, mask)",
        ),
        ("plugin_deformable_convolution", "mmcv.MMCVDeformConv2d(x, offsets, w)", "DeformConv(x, w, offsets)"),
    ],
)
def test_plugins_match_their_standard_equals(rule, plugin, standard):
    check(rule, graph(plugin), lambda **inputs: run(graph(standard), inputs))


def test_gather_top_k():
    proto = model("(float[2,5,4] x, int64[2,3] k) => (float y) { y = mmdeploy.GatherTopk(x, k) }", 11, DOMAINS)
    check(
        "plugin_with_standard_equal", proto, lambda x, k: np.take_along_axis(x, k[..., None], 1), k=integers(0, 5, 2, 3)
    )


def test_deformable_attention():
    shapes, starts = [[3, 4], [2, 2]], [0, 12]
    text = """(float[n,16,2,3] v, float[n,m,2,2,3,2] raw, float[n,m,2,2,3] w) => (float y) {
        at = Sigmoid(raw) y = mmdeploy.MMCVMultiScaleDeformableAttention(v, shapes, starts, at, w) }"""

    def expected(v, raw, w):
        total = 0
        for level, ((height, width), start) in enumerate(zip(shapes, starts, strict=True)):
            at = 1 / (1 + np.exp(-raw[:, :, :, level])) * [width, height] - 0.5
            across, down = (np.maximum(1 - abs(at[..., [i]] - np.arange(n)), 0) for i, n in enumerate((width, height)))
            image = v[:, start : start + height * width].reshape(len(v), height, width, 2, 3)
            total = total + np.einsum("bqhp,bqhpy,bqhpx,byxhc->bqhc", w[:, :, :, level], down, across, image)
        return total.reshape(*total.shape[:2], -1)

    check("plugin_deformable_attention", model(text, 11, DOMAINS, shapes=shapes, starts=starts), expected)


def test_an_unknown_operator_blocks_only_where_no_plugin_can_serve():
    proto = graph("mmcv.Unheard(x)")
    (blocker,) = prepared(proto).work.blockers
    assert "--plugin" in blocker.hint and "--surgery" in blocker.hint
    assert "--plugin" in prepared(proto, target="tensorrt").work.blockers[0].hint
    assert not prepared(proto, target="tensorrt", plugin=[__file__]).work.blockers
    shipped = graph("trt.EfficientNMS_TRT(x)")
    assert prepared(shipped).work.blockers
    assert not prepared(shipped, target="tensorrt").work.blockers
