"""One small model for each kind of wrong result that the fuzzer or a reading of the specification has found."""

import numpy as np
import onnx
import pytest

from tests.repairs.forms import MICROSOFT, check, feed, integers
from tests.support import assert_same, model, normal, prepared, run
from trtready.graph.files import Source
from trtready.graph.save import serialise
from trtready.options import Options
from trtready.pipeline.graph_stage import make_target, prepare_graph

ML = {"ai.onnx.ml": 3}


def agrees(proto, *feeds, rtol=1e-4, **options):
    result = prepared(proto, feeds, **options)
    assert not result.work.blockers
    for given in feeds:
        got, want = result.run(given), run(proto, given)
        assert_same(got, want, rtol)
        assert [a.dtype for a in got] == [a.dtype for a in want]
    return result


def test_branches_that_give_booleans_keep_that_type():
    proto = model("""(bool c, bool[2] x) => (bool[2] y) {
        y = If(c) <then_branch = a () => (bool[2] p) { p = Not(x) }, else_branch = b () => (bool[2] q) { q = And(x, x) }> }""")
    assert not agrees(proto, feed(proto)).rules


@pytest.mark.parametrize(
    ("call", "weights"),
    [
        ("LpPool<kernel_shape=[2,2], pads=[1,0,1,1], p=1>(a)", {"a": normal(1, 1, 3, 3)}),
        ("ConvTranspose<group=2>(a, b, c)", {"a": normal(1, 2, 3), "b": normal(2, 2, 2), "c": normal(4)}),
        ('RNN<hidden_size=2, clip=0.1>(a, b, c)', {"a": normal(2, 1, 2), "b": normal(1, 2, 2), "c": normal(1, 2, 2)}),
        ("AffineGrid<align_corners=1>(a, b)", {"a": normal(1, 2, 3), "b": [1, 1, 1, 2]}),
        ('Resize<mode="linear", coordinate_transformation_mode="align_corners">(a, , b)', {"a": normal(1, 1, 3, 5), "b": np.float32([1, 1, 1.5, 1.5])}),
        ("ReduceMean<keepdims=0>(a)", {"a": normal(0, 2)}),
    ],
)  # fmt: skip
def test_constants_are_not_folded_where_the_reference_evaluator_errs(call, weights):
    agrees(model(f"(float x) => (float[] y) {{ c0 = {call} y = Add(c0, x) }}", **weights), {"x": np.float32(1)})


@pytest.mark.parametrize("keys", [2, 5])
def test_a_causal_attention_with_another_count_of_keys_than_of_queries(keys):
    text = f"""(float[n,3,4] q, float[n,{keys},4] k, float[n,{keys},4] v) => (float[n,3,4] y) {{
        y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v) }}"""
    proto = model(text, 21, MICROSOFT)
    assert "multi_head_attention" in agrees(proto, feed(proto, n=2)).rules


def test_a_target_that_no_tree_votes_for_gets_no_base_value():
    text = """(float[n,1] x) => (float[n,2] y) { y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=2, base_values=[10.0,20.0],
        nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_featureids=[0,0,0],
        nodes_values=[0.0,0.0,0.0], nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0],
        target_treeids=[0,0], target_nodeids=[1,2], target_ids=[0,1], target_weights=[1.0,2.0]>(x) }"""
    check("tree_ensemble", model(text, 21, ML), x=[[-1], [1]])


def _n_grams(indexes):
    return model(f"""(int64[n,4] x) => (float[] y) {{ y = TfIdfVectorizer<mode="TFIDF", min_gram_length=1, max_gram_length=1,
        max_skip_count=0, ngram_counts=[0], pool_int64s=[1,2,3], ngram_indexes={indexes}, weights=[0.5,2.0,3.0]>(x) }}""")


def test_the_weights_of_n_grams_follow_the_pool():
    agrees(_n_grams([2, 0, 1]), {"x": integers(0, 4, 3, 4)})
    assert "different weights" in prepared(_n_grams([0, 0, 1])).work.blockers[0].reason


def _growing(kind, work, result):
    return model(f"""(int64 trips, {kind}[1,2] x) => ({result}[?,1,2] y) {{
        s, y = Loop(trips, yes, x) <body = g (int64 i, bool on, {kind}[?,2] rows) => (bool go, {kind}[?,2] more, {result}[1,2] row) {{
            go = Identity(on) \n more = Concat<axis=0>(rows, x) \n {work} }}> }}""", yes=True, first=[0], zero=np.float32(0))  # fmt: skip


def test_padding_is_false_in_a_maximum_of_booleans():
    proto = _growing("float", "above = Greater(more, zero) \n row = ReduceMax(above, first)", "bool")
    assert "changing_shapes" in agrees(proto, {"trips": np.int64(3), "x": np.float32([[1, -1]])}).rules


def test_a_padded_mean_in_half_precision_is_summed_in_float32():
    proto, given = _growing("float16", "row = ReduceMean(more, first)", "float16"), np.float16([[3e4, 1]])
    assert "changing_shapes" in agrees(proto, {"trips": np.int64(4), "x": given}, rtol=1e-3).rules


def test_a_masked_mean_in_half_precision_counts_in_float32():
    proto = model("""(float16[70000] x, bool[70000] m) => (float16 y) {
        h = NonZero(m) \n t = Transpose(h) \n g = GatherND(x, t) \n y = ReduceMean<keepdims=0>(g) }""")
    given = {"x": np.full(70_000, 0.5, np.float16), "m": np.ones(70_000, bool)}
    assert "masked_reduction" in agrees(proto, given, rtol=1e-3).rules


@pytest.mark.parametrize("op", ["Floor", "Ceil"])
def test_rounding_a_timestamp_keeps_it_exact(op):
    proto = model(f"""(int64[1] a, int64[1] b) => (double[1] y) {{
        p = Cast<to=11>(a) \n q = Cast<to=11>(b) \n r = {op}(p) \n y = Sub(r, q) }}""")
    given = {"a": [1_700_000_007], "b": [1_700_000_000]}
    assert prepared(proto, [given]).run(given)[0] == 7


@pytest.mark.parametrize(("op", "kind"), [("ReduceMax", "int8"), ("ReduceMin", "int8"), ("ReduceMin", "uint8")])
def test_the_extreme_of_no_narrow_integers(op, kind):
    proto = model(f"({kind}[n] x) => ({kind}[1] y) {{ y = {op}(x) }}")
    agrees(proto, {"x": np.zeros(0, kind)}, {"x": np.array([3, 5], kind)})


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("sizes", [[3, 4], [1, 2], [2, 1], [1, 3, 1]])
def test_an_affine_grid_with_an_axis_of_length_1(sizes, aligned):
    text = (
        f"(float[1,{len(sizes)},{len(sizes) + 1}] x) => (float[] y) {{ y = AffineGrid<align_corners={aligned}>(x, s) }}"
    )
    check("affine_grid", model(text, s=[1, 1, *sizes]))


@pytest.mark.parametrize(
    ("kind", "equation", "shapes"),
    [("int64", "iij,j->i", ("3,3,2", "2")), ("int32", "bii->bi", ("2,3,3",)), ("float", "Bi,Bi->B", ("1,3", "n,3"))],
)
def test_einsum_with_a_diagonal_or_a_broadcast_label(kind, equation, shapes):
    names = "ab"[: len(shapes)]
    inputs = ", ".join(f"{kind}[{shape}] {name}" for shape, name in zip(shapes, names, strict=True))
    proto = model(f'({inputs}) => ({kind}[] y) {{ y = Einsum<equation="{equation}">({", ".join(names)}) }}')
    result = agrees(proto, {name: array % 5 for name, array in feed(proto, n=4).items()})
    assert "Squeeze" in result.ops or "Gather" in result.ops


def test_a_symmetric_convolution_with_scales_for_each_channel_and_one_zero_point():
    text = "(int8[1,2,3] x) => (int8[1,3,3] y) { y = QLinearConv(x, s, z, w, each, z, wide, z) }"
    weights = {"w": integers(-9, 9, 3, 2, 1, dtype=np.int8), "each": np.float32([1, 2, 4]), "wide": np.float32(64)}
    proto = model(text, s=np.float32(1), z=np.int8(0), **weights)
    agrees(proto, feed(proto))


def test_an_empty_tensor_of_many_axes():
    text = "(float[0,256] x) => (float[] y) { s = Reshape(x, many) \n t = Transpose(s) \n y = Reshape(t, flat) }"
    agrees(model(text, many=[-1, *[2] * 8], flat=[1, -1]), {"x": normal(0, 256)})


def test_an_identity_matrix_in_half_precision():
    proto = model("(float[2,3] x) => (float16[2,3] y) { y = EyeLike<dtype=10, k=1>(x) }")
    check("dynamic_eye", proto, lambda x: np.eye(2, 3, 1, np.float16))


def test_a_window_function_in_half_precision():
    proto = model("(float[n] x) => (float16[n] y) { s = Size(x) y = HannWindow<output_datatype=10>(s) }", 17)
    agrees(proto, {"x": normal(5)}, rtol=1e-3)


def test_a_crop_to_sizes_from_an_input_in_a_loop_ends():
    text = """(int64[3] to, float[1,n,m,k] x) => (float[] y) { y = Loop(once, yes) <body = g (int64 i, bool on) =>
        (bool go, float[] row) { go = Identity(on) \n picked = Gather(x, i) \n row = CenterCropPad(picked, to) }> }"""
    given = {"to": np.int64([2, 5, 1]), "x": normal(1, 4, 4, 2)}
    proto = model(text, once=np.int64(1), yes=True)
    assert_same(prepared(proto, [given]).run(given), run(proto, given))


def test_an_inverse_real_transform_of_one_bin_is_empty():
    proto = model("(float[1,n,2] x) => (float[] y) { y = DFT<inverse=1, onesided=1>(x) }")
    assert prepared(proto).run({"x": normal(1, 1, 2)})[0].shape == (1, 0, 1)


def test_a_misread_clip_keeps_the_bound_that_it_leaves_out():
    proto = model("(float[2] x) => (float[2] y) { [it] y = Clip(x, , top) }", top=np.float32(1))
    work = prepare_graph(Source(proto, None), Options(), make_target("rtx", Options(), [("it", "Clip")]))
    assert [node[1].const for node in work.model.graph.nodes] == [np.finfo("f").min, 1]


@pytest.mark.parametrize(
    ("op", "text"),
    [
        ("LayerNormalization", "(float[2,3,5] x, float[5] s) => (float[2,3,5] y) { [it] y = LayerNormalization<axis=1>(x, s) }"),
        ("MeanVarianceNormalization", "(float16[2,3,2,2] x) => (float16[2,3,2,2] y) { [it] y = MeanVarianceNormalization(x) }"),
    ],
)  # fmt: skip
def test_a_misread_normalisation_is_written_out_in_its_own_types_and_shapes(op, text):
    target = make_target("rtx", Options(), [("it", op)])
    work = prepare_graph(Source(model(text), None), Options(), target)
    assert not work.blockers and op not in {node.op for node in work.model.graph.walk()}
    assert "mixed_operand_types" not in {repair.rule for repair in work.repairs}


def test_a_folded_clip_keeps_the_bound_that_it_leaves_out():
    text = "(float x) => (float[3] y) { c = Clip(a, low) y = Mul(c, x) }"
    agrees(model(text, a=np.float32([-np.inf, 2, np.inf]), low=np.float32(1)), {"x": np.float32(0)})


@pytest.mark.parametrize("call", ["Softplus", "Celu<alpha=0.5>", "ReduceLogSumExp"])
def test_a_misread_exponential_stays_finite_and_keeps_its_shape(call, tmp_path):
    proto, op = model(f"(float x) => (float y) {{ [it] y = {call}(x) }}"), call.partition("<")[0]
    work = prepare_graph(Source(proto, None), Options(), make_target("rtx", Options(), [("it", op)]))
    assert op not in {node.op for node in work.model.graph.nodes}
    repaired = onnx.ModelProto.FromString(serialise(work.model, tmp_path).content)
    for given in ({"x": np.array(x, np.float32)} for x in (-3e38, -1, 1, 3e38)):
        assert_same(run(repaired, given), run(proto, given))


def test_the_order_of_uint64_scalars_is_not_decided_as_if_they_did_not_wrap():
    text = "(uint64 x) => (bool y) { above = Max(x, one) between = Min(above, top) y = Greater(between, zero) }"
    proto = model(text, zero=np.uint64(0), one=np.uint64(1), top=np.uint64(100))
    assert prepared(proto).run({"x": np.array(5, np.int64)})[0]


def test_the_index_of_a_maximum_that_ties_with_the_padding():
    text = (
        "(uint8[1,1,4] x) => (uint8[] y, int64[] i) { y, i = MaxPool<kernel_shape=[2], dilations=[2], pads=[1,0]>(x) }"
    )
    agrees(model(text), {"x": np.uint8([[[5, 0, 1, 2]]])})
