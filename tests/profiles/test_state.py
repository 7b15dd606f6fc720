import pytest

from tests.support import folded, model, normal
from trtready.graph.files import Source
from trtready.graph.load import load
from trtready.profiles.state import State, states_of

CACHE = """(float[b,s,8] x, float[b,p,8] {0}) => (float[b,s,8] y, float[b,t,8] {1}) {{
    k = Tanh(x) {1} = Concat<axis=1>({0}, k) m = ReduceMean({1}, one) y = Add(x, m) }}"""
LSTM = """(float[t,b,4] x, float[1,b,4] first, float[1,b,4] second) => (float[t,1,b,4] y, float[1,b,4] a, float[1,b,4] z) {
    y, a, z = LSTM<hidden_size=4>(x, w, w, , , first, second) }"""
NAMED = "(float[b,4] x, float[b,4] {0}) => (float[b,4] y, float[b,{2}] {1}) {{ y = Add(x, {0}) {1} = MatMul(y, w{2}) }}"
WEIGHTS = {"one": [1], "w": normal(1, 16, 4), "w4": normal(4, 4), "w5": normal(4, 5)}


@pytest.mark.parametrize(
    ("text", "states"),
    [
        (CACHE.format("a", "c"), [State("a", "c", 1)]),
        (LSTM, [State("first", "a", None), State("second", "z", None)]),
        (NAMED.format("state", "stateN", 4), [State("state", "stateN", None)]),
        (NAMED.format("h0", "hn", 4), [State("h0", "hn", None)]),
        (NAMED.format("in_cache_1", "out_cache_1", 4), [State("in_cache_1", "out_cache_1", None)]),
        (NAMED.format("state", "new_state", 5), []),
        (NAMED.format("sample", "out_sample", 4), []),
        ("(float[n] a, float[m] b) => (float[k] y) { t = Tanh(b) y = Concat<axis=0>(a, t) }", []),
    ],
)
def test_inputs_are_paired_with_the_outputs_that_feed_them(text, states):
    proto = model(text, **WEIGHTS)
    assert states_of(load(Source(proto, None))) == states
    assert states_of(folded(proto).work.model) == states
