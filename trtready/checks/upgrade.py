"""Hold a reference in a newer opset to the rest of the untouched file.

Where the original does not run, the reference went through the same upgrade of old opsets as the prepared model,
and would share a fault of it. So the original's valid nodes are run as they stand, with the results of its mended
nodes taken from that reference, and must agree with it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from trtready.checks.excuses import Excuse
from trtready.checks.references import as_reference, typed_reference
from trtready.checks.run import Check, Policy, run_check
from trtready.checks.runnable import Runnable, Runner
from trtready.checks.setup import CheckSetup, Trial
from trtready.graph import dtypes
from trtready.graph.walk import reads, with_inner
from trtready.inputs import Arrays, Feed
from trtready.outcome import Outcome
from trtready.rewrite.opsets import needs_upgrade


def check_upgrade(setup: CheckSetup, feed: Feed) -> Outcome[Any] | None:
    """Return a mismatch if the upgrade changed what a valid node computes."""
    originals = setup.originals
    places = {use.place for use in setup.prepared.uses if use.rule in (*originals.interpreted, *originals.mended)}
    original = as_reference(setup, "the original's valid nodes", originals.untouched)
    mended = [node for node in original.model.graph.nodes if any(n.origin[0] in places for n in with_inner(node))]
    rest = (inner for node in original.model.graph.nodes if node not in mended for inner in with_inner(node))
    if not mended or not any(map(needs_upgrade, rest)):
        return None
    upgraded = typed_reference(setup)
    holes = [value.name for node in mended for value in node.outputs if value.consumers()]
    ends = [*original.model.output_names, *(value.name for node in mended for value in reads(node) if value.node)]
    ends = [name for name in dict.fromkeys(ends) if name in upgraded.tensors and name not in holes]
    if not ends or not all(name in upgraded.tensors for name in holes):
        return None

    @contextmanager
    def whole() -> Iterator[Runner]:
        yield _WithHoles(original, upgraded, ends, holes)

    subject = upgraded.variant(upgraded.part(ends))
    tolerance = replace(setup.tolerance, rtol={}, atol={})
    policy = Policy(tolerance, frozenset({Excuse.NOISE}), on_crash="blocked", probes=0)
    check = Check("repair_check", subject, [replace(original, whole=whole)], lambda: subject, policy)
    outcome = run_check(setup, check, lambda _: [Trial(feed)])
    return outcome if outcome.result == "mismatch" else None


@dataclass
class _WithHoles:
    original: Runnable
    upgraded: Runnable
    ends: list[str]
    holes: list[str]

    def run(self, feed: Arrays) -> Arrays:
        filled = self.upgraded.probe(self.holes, feed)
        part = self.original.part(self.ends, self.holes)
        for value in part.graph.inputs:
            if value.name in filled:
                value.dtype, value.shape = dtypes.from_numpy(filled[value.name].dtype), filled[value.name].shape
        return self.original.variant(part).run(feed | filled)
