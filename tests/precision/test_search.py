"""The search, on units whose harms add up exactly."""

import pytest

from trtready.precision.search import Search
from trtready.precision.units import Unit

BLOCKS, KINDS = 12, 10
UNITS = {
    f"{block}/{kind}": Unit(kind, worth=100 if kind % 2 else 1, roundings=1, is_costly=bool(kind % 2))
    for block in range(BLOCKS)
    for kind in range(KINDS)
}


def mend(search, harms, quiet=1e-3):
    """Return how many trials it took to bring the harm of the units in half precision down to 1."""
    units = {name: unit for name, unit in UNITS.items() if name not in search.returned}
    trials = []

    def harm(names):
        trials.append(names)
        return sum(harms.get(name, quiet) for name in names)

    search.mend(units, lambda more: harm(units.keys() - set(more)) <= 1, harm, harm(units))
    assert harm(UNITS.keys() - set(search.returned)) <= 1
    return len(trials) - 2


@pytest.mark.parametrize("culprits", [{"0/0"}, {"7/3"}, {"2/4", "11/9"}])
def test_a_few_culprits_take_no_product_and_little_else_with_them(culprits):
    search = Search()
    assert mend(search, dict.fromkeys(culprits, 50)) <= 43
    others = set(search.returned) - culprits
    assert len(others) <= 2 and not any(UNITS[name].is_costly for name in others)


@pytest.mark.parametrize("kind", [3, 4])
def test_a_culprit_in_each_of_many_equal_blocks_costs_few_other_products(kind):
    search, culprits = Search(), {f"{block}/{kind}" for block in range(BLOCKS)}
    mend(search, dict.fromkeys(culprits, 50))
    assert sum(UNITS[name].is_costly for name in set(search.returned) - culprits) <= 3


def test_an_error_that_is_everywhere_takes_no_more_trials():
    search = Search()
    assert mend(search, {}, quiet=50) <= 43
    assert set(search.returned) == UNITS.keys()


def test_a_later_failure_may_have_another_cause():
    search = Search()
    mend(search, {"0/0": 50})
    mend(search, {"9/5": 50})
    assert search.returned == ["0/0", "9/5"]
