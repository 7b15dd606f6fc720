"""--set fixes an input's value."""

import numpy as np
import onnx
import pytest

from tests.support import assert_same, model, normal, run
from trtready.errors import InputError
from trtready.farm.plan import read_plan
from trtready.options import Options

X = normal(2, 3)
SWITCH = """(float[n,3] x, float[n,3] spare, bool[1] flag) => (float[n,3] y) {
    y = If(flag) <then_branch = a () => (float[n,3] p) { p = Neg(x) },
                  else_branch = b () => (float[n,3] q) { q = Add(x, spare) }> }"""


def scaled(gain, opset=21):
    return model(f"(float[n,3] x, {gain} gain) => (float[n,3] y) {{ g = Cast<to=1>(gain) y = Mul(x, g) }}", opset)


def delivered(report):
    assert report.status in ("ready", "prepared")
    return onnx.load(f"{report.folder}/model.onnx")


def test_a_flag_folds_its_branch_and_an_unread_input_stays(prepare):
    result = delivered(prepare(model(SWITCH), set="flag=true"))
    assert [info.name for info in result.graph.input] == ["x", "spare"]
    assert [node.op_type for node in result.graph.node] == ["Neg"]


@pytest.mark.parametrize(
    ("gain", "given", "factor"),
    [
        ("int64", "gain=16000", 16000),
        ("int64[1]", " gain = 1.6e4 ", 16000),
        ("float", "gain=-.5", -0.5),
        ("bool", "gain=True", 1),
        ("float[3]", "gain=1,2,3", [1, 2, 3]),
        ("float[3]", "gain=2", 2),
        ("int32[1,k]", {"gain": np.array([1, 2, 3])}, [1, 2, 3]),
        ("float[n,3]", ["gain=[1, 2, 3]"], [1, 2, 3]),
    ],
)
def test_values_as_people_write_them(gain, given, factor, prepare):
    result = delivered(prepare(scaled(gain), set=given, build=False))
    assert_same(run(result, {"x": X}), [X * np.array(factor, "f")])


def test_a_value_repeats_along_an_axis_that_another_input_names(prepare):
    joined = model("(float[n,3] x, float[n,2] rest) => (float[n,5] y) { y = Concat<axis=1>(x, rest) }")
    result = delivered(prepare(joined, set="rest=7"))
    assert_same(run(result, {"x": X}), [np.hstack([X, np.full((2, 2), 7, "f")])])


def test_a_default_is_replaced_in_an_old_file(prepare):
    proto = model("(float[n,3] x, float[3] gain) => (float[n,3] y) { y = Mul(x, gain) }", 9, gain=np.ones(3, "f"))
    proto.ir_version = 3
    assert_same(run(delivered(prepare(proto, set="gain=2", build=False)), {"x": X}), [2 * X])


@pytest.mark.parametrize(
    ("gain", "given", "message"),
    [
        ("int64", "gian=1", "no input 'gian'.*gain"),
        ("int64", "gain=0.5", "int64 cannot hold"),
        ("uint8", "gain=-1", "uint8 cannot hold"),
        ("bool", "gain=2", "bool cannot hold"),
        ("float", "gain=1e60", "cannot hold"),
        ("int64", f"gain={2**70}", "past 64 bits"),
        ("float[3]", "gain=1,2", r"the model takes \[3\]"),
        ("float", "gain=[[1],[2,3]]", "a value is"),
        ("float", "gain=loud", "a value is"),
        ("float", "gain", "NAME=VALUE"),
        ("float", ["gain=1", "gain=2"], "two values"),
    ],
)
def test_a_wrong_setting_is_refused(gain, given, message, prepare):
    with pytest.raises(InputError, match=message):
        prepare(scaled(gain), set=given)


@pytest.mark.parametrize("held", [{}, {"gain": np.float32(0.1)}, {"gain": [0.1]}])
def test_inputs_may_hold_the_same_value(held, prepare, tmp_path):
    np.savez(tmp_path / "in.npz", x=X, **held)
    assert prepare(scaled("float"), set="gain=0.1", inputs=[tmp_path / "in.npz"], build=False).status == "prepared"


def test_inputs_may_not_hold_another_value(prepare, tmp_path):
    np.savez(tmp_path / "in.npz", x=X, gain=8000)
    with pytest.raises(InputError, match=r"in\.npz holds another value for 'gain'"):
        prepare(scaled("int64"), set="gain=16000", inputs=[tmp_path / "in.npz"])


def test_the_value_is_part_of_the_cache_key(prepare, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for factor in (2, 3):
        result = delivered(prepare(scaled("float"), set={"gain": factor}, cache=True, build=False))
        assert_same(run(result, {"x": X}), [factor * X])


def test_a_plan_takes_a_table(tmp_path):
    (tmp_path / "plan.toml").write_text('[[model]]\npath = "m.onnx"\nset = { flag = true, sizes = [1, 2] }')
    (build,) = read_plan(tmp_path / "plan.toml")
    assert build.options.set == Options(set="flag=TRUE sizes=1,2").set == ("flag=true,sizes=[1,2]",)
