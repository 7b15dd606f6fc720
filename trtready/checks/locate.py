"""Find the first tensor at which two models differ. That explains a mismatch, and never decides one.

Each round makes outputs of a few tensors only, spread over what is still in doubt, and runs only what makes them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from trtready.checks.compare import compare
from trtready.checks.runnable import Runnable
from trtready.checks.tolerance import Tolerance
from trtready.graph.walk import reads, upstream
from trtready.inputs import Arrays

_INSIDE_MARGIN = 4
_PROBES = 32
_PROBE_BYTES = 1 << 28


@dataclass
class FirstDifference:
    tensor: str
    frontier: list[str]
    """The nearest tensors before it that both models have, and that were not seen to differ."""
    want: Arrays
    """The reference's values of the tensor and of the frontier."""


@dataclass
class Search:
    subject: Runnable
    reference: Runnable
    tolerance: Tolerance
    size: Callable[[str], int | None]
    """Returns a tensor's bytes, or None for one that cannot be fetched."""
    rounds: int
    """The most runs of the subject. For an engine, each is a build."""

    def first_difference(self, start: str, feed: Arrays, overrides: Arrays) -> FirstDifference | None:
        """Search back from a tensor that differs. Return None if it does not differ once the subject is cut."""
        ours, theirs = self.subject.tensors, self.reference.tensors
        if start not in theirs:
            return None
        shared = {n: size for n in ours if n in theirs and ours[n].node and (size := self.size(n)) is not None}
        agreed, bad, confirmed = set(overrides), start, False
        for _ in range(self.rounds):
            nearest = [name for name in self._frontier(bad, {*shared, *overrides}) if name in shared]
            nearest = [name for name in nearest if name not in agreed]
            if confirmed and not nearest:
                break
            before = upstream([ours[bad]], agreed) - {ours[bad].node}
            doubtful = [name for name in shared if ours[name].node in before and name not in agreed]
            spread = doubtful[:: -(-len(doubtful) // _PROBES)] if doubtful else []
            chosen = {*nearest[:1], *_within_budget([*nearest[:_PROBES], *spread], shared)}
            probes = [*(name for name in shared if name in chosen), *([] if confirmed else [bad])]
            want, got = self.reference.probe(probes, feed), self.subject.probe(probes, feed, overrides)
            wrong = [name for name in probes if not self._agree(name, got, want, name == start)]
            if not wrong and not confirmed:
                return None
            agreed.update(set(probes) - set(wrong))
            bad, confirmed = wrong[0] if wrong else bad, True
        frontier = self._frontier(bad, agreed)
        computed = [bad, *(name for name in frontier if ours[name].node)]
        given = {name: feed[name] for name in frontier if name in feed}
        return FirstDifference(bad, frontier, given | self.reference.probe(computed, feed))

    def _agree(self, name: str, got: Arrays, want: Arrays, is_start: bool) -> bool:
        """In coarse arithmetic, a tensor deep inside may be further off than an output, and no fault."""
        tolerance = self.tolerance
        if tolerance.arithmetic != "float32" and not is_start:
            tolerance = replace(tolerance, margin=_INSIDE_MARGIN)
        return name in got and name in want and compare(name, got[name], want[name], tolerance).passed

    def _frontier(self, tensor: str, stops: set[str]) -> list[str]:
        """Return the inputs, and the tensors in `stops`, from which the subject makes this one."""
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
