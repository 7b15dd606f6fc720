"""Classic TensorRT's own limits, by release. Its parser needs a GPU, so each repair is held to ONNX Runtime and to RTX."""

import numpy as np
import onnx
import pytest

import trtready
from tests.repairs.forms import feed
from tests.support import assert_same, build_faults, model, normal, prepared, run, write
from trtready.backends import machine
from trtready.errors import InputError, MachineError
from trtready.options import Options

WEIGHTS = {
    "two": np.int64(2),
    "five": np.int64([5]),
    "first": [0],
    "last": [99],
    "pads": [0, -1, 1, 2],
    "rows": [[1], [0]],
    "sizes": [5, 4],
    "values": np.float32([-1, 3]),
    "each": normal(4),
    "spread": np.float32([1, 2, 3, 4]),
    "kernel": normal(1, 1, 1, 1),
    "cell": normal(1, 2, 2) / 2,
    "half_cell": normal(1, 2, 2, dtype=np.float16),
}
REPAIRED = [
    ("refused_function", "10.4", "float[n] x", "s = Size(x) y = HannWindow(s)"),
    ("unusual_stft", "10.5", "float[1,9,1] x", "y = STFT(x, two, each)"),
    ("refused_function", "10.9", "float[n,4,3] x", "y = GroupNormalization<num_groups=2>(x, each, each)"),
    ("refused_function", "10.14", "float16[1,2,3,16] x, float16[1,2,3,16] k", "y = Attention(x, k, k)"),
    ("refused_function", "10.15", "float[n,4] x", "y = RMSNormalization(x, each)"),
    ("unstated_kernel", "10.4", "float[n,2,5] x, float[3,2,2] w", "y = Conv(x, w)"),
    ("float32_inside", "10.7", "float16[n,4] x", "y = BatchNormalization(x, each, each, each, spread)"),
    ("power_with_integers", "10.8", "float[n] x", "y = Pow(x, two)"),
    ("stated_reduction", "10.9", "float[3,2] x, float[2,2] u", 'y = ScatterND<reduction="none">(x, rows, u)'),
    ("random_like_a_constant", "10.11", "float[4] x", "r = RandomUniformLike<low=2.0, high=2.00001>(each) y = Add(x, r)"),
    ("power_with_integers", "10.12", "int32[n] x", "s = Sign(x) t = Add(s, s) y = Pow(t, five)"),
    ("unusual_einsum_labels", "10.12", "float[n,3,3] x", 'y = Einsum<equation="...ii->...i">(x)'),
    ("linear_sampling_mode", "", "float[n,1,3,4] x, float[n,2,2,2] g", 'y = GridSample<mode="linear">(x, g)'),
    ("gathered_samples", "", "float[n,2,3,4] x, float[n,2,2,2] g", 'y = GridSample<mode="cubic">(x, g)'),
    ("gathered_samples", "", "float[n,1,3,4,2] x, float[n,2,2,1,3] g", 'y = GridSample<padding_mode="reflection">(x, g)'),
    ("deformable_convolution", "", "float[1,1,2,2] x, float[1,2,3,2] o", "y = DeformConv<pads=[1,0,0,0]>(x, kernel, o)"),
    ("reducing_scatter", "", "float[3,2] x, float[2,1] u", 'y = ScatterElements<reduction="add">(x, rows, u)'),
    ("cropping_pad", "", "float[n,4] x", "y = Pad(x, pads)"),
    ("slice_without_axes", "", "float[n] x", "y = Slice(x, first, last, , five)"),
    ("partial_resize", "", "float[n,1,3,3] x", "y = Resize<axes=[3,2]>(x, , , sizes)"),
    ("one_hot_types", "", "float[n] x", "d = Size(x) y = OneHot(rows, d, values)"),
    ("dynamic_hardmax", "", "float[2,n] x", "y = Hardmax(x)"),
    ("unusual_cell", "", "float[n,1,2] x", 'y = RNN<hidden_size=2, activations=["Elu"], activation_alpha=[0.5]>(x, cell, cell)'),
    ("factors_in_half_precision", "", "float16[2,2] x", "y = Gemm<alpha=0.5, beta=2.0>(x, x, x)"),
    ("float32_inside", "", "float16[n,1,2] x", "y = RNN<hidden_size=2>(x, half_cell, half_cell)"),
]  # fmt: skip


def _model(inputs, body):
    proto = model(f"({inputs}) => (float[] y) {{ {body} }}", 21 if "Random" in body else 23, **WEIGHTS)
    proto.graph.output[0].ClearField("type")
    return proto


def _for(release, proto, feeds=(), **options):
    return prepared(proto, feeds, target=f"tensorrt:{release}" if release else "tensorrt", **options)


@pytest.mark.parametrize(("rule", "lifted", "inputs", "body"), REPAIRED)
def test_a_limit_holds_until_its_release(rule, lifted, inputs, body):
    proto = _model(inputs, body)
    given = feed(proto, n=3)
    result = _for("", proto, [given])
    assert rule in result.rules and not result.work.blockers
    tolerance = 1e-2 if "float16" in inputs else 1e-4
    assert_same(result.run(given), run(proto, given), tolerance, tolerance)
    assert not build_faults(result.path, result.profiles)
    if lifted:
        assert rule in _for(f"10.{int(lifted[3:]) - 1}", proto).rules
    assert (rule in _for(lifted or "11.1", proto).rules) == (not lifted)


def test_no_sampling_mode_is_saved_that_classic_reads_as_nearest():
    proto = model('(float[1,1,3,4] x, float[1,2,2,2] g) => (float[] y) { y = GridSample<mode="bilinear">(x, g) }', 16)
    (node,) = onnx.load(_for("11.1", proto).path).graph.node
    assert (node.op_type, list(node.attribute)) == ("GridSample", [])


def test_the_scatter_plugin_gets_int64_indices_from_the_front():
    proto = _model("float[3] x, int32[2] i, float[2] u", 'y = ScatterElements<reduction="add">(x, i, u)')
    given, result = feed(proto, i=[-1, 2]), _for("", proto)
    assert result.rules == ["indices_from_the_end"] and result.ops[-2:] == ["Where", "ScatterElements"]
    assert_same(result.run(given), run(proto, given))


def test_a_blocker_names_the_release_that_lifts_it():
    proto = _model("int64[2] x, int64[2] e", "y = Pow(x, e)")
    (blocker,) = _for("10.11", proto).work.blockers
    assert "before release 10.12" in blocker.reason
    assert not _for("10.12", proto).work.blockers


@pytest.mark.parametrize(
    ("op", "blocked"),
    [("Clip_TRT", ["11.0"]), ("TopkLastDim", ["", "10.16"]), ("Region_TRT", []), ("Own", ["", "10.16", "11.0"])],
)
def test_plugins_come_and_go(op, blocked):
    proto = model(f"(float[2] x) => (float[2] y) {{ y = {op}(x) }}")
    assert [release for release in ("", "10.16", "11.0") if _for(release, proto).work.blockers] == blocked
    assert not any(_for(release, proto, plugin=["own.so"]).work.blockers for release in blocked)


def test_the_option_reaches_the_tables_and_the_cache(tmp_path):
    path = write(_model("float[n] x", "y = Pow(x, two)"))
    for target, rules in (("TensorRT:10.3.0.30", ["power_with_integers"]), ("tensorrt:10.8", [])):
        report = trtready.prepare(path, target=target, build=False, benchmark=False, output=tmp_path / "out")
        assert (report.status, report.target) == ("prepared", "tensorrt")
        assert [repair.rule for repair in report.repairs] == rules


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("tensorrt:10.2", "oldest supported"),
        ("tensorrt:10", "minor number"),
        ("rtx:1.7", "only classic"),
        ("trt", "rtx"),
    ],
)
def test_a_wrong_target(target, reason):
    with pytest.raises(InputError, match=reason):
        Options(target=target)


def test_no_engine_is_built_with_another_release(monkeypatch):
    monkeypatch.setattr(machine, "is_installed", lambda _: True)
    monkeypatch.setattr(machine, "installed_version", lambda _: "10.16.1.11")
    with pytest.raises(MachineError, match=r"another release than the installed 10\.16"):
        machine.probe("tensorrt", Options(target="tensorrt:10.3"))


@pytest.mark.parametrize(("body", "opset"), [("y = Relu(x)", 21), ("y = RMSNormalization(x, x)", 23)])
def test_the_lowest_opset_that_holds_the_model_is_saved(body, opset):
    result = prepared(model(f"(float[4] x) => (float[4] y) {{ {body} }}", 26))
    assert onnx.load(result.path).opset_import[0].version == opset
