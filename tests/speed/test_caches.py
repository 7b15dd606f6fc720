"""`--in-place-cache`."""

import numpy as np
import pytest

import trtready
from tests.repairs.forms import MICROSOFT
from tests.support import assert_same, built, model, normal, run, write

CACHE = "float[b,2,16,32]"
SIZES = {"dim": ["b=1:1:2", "n=1:2:4"]}


def scattering(body="present = TensorScatter(past, new, start) \n y = Relu(present)", cache=CACHE):
    return model(f"({cache} past, float[b,2,n,32] new, int64[b] start) => ({cache} present, float y) {{ {body} }}", 24)


def step(start=(3, 9)):
    return {"past": normal(2, 2, 16, 32), "new": normal(2, 2, 4, 32), "start": np.array(start)}


def grouped():
    inputs = f"float[b,n,128] q, float[b,n,64] k, {CACHE} past_key, {CACHE} past_value, int32[b] last, int32 total"
    call = "GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, k, k, past_key, past_value, last, total)"
    outputs = "float y, float present_key, float present_value"
    return model(f"({inputs}) => ({outputs}) {{ y, present_key, present_value = com.microsoft.{call} }}", 21, MICROSOFT)


def test_a_cache_is_copied_unless_the_caller_shares_its_buffer(prepare):
    copied = prepare(scattering(), inputs=step(), **SIZES)
    shared = prepare(scattering(), inputs=step(), in_place_cache=True, **SIZES)
    assert (copied.status, copied.engine.shared_buffers, copied.speedups) == ("ready", {}, [])
    assert any("--in-place-cache" in miss.cure for miss in copied.engine.misses)
    assert (shared.status, shared.engine.shared_buffers) == ("ready", {"past": "present"})
    assert [speedup.rule for speedup in shared.speedups] == ["copied_cache"]
    assert not shared.engine.worse_than(built(write(scattering()), shared.profiles))
    assert any("past with present" in note for note in shared.notes)


def test_a_cache_may_be_written_from_its_start(prepare, tmp_path):
    proto = scattering("present = TensorScatter(past, new) \n y = Cast<to=1>(start)")
    assert prepare(proto, inputs=step(), in_place_cache=True, **SIZES).engine.shared_buffers
    assert_same(run(tmp_path / "out/model.onnx", step()), run(proto, step()))


@pytest.mark.parametrize(
    ("proto", "options"),
    [
        (scattering('present = TensorScatter<mode="circular">(past, new, start) \n y = Relu(present)'), {}),
        (scattering("present = TensorScatter(past, new, start) \n y = Relu(past)"), {}),
        (scattering(cache="float[b,2,m,32]"), {}),
        (scattering("present = TensorScatter(past, new, start) \n y = Relu(new)"), {"io_precision": "present:fp16"}),
    ],
    ids=["circular", "old_cache_is_read", "dynamic_length", "cast"],
)
def test_a_cache_that_cannot_be_updated_in_place_is_said_to_be_copied(prepare, proto, options):
    report = prepare(proto, inputs=step(), in_place_cache=True, **SIZES, **options)
    assert (report.status, report.engine.shared_buffers) == ("ready", {})
    assert any("No cache is updated in place" in note for note in report.notes)


def test_group_query_attention_writes_only_its_new_entries(prepare, tmp_path):
    past, tokens = normal(2, 2, 16, 32), {"q": normal(2, 1, 128), "k": normal(2, 1, 64)}
    feed = tokens | {"past_key": past, "past_value": -past, "last": np.int32([6, 3]), "total": np.int32(7)}
    report = prepare(grouped(), inputs=feed, in_place_cache=True, dim=["b=1:1:2", "n=1"])
    assert (report.status, len(report.engine.shared_buffers)) == ("ready", 2)
    assert "shared_cache_buffer" in [repair.rule for repair in report.repairs]
    wanted, kept = run(grouped(), feed), past.copy()
    kept[[0, 1], :, [6, 3]] = tokens["k"].reshape(2, 2, 32)
    assert_same(run(tmp_path / "out/model.onnx", feed)[:2], [wanted[0], kept])


def test_a_padded_prompt_is_written_whole(prepare):
    past, tokens = normal(2, 2, 16, 32), {"q": normal(2, 4, 128), "k": normal(2, 4, 64)}
    feed = tokens | {"past_key": past, "past_value": -past, "last": np.int32([3, 1]), "total": np.int32(4)}
    report = prepare(grouped(), inputs=feed, in_place_cache=True, dim=["b=1:1:2", "n=4"])
    assert (report.status, len(report.engine.shared_buffers)) == ("ready", 2)


def test_the_engine_is_checked_and_timed_with_shared_buffers(simulated_gpu, tmp_path):
    report = trtready.prepare(
        write(scattering()), output=tmp_path / "out", inputs=step(), in_place_cache=True, benchmark=False, **SIZES
    )
    assert (report.stage("engine_check").status, report.engine.shared_buffers) == ("passed", {"past": "present"})
    assert trtready.bench(tmp_path / "out/model.engine", duration=0.05).benchmark.points


def test_triton_cannot_share_buffers(cli):
    flags = "--in-place-cache", "--target", "tensorrt", "--triton", "repository"
    cli("prepare", write(scattering()), *flags).assert_refused("--in-place-cache")
