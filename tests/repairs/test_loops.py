import numpy as np
import pytest

from tests.support import assert_left_alone, assert_repairs, assert_same, model, normal, prepared, run

WEIGHTS = {
    "zero": 0,
    "one": 1,
    "three": 3,
    "forty": 40,
    "million": 10**6,
    "last": -1,
    "endless": 2**63 - 1,
    "yes": True,
    "front": [0],
    "back": [1],
    "tail": [-1],
    "end": [2**63 - 1],
    "none": np.float32(0),
    "half": np.float32(0.5),
}
FEEDS = [{"x": normal(5, 4)}, {"x": normal(1, 4)}, {"x": normal(9, 4)}]
GOES_ON = "more = Identity(going)"
ROW = "at = Unsqueeze(i, front)  row = Gather(x, at)"


def looping(body, start="head", trips="n", first="yes", before="", after="", state="float", stacks="", **weights):
    """The body turns `s` into `t`, and sets `more`. The Loop gives `y`, or `z` if anything follows."""
    result = "z" if after else "y"
    made, outputs = (f", {stacks}", ", float[] stack") if stacks else ("", "")
    declared = f"{state} s" if "(" in state else f"{state}[] s"
    text = f"""(float[n,4] x) => ({"int32" if state == "int32" else "float"}[] y{outputs}) {{
        shape = Shape(x)  n = Gather(shape, zero)  head = Gather(x, front)  {before}
        {result}{outputs.replace("float[] ", "")} = Loop({trips}, {first}, {start})
            <body = pass (int64 i, bool going, {declared}) => (bool more, t{made}) {{ {body} }}>
        {after} }}"""
    return model(text, **WEIGHTS, **weights)


def test_a_loop_of_steady_shapes_is_left_alone():
    assert not prepared(looping(f"{ROW}  t = Add(s, row)  {GOES_ON}", stacks="row")).rules


GROWS = f"mean = ReduceMean(s, front)  new = Tanh(mean)  t = Concat<axis=0>(s, new)  {GOES_ON}"


def test_a_few_passes_are_written_out():
    assert "Loop" not in assert_repairs("unrolled_loop", looping(GROWS, trips="three"), FEEDS).ops


def test_state_that_is_only_appended_to_is_stacked_even_by_no_pass():
    proto = looping(f"{ROW}  t = Concat<axis=1>(s, row, row)  {GOES_ON}", trips="m", before="m = Sub(n, one)")
    assert "Where" not in assert_repairs("changing_shapes", proto, FEEDS).ops


@pytest.mark.parametrize("trips", ["n", "forty"])
def test_state_that_grows_and_is_read(trips):
    assert "Loop" in assert_repairs("changing_shapes", looping(GROWS, trips=trips), FEEDS).ops


@pytest.mark.parametrize(
    "reading",
    [
        "new = ReduceMax(s, front)",
        "low = ReduceMin(s, front)  new = Sub(row, low)",
        "k = Transpose(s)  w = MatMul(row, k)  p = Softmax(w)  new = MatMul(p, s)",
        "end_row = Slice(s, tail, end)  new = Add(end_row, row)",
        "first = Gather<axis=1>(s, zero)  best = ArgMin(first)  found = Gather(s, best)  new = Sub(found, row)",
        "length = Shape<end=1>(s)  real = Cast<to=1>(length)  new = Mul(row, real)",
        "size = Shape(s)  wide = Expand(row, size)  gap = Sub(wide, s)  new = ReduceL1(gap, front)",
        "heads = Reshape(s, pairs)  turned = Transpose<perm=[0,2,1]>(heads)  back_again = Reshape(turned, rows)"
        "  new = ReduceMax(back_again, front)",
        "sums = CumSum(s, zero)  new = Gather(sums, tail)",
        "turned = Slice(s, tail, far, front, tail)  new = Gather(turned, front)",
    ],
)
def test_ways_to_read_growing_state(reading):
    proto = looping(
        f"{ROW}  {reading}  t = Concat<axis=0>(s, new, row)  {GOES_ON}", far=[-(2**62)], pairs=[-1, 2, 2], rows=[-1, 4]
    )
    result = prepared(proto)
    assert not result.work.blockers
    for feed in FEEDS:
        assert_same(result.run(feed), run(proto, feed))


def test_a_window_that_slides_over_the_state():
    body = f"{ROW}  all = Concat<axis=0>(s, row)  t = Slice(all, recent, end)  {GOES_ON}"
    assert_repairs("changing_shapes", looping(body, recent=[-3]), FEEDS)


def test_state_that_shrinks():
    body = f"top = ReduceMax(s, front)  rest = Slice(s, back, end)  t = Add(rest, top)  {GOES_ON}"
    assert_repairs("changing_shapes", looping(body, "x", "m", before="m = Sub(n, one)"), FEEDS)


def test_a_window_that_moves_and_is_cut_short():
    body = f"""at = Unsqueeze(i, front)  to = Add(at, three)  window = Slice(x, at, to)
        mean = ReduceMean(window, front)  t = Add(s, mean)  {GOES_ON}"""
    assert_repairs("changing_shapes", looping(body, stacks="mean"), FEEDS)


def test_an_operator_that_cannot_be_padded_is_named():
    body = f"h = Hardmax<axis=0>(s)  new = ReduceSum(h, front)  t = Concat<axis=0>(s, new)  {GOES_ON}"
    (blocker,) = prepared(looping(body)).work.blockers
    assert "Hardmax" in blocker.reason
    assert not prepared(looping(body), dim=["n=30"]).work.blockers


HALVES = "t = Mul(s, half)  size = Abs(t)  top = ReduceMax<keepdims=0>(size)  more = Greater(top, small)"


@pytest.mark.parametrize("trips", ["n", "endless", '""', "million"])
def test_a_stack_is_cut_where_the_loop_stops(trips):
    assert_repairs("early_exit_stack", looping(HALVES, trips=trips, stacks="size", small=np.float32(0.1)), FEEDS)


def test_a_while_loop_that_counts_gets_a_trip_count():
    """As tf2onnx writes one: an int32 counter, tested before the loop and after each pass."""
    body = "row = Gather(x, s)  t = Add(s, step)  more = Less(t, limit)"
    before = "limit = Cast<to=6>(n)  starts = Less(origin, limit)"
    weights = {"step": np.int32(2), "origin": np.int32(1)}
    proto = looping(body, "origin", "endless", "starts", before, state="int32", stacks="row", **weights)
    result = assert_repairs("counted_while", proto, FEEDS[::2])
    assert result.ops.count("Loop") == 1
    assert "CumSum" not in result.ops
    assert result.run(FEEDS[1])[1].shape == (0, 4)


DECODES = """rows = ReduceSum(s, front)  new = Sin(rows)  t = Concat<axis=0>(s, new)
    sum = ReduceSum<keepdims=0>(new)  open = Greater(sum, none)"""


def test_a_decoder_that_stops_at_a_length_or_a_token():
    body = (
        DECODES + "  sizes = Shape(t)  length = Gather(sizes, zero)  short = Less(length, n)  more = And(open, short)"
    )
    feeds = [{"x": normal(count, 4, seed=seed)} for count in (9, 3, 1) for seed in range(2)]
    assert_repairs("counted_while", looping(body, trips="endless"), feeds)


def test_growth_that_nothing_bounds_needs_the_size_limit():
    body = GROWS.replace(GOES_ON, "sum = ReduceSum<keepdims=0>(t)  more = Less(sum, goal)")
    proto = looping(body, trips="endless", goal=np.float32(12))
    (blocker,) = prepared(proto).work.blockers
    assert "--size-limit" in blocker.hint
    result = assert_repairs("changing_shapes", proto, {"x": np.ones((1, 4), "f")}, size_limit=5)
    with pytest.raises(Exception, match="Reshape"):
        result.run({"x": np.full((1, 4), 0.1)})


def test_state_that_takes_its_shape_in_the_first_pass():
    proto = looping(f"t = Add(s, wide)  e = Exp(t)  {GOES_ON}", stacks="e", wide=normal(3, 4))
    assert_repairs("first_pass_differs", proto, FEEDS[0])


def test_an_index_without_a_trip_count():
    body = f"{ROW}  t = Add(s, row)  next = Add(i, one)  more = Less(next, n)"
    assert_repairs("omitted_loop_operand", looping(body, trips='""'), FEEDS)


def test_a_loop_without_a_condition():
    assert_repairs("omitted_loop_operand", looping(f"t = Neg(s)  {GOES_ON}", first='""'), FEEDS)


def test_pieces_that_are_resized_and_pasted_onto_a_canvas():
    """The structure of torchvision's mask pasting, for one axis."""
    text = f"""(float[r,1,6,4] masks, int64[r,2] spans, float[h] image) => (float[] y) {{
        shape = Shape(masks)  n = Gather(shape, zero)  height = Shape(image)
        empty = Concat<axis=0>(front, height, four)  start = ConstantOfShape(empty)
        y = Loop(n, yes, start) <body = pass (int64 i, bool going, float[] s) => (bool more, t) {{
            at = Unsqueeze(i, front)  mask = Gather(masks, at)  span = Gather(spans, i)
            top = Gather(span, front)  bottom = Gather(span, back)  tall = Sub(bottom, top)
            sizes = Concat<axis=0>(back, back, tall, four)  sized = Resize<mode="linear">(mask, , , sizes)
            plane = Gather(sized, zero)  piece = Gather(plane, zero)
            low = Max(top, front)  high = Min(bottom, height)  a = Sub(low, top)  b = Sub(high, top)
            shown = Slice(piece, a, b)  rest = Sub(height, high)
            over = Concat<axis=0>(low, four)  under = Concat<axis=0>(rest, four)
            above = ConstantOfShape(over)  below = ConstantOfShape(under)
            all = Concat<axis=0>(above, shown, below)  canvas = Slice(all, front, height)
            one_more = Unsqueeze(canvas, front)  t = Concat<axis=0>(s, one_more)  {GOES_ON} }}> }}"""
    proto, random = model(text, **WEIGHTS, four=[4]), np.random.default_rng(0)

    def feed(count, height):
        top = random.integers(-5, height + 3, count)
        spans = np.stack([top, np.maximum(top, 0) + random.integers(1, 20, count)], 1)
        return {"masks": normal(count, 1, 6, 4), "spans": spans, "image": normal(height)}

    result = assert_repairs("changing_shapes", proto, [feed(4, 12), feed(0, 7)])
    for case in (feed(5, height) for height in range(1, 21)):
        assert_same(result.run(case), run(proto, case))


def test_the_peak_of_a_map_that_is_resized_to_each_box():
    """The structure of torchvision's keypoint decoding."""
    text = f"""(float[r,2,5,5] maps, float[r] heights, float[r] widths) => (float[] peaks, int64[] places) {{
        shape = Shape(maps)  n = Gather(shape, zero)
        peaks, places = Loop(n, yes) <body = pass (int64 i, bool going) => (bool more, peak, place) {{
            at = Unsqueeze(i, front)  map = Gather(maps, at)  h = Gather(heights, at)  w = Gather(widths, at)
            real = Concat<axis=0>(h, w)  whole = Cast<to=7>(real)  sizes = Concat<axis=0>(lead, whole)
            large = Resize<mode="cubic">(map, , , sizes)  line = Reshape(large, rows)
            peak = ReduceMax(line, back)  place = ArgMax<axis=1>(line)  {GOES_ON} }}> }}"""
    feed = {"maps": normal(3, 2, 5, 5), "heights": np.float32([9, 2, 6]), "widths": np.float32([3, 8, 7])}
    assert_repairs("changing_shapes", model(text, **WEIGHTS, lead=[1, 2], rows=[2, -1]), feed)


def test_suppression_for_each_image_padded_to_one_length():
    """As TensorFlow's detectors export it."""
    text = f"""(float[b,12,4] boxes, float[b,1,12] scores) => (float[] y) {{
        shape = Shape(boxes)  n = Gather(shape, zero)
        y = Loop(n, yes) <body = pass (int64 i, bool going) => (bool more, padded) {{
            at = Unsqueeze(i, front)  own = Gather(boxes, at)  rated = Gather(scores, at)
            picks = NonMaxSuppression(own, rated, five, half, half)  index = Gather<axis=1>(picks, last)
            line = Reshape(rated, tail)  kept = Gather(line, index)  count = Shape(kept)
            rising, order = TopK<largest=0>(kept, count)
            missing = Sub(five, count)  pads = Concat<axis=0>(front, missing)  padded = Pad(rising, pads)
            {GOES_ON} }}> }}"""
    feed = {"boxes": normal(3, 12, 4), "scores": normal(3, 1, 12) + np.float32([0, 3, -9]).reshape(3, 1, 1)}
    assert_repairs("changing_shapes", model(text, **WEIGHTS, five=[5]), feed)


LIST = "seq(float[])"


@pytest.mark.parametrize("join", ["axis=1, new_axis=1", "axis=0"])
def test_a_list_that_is_appended_to(join):
    body = f"{ROW}  t = SequenceInsert(s, row)  {GOES_ON}"
    before, after = "list = SequenceEmpty()", f"y = ConcatFromSequence<{join}>(z)"
    assert_repairs("list_in_loop", looping(body, "list", before=before, after=after, state=LIST), FEEDS)


def test_a_list_whose_last_member_is_read():
    body = f"{ROW}  old = SequenceAt(s, last)  new = Add(old, row)  t = SequenceInsert(s, new)  {GOES_ON}"
    before, after = "list = SequenceConstruct(head)", "y = ConcatFromSequence<axis=0>(z)"
    assert_repairs("list_in_loop", looping(body, "list", before=before, after=after, state=LIST), FEEDS)


def test_a_list_of_selections_of_different_lengths():
    body = f"""row = Gather(x, i)  mask = Greater(row, none)  kept = Compress(row, mask)  t = SequenceInsert(s, kept)
        {GOES_ON}"""
    before, after = "list = SequenceEmpty()", "y = ConcatFromSequence<axis=0>(z)"
    assert_repairs("list_in_loop", looping(body, "list", before=before, after=after, state=LIST), FEEDS)


def test_a_list_that_grows_on_some_passes():
    body = f"""{ROW}  sum = ReduceSum<keepdims=0>(row)  test = Greater(sum, none)  {GOES_ON}
        t = If(test) <then_branch = add () => (a) {{ a = SequenceInsert(s, row) }},
                      else_branch = skip () => (b) {{ b = Identity(s) }}>"""
    before, after = "list = SequenceConstruct(head)", "y = ConcatFromSequence<axis=0>(z)"
    assert_repairs("list_in_loop", looping(body, "list", before=before, after=after, state=LIST), FEEDS)


def test_a_list_of_fixed_length_whose_members_differ_in_shape():
    body = f"""{ROW}  old = SequenceAt(s, zero)  new = Add(old, row)  rest = SequenceErase(s, zero)
        t = SequenceInsert(rest, new, zero)  {GOES_ON}"""
    before, after = "list = SequenceConstruct(head, x)", "y = ConcatFromSequence<axis=0>(z)"
    assert_repairs("list_in_loop", looping(body, "list", before=before, after=after, state=LIST), FEEDS)


def test_an_optional_that_is_filled_in_the_first_pass():
    body = f"""{ROW}  has = OptionalHasElement(s)  {GOES_ON}
        new = If(has) <then_branch = later () => (a) {{ old = OptionalGetElement(s)  a = Mul(old, row) }},
                       else_branch = first () => (b) {{ b = Neg(row) }}>
        t = Optional(new)"""
    before, after = "nothing = Optional<type=float[1,4]>()", "y = OptionalGetElement(z)"
    proto = looping(body, "nothing", before=before, after=after, state="optional(float[1,4])")
    assert_repairs("first_pass_differs", proto, FEEDS)


def test_repeat_interleave_as_pytorch_writes_it():
    before = """first = Gather<axis=1>(x, zero)  size = Abs(first)  twice = Add(size, size)  counts = Cast<to=7>(twice)
        length = Shape(counts)  ones = ConstantOfShape<value=int64[1]{1}>(length)  list = SequenceEmpty()
        rows = SplitToSequence(x, ones)  repeats = SplitToSequence(counts, ones)"""
    body = f"""row = SequenceAt(rows, i)  count = SequenceAt(repeats, i)  tall = Unsqueeze(row, back)
        sizes = Concat<axis=0>(back, count, four)  many = Expand(tall, sizes)  piece = Reshape(many, merged)
        t = SequenceInsert(s, piece)  {GOES_ON}"""
    after = "y = ConcatFromSequence<axis=0>(z)"
    proto = looping(body, "list", before=before, after=after, state=LIST, four=[4], merged=[-1, 4])
    assert "Loop" not in assert_repairs("repeat_interleave", proto, FEEDS[::2]).ops


def scanning(attributes, opset=21, inputs="float[4] start, float[4,n] x", operands="start, x"):
    body = "body = pass (float[4] s, float[4] row) => (float[4] t, float[4] out) { t = Add(s, row)  out = Tanh(t) }"
    return model(
        f"({inputs}) => (float[] y, float[] z) {{ y, z = Scan({operands}) <num_scan_inputs=1, {attributes}, {body}> }}",
        opset,
    )


def test_a_scan_with_negative_axes():
    backwards = "scan_input_directions=[1], scan_output_directions=[1]"
    proto = scanning(f"scan_input_axes=[-1], scan_output_axes=[-1], {backwards}")
    assert_repairs("unusual_scan", proto, {"start": normal(4), "x": normal(4, 3)})
    assert_left_alone("unusual_scan", scanning("scan_input_axes=[1]"))


def test_a_scan_of_opset_8():
    proto = scanning("directions=[1]", 8, "float[2,4] start, float[2,3,4] x", '"", start, x')
    assert_repairs("batched_scan", proto, {"start": normal(2, 4), "x": normal(2, 3, 4)})
