import numpy as np
import pytest

from tests.repairs.forms import MICROSOFT, check, integers
from tests.support import assert_same, assert_shapes_true, model, normal, prepared, run, run_parsed

WEIGHTS = {"g": normal(4), "b": normal(4, seed=1), "w": normal(4, 4), "k": normal(4, 4, 1, 2), "axis": np.int32(1)}


def fused(body, inputs="float[n,m,4] x", outputs="float y", opset=21, **weights):
    return model(
        f"({inputs}) => ({outputs}) {{ {body.replace('@', 'com.microsoft.')} }}", opset, MICROSOFT, **WEIGHTS, **weights
    )


@pytest.mark.parametrize("node", ["BiasGelu(x, b)", "FastGelu(x, b)", "QuickGelu<alpha=1.5>(x)"])
def test_gelus(node):
    check("fused_gelu", fused(f"y = @{node}"))


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("y, , , z = @SkipLayerNormalization<epsilon=0.01>(x, x, g, b, b)", "LayerNormalization"),
        ("t, , , z = @SkipSimplifiedLayerNormalization(x, x, g, b) y = @BiasGelu(t, b)", "RMSNormalization"),
        ("y = SimplifiedLayerNormalization<epsilon=0.1>(x, g) t = @Gelu(x) z = @BiasGelu(t, b)", "RMSNormalization"),
    ],
)
def test_normalisations(body, kept):
    assert kept in check("fused_normalisation", fused(body, outputs="float y, float z", opset=11)).ops


def test_embeddings():
    body = "y, count = @EmbedLayerNormalization(ids, parts, w, places, w, g, b, mask)"
    proto = fused(
        body, "int32[2,3] ids, int32[2,3] parts, int32[2,3] mask", "float y, int32 count", places=normal(9, 4)
    )
    check("fused_embedding", proto, ids=integers(0, 4, 2, 3), parts=integers(0, 2, 2, 3), mask=[[1, 1, 1], [1, 0, 0]])


def test_group_norm():
    plain = (
        "t = Transpose<perm=[0,3,1,2]>(x) a = GroupNormalization<num_groups=2>(t, g, b) s = Sigmoid(a) p = Mul(a, s)"
    )
    twin = fused(plain + " y = Transpose<perm=[0,2,3,1]>(p)", "float[n,m,3,4] x")
    proto = fused("y = @GroupNorm<groups=2, activation=1>(x, g, b)", "float[n,m,3,4] x")
    check("fused_group_norm", proto, lambda x: run(twin, {"x": x}))


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ('FusedConv<activation="LeakyRelu", activation_params=[0.3]>(x, k, b)', "n,4,3,m"),
        ('FusedConv<activation="Clip", activation_params=[0.0, 1.0], pads=[0,0,0,1]>(x, k, b, x)', "n,4,3,m"),
        ('FusedConv<activation="HardSigmoid", activation_params=[0.3, 0.4]>(x, k)', "n,4,3,m"),
        ('FusedGemm<activation="LeakyRelu", activation_alpha=0.2, transB=1, alpha=2.0>(x, w, b)', "n,4"),
        ('FusedGemm<activation="ScaledTanh", activation_alpha=2.0, activation_beta=0.5>(x, w)', "n,4"),
    ],
)
def test_activations(node, shape):
    check("fused_activation", fused(f"y = @{node}", f"float[{shape}] x"))


@pytest.mark.parametrize("attributes", ["transA=1, alpha=0.5", "transB=1", "transBatchA=1, transBatchB=1, transB=1"])
def test_matmuls(attributes):
    check("fused_matmul", fused(f"y = @FusedMatMul<{attributes}>(x, x)"))


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("Affine<alpha=2.0, beta=0.5>(x)", "n"),
        ("Crop<border=[1,0,0,2]>(x)", "n,2,m,4"),
        ('@CDist<metric="euclidean">(x, w)', "n,4"),
        ("@ExpandDims(x, axis)", "n,4"),
        ("@Pad(x, pads)", "n,4"),
        ("@Inverse(x)", "n,3,3"),
    ],
)
def test_twins(node, shape):
    check("nonstandard_twin", fused(f"y = {node}", f"float[{shape}] x", opset=9, pads=[0, 1, 0, 2]), rtol=1e-3)


@pytest.mark.parametrize("node", ["ImageScaler<scale=0.5, bias=[1.0, 2.0]>", "ParametricSoftplus<alpha=2.0, beta=0.5>"])
def test_twins_that_the_parser_takes_are_rewritten_for_their_shapes(node):
    proto, feed = fused(f"y = {node}(x)", "float[n,2,m,4] x", opset=9), {"x": normal(3, 2, 5, 4)}
    result = prepared(proto, [feed])
    assert "nonstandard_twin" in result.rules and not result.work.blockers
    assert_same(run_parsed(result.path, feed), run(proto, feed), 1e-3)
    assert_shapes_true(result.path, feed)


@pytest.mark.parametrize("attributes", ["across_channels=1", "normalize_variance=0"])
def test_caffe_attributes_become_axes(attributes):
    check("caffe_normalisation", fused(f"y = MeanVarianceNormalization<{attributes}>(x)", "float[n,2,m,4] x", opset=7))
