import itertools
import operator
import random

import pytest

from trtready.graph import dims
from trtready.graph.dims import Space, evaluate

SIZES = (0, 1, 2, 3, 7, 12)


def symbols(*names):
    space = Space()
    return [space.symbol("input", name) for name in names]


def random_expression(rng, leaves, depth):
    """An expression, and the same thing as a function of plain integers."""
    if not depth or rng.random() < 0.15:
        if rng.random() < 0.3:
            number = rng.randint(-4, 9)
            return number, lambda *_: number
        index = rng.randrange(len(leaves))
        return leaves[index], lambda *sizes: sizes[index]
    a, first = random_expression(rng, leaves, depth - 1)
    if rng.random() < 0.35:
        function, number = rng.choice([operator.floordiv, operator.mod]), rng.choice([-3, 2, 2, 3, 4, 6])
        return function(a, number), lambda *sizes: function(first(*sizes), number)
    b, second = random_expression(rng, leaves, depth - 1)
    arithmetic = [(function, function) for function in (operator.add, operator.sub, operator.mul)]
    ours, plain = rng.choice([*arithmetic, (dims.minimum, min), (dims.maximum, max)])
    return ours(a, b), lambda *sizes: plain(first(*sizes), second(*sizes))


@pytest.mark.parametrize("seed", range(8))
def test_expressions_and_what_is_proven_of_them_hold_at_every_size(seed):
    rng = random.Random(seed)
    for _ in range(150):
        leaves = symbols("a", "b")
        (x, first), (y, second) = (random_expression(rng, leaves, 4) for _ in range(2))
        low, high = dims.bounds(x)
        ordered, different = dims.at_least(x, y), dims.differ(x, y)
        for sizes in itertools.product(SIZES, repeat=2):
            point = dict(zip(map(dims.as_symbol, leaves), sizes, strict=True))
            assert evaluate(x, point) == first(*sizes), (x, sizes)
            assert low <= first(*sizes) <= high, (x, sizes)
            assert not ordered or first(*sizes) >= second(*sizes), (x, y, sizes)
            assert not different or first(*sizes) != second(*sizes), (x, y, sizes)


def test_equal_sizes_have_one_form():
    past, new = symbols("past", "new")
    assert (past + new) * 2 - past == past + new + new
    assert (((past - 1) // 2 + 1) - 1) // 2 + 1 == (past - 1) // 4 + 1
    assert (past * new * 768) // (new * 64) == past * 12
    assert dims.minimum(dims.minimum(past, 100), 200) == dims.minimum(100, past)


def test_expressions_read_as_arithmetic():
    height, n = symbols("height", "n")
    assert repr((height - 1) // 2 + 1) == "(height + 1) // 2"
    assert repr(dims.minimum(n, 100)) == "min(100, n)"
    assert repr(3 * (height // 4) - n) == "3*(height // 4) - n"
