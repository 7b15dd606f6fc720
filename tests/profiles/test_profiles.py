import pytest

from tests.support import model, normal, prepared
from trtready.errors import InputError
from trtready.profiles.request import parse_ranges, parse_shapes

POSITIONS = """(int64[batch,sequence] ids) => (float[] y) { words = Gather(table, ids) \n n = Shape<start=1>(ids)
    places = Slice(positions, zero, n) \n [add_positions] y = Add(words, places) }"""
CACHE = """(float[batch,new,4] x, float[batch,past,4] cache, float[batch,total,1] mask) => (float[] y) {
    all = Concat<axis=1>(cache, x) \n y = Mul(all, mask) }"""
PATCHES = "(float[1,1,height,width] x) => (float[] y) { [to_patches] y = SpaceToDepth<blocksize=14>(x) }"


def with_positions(**options):
    return prepared(model(POSITIONS, table=normal(9, 4), positions=normal(77, 4), zero=[0]), **options).work


def test_a_position_table_bounds_the_sequence():
    assert with_positions().plan.ranges() == [{"batch": [1, 1, 8], "sequence": [1, 77, 77]}]


def test_a_profile_that_cannot_run_is_refused_with_the_node_and_the_nearest_sizes():
    (blocker,) = with_positions(dim="sequence=1:64:128").blockers
    assert (blocker.node, blocker.tensor) == ("add_positions", "ids") and "sequence=77" in blocker.hint
    (blocker,) = prepared(model(PATCHES), shapes="1x1x224x230").work.blockers
    assert blocker.node == "to_patches" and "width=224" in blocker.hint


def test_proposed_sizes_are_multiples_where_they_must_be():
    (ranges,) = prepared(model(PATCHES)).work.plan.ranges()
    assert all(size % 14 == 0 for sizes in ranges.values() for size in sizes)
    assert all(low < best < high for low, best, high in ranges.values())


def test_a_mask_is_past_plus_new_tokens():
    (ranges,) = prepared(model(CACHE), dim=["new=1:4:16", "past=0:32:64"]).work.plan.ranges()
    assert ranges["total"] == [1, 36, 80]


def test_several_profiles():
    prefill, decode = prepared(
        model(CACHE), dim="batch=1", profile=["new=1:64:128,past=0", "new=1,past=1:64:512"]
    ).profiles
    assert (prefill["mask"].max, decode["mask"].max, decode["x"].max) == ([1, 128, 1], [1, 513, 1], [1, 1, 4])


def test_examples_widen_a_proposal():
    result = prepared(model("(float[batch,3] x) => (float[] y) { y = Relu(x) }"), [{"x": normal(20, 3)}])
    assert result.work.plan.ranges() == [{"batch": [1, 20, 20]}]


def test_one_number_fixes_a_dimension_and_folds_what_follows():
    proto = model("(float[height] x) => (float[] y) { n = Shape(x) \n f = Cast<to=1>(n) \n y = Div(x, f) }")
    assert prepared(proto, dim="height=640").ops == ["Div"]
    assert "Shape" in prepared(proto, shapes="x:640").ops


def test_an_input_without_a_shape_takes_its_rank_from_the_user():
    proto = model("(float[] x) => (float[] y) { y = Relu(x) }")
    assert prepared(proto).work.blockers[0].tensor == "x"
    assert prepared(proto, shapes="x:2x3").profiles[0]["x"].opt == [2, 3]


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("a:1x3x224x224,b:1x8", {"a": [1, 3, 224, 224], "b": [1, 8]}),
        ("a:[1,3, 224] b:[2]", {"a": [1, 3, 224], "b": [2]}),
        ("a:1,3,224,b:2", {"a": [1, 3, 224], "b": [2]}),
        (" a = (1, 3); b:1X8, ", {"a": [1, 3], "b": [1, 8]}),
        ("'in:0':1x3,a:scalar", {"in:0": [1, 3], "a": []}),
        ("in:0:1x3,a,b:2", {"in:0": [1, 3], "a,b": [2]}),
    ],
)
def test_shapes_as_people_type_them(text, shapes):
    assert parse_shapes([text], ["a", "b", "in:0", "a,b"], "--shapes") == shapes


def test_a_lone_input_needs_no_name():
    assert (
        parse_shapes(["[1,3,224,224]"], ["x"], "")
        == parse_shapes(["1x3x224x224"], ["x"], "")
        == {"x": [1, 3, 224, 224]}
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shapes": "idz:1x8"}, "did you mean 'ids'"),
        ({"shapes": "ids:1x8x2"}, "has 3 axes"),
        ({"shapes": "ids:1xN"}, "write shapes as"),
        ({"min_shapes": "ids:4x8", "max_shapes": "ids:2x8"}, "must rise"),
        ({"dim": "seqence=8"}, "did you mean 'sequence'"),
        ({"dim": "batch=8:4:2"}, "must rise"),
    ],
)
def test_a_wrong_request_says_what_is_right(options, words):
    with pytest.raises(InputError, match=words):
        with_positions(**options)


def test_ranges():
    assert parse_ranges(["a=1:8:32, b c=4", "höhe:0=2:9"], "") == {
        "a": (1, 8, 32),
        "b c": (4, 4, 4),
        "höhe:0": (2, 9, 9),
    }
