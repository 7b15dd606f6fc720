"""Loops, branches and sequences, around random work on a matrix whose count of rows changes."""

import numpy as np
from onnx import helper

from ..draft import generator
from ..values import between, eighths, one_of

WIDTH = 2
_ROWS = ("float32", [None, WIDTH])
_ROW = ("float32", [1, WIDTH])


def _rows(g, low=1):
    return g.input("float32", [g.size(low, 4), WIDTH], eighths)


def row_by_row(g, x):
    """Return a matrix with as many rows as `x`."""
    for _ in range(g.int(0, 2)):
        match g.pick("add product centre running flip reshape compare"):
            case "add":
                x = g.node(g.pick("Add Max Sub"), x, g.weight("float32", g.pick([[], [WIDTH]]), eighths))
            case "product":
                x = g.MatMul(x, g.weight("float32", [WIDTH, WIDTH], one_of(-1, 0, 0.5, 1)))
            case "centre":
                x = g.Sub(x, g.node(g.pick("ReduceMax ReduceMin"), x, [g.axis(2)]))
            case "running":
                x = g.CumSum(x, g.axis(2), exclusive=g.flag(), reverse=g.maybe(1, 0.1))
            case "flip":
                x = g.Slice(x, [-1], [-(2**63)], [g.axis(2)], [-1])
            case "reshape":
                x = g.Reshape(g.Transpose(x), [-1, WIDTH])
            case "compare":
                found = g.node(g.pick("ReduceMax ReduceMin"), g.Greater(x, 0.0), [0])
                x = g.Where(found, x, g.Neg(x))
    return x


def other_rows(g, x):
    """Return a matrix with another count of rows."""
    match g.pick("same same slice window pad join top"):
        case "slice":
            return g.Slice(x, [g.int(-3, 1)], [g.pick([-1, 2, 99, 2**63 - 1])], [0], [g.pick([1, 1, 2])])
        case "window":
            return g.Slice(x, [-g.int(1, 4)], [2**63 - 1], [0])
        case "pad":
            return g.Pad(x, [g.int(0, 1), 0, g.int(0, 1), 0], g.maybe(1.5))
        case "join":
            return g.Concat(*g.random.sample([x, g.weight(*_ROW, eighths)], 2), axis=0)
        case "top":
            return g.TopK(x, g.Min(g.Shape(x, end=1), [2]), axis=0, largest=g.flag(), outputs=2)[0]
    return x


def summary(g, x, smooth=False):
    """Return one row. With `smooth`, nothing later makes a choice on it, so it may be rounded."""
    match g.pick("sum extreme place end count" + " mean attend" * smooth):
        case "extreme":
            return g.Clip(g.node(g.pick("ReduceMax ReduceMin"), x, [0]), -9.0, 9.0)
        case "place":
            return g.cast(g.node(g.pick("ArgMax ArgMin"), x, axis=0), "float32")
        case "end":
            return g.Gather(x, [g.pick([0, -1])]) if g.chance() else g.Unsqueeze(g.Gather(x, g.pick([0, -1])), [0])
        case "count":
            return g.cast(g.Unsqueeze(g.Shape(x), [0]), "float32")
        case "mean":
            return g.ReduceMean(x, [0])
        case "attend":
            return g.MatMul(g.Softmax(g.MatMul(g.weight(*_ROW, between(-0.2, 0.2)), g.Transpose(x))), x)
    return g.node(g.pick("ReduceSum ReduceL1"), x, [0])


def _trips(g):
    """Return a trip count: small, large enough not to be unrolled, a dynamic size, or read from an input."""
    kind = g.pick("few many size size data")
    if kind == "size":
        return g.Gather(g.Shape(g.input("float32", [g.size(0, 5)])), 0)
    if kind == "data":
        return g.ReduceSum(g.cast(g.input("bool", [5]), "int64"), keepdims=0)
    return g.constant(g.int(0, 3) if kind == "few" else g.int(7, 8))


def _control(g):
    """Return a loop's trip count and first condition, and a function from the index and condition to the next."""
    trips, kind = _trips(g), g.pick("for for bare while both data")
    if kind in ("for", "bare"):
        return trips, None if kind == "bare" else g.pick([True, True, g.input("bool", [])]), lambda index, going: going
    if kind == "data":
        stop = g.input("int64", [], between(-1, 5))
        return trips, True, lambda index, going: g.Not(g.Equal(index, stop))
    op, step, first = g.pick("Less LessOrEqual"), g.int(1, 2), g.pick([True, g.Less(0, trips)])
    limit = g.pick([None, 2**63 - 1]) if kind == "while" else _trips(g)
    return limit, first, lambda index, going: g.node(op, g.Mul(g.Add(index, 1), step), trips)


@generator
def growing_loop(g):
    start, (trips, first, goes_on) = _rows(g, low=0), _control(g)
    g.options = g.pick([{}, {"size_limit": 12}])

    def body(index, going, rows, total):
        piece = g.Add(g.weight(*_ROW, eighths), g.cast(index, "float32"))
        if g.chance():
            piece = g.Clip(g.Add(piece, summary(g, rows)), -8.0, 8.0)
        grown = g.Concat(*g.pick([(rows, piece), (rows, piece), (piece, rows), (rows, piece, piece)]), axis=0)
        if g.chance():
            grown = g.Clip(other_rows(g, row_by_row(g, grown)), -8.0, 8.0)
        seen = summary(g, row_by_row(g, grown), smooth=True) if g.chance(0.7) else piece
        return [goes_on(index, going), grown, g.Add(total, seen), *[seen] * g.int(0, 1)]

    return g.loop(trips, first, [(start, _ROWS), (g.weight(*_ROW), _ROW)], body)


@generator
def window_loop(g):
    x, (trips, first, goes_on) = g.input("float32", [g.size(2, 7), WIDTH], eighths), _control(g)

    def body(index, going, total):
        at = g.Unsqueeze(g.Mul(index, g.int(1, 2)), [0])
        ends = g.pick([(at, g.Add(at, [g.int(1, 3)])), ([0], g.Add(at, [1])), (at, [2**63 - 1]), (g.Neg(at), [99])])
        seen = summary(g, other_rows(g, row_by_row(g, g.Slice(x, *ends, [0]))), smooth=True)
        return [goes_on(index, going), g.Add(total, seen), *[seen] * g.int(0, 1)]

    return g.loop(trips, first, [(g.weight(*_ROW), _ROW)], body)


@generator
def counting_loop(g):
    """A while loop on a counter of its own, whose state may take its shape only in the first pass."""
    x, limit, step = _rows(g), _trips(g), g.pick([1, 2, 3, -1, -2])
    start, end = (g.constant(g.int(-1, 2)), limit) if step > 0 else (limit, g.constant(g.int(-1, 2)))
    op = g.pick("Less LessOrEqual" if step > 0 else "Greater GreaterOrEqual")
    state = g.pick([(x, _ROWS), (g.weight(*_ROW), _ROWS)])

    def body(index, going, count, total):
        after = g.Add(count, step)
        result = g.Add(g.Add(total, x), g.cast(g.pick([count, after, index]), "float32"))
        return [g.node(op, g.pick([after, after, count]), end), after, result, *[summary(g, result)] * g.int(0, 1)]

    first = g.pick([True, g.node(op, start, end)])
    return g.loop(g.maybe(_trips(g), 0.3), first, [(start, ("int64", [])), state], body)


@generator
def loops_in_a_row(g):
    x = _rows(g)

    def looped(y):
        trips, first, goes_on = _control(g)
        return g.loop(trips, first, [(x, _ROWS)], lambda i, going, z: [goes_on(i, going), g.Max(g.Neg(z), y)])[0]

    return looped(looped(x))


@generator
def scan(g):
    g.opsets(16)
    length, carried, axes = g.size(), g.int(0, 1), [g.axis(2) for _ in range(g.int(1, 2))]
    sources = [g.input("float32", [length, WIDTH][:: -1 if axis % 2 else 1]) for axis in axes]
    state = [g.operand("float32", [WIDTH]) for _ in range(carried)]
    body = g.subgraph(
        lambda *rows: [g.Sum(*rows)] * carried + [g.Neg(rows[0])], *[("float32", [WIDTH])] * (carried + len(axes))
    )
    return g.Scan(
        *state,
        *sources,
        body=body,
        num_scan_inputs=len(axes),
        scan_input_axes=axes,
        scan_input_directions=g.maybe(g.ints(len(axes), 0, 1)),
        scan_output_axes=g.maybe([g.axis(2)]),
        scan_output_directions=g.maybe([g.int(0, 1)]),
        outputs=carried + 1,
    )


@generator
def batched_scan(g):
    g.opset, batch = 8, g.size()
    state, source = g.input("float32", [batch, WIDTH]), g.input("float32", [batch, g.size(), WIDTH])
    body = g.subgraph(lambda total, row: [g.Add(total, row), g.Mul(total, row)], *[("float32", [WIDTH])] * 2)
    return g.Scan(None, state, source, body=body, num_scan_inputs=1, directions=g.maybe([g.int(0, 1)]), outputs=2)


def _chosen(g, x):
    """Return the rows of `x` that its own numbers choose."""
    mask = g.Greater(g.Gather(x, 0, axis=1), g.pick([-1.0, 0.0, 2.0]))
    return g.Compress(x, mask, axis=0) if g.chance() else g.Gather(x, g.Squeeze(g.NonZero(mask), [0]))


@generator
def guard(g):
    """Work that an If skips when there are no rows."""
    rows = _chosen(g, _rows(g, low=0))
    count, reduces = g.Gather(g.Shape(rows), 0), g.chance(0.4)
    tests = [
        (g.Equal(count, 0), True),
        (g.Greater(count, 0), False),
        (g.Less(count, 1), True),
        (g.Less(1, count), False),
    ]
    test, says_empty = g.pick(tests)

    def work():
        y = row_by_row(g, rows)
        y = g.Sub(y, summary(g, y)) if g.chance(0.4) else y
        y = other_rows(g, _chosen(g, y) if g.chance(0.7) else y)
        return summary(g, y, smooth=True) if reduces else y

    def skip():
        return g.weight(*_ROW) if reduces else g.pick([rows, g.weight("float32", [g.int(0, 1), WIDTH])])

    return g.branch(test, *((skip, work) if says_empty else (work, skip)))


@generator
def nest(g):
    x = _rows(g)

    def work(y, depth):
        match g.pick("plain plain chosen columns" + " branch branch loop" * bool(depth)):
            case "chosen":
                return _chosen(g, row_by_row(g, y))
            case "columns":
                return g.Slice(g.Concat(y, g.Neg(y), axis=1), [1], [1 + WIDTH], [1])
            case "branch":
                return choice(row_by_row(g, y), depth - 1)
            case "loop":
                trips, first, goes_on = _control(g)
                step = g.pick([g.Neg, lambda z: g.Concat(z, g.weight(*_ROW, eighths), axis=0)])
                return work(
                    g.loop(trips, first, [(y, _ROWS)], lambda i, on, z: [goes_on(i, on), step(z)])[0], depth - 1
                )
        return other_rows(g, row_by_row(g, y))

    def choice(y, depth):
        test = g.pick([g.input("bool", []), g.Greater(g.ReduceSum(y, keepdims=0), 0.0), g.Greater(g.Size(y), 4)])
        return g.branch(test, lambda: work(y, depth), lambda: work(y, depth))[0]

    return choice(x, 2)


@generator
def uneven_branches(g):
    """Branches whose results differ in width or in rank."""
    x = g.input("float32", [g.size(), g.pick([g.size(1, 3), g.dynamic(2, 3), g.dynamic(1, 1)])])
    if g.chance():
        return g.branch(g.input("bool", []), lambda: g.Concat(x, x, axis=1), lambda: g.Neg(x))
    is_one = g.Equal(g.Gather(g.Shape(x), 1), 1)
    (y,) = g.branch(is_one, lambda: g.Squeeze(x, [1]), lambda: x)
    return g.pick([g.Reshape(g.Relu(y), [-1]), g.ReduceSum(y, keepdims=0), g.Flatten(y, axis=1)])


def _read(g, sequence, rank=2, uneven=None):
    """Return a tensor from a sequence, whose members may differ in length along the axis `uneven`."""
    match g.pick("length member member join" + " stack" * (uneven is None)):
        case "length":
            return g.SequenceLength(sequence)
        case "member":
            return g.SequenceAt(sequence, g.operand(g.pick(["int64", "int32"]), [], between(-2, 1)))
        case "join":
            return g.ConcatFromSequence(sequence, axis=g.axis(rank) if uneven is None else uneven)
    return g.ConcatFromSequence(sequence, axis=g.axis(rank + 1), new_axis=1)


@generator
def sequence(g):
    x, rank = g.input("float32", [g.size(2, 6), WIDTH]), 2
    kind, axis = g.pick("members rows rows chunks lengths branch"), g.axis(2)
    match kind:
        case "members":
            held = g.SequenceConstruct(*(g.pick([x, g.Neg(x), _rows(g)]) for _ in range(g.int(1, 3))))
        case "rows":
            keeps = g.flag()
            held, rank = g.SplitToSequence(x, axis=g.axis(2), keepdims=keeps), 1 if keeps == 0 else 2
        case "chunks":
            held = g.SplitToSequence(x, g.int(1, 3), axis=axis, keepdims=g.flag())
        case "lengths":
            held = g.SplitToSequence(x, g.Concat([1], g.Sub(g.Shape(x, end=1), [2]), [1], axis=0))
        case _:
            (held,) = g.branch(
                g.input("bool", []), lambda: g.SequenceConstruct(x, g.Neg(x)), lambda: g.SequenceConstruct(g.Abs(x), x)
            )
    for _ in range(g.int(0, 2)):
        position = g.maybe(g.operand("int64", [], between(-2, 1)))
        match g.pick("insert erase map"):
            case "insert":
                held = g.SequenceInsert(held, g.Relu(g.SequenceAt(held, 0)), position)
            case "erase":
                held = g.SequenceErase(held, position)
            case "map":
                body = g.subgraph(g.Neg, ("float32", [None] * rank))
                body.output[0].type.CopyFrom(body.input[0].type)
                held = g.SequenceMap(held, body=body)
    return _read(g, held, rank, {"members": 0, "lengths": 0, "chunks": axis}.get(kind))


@generator
def list_in_loop(g):
    x, (trips, first, goes_on), uneven = _rows(g), _control(g), g.maybe(0, 0.3)
    kind = helper.make_sequence_type_proto(helper.make_tensor_type_proto(g.element_type("float32"), None))

    def body(index, going, held):
        piece = g.Add(g.Slice(x, [0], g.Unsqueeze(index, [0]), [0]) if uneven == 0 else x, g.cast(index, "float32"))
        held = g.SequenceInsert(held, piece, g.maybe(0, 0.2))
        return [goes_on(index, going), g.SequenceErase(held, 0) if g.chance(0.2) else held]

    start = g.pick([g.SequenceEmpty(), g.SequenceConstruct(x), g.SequenceConstruct(x, g.Neg(x))])
    return _read(g, g.loop(trips, first, [(start, kind)], body)[0], uneven=uneven)


@generator
def repeat_interleave(g):
    length = g.size()
    x, counts = g.input("float32", [length, WIDTH]), g.input("int64", [length], between(0, 3))
    kind = helper.make_sequence_type_proto(helper.make_tensor_type_proto(g.element_type("float32"), None))
    g.options = {"size_limit": 20}

    def body(index, going, held):
        row, count = g.Unsqueeze(g.Gather(x, index), [0, 1]), g.Unsqueeze(g.Gather(counts, index), [0])
        repeated = g.Expand(row, g.Concat([1], count, [WIDTH], axis=0))
        return [going, g.SequenceInsert(held, g.Reshape(repeated, [-1, WIDTH]))]

    (held,) = g.loop(g.Gather(g.Shape(x), 0), True, [(g.SequenceEmpty(), kind)], body)
    return g.ConcatFromSequence(held, axis=0)


@generator
def optional(g):
    g.opset, x = 21, _rows(g)
    empty = helper.make_tensor_type_proto(g.element_type("float32"), [None, WIDTH])
    match g.pick("full empty either"):
        case "full":
            held = g.Optional(x)
        case "empty":
            return g.OptionalHasElement(g.Optional(type=empty))
        case _:
            (held,) = g.branch(g.input("bool", []), lambda: g.Optional(x), lambda: g.Optional(type=empty))
    return g.branch(
        g.OptionalHasElement(held), lambda: g.Neg(g.OptionalGetElement(held)), lambda: g.Add(x, np.float32(1))
    )


@generator
def unread_results(g):
    """A loop with several results, of which some are never read."""
    x, (trips, first, goes_on) = _rows(g), _control(g)

    def body(index, going, a, b):
        return [goes_on(index, going), g.Add(a, g.pick([x, b])), g.Neg(b), g.Abs(a)]

    results = g.loop(trips, first, [(x, _ROWS), (g.Relu(x), _ROWS)], body)
    return g.random.sample(results, g.int(1, 2))


@generator
def experts_in_a_loop(g):
    """Each pass picks its own rows, works on them, and scatters them back."""
    count = g.size(1, 5)
    x, owners = g.input("float32", [count, WIDTH], eighths), g.input("int64", [count], between(0, 3))
    reduction = g.maybe(g.pick("add max"))

    def body(index, going, total):
        places = g.Transpose(g.NonZero(g.Equal(owners, index)))
        places = g.Sub(places, g.Shape(x, end=1)) if g.chance(0.3) else places
        rows = row_by_row(g, g.GatherND(x, places))
        if g.chance():
            return [going, g.ScatterND(total, places, rows, reduction=reduction)]
        return [going, g.ScatterElements(total, g.Expand(places, g.Shape(rows)), rows, reduction=reduction)]

    return g.loop(_trips(g), True, [(g.Neg(x), _ROWS)], body)
