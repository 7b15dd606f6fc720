"""Every spelling of a half-precision attention fuses, or the report names TensorRT's limit."""

import numpy as np
import pytest

from tests.speed.forms import (
    HEADS,
    Form,
    assert_keeps_the_values,
    assert_speeds_up,
    engine_of,
    faster,
    with_an_empty_row,
)
from tests.support import normal

SCORES, MIX = "s = MatMul(q, k)", "y = MatMul(p, v)"
PLAIN = f"{SCORES}; p = Softmax(s); {MIX}"
MASKED = f"{HEADS}, bool[2,1,n,m] allowed"
MASK = {"given": {"allowed": with_an_empty_row}}
HIDE = f"{SCORES}; h = Where(allowed, s, low); w = Softmax(h)"
ANY = "i = Cast<to=6>(allowed); most = ReduceMax(i, last); some = Cast<to=9>(most)"
NUMBERS = {"low": -60000.0, "zero": 0.0, "cap": 2.0, "last": [-1]}


def form(body, inputs=HEADS, **rest):
    return Form(body, inputs, **NUMBERS | rest)


def heads(keys, values):
    return f"T[2,4,n,{keys}] q, T[2,4,{keys},m] k, T[2,4,m,{values}] v"


MISSPELT = {
    "guard_for_rows": form(f"{HIDE}; {ANY}; p = Where(some, w, zero); {MIX}", MASKED, **MASK),
    "masked_twice": form(f"{HIDE}; p = Where(allowed, w, zero); {MIX}", MASKED, **MASK),
    "nan_guard_in_float32": form(
        f"{SCORES}; f = Cast<to=1>(s); h = Where(allowed, f, never); w = Softmax(h); odd = IsNaN(w); "
        f"g = Where(odd, nothing, w); p = Cast<to=T>(g); {MIX}",
        MASKED,
        never=np.float32(-np.inf),
        nothing=np.float32(0),
        **MASK,
    ),
    "head_mask": form(f"{SCORES}; w = Softmax(s); p = Mul(w, gain); {MIX}", f"{HEADS}, T[1,4,1,1] gain"),
    "key_mask": form(f"{SCORES}; w = Softmax(s); p = Mul(w, gain); {MIX}", f"{HEADS}, T[2,1,1,m] gain"),
    "soft_cap": form(f"{SCORES}; d = Div(s, cap); t = Tanh(d); c = Mul(t, cap); p = Softmax(c); {MIX}"),
    "clamp_after_flatten": form(
        f"{SCORES}; z = Shape(s); f = Flatten<axis=3>(s); c = Max(f, low); w = Softmax(c); p = Reshape(w, z); {MIX}"
    ),
    "small_head": form(PLAIN, heads(8, 8)),
    "unequal_heads": form(PLAIN, heads(32, 48)),
    "three_axes": form(PLAIN, "T[8,n,32] q, T[8,32,m] k, T[8,m,32] v"),
    "three_axes_and_shared_keys": form(PLAIN, "T[8,n,32] q, T[32,m] k, T[m,32] v"),
    "three_axes_masked_in_four": form(
        f"{SCORES}; z = Shape(s); t = Concat<axis=0>(apart, z); e = Gather(t, picks); f = Reshape(s, e); "
        f"a = Add(f, bias); b = Reshape(a, z); p = Softmax(b); {MIX}",
        "T[8,n,32] q, T[8,32,m] k, T[8,m,32] v, T[2,1,n,m] bias",
        apart=[2, 4],
        picks=[0, 1, 3, 4],
    ),
    "one_head_of_keys": form(
        f"{SCORES}; c = Mul(s, cap); p = Softmax(c); {MIX}", "T[2,4,n,32] q, T[2,1,32,m] k, T[2,1,m,32] v"
    ),
    "keys_first": form(
        "s = MatMul(k, q); p = Softmax<axis=2>(s); y = MatMul(v, p)", "T[2,4,32,n] q, T[2,4,m,32] k, T[2,4,32,m] v"
    ),
    "einsum_with_heads_last": form(
        's = Einsum<equation="bqhd,bkhd->bqkh">(q, k); p = Softmax<axis=2>(s); '
        'y = Einsum<equation="bqkh,bkhd->bqhd">(p, v)',
        "T[2,n,4,32] q, T[2,m,4,32] k, T[2,m,4,32] v",
    ),
    "keys_shared_by_the_batch": form(PLAIN, "T[2,4,n,32] q, T[1,1,32,m] k, T[1,1,m,32] v"),
}
SHIFTED = f"{SCORES}; top = ReduceMax(s, last); d = Sub(s, top)"
WRITTEN_OUT = {
    "exp_and_div": form(f"{SHIFTED}; e = Exp(d); t = ReduceSum(e, last); p = Div(e, t); {MIX}"),
    "divided_last": form(f"{SHIFTED}; e = Exp(d); t = ReduceSum(e, last); u = MatMul(e, v); y = Div(u, t)"),
    "reciprocal": form(f"{SCORES}; e = Exp(s); t = ReduceSum(e, last); r = Reciprocal(t); p = Mul(r, e); {MIX}"),
    "shifted_softmax": form(f"{SHIFTED}; p = Softmax(d); {MIX}"),
}
LIMITED = {
    "other nodes or outputs read them": form(PLAIN, outputs="T y, T[2,4,n,m] p"),
    "head size of up to 256": form(PLAIN, heads(512, 512)),
    "single probabilities": form(f"{SCORES}; w = Softmax(s); p = Mul(w, gain); {MIX}", f"{HEADS}, T[2,4,n,m] gain"),
    "lacks an operator": form(f"{SCORES}; r = Sigmoid(s); p = Softmax(r); {MIX}"),
}


@pytest.mark.parametrize("name", MISSPELT)
def test_a_misspelt_attention_fuses(name):
    old, new = assert_speeds_up("misspelt_attention", MISSPELT[name])
    assert (old and old.fused_attentions, new.fused_attentions, new.attentions, new.misses) == (old and 0, 1, 1, [])


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_a_written_out_softmax_fuses(name):
    old, new = assert_speeds_up("written_out_softmax", WRITTEN_OUT[name])
    assert (old.fused_attentions, new.fused_attentions) == (0, 1)


def test_the_exponential_of_a_log_softmax_fuses():
    spelling = form(f"{SCORES}; l = LogSoftmax(s); p = Exp(l); {MIX}")
    work = faster(spelling)[1]
    assert [repair.rule for repair in work.repairs] == ["exponential_of_log_softmax"]
    assert_keeps_the_values(work, spelling)
    assert engine_of(work).fused_attentions == 1


def test_a_single_head_keeps_its_values_whether_or_not_the_builder_fuses_it():
    spelling = form(PLAIN, "T[n,32] q, T[32,m] k, T[m,32] v")
    before, after = faster(spelling)
    assert_keeps_the_values(after, spelling)
    engine = engine_of(after)
    assert engine.kernels <= engine_of(before).kernels and "single head" in engine.misses[0].cause


@pytest.mark.parametrize("words", LIMITED)
def test_a_limit_of_tensorrt_is_named(words):
    before, after = faster(LIMITED[words])
    engine = engine_of(after)
    assert (after is before, engine.fused_attentions, engine.attentions) == (True, 0, 1)
    assert words in engine.misses[0].cause


@pytest.mark.parametrize(
    "spelling",
    [
        form(PLAIN),
        form(PLAIN, heads(26, 26)),
        form(f"{HIDE}; odd = IsNaN(w); p = Where(odd, zero, w); {MIX}", MASKED, **MASK),
    ],
)
def test_what_fuses_already_is_left_alone(spelling):
    before, after = faster(spelling)
    assert after is before and engine_of(after).fused_attentions == 1


@pytest.mark.parametrize(
    "body",
    [
        f"{SCORES}; e = Exp(s); t = ReduceSum(e, last); g = Add(t, cap); p = Div(e, g); {MIX}",
        f"{SCORES}; e = Exp(s); t = ReduceSum(s, last); p = Div(e, t); {MIX}",
        f"{SCORES}; top = ReduceMax(s, rows); d = Sub(s, top); p = Softmax(d); {MIX}",
    ],
)
def test_what_only_looks_like_a_softmax_is_left_alone(body):
    before, after = faster(form(body, rows=[2]))
    assert after is before


def test_float32_is_left_alone_and_the_cure_is_named():
    before, after = faster(MISSPELT["guard_for_rows"], np.float32)
    (miss,) = engine_of(after).misses
    assert after is before and "float32" in miss.cause and "--fp16" in miss.cure


def projected(project, **weights):
    """An attention with its three projections. `project` makes `{0}1` from `x`, `{0}w` and `{0}b`."""
    steps = [
        f"{project.format(name)}; {name}2 = Reshape({name}1, split); {name} = Transpose<perm={order}>({name}2)"
        for name, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    ]
    for seed, name in enumerate("qkv"):
        weights.setdefault(f"{name}w", normal(64, 64, dtype=float, seed=seed) / 8)
        weights[f"{name}b"] = normal(64, dtype=float, seed=seed)
    return Form("; ".join([*steps, PLAIN]), "T[2,n,64] x", split=[2, -1, 2, 32], **weights)


BIASED = projected("{0}0 = MatMul(x, {0}w); {0}1 = Add({0}0, {0}b)")


@pytest.mark.parametrize(
    "spelling", [BIASED, projected("{0}0 = Flatten<axis=2>(x); {0}1 = Gemm<transB=1>({0}0, {0}w, {0}b)")]
)
def test_biases_move_into_the_weights_only_as_a_trade(spelling):
    assert not faster(spelling)[1].speedups
    assert_speeds_up("projection_biases", spelling, trades=True)


@pytest.mark.parametrize("bare", "qkv")
def test_a_projection_without_a_bias_stays_in_one_kernel_with_the_others(bare):
    spelling = projected("{0}0 = MatMul(x, {0}w); {0}1 = Add({0}0, {0}b)")
    spelling.text = spelling.text.replace(f"Add({bare}0, {bare}b)", f"Identity({bare}0)")
    assert assert_speeds_up("projection_biases", spelling, trades=True)[1].products == {"float16": 1}


def test_a_mask_is_hidden_from_the_builder_only_as_a_trade():
    spelling = form(
        f"{SCORES}; b = Where(allowed, zero, low); a = Add(s, b); p = Softmax(a); {MIX}", MASKED, low=-np.inf
    )
    spelling.given = {"allowed": lambda shape: np.broadcast_to(np.tri(*shape[2:], dtype=bool), shape)}
    assert not faster(spelling)[1].speedups
    old, new = assert_speeds_up("scanned_mask", spelling, trades=True)
    assert new.fused_attentions == 1 and new.kernels <= old.kernels - 5


def quantised(project):
    weights = {f"{name}w": (normal(64, 64, seed=seed) * 30).astype(np.int8) for seed, name in enumerate("qkv")}
    pair = "{0}i = QuantizeLinear(x, step, origin); {0}x = DequantizeLinear({0}i, step, origin)"
    weighted = "{0}d = DequantizeLinear({0}w, step, origin); {0}0 = MatMul({0}x, {0}d)"
    return projected(f"{pair}; {weighted}; {project}", step=0.01, origin=np.int8(0), **weights)


def test_quantised_projections_stay_quantised():
    spelling = quantised("{0}1 = Add({0}0, {0}b)")
    spelling.text = spelling.text.replace("p = Softmax(s)", "t = Tanh(s) \n p = Softmax(t)")
    before, after = faster(spelling, trades=True)
    assert [speedup.rule for speedup in after.speedups] == ["misspelt_attention"]
    engine = engine_of(after)
    assert (engine.fused_attentions, list(engine.products)) == (1, ["int8"])
    assert engine.products["int8"] == engine_of(before).products["int8"]
