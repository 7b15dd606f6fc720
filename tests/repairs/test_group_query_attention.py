import numpy as np
import pytest

from tests.repairs.forms import MICROSOFT, check, integers
from tests.support import built, model, normal, prepared, run

ANGLES = normal(32, 8)
WEIGHTS = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES), "sink": normal(4), "gain": normal(16)}


def grouped(new, past, total, attributes="", rest="", first="", operands="q, k"):
    inputs = f"float[2,{new},64] q, float[2,{new},32] k, float[2,{new},32] v, float[2,2,{past},16] past, int32[2] last"
    node = f"<num_heads=4, kv_num_heads=2{attributes}>({operands}, v, past, past, last, total{rest})"
    text = f"""({inputs}) => (float y, float keys, float values) {{
        {first} \n y, keys, values = com.microsoft.GroupQueryAttention{node} }}"""
    shapes = {"split": [2, new, -1, 16], "merge": [2, new, -1]}
    return model(text, 23, MICROSOFT, **WEIGHTS, **shapes, total=np.int32(total), places=integers(0, 20, 2, new))


@pytest.mark.parametrize(
    ("attributes", "rest"),
    [
        (", do_rotary=1", ", cos, sin"),
        (", do_rotary=1", ", cos, sin, places"),
        (", local_window_size=2", ""),
        (", smooth_softmax=1", ""),
        (", local_window_size=2, softcap=2.0", ""),
        (", local_window_size=2", ", , , , , sink"),
    ],
)
@pytest.mark.parametrize(("new", "past", "lengths"), [(4, 0, [4, 2]), (4, 6, [4, 1]), (1, 5, [6, 3]), (1, 8, [6, 3])])
def test_rows_of_different_lengths(attributes, rest, new, past, lengths):
    check("group_query_attention", grouped(new, past, max(lengths), attributes, rest), last=np.subtract(lengths, 1))


def test_normalised_heads():
    fused = grouped(
        3, 0, 3, ", do_rotary=1, qk_norm_epsilon=0.5, k_norm_epsilon=0.1", ", cos, sin" + ", " * 6 + "gain, gain"
    )
    steps = "\n".join(
        f"{x}1 = Reshape({x}, split) \n {x}2 = RMSNormalization<epsilon={e}>({x}1, gain) \n {x}3 = Reshape({x}2, merge)"
        for x, e in (("q", 0.5), ("k", 0.1))
    )
    apart = grouped(3, 0, 3, ", do_rotary=1", ", cos, sin", steps, "q3, k3")
    check("group_query_attention", fused, lambda **feed: run(apart, feed), last=[2, 2])


def test_a_step_writes_each_cache_once():
    result = prepared(grouped(1, 64, 65, ", do_rotary=1", ", cos, sin"))
    layers = built(result.path, result.profiles).layers
    assert [output for kernel in layers for output in kernel.outputs].count("float32[2,2,65,16]") == 2
    assert not {"Pad", "ScatterElements"} & set(result.ops)


def test_a_cache_that_evicts_is_declined():
    proto = grouped(1, 4, 5, ", local_window_size=4, sliding_window_cache=1")
    assert "sliding_window_cache" in prepared(proto).work.blockers[0].reason
