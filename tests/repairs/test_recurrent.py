import numpy as np
import pytest

from tests.repairs.forms import check
from tests.support import assert_left_alone, model, normal, run_reference

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(name, attributes, extra=""):
    count, rows = 2 if "bidirectional" in attributes else 1, 4 * GATES[name]
    weights = {"w": normal(count, rows, 3), "r": normal(count, rows, 4) / 2, "b": normal(count, 2 * rows)}
    weights |= {"lengths": np.int32([3, 7]), "p": normal(count, 12), "h": normal(count, 2, 4)}
    text = f"""(float[m,2,3] x) => (float y, float last) {{
        y, last = {name}<hidden_size=4, {attributes}>(x, w, r, b{extra}) }}"""
    return model(text, **weights)


@pytest.mark.parametrize("name", GATES)
def test_batch_first_layers(name):
    proto = layer(name, "layout=1")
    check("batch_first", proto, lambda x: run_reference(proto, {"x": x}))


@pytest.mark.parametrize(
    ("name", "attributes", "extra"),
    [
        ("LSTM", "clip=0.4", ", , h, h, p"),
        ("LSTM", 'input_forget=1, direction="bidirectional"', ", lengths"),
        ("GRU", 'activations=["Sigmoid", "Softplus"], linear_before_reset=1, direction="reverse"', ""),
        ("GRU", 'activations=["Sigmoid", "Tanh", "Sigmoid", "Relu"], direction="bidirectional"', ", , h"),
        ("RNN", 'activations=["Tanh", "Softsign"], direction="bidirectional"', ""),
    ],
)
def test_unusual_cells(name, attributes, extra):
    check("unusual_cell", layer(name, attributes, extra))


@pytest.mark.parametrize("rule", ["batch_first", "unusual_cell"])
def test_the_usual_layer_is_left_alone(rule):
    assert_left_alone(rule, layer("LSTM", 'direction="bidirectional"'))
