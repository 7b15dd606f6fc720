import numpy as np
import pytest

from tests.repairs.forms import check
from tests.repairs.positions import POSITIONS, check_at
from tests.support import assert_left_alone, model, normal, prepared

MANY = [-1, 2, 1, 3, 2, 2, 2, 3, 2, 2]
WEIGHTS = {
    "sparse": normal(3, 1, 1, 1, 1, 2, 2),
    "alternating": normal(2, 1, 1, 2, 1, 2, 1, 2, 1),
    "every_other": normal(1, 2, 1, 1, 2, 1, 2, 1, 2, 1),
    "matrices": normal(3, 1, 1, 2, 1, 2, 5),
    "indices": np.array([[2, 0], [-1, 1]]),
    "some": [3, -1, 4],
    "apart": [1, 4, 6, 8],
    "pads": [1, 0, 2, 0, 1, 1],
    "starts": [1, -1, 0],
    "ends": [9, -9, 1],
    "steps": [1, -1, 1],
    "repeats": [1, 1, 2, 1, 1, 1, 1, 1, 1, 3],
    "wider": [4, 1, 1, 1, 1, 1, 1, 1],
    "two": [2],
    "seven": 7,
}


def graph(body):
    text = f"(float[n,576] x) => (float y) {{ a = Reshape(x, many) \n {body} \n y = Flatten(b) }}"
    return model(text, many=MANY, **WEIGHTS)


@pytest.mark.parametrize(
    "body",
    [
        "b = Min(a, sparse)",
        "c = Greater(a, alternating) \n d = Tanh(a) \n b = Where(c, d, sparse)",
        "b = Mul(a, every_other)",
        "b = MatMul(a, matrices)",
        "b = Transpose<perm=[0,4,5,1,2,3,9,6,7,8]>(a)",
        "b = Transpose<perm=[0,9,8,7,6,5,4,3,2,1]>(a)",
        "b = ReduceL2<keepdims=0>(a, some)",
        "b = ReduceMean(a, apart)",
        "b = ReduceMax(a, two)",
        "b = Softmax<axis=3>(a)",
        "c = ArgMax<axis=7, keepdims=0>(a) \n b = Cast<to=1>(c)",
        "b, c = TopK<axis=3>(a, two)",
        "b = CumSum(a, seven)",
        "c, d = Split<axis=4, num_outputs=2>(a) \n b = Concat<axis=-1>(d, c)",
        "b = Gather<axis=3>(a, indices)",
        "b = Slice(a, starts, ends, some, steps)",
        "b = Pad(a, pads, , some)",
        "b = Tile(a, repeats)",
        "b = Expand(a, wider)",
        "c = Squeeze(a, two) \n d = Relu(c) \n b = Unsqueeze(d, some)",
        "s = Shape(a) \n c = ConstantOfShape(s) \n b = Max(a, c)",
    ],
)
def test_operators(body):
    check("many_axes", graph(body))


@pytest.mark.parametrize("position", POSITIONS)
def test_positions(position):
    check_at(position, "many_axes", graph("c = Transpose<perm=[0,9,8,7,6,5,4,3,2,1]>(a) \n b = Softmax(c)"))


def test_two_dynamic_axes():
    text = """(float[n,m,256] x) => (float y) { s = Shape<end=2>(x) \n t = Concat<axis=0>(s, twos) \n a = Reshape(x, t)
        b = Transpose<perm=[1,9,8,7,6,5,4,3,2,0]>(a) \n y = Flatten<axis=2>(b) }"""
    check("many_axes", model(text, twos=[2] * 8))


def test_eight_axes_are_left_alone():
    text = "(float[256] x) => (float y) { a = Reshape(x, twos) \n b = Transpose(a) \n y = Flatten(b) }"
    assert_left_alone("many_axes", model(text, twos=[2] * 8))


def test_an_operator_without_a_view_blocks():
    assert any(blocker.op == "Trilu" for blocker in prepared(graph("b = Trilu<upper=0>(a)")).work.blockers)
