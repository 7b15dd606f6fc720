import json
import shlex

import numpy as np
import onnx
import pytest

import trtready
from tests.support import model, normal, prepared
from trtready.checks.samples import Sampler
from trtready.errors import InputError
from trtready.graph.files import Source
from trtready.profiles import budget, hints
from trtready.render.ranges import range_notes
from trtready.render.terminal import _profile

WINDOWS = """(float[batch,n] x, bool fast) => (float[] y) { wave = Unsqueeze(x, one)
    y = If(fast) <then_branch = a () => (float[] p) { c = Conv(wave, long) \n p = GlobalMaxPool(c) },
        else_branch = b () => (float[] q) { d = Conv(wave, short) \n q = GlobalMaxPool(d) }> }"""
TABLES = """(float[s,4] x, bool first) => (float[] y) { shape = Shape(x) \n n = Gather(shape, i0) \n at = Range(i0, n, i1)
    y = If(first) <then_branch = a () => (float[] p) { e = Gather(small, at) \n p = Add(x, e) },
        else_branch = b () => (float[] q) { f = Gather(large, at) \n q = Sub(x, f) }> }"""
BY_SIZE = """(float[s,4] x) => (float[] y) { shape = Shape(x) \n n = Gather(shape, i0) \n at = Range(i0, n, i1)
    fits = Less(n, ten) \n y = If(fits) <then_branch = a () => (float[] p) { e = Gather(table, at) \n p = Add(x, e) },
        else_branch = b () => (float[] q) { q = Relu(x) }> }"""
LOOKUP = """(float[new,4] x, float[total,4] mask, float[old,4] earlier) => (float[] y) {
    all = Concat<axis=0>(earlier, x) \n shape = Shape(all) \n n = Gather(shape, i0) \n at = Range(i0, n, i1)
    column = Unsqueeze(at, one) \n rows = GatherND(mask, column) \n y = Mul(all, rows) }"""
DECODER = """(float[batch,new,4] x, float[batch,past,4] past_key, float[batch,total] mask)
    => (float[] y, float[] present_key, float[] z) {
    present_key = Concat<axis=1>(past_key, x) \n y = Relu(present_key) \n z = Neg(mask) }"""
PYRAMID = """(float[batch,3,height,width] x) => (float[] y) {
    half = MaxPool<kernel_shape=[1,1], strides=[32,32]>(x) \n up = Resize(half, , scales) \n y = Concat<axis=1>(x, up) }"""
PICTURE = "(float[batch,3,height,width] x) => (float[] y) { y = Conv(x, w) }"
UNRELATED = (
    "(float[a] x, float[b] y, float[c] z) => (float[] p, float[] q, float[] r) { p = Neg(x) q = Neg(y) r = Neg(z) }"
)
SCALARS = {"i0": np.int64(0), "i1": np.int64(1)}


def ranges_of(proto, **options):
    return prepared(proto, **options).work.plan.ranges()


def pyramid():
    return model(PYRAMID, scales=np.float32([1, 1, 32, 32]))


def picture():
    return model(PICTURE, w=normal(2, 3, 1, 1))


def checked(proto, folder, **options):
    onnx.save(proto, folder / "model.onnx")
    return trtready.check(folder / "model.onnx", **options)


def test_a_proposal_suits_both_branches_and_a_profile_must_suit_one():
    proto = model(WINDOWS, one=[1], long=normal(2, 1, 400), short=normal(2, 1, 200))
    assert ranges_of(proto)[0]["n"] == [400, 16000, 480000]
    assert not prepared(proto, dim="n=200:300").work.blockers
    (blocker,) = prepared(proto, dim="n=199:300").work.blockers
    assert blocker.op == "Conv"


def test_tables_inside_branches_bound_a_length():
    proto = model(TABLES, small=normal(40, 4), large=normal(70, 4), **SCALARS)
    assert ranges_of(proto) == [{"s": [1, 1, 8]}]
    assert not prepared(proto, dim="s=1:70").work.blockers
    assert prepared(proto, dim="s=1:71").work.blockers[0].op == "Gather"


@pytest.mark.parametrize(("rows", "most", "runs"), [(9, 500, True), (5, 500, True), (5, 9, False)])
def test_a_branch_that_sizes_choose_binds_only_those_sizes(rows, most, runs):
    proto = model(BY_SIZE, table=normal(rows, 4), ten=np.int64(10), **SCALARS)
    assert (not prepared(proto, dim=f"s=1:{most}").work.blockers) == runs


def test_gather_nd_teaches_the_length_of_what_it_reads():
    proto = model(LOOKUP, one=[1], **SCALARS)
    assert ranges_of(proto, dim="new=1:2:3,old=4:5:6")[0]["total"] == [5, 7, 9]
    assert prepared(proto, dim="new=1:3,old=4:6,total=5:8").work.blockers[0].op == "GatherND"


def test_a_decoder_gets_a_prefill_and_a_decoding_profile_that_can_be_passed_back(tmp_path):
    report = checked(model(DECODER), tmp_path)
    prefill, decoding = report.dims
    assert (prefill["new"], prefill["past"], prefill["total"]) == ([1, 128, 2048], [0, 0, 2048], [1, 128, 4096])
    assert (decoding["new"], decoding["past"], decoding["total"]) == ([1, 1, 1], [0, 128, 4096], [1, 129, 4097])
    lines = [shlex.split(line)[1] for line in _profile(report) if line.startswith("--profile")]
    assert checked(model(DECODER), tmp_path, profile=lines).profiles == report.profiles


def test_a_decoder_whose_lengths_are_given_keeps_one_profile():
    (ranges,) = ranges_of(model(DECODER), dim="new=1:4:16")
    assert (ranges["past"][0], ranges["total"][2]) == (0, ranges["past"][2] + 16)
    assert len(ranges_of(model(DECODER), dim="batch=1:4")) == 2


def test_a_tie_is_followed_and_held_to():
    assert ranges_of(model(UNRELATED), dim="a=1:2:3, c = 2*a + b + 1,b=5")[0]["c"] == [8, 10, 12]
    (blocker,) = prepared(model(UNRELATED), dim="a=1:3,b=1:3,c=2:7,c=a+b").work.blockers
    assert "does not hold" in blocker.reason
    with pytest.raises(InputError, match="no dynamic dimension 'd'"):
        ranges_of(model(UNRELATED), dim="c=a+d")


def test_a_name_that_is_a_sum_ties_its_dimension():
    proto = model(UNRELATED)
    proto.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "a + b"
    assert ranges_of(proto, dim="a=1:2:3,b=4:5:6")[0]["a + b"] == [5, 7, 9]


@pytest.mark.parametrize("height", ["720", "32:720"])
def test_a_multiple_is_named_and_suggested(height, tmp_path):
    (blocker,) = prepared(pyramid(), dim=f"height={height}").work.blockers
    assert "Make height a multiple of 32, such as 704 or 736." in blocker.hint
    report = checked(pyramid(), tmp_path)
    assert report.dims[0]["height"][:2] == [32, 224]
    assert "height, width: the max is a guess (side of a picture)" in list(range_notes(report))[-1]
    assert report.dim_bases["width"].multiple_of == 32


@pytest.mark.parametrize(
    ("declared", "name", "ends"),
    [
        ("float[b,4,h,w] sample", "h", [1, 64]),
        ("float[b,4,h,w] image", "h", [1, 224]),
        ("float[b,h1,w1,3] x", "w1", [1, 224]),
        ("float[n] waveform", "n", [1, 16000]),
        ("float[1,1,n,2] point_coords", "n", [1, 4]),
        ("float[num_samples,13] x", "num_samples", [1, 1]),
        ("float[b,3,t,h,w] x", "t", [1, 16]),
    ],
)
def test_roles(declared, name, ends):
    proto = model(f"({declared}) => (float[] y) {{ y = Relu({declared.split()[1]}) }}")
    assert ranges_of(proto)[0][name][:2] == ends


def test_a_video_stays_within_the_budget():
    work = prepared(model("(float[b,3,t,h,w] x) => (float[] y) { y = Relu(x) }")).work
    assert 2**29 < 2 * 4 * np.prod(work.plan.profiles()[0]["x"].max) <= budget.GIB * 2**30 + 24
    assert "memory budget" in work.plan.bases["h"].evidence[0]


def test_checks_do_not_start_from_one_pixel():
    work = prepared(picture()).work
    points = [point for _, point in Sampler(work.model, work.plan, work.original_types, {}).smallest()]
    assert min(work.plan.sizing.shapes(points[0])["x"][2:]) >= 64
    assert work.plan.sizing.shapes(points[-1])["x"] == [1, 3, 1, 1]


def test_an_exporters_metadata_sets_the_opt_the_step_and_the_rows():
    proto = picture()
    onnx.helper.set_model_props(proto, {"imgsz": "[320, 480]", "stride": "32", "batch": "2", "args": "{'nms': True}"})
    (ranges,) = ranges_of(proto)
    assert (ranges["height"][:2], ranges["width"][:2], ranges["batch"]) == ([32, 320], [32, 480], [1, 2, 2])


def test_config_files_are_used_and_named(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": {"height": 384, "width": 512}}), "utf-8-sig")
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"context_length": 1000}}))
    report = checked(picture(), tmp_path)
    assert (report.dims[0]["height"][1], report.dims[0]["width"][1]) == (384, 512)
    assert report.dim_bases["height"].evidence[0] == "size in preprocessor_config.json"
    report = checked(model(DECODER), tmp_path)
    assert [ranges["total"][2] for ranges in report.dims] == [1000, 1000]
    assert not report.dim_bases["past"].guess and report.dim_bases["batch"].guess


def test_a_changed_config_file_misses_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    onnx.save(picture(), tmp_path / "model.onnx")
    for size, cached in ((96, False), (96, True), (128, False)):
        (tmp_path / "config.json").write_text(json.dumps({"image_size": size}))
        report = trtready.prepare(
            tmp_path / "model.onnx", output=tmp_path / "out", build=False, verify=False, benchmark=False, cache=True
        )
        assert (report.dims[0]["height"][1], report.cached) == (size, cached)


@pytest.mark.parametrize(
    "text",
    ["", "[1]", "[" * 10**5, '{"size": true}', '{"size": -3}', '{"size": {"height": []}}', '{"size": 8}' + " " * 2**22],
    ids=range(7),
)
def test_an_odd_config_file_is_passed_over(text, tmp_path):
    (tmp_path / "config.json").write_text(text)
    (tmp_path / "genai_config.json").mkdir()
    assert hints.hints_of(Source(picture(), tmp_path / "model.onnx")) == {}


def test_the_axis_that_a_recurrent_layer_steps_along_is_no_batch():
    text = "(float[n,1,2] x) => (float[] y) { y = RNN<hidden_size=2>(x, w, w) }"
    assert ranges_of(model(text, w=normal(1, 2, 2)))[0]["n"] == [1, 128, 4096]
