"""The differential fuzzer finds what it is there to find. CI runs a sample of it as a command of its own."""

from dataclasses import replace

import numpy as np
import pytest

from scripts.fuzz_rules import families
from scripts.fuzz_rules.compare import SINGLE, difference
from scripts.fuzz_rules.trial import DIFFERS, trial
from trtready.repairs.catalogue import all_rules

families.load()


def _reasons(generator):
    return [result.reason for seed in range(20) if (result := trial(generator, seed)).verdict == DIFFERS]


@pytest.mark.parametrize(
    ("rule", "generator", "wrong", "reason"),
    [
        ("default_triangle", "layout.triangles", lambda node, op: op.redo(node, upper=0), "is wrong in"),
        ("crossed_bounds", "arithmetic.clip", lambda node, op: op.Max(op.Min(node[0], node[2]), node[1]), "is wrong"),
        ("determinant", "arithmetic.determinant", lambda node, op: node.attrs["absent"], "internal fault"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_planted_wrong_rule_is_caught(rule, generator, wrong, reason, monkeypatch, internal_faults):
    assert not _reasons(generator)
    monkeypatch.setitem(all_rules(), rule, replace(all_rules()[rule], on_node=wrong))
    assert any(reason in found for found in _reasons(generator))


def test_a_seed_gives_one_graph():
    first, again, other = (trial("control.nest", seed).case.model for seed in (5, 5, 6))
    assert first == again != other


@pytest.mark.parametrize(
    ("got", "want"),
    [
        (np.float32([1e6, 0.02]), np.float32([1e6, 0.01])),
        (np.float32([np.nan]), np.float32([0])),
        (np.int64([2**60 + 1]), np.int64([2**60])),
        (np.int64([1]), np.array([True])),
        (np.zeros((0, 2), "f"), np.zeros((0, 3), "f")),
    ],
)
def test_what_counts_as_a_difference(got, want):
    assert difference(got, want, SINGLE) and not difference(want, want, SINGLE)
