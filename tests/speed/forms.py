"""Attentions in many spellings, and the proof that a rewrite for speed is right and pays."""

import numpy as np

from tests.support import assert_same, assert_shapes_true, built, model, normal, prepared, run, run_parsed, saved
from trtready.options import Options
from trtready.speed.catalogue import SPEEDUPS, chosen, sped_up
from trtready.speed.findings import explained

HEADS = "T[2,4,n,32] q, T[2,4,32,m] k, T[2,4,m,32] v"
SIZES = [{"n": 5, "m": 7}, {"n": 40, "m": 48}]


class Form:
    """A graph in which `T` stands for the type. `given` makes the inputs that are no floats from their shape."""

    def __init__(self, body, inputs=HEADS, outputs="T y", opset=21, domains=None, given=None, **weights):
        self.text = f"({inputs}) => ({outputs}) {{ {body.replace(';', chr(10))} }}"
        self.opset, self.domains, self.given, self.weights = opset, domains, given or {}, weights

    def typed(self, dtype):
        name, number = {np.float16: ("float16", 10), np.float32: ("float", 1)}[dtype]
        text = self.text.replace("T[", f"{name}[").replace("T y", f"{name} y").replace("to=T", f"to={number}")
        weights = {key: np.asarray(array) for key, array in self.weights.items()}
        rounded = {key: a.astype(np.float16).astype(dtype) for key, a in weights.items() if a.dtype == np.float64}
        proto = model(text, self.opset, self.domains, **weights | rounded)
        for output in proto.graph.output:
            output.type.tensor_type.ClearField("shape")
        return proto

    def feeds(self):
        return [self._feed(sizes) for sizes in SIZES]

    def _feed(self, sizes):
        feed = {}
        for index, port in enumerate(self.typed(np.float16).graph.input):
            shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in port.type.tensor_type.shape.dim]
            numbers = (normal(*shape, seed=index) / 2).astype(np.float16)
            feed[port.name] = self.given[port.name](shape) if port.name in self.given else numbers
        return feed


def with_an_empty_row(shape):
    allowed = normal(*shape) > -0.5
    allowed[(0,) * (len(shape) - 1)] = False
    return allowed


def engine_of(work):
    """None if TensorRT fails on the model."""
    engine = built(saved(work.model), work.plan.profiles())
    return engine and explained(engine, work, None)


def faster(form, dtype=np.float16, trades=False):
    """The repaired model, and that with its rewrites for speed."""
    before = prepared(form.typed(dtype), form.feeds()).work
    assert not before.blockers
    return before, sped_up(before, SPEEDUPS if trades else chosen(Options(), trades=False))


def assert_keeps_the_values(work, form):
    """Against the original in float32, both on ONNX Runtime and as TensorRT's parser reads the result."""
    path = saved(work.model)
    for feed in form.feeds():
        wanted = run(form.typed(np.float32), feed)
        assert_same(run(path, feed), wanted, 5e-3, 5e-3)
        assert_same(run_parsed(path, feed), wanted, 5e-3, 5e-3)
        assert_shapes_true(path, feed)


def assert_speeds_up(rule, form, trades=False):
    """The rule fires, keeps the values, and gives a leaner engine. Returns both engines."""
    before, after = faster(form, trades=trades)
    assert rule in [speedup.rule for speedup in after.speedups], after.notes
    assert_keeps_the_values(after, form)
    old, new = engine_of(before), engine_of(after)
    assert not old or old.worse_than(new)
    return old, new
