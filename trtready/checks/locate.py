"""Find the first tensor at which two models part.

Each round makes outputs of a few tensors only, spread over what is still in doubt, and runs only what makes them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from trtready.checks.compare import compare
from trtready.checks.inputs import Arrays
from trtready.checks.runnable import Runnable
from trtready.checks.tolerance import Tolerance
from trtready.graph.walk import reads, upstream

_PROBES = 32
_PROBE_BYTES = 1 << 28


@dataclass
class FirstDifference:
    """`tensor` differs, and the nearest tensors before it that both models have, the `frontier`, agree.

    `want` and `got` hold the reference's and the subject's values of all of these.
    """

    tensor: str
    frontier: list[str]
    want: Arrays
    got: Arrays


@dataclass
class Search:
    """`size` gives a tensor's bytes, or None for one that cannot be fetched."""

    subject: Runnable
    reference: Runnable
    tolerance: Tolerance
    size: Callable[[str], int | None]

    def first_difference(self, start: str, feed: Arrays, pins: Arrays) -> FirstDifference:
        """`start` is a tensor that is known to differ."""
        ours, theirs = self.subject.tensors, self.reference.tensors
        shared = {n: size for n in ours if n in theirs and ours[n].node and (size := self.size(n)) is not None}
        agreed, bad = set(pins), start
        while True:
            before = upstream([ours[bad]], agreed) - {ours[bad].node}
            doubtful = [name for name in shared if ours[name].node in before and name not in agreed]
            nearest = [name for name in self._frontier(bad, {*shared, *pins}) if name in shared and name not in agreed]
            if not nearest:
                break
            spread = doubtful[:: -(-len(doubtful) // _PROBES)] if doubtful else []
            chosen = {nearest[0], *_within_budget([*nearest[:_PROBES], *spread], shared)}
            probes = [name for name in shared if name in chosen]
            want, got = self.reference.probe(probes, feed), self.subject.probe(probes, feed, pins)
            wrong = [name for name in probes if not self._agree(name, got, want)]
            agreed.update(set(probes) - set(wrong))
            bad = wrong[0] if wrong else bad
        frontier = self._frontier(bad, agreed)
        names = [bad, *(name for name in frontier if ours[name].node)]
        given = {name: feed[name] for name in frontier if name in feed}
        return FirstDifference(
            bad, frontier, given | self.reference.probe(names, feed), given | self.subject.probe(names, feed, pins)
        )

    def _agree(self, name: str, got: Arrays, want: Arrays) -> bool:
        return name in got and name in want and compare(name, got[name], want[name], self.tolerance).passed

    def _frontier(self, tensor: str, stops: set[str]) -> list[str]:
        """The inputs and the tensors in `stops` from which the subject makes this one."""
        maker = self.subject.tensors[tensor].node
        if maker is None:
            return []
        inside = {maker} | upstream(reads(maker), stops)
        read = (value for node in self.subject.model.graph.nodes if node in inside for value in reads(node))
        return list(dict.fromkeys(v.name for v in read if v.tensor is None and (v.name in stops or v.node is None)))


def _within_budget(names: Iterable[str], sizes: dict[str, int]) -> list[str]:
    kept, total = [], 0
    for name in dict.fromkeys(names):
        if total + sizes[name] <= _PROBE_BYTES:
            kept.append(name)
            total += sizes[name]
    return kept
