"""A decoder's step reads grouped keys and values where they lie."""

import numpy as np
import pytest

from tests.speed.forms import assert_speeds_up, faster, with_an_empty_row
from tests.speed.test_fusion import MIX, form
from tests.support import prepared
from trtready.options import Options
from trtready.speed.catalogue import chosen, sped_up

INPUTS = "T[2,8,1,32] q, T[2,2,m,32] k0, T[2,2,m,32] v0"
REPEAT = "{0}1 = Unsqueeze({0}0, two); {0}2 = Expand({0}1, spread); {0}3 = Reshape({0}2, merge)"
INTERLEAVE = REPEAT.replace("two)", "one)").replace("spread", "across")
SWAP = "k = Transpose<perm=[0,1,3,2]>(k3)"
TORCH = "k4 = Reshape(k3, flat); k5 = Transpose<perm=[0,2,1]>(k4); k6 = Reshape(k5, back); k = Mul(k6, cap)"
SHAPES = {"one": [1], "two": [2], "spread": [1, 1, 4, 1, 1], "across": [1, 4, 1, 1, 1], "merge": [2, 8, -1, 32]}


def hiding(fill):
    return {"mask": lambda shape: np.where(with_an_empty_row(shape), 0, fill).astype(np.float16)}


def grouped(steps, rest="", keys=SWAP, repeat=REPEAT, inputs=INPUTS, given=None):
    body = f"{repeat.format('k')}; {repeat.format('v')}; {keys}; v = Identity(v3); s = MatMul(q, k); {steps}; {MIX}"
    return form(body, inputs + rest, given=given, floor=-16384.0, flat=[16, -1, 32], back=[2, 8, 32, -1], **SHAPES)


ADDED, CHOSEN = ", T[2,1,1,m] mask", ", bool[2,1,1,m] mask"
GROUPED = {
    "scaled": grouped("d = Div(s, cap); p = Softmax(d)"),
    "as_pytorch_writes_it": grouped("a = Add(s, mask); p = Softmax(a)", ADDED, TORCH),
    "chosen": grouped("a = Where(mask, s, low); p = Softmax(a)", CHOSEN, given={"mask": with_an_empty_row}),
    "floor": grouped("a = Add(s, mask); b = Max(a, floor); p = Softmax(b)", ADDED, given=hiding(-32768)),
    "nan_guard": grouped(
        "a = Add(s, mask); w = Softmax(a); odd = IsNaN(w); p = Where(odd, zero, w)", ADDED, given=hiding(-np.inf)
    ),
}


@pytest.mark.parametrize("name", GROUPED)
def test_the_cache_is_not_copied(name):
    old, new = assert_speeds_up("repeated_heads", GROUPED[name])
    assert new.fused_attentions == 1 and new.activation_bytes < old.activation_bytes / 10


@pytest.mark.parametrize(
    "spelling",
    [
        grouped("p = Softmax(s)", repeat=INTERLEAVE),
        grouped("a = Add(s, mask); b = Mul(a, cap); p = Softmax(b)", ADDED),
        grouped("a = Where(mask, s, cap); p = Softmax(a)", CHOSEN, given={"mask": with_an_empty_row}),
        grouped("w = Softmax(s); p = Mul(w, cap)"),
        grouped("p = Softmax(s)", inputs=INPUTS.replace("8,1,32", "8,n,32")),
    ],
    ids=["other_order", "scaled_mask", "small_fill", "scaled_weights", "many_queries"],
)
def test_other_forms_are_left_alone(spelling):
    before, after = faster(spelling)
    assert after is before


def test_beside_a_profile_for_prompts_it_is_a_trade():
    """The length comes from a Shape, as in exports, and is known not to be 0 though the cache may be empty."""
    body = """new = Relu(x); present = Concat<axis=2>(past, new); k0 = Identity(present); v0 = Relu(present)
        length = Shape<start=2>(present); merge = Concat<axis=0>(front, length)"""
    steps = f"{body}; {REPEAT.format('k')}; {REPEAT.format('v')}; {SWAP}; s = MatMul(q, k); p = Softmax(s); y = MatMul(p, v3)"
    shapes = {"two": [2], "spread": [1, 1, 4, 1, 1], "front": [2, 8]}
    inputs = "T[2,8,n,32] q, T[2,2,m,32] past, T[2,2,n,32] x"
    proto = form(steps, inputs, outputs="T y, T[1] present", **shapes).typed(np.float16)
    work = prepared(proto, profile=["n=1:8:64,m=0:0:64", "n=1,m=0:64:256"]).work
    assert sped_up(work, chosen(Options(), trades=False)) is work
    assert [speedup.rule for speedup in sped_up(work, chosen(Options(), trades=True)).speedups] == ["repeated_heads"]


def test_classic_tensorrt_is_not_given_the_operator():
    spelling = GROUPED["scaled"]
    before = prepared(spelling.typed(np.float16), spelling.feeds(), target="tensorrt").work
    assert sped_up(before, chosen(Options(), trades=False)) is before
