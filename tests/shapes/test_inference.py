import numpy as np
import onnx

from tests.support import assert_same, assert_shapes_true, folded, model, normal, prepared, run


def shapes_of(result):
    graph = onnx.load(result.path).graph
    infos = (*graph.input, *graph.value_info, *graph.output)
    return {i.name: [d.dim_param or d.dim_value for d in i.type.tensor_type.shape.dim] for i in infos}


def test_dimensions_are_expressions_of_the_inputs():
    text = """(float[1,3,height,8] x, float[past] a, float[sequence] b) => (float[] y, float[] z, float[] cut) {
        y = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w) \n z = Concat<axis=0>(a, b) \n cut = Slice(a, zero, end) }"""
    shapes = shapes_of(folded(model(text, w=normal(4, 3, 3, 3), zero=[0], end=[100])))
    assert shapes["y"] == [1, 4, "(height + 1) // 2", 4]
    assert (shapes["z"], shapes["cut"]) == (["past + sequence"], ["min(100, past)"])


def test_sizes_are_followed_through_floats():
    text = """(float[n] x) => (float[] y) { s = Shape(x) \n f = Cast<to=1>(s) \n d = Div(f, three) \n c = Ceil(d)
        i = Cast<to=7>(c) \n y = ConstantOfShape(i) }"""
    assert shapes_of(folded(model(text, three=np.float32(3))))["y"] == ["(n + 2) // 3"]


def test_a_name_is_not_arithmetic():
    proto = model(
        "(float[a] x, float[b] y, float[c] z) => (float[] j, float[] k) { j = Concat<axis=0>(x, y) \n k = Relu(z) }"
    )
    proto.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "a + b"
    assert_shapes_true(folded(proto).path, {"x": normal(1), "y": normal(2), "z": normal(7)})


def test_placeholders_and_repeated_names_prove_nothing():
    proto = model(
        "(float[n,n] x, float[p] y, float[p] z) => (float[] a, float[] b) { a = Relu(x) \n b = Concat<axis=0>(y, z) }"
    )
    for info in proto.graph.input[1:]:
        info.type.tensor_type.shape.dim[0].dim_param = "?"
    assert_shapes_true(folded(proto).path, {"x": normal(2, 3), "y": normal(4), "z": normal(5)})


def test_operators_teach_sizes():
    text = "(float[batch,channels,8,8] x) => (float[] y, int64[] c) { c = Shape<start=1,end=2>(x) \n y = Conv(x, w) }"
    result = folded(model(text, w=normal(4, 3, 1, 1)))
    assert shapes_of(result)["x"] == ["batch", 3, 8, 8]
    assert "Shape" not in result.ops


def test_nothing_is_learned_from_a_branch_that_may_not_run():
    text = """(float[n] x, bool c) => (float[] y) { y = If(c) <
        then_branch = t () => (float[] a) { a = MatMul(x, w) }, else_branch = e () => (float[] b) { b = Relu(x) }> }"""
    assert_shapes_true(folded(model(text, w=normal(3, 2))).path, {"x": normal(5), "c": np.array(False)})


def test_stored_shapes_are_recomputed_and_reported():
    proto = model("(float[n] x) => (int64[1] y) <float[4] r> { r = Relu(x) \n y = Shape(r) \n }")
    result = prepared(proto)
    assert result.run({"x": normal(7)})[0].tolist() == [7]
    assert "stale_value_info" in result.rules


def test_inference_goes_on_behind_an_unknown_operator():
    text = "(float[n,4] x) => (float[] y) <float[3,4] h> { h = ext.Thing(x) \n y = MatMul(h, w) }"
    (rows, columns) = shapes_of(folded(model(text, domains={"ext": 1}, w=normal(4, 6))))["y"]
    assert (isinstance(rows, str), columns) == (True, 6)


def test_an_operator_with_a_body_gets_its_shapes_from_it():
    assert shapes_of(folded(model("(float[n,4] x) => (float[] y) { y = SwiGLU(x, x) }", 28)))["y"] == ["n", 4]


def test_a_loop_keeps_the_sizes_that_stay_and_forgets_those_that_grow():
    text = """(float[n,2] x) => (float[] same, float[] grown, float[] all) { same, grown, all = Loop(three, yes, x, x) <body =
        b (int64 i, bool go, float[] s, float[] g) => (bool on, float[] s2, float[] g2, float[] each) {
            on = Identity(go) \n s2 = Neg(s) \n g2 = Concat<axis=0>(g, s) \n each = Relu(s) }> }"""
    result = folded(model(text, three=3, yes=True))
    shapes = shapes_of(result)
    assert (shapes["same"], shapes["all"], shapes["grown"][1]) == (["n", 2], [3, "n", 2], 2)
    assert_shapes_true(result.path, {"x": normal(4, 2)})


def test_a_shape_chain_becomes_a_constant_target():
    text = """(float[b,s,8] x) => (float[] y) { shape = Shape(x) \n b = Gather(shape, zero) \n s = Gather(shape, one)
        to = Concat<axis=0>(b, s, heads) \n y = Reshape(x, to) }"""
    assert folded(model(text, zero=[0], one=[1], heads=[2, 4])).ops == ["Reshape"]


def test_a_short_slice_is_not_taken_to_be_full():
    text = "(float[n] x) => (int64[1] y) { cut = Slice(x, zero, end) \n y = Shape(cut) }"
    result = folded(model(text, zero=[0], end=[100]))
    assert [result.run({"x": normal(n)})[0][0] for n in (7, 300)] == [7, 100]


def test_repeated_work_is_merged_and_random_draws_are_not():
    text = """(float[4] x) => (float[] y) { a = Exp(x) \n b = Exp(x) \n r = RandomNormal<shape=[4]>()
        s = RandomNormal<shape=[4]>() \n y = Sum(a, b, r, s) }"""
    assert sorted(folded(model(text)).ops) == ["Exp", "RandomNormal", "RandomNormal", "Sum"]


def test_only_exact_no_ops_go():
    text = """(float[4] x) => (float[] y) { a = Mul(x, one) \n b = Add(a, tiny) \n c = Add(b, zero)
        h = Cast<to=10>(c) \n y = Cast<to=1>(h) }"""
    numbers = {"one": np.float32(1), "tiny": np.float32(1e-9), "zero": np.float32(0)}
    assert folded(model(text, **numbers)).ops == ["Add", "Add", "Cast", "Cast"]


def test_an_if_with_a_known_condition_is_inlined():
    text = """(float[n,3] x) => (float[] y) { s = Shape<start=1>(x) \n c = Equal(s, one) \n y = If(c) <
        then_branch = t () => (float[] a) { a = Squeeze(x, one) }, else_branch = e () => (float[] b) { b = Relu(x) }> }"""
    assert folded(model(text, one=[1])).ops == ["Relu"]


def test_folding_does_not_blow_a_small_file_up():
    text = "(float[1,16384] x) => (float[] y) { w = ConstantOfShape<value=float[1]{0.5}>(size) \n y = MatMul(x, w) }"
    result = folded(model(text, size=[16384, 16384]))
    assert result.ops == ["ConstantOfShape", "MatMul"] and result.path.stat().st_size < 1000


def test_a_large_weight_is_transposed_and_a_quantised_one_is_left():
    text = """(float[1,600] x) => (float[] y) { t = Transpose(w) \n h = MatMul(x, t) \n d = DequantizeLinear(q, scale)
        y = MatMul(h, d) }"""
    proto = model(text, w=normal(600, 600), q=np.ones((600, 2), np.int8), scale=np.float32(0.5))
    result = folded(proto)
    assert result.ops == ["MatMul", "DequantizeLinear", "MatMul"]
    assert_same(result.run({"x": normal(1, 600)}), run(proto, {"x": normal(1, 600)}))
