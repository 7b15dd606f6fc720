"""Random graphs over dynamic inputs: every inferred shape must be true, and folding must change nothing."""

import random
from contextlib import suppress

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.support import assert_same, assert_shapes_true, folded, normal, run, run_reference, same

SIZES = [(0, 3, 2), (1, 1, 1), (2, 0, 5), (3, 4, 0), (1, 6, 4), (4, 4, 4), (2, 7, 1), (5, 2, 3)]
INPUTS = {"x": "ab", "y": "bc", "z": "acb"}
EXTREMES = [2**63 - 1, -(2**63)]


class Grower:
    """Keeps a pool of float tensors with their ranks, and makes more of them."""

    def __init__(self, seed):
        self.rng, self.nodes = random.Random(seed), []
        self.pool = [(name, len(axes)) for name, axes in INPUTS.items()]

    def op(self, kind, *inputs, outputs=1, **attrs):
        names = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
        operands = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(helper.make_node(kind, operands, names, **attrs))
        return names[0] if outputs == 1 else names

    def constant(self, value):
        name = f"c{self.rng.getrandbits(48)}"
        self.nodes.append(helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(np.array(value))))
        return name

    def size(self, depth=2):
        """A vector of one integer, computed from shapes."""
        rng = self.rng
        if rng.random() < 0.2:
            return self.constant([rng.randint(-2, 4)])
        if not depth or rng.random() < 0.5:
            name, rank = rng.choice(self.pool)
            return self.op("Gather", self.op("Shape", name), [rng.randrange(-rank, rank)])
        a = self.size(depth - 1)
        kind = rng.choice(["Add", "Sub", "Mul", "Min", "Max", "Div", "Mod", "Where", "Neg"])
        if rng.random() < 0.3:
            number = self.op("Cast", a, to=TensorProto.FLOAT)
            for step in rng.choices(["Add", "Mul", "Div", "Div", "Max", "Floor", "Ceil"], k=rng.randint(1, 4)):
                operand = [] if step in ("Floor", "Ceil") else [np.float32(rng.choice([2, 3, 0.5, 0.1, -1.5, 7]))]
                number = self.op(step, number, *operand)
            return self.op("Cast", number, to=TensorProto.INT64)
        if kind in ("Div", "Mod"):
            return self.op(kind, a, [rng.choice([2, 3, -2])])
        if kind == "Where":
            test = self.op(rng.choice(["Equal", "Less", "GreaterOrEqual"]), a, self.size(0))
            return self.op("Where", test, self.size(0), a)
        return self.op("Neg", a) if kind == "Neg" else self.op(kind, a, self.size(depth - 1))

    def bound(self):
        return self.rng.choice([self.size, lambda: [self.rng.randint(-5, 5)], lambda: [self.rng.choice(EXTREMES)]])()

    def grow(self):
        rng, op = self.rng, self.op
        (x, rank), (other, other_rank) = rng.choice(self.pool[-4:]), rng.choice(self.pool)
        axis = rng.randrange(rank)
        match rng.randrange(17):
            case 0 | 1:
                step = rng.choice([1, 1, 2, 3, -1, -2])
                end = self.bound() if step > 0 else [rng.choice([*range(-5, 5), EXTREMES[1]])]
                return op("Slice", x, self.bound(), end, [axis], [step]), rank
            case 2:
                return op("Concat", x, x if other_rank != rank else rng.choice([x, other]), axis=axis), rank
            case 3:
                return op(rng.choice(["Add", "Mul"]), x, other), max(rank, other_rank)
            case 4:
                target = [rng.choice([[0], self.size(1), [2]]) for _ in range(rng.randint(0, 2))]
                target.insert(rng.randint(0, len(target)), [-1])
                return op("Reshape", x, op("Concat", *target, axis=0)), len(target)
            case 5:
                return op("Transpose", x, perm=rng.sample(range(rank), rank)), rank
            case 6:
                return op("Flatten", x, axis=rng.randint(0, rank)), 2
            case 7:
                return op("ReduceSum", x, [axis]), rank
            case 8:
                pads = op("Concat", op("Abs", self.size(1)), [rng.randint(0, 2)], axis=0)
                return op("Pad", x, pads, "", [axis]), rank
            case 9:
                ends = [op("Squeeze", self.size(), [0]) for _ in range(2)]
                return op("Cast", op("Range", *ends, rng.choice([1, 2, -1])), to=TensorProto.FLOAT), 1
            case 10:
                return op("Expand", op("Unsqueeze", x, [0]), op("Concat", self.size(1), [1] * rank, axis=0)), rank + 1
            case 11:
                return op("Cast", op("NonZero", op("Relu", x)), to=TensorProto.FLOAT), 2
            case 12:
                return op("Split", x, outputs=2, axis=axis, num_outputs=2)[rng.randrange(2)], rank
            case 13:
                return op("Reshape", x, op("Shape", other), allowzero=rng.randrange(2)), other_rank
            case 14:
                return op("MatMul", x, other), max(rank, other_rank) if min(rank, other_rank) > 1 else 0
            case 15:
                return op("Tile", x, op("Concat", op("Abs", self.size(1)), np.ones(rank - 1, np.int64), axis=0)), rank
        return op("Mul", x, op("Cast", self.size(), to=TensorProto.FLOAT)), rank

    def model(self):
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, list(axes)) for name, axes in INPUTS.items()]
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name, _ in self.pool[len(INPUTS) :]]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def feed_at(sizes):
    by_name = dict(zip("abc", sizes, strict=True))
    return {name: normal(*(by_name[axis] for axis in axes)) for name, axes in INPUTS.items()}


def runnable(proto, feeds):
    """ONNX Runtime lets some invalid empty tensors pass, which NumPy does not."""
    results = []
    for feed in feeds:
        with suppress(Exception):
            want = run(proto, feed)
            if same(run_reference(proto, feed), want):
                results.append((feed, want))
    return results


def random_graph(seed):
    """A step is taken back if the graph then runs at too few sizes."""
    grower, results = Grower(seed), [(feed_at(sizes), None) for sizes in SIZES]
    while len(grower.pool) < len(INPUTS) + 5:
        count = len(grower.nodes)
        grower.pool.append(grower.grow())
        still = runnable(grower.model(), [feed for feed, _ in results]) if 0 < grower.pool[-1][1] < 6 else []
        if len(still) >= 3:
            results = still
        else:
            del grower.nodes[count:], grower.pool[-1]
    return grower.model(), results


@pytest.mark.parametrize("seed", range(60))
def test_shapes_are_true_and_folding_is_exact(seed):
    proto, results = random_graph(seed)
    result = folded(proto, [feed_at(sizes) for sizes in SIZES])
    assert not [node.fault for node in result.work.model.graph.walk() if node.fault]
    for feed, want in results:
        assert_same(result.run(feed), want, rtol=1e-6, atol=1e-6)
        assert_shapes_true(result.path, feed)
