"""Seeded mutations of valid models and of what our parsers read: no internal fault, and no false `ready`."""

import contextlib
import random

import numpy as np
import onnx
import pytest

from tests.support import GRAPH_ONLY, assert_same, build_faults, model, normal, run, write
from trtready.errors import InputError
from trtready.graph import Claim, dtypes
from trtready.inputs.arrays import to_polygraphy
from trtready.inputs.reader import Reader
from trtready.inputs.signature import Signature
from trtready.options import Options
from trtready.profiles.request import parse_ranges, parse_shapes
from trtready.report.codec import read_report

SEEDS = [
    model(
        """(float[n,2,6,6] x) => (float[] y) { c = Conv<pads=[1,1,1,1], strides=[1,1]>(x, w) \n r = Relu(c)
        p = MaxPool<kernel_shape=[2,2]>(r) \n t = Transpose<perm=[0,2,3,1]>(p) \n s = Shape(t) \n b = Gather(s, zero)
        to = Concat<axis=0>(b, rest) \n f = Reshape(t, to) \n y = Softmax<axis=1>(f) }""",
        13,
        w=normal(64, 2, 3, 3),
        zero=[0],
        rest=[-1],
    ),
    model(
        """(float[n,2,6,6] x) => (float[] y) { m = ReduceMean<keepdims=0>(x) \n c = Greater(m, half)
        a = If(c) <then_branch = t () => (float[] u) { u = Slice(x, zero, two, two) },
                   else_branch = e () => (float[] v) { g = Gather<axis=2>(x, picks) \n v = Trilu(g) }>
        y = Loop(three, yes, a) <body = b (int64 i, bool go, float[] s) => (bool on, float[] s2) {
            on = Identity(go) \n d = Cast<to=11>(s) \n e = Cos(d) \n s2 = Cast<to=1>(e) }> }""",
        17,
        half=np.float32(0),
        zero=[0],
        two=[2],
        picks=[1, 4],
        three=3,
        yes=True,
    ),
]
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
NUMBERS = [0, 1, -1, 2, 3, -7, 11, 2**31, -(2**63)]


def flip_bytes(content, rng):
    data = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        place = rng.choice(
            [rng.randrange(len(data)), rng.randrange(min(len(data), 700)), -rng.randint(1, min(len(data), 150))]
        )
        data[place : place + 1 or None] = rng.choice([b"", rng.randbytes(1), rng.randbytes(1), rng.randbytes(1)])
    return bytes(data)


def mutate(source, rng):
    proto = onnx.ModelProto()
    proto.CopyFrom(source)
    graphs = [proto.graph, *(a.g for node in proto.graph.node for a in node.attribute if a.HasField("g"))]
    node = rng.choice([node for graph in graphs for node in graph.node])
    names = ["x", *(t.name for t in proto.graph.initializer), *(o for n in proto.graph.node for o in n.output), ""]
    match rng.randrange(9):
        case 0 | 1:
            node.op_type = rng.choice(OPERATORS)
        case 2:
            node.input[rng.randrange(len(node.input))] = rng.choice(names)
        case 3:
            del rng.choice([node.input, node.output, node.attribute])[-1:]
        case 4:
            rng.choice([node.input, node.output]).append(rng.choice([*names, "new"]))
        case 5 if node.attribute:
            name = node.attribute.pop().name
            value = rng.choice([rng.choice(NUMBERS), rng.choices(NUMBERS, k=rng.choice([2, 4])), "text", 0.5])
            node.attribute.append(onnx.helper.make_attribute(name, value))
        case 6:
            proto.graph.input[0].type.tensor_type.elem_type = rng.randrange(30)
        case 7:
            proto.opset_import[0].version = rng.randint(1, 31)
        case _:
            tensor = rng.choice(proto.graph.initializer)
            array = np.array(rng.choices(NUMBERS, k=rng.randint(0, 2))).astype(rng.choice([np.int64, np.float32]))
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    return proto


@pytest.mark.parametrize("seed", range(8))
def test_damaged_models_end_in_a_verdict_or_one_line(cli, tmp_path, seed):
    rng = random.Random(seed)
    for attempt in range(60):
        source = rng.choice(SEEDS)
        content = (
            flip_bytes(source.SerializeToString(), rng) if attempt % 2 else mutate(source, rng).SerializeToString()
        )
        (tmp_path / "m.onnx").write_bytes(content)
        outcome = cli("prepare", "m.onnx", *GRAPH_ONLY)
        assert outcome.status in (0, 1, 2), (attempt, outcome.err)
        assert outcome.status != 2 or outcome.err.count("\n") == 1


@pytest.mark.parametrize("seed", range(4))
def test_a_mutated_model_that_ends_ready_is_right(prepare, tmp_path, seed):
    rng, feed = random.Random(seed), {"x": normal(2, 2, 6, 6)}
    for _ in range(12):
        proto = mutate(rng.choice(SEEDS), rng)
        try:
            report = prepare(proto)
        except InputError:
            continue
        if report.status != "ready":
            continue
        assert not build_faults(tmp_path / "out/model.onnx", report.profiles)
        try:
            want = run(proto, feed)
        except Exception:
            continue
        assert_same(run(tmp_path / "out/model.onnx", feed), want, 1e-3, 1e-4)


def test_our_parsers_refuse_damaged_input_cleanly(prepare, tmp_path):
    rng, wanted, path = random.Random(0), {"x": Claim(dtypes.FLOAT, ("n",))}, tmp_path / "damaged"
    np.savez_compressed(tmp_path / "a.npz", x=normal(3))
    np.save(tmp_path / "a.npy", normal(3))
    prepare(write(SEEDS[0]), build=False)
    files = [(tmp_path / name).read_bytes() for name in ("a.npz", "a.npy")] + [to_polygraphy({"x": normal(3)}).encode()]
    readers = [
        (content, lambda: list(Reader(Options(inputs=path), Signature(wanted)).feeds()))
        for content in (*files, b'{"x": [1, 2.5]}')
    ]
    readers += [
        ((tmp_path / "out/report.json").read_bytes(), lambda: read_report(path)),
        (b"x:1x3x8,'y:0':[1,2]", lambda: parse_shapes([path.read_text("latin-1")], ["x", "y:0"], "--shapes")),
        (b"batch=1:8:32,n=4", lambda: parse_ranges([path.read_text("latin-1")], "--dim")),
    ]
    for content, read in readers:
        refused = 0
        for _ in range(300):
            path.write_bytes(flip_bytes(content, rng))
            refused += 1
            with contextlib.suppress(InputError):
                read()
                refused -= 1
        assert refused
