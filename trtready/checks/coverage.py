"""Complete the repair check's evidence where inputs could not, and count what it covers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trtready.backends.onnxruntime import RunError
from trtready.checks.branches import Branch, can_force, forced, listed
from trtready.checks.compare import shows_nothing
from trtready.checks.failures import GIVE_INPUTS
from trtready.checks.run import Check, Findings, run_check
from trtready.checks.runnable import Runnable
from trtready.checks.setup import CheckSetup, Trial
from trtready.checks.steering import Steering
from trtready.graph import Node, Value, dtypes
from trtready.graph.walk import reads, upstream, with_inner
from trtready.inputs import Feed
from trtready.outcome import Outcome
from trtready.profiles.cost import bytes_of, multiply_adds
from trtready.profiles.sizing import Point
from trtready.report.coverage import Coverage, Uncovered
from trtready.report.findings import Blocker

_MOST_FORCED = 16
_ROUNDS, _TENSORS_AT_ONCE, _BYTES_AT_ONCE = 8, 256, 1 << 28
_MOST_NAMED = 3
_RISKY = ("narrowing", "interpretation")
"""The kinds of repair that can alter results."""


@dataclass
class Survey:
    """What the repair check has reached in the original, and the further comparisons that reach more."""

    setup: CheckSetup
    check: Check
    findings: Findings
    steering: Steering
    _forced: list[Branch] = field(default_factory=list)
    _earlier: list[str] = field(default_factory=list)
    """The tensors that were compared in place of outputs that show too little."""

    def further_checks(self) -> Iterator[Outcome[Any]]:
        """Yield the outcome of each further comparison. The caller stops at one that fails."""
        missed = [branch for branch in self.steering.missed if branch.computes]
        for branch in missed[:_MOST_FORCED]:
            if outcome := self._compare_forced(branch):
                self._forced += [branch] if outcome.passed else []
                yield outcome
        if outcome := self._compare_earlier():
            yield outcome

    @property
    def _reference(self) -> Runnable:
        return self.findings.served[0]

    @property
    def _feed(self) -> Feed:
        return min(self.findings.evidence.feeds, key=lambda feed: (not feed.real, self.setup.work_of(feed)))

    def _compare_forced(self, branch: Branch) -> Outcome[Any] | None:
        sides = (self.check.subject, self._reference, self.steering.typed)
        if not can_force(branch, *(side.model for side in sides)):
            return None
        subject, reference, typed = (forced(side, branch.conditions()) for side in sides)
        feed = replace(self._feed, label=f"{self._feed.label}, forced into {branch}", real=False)
        check = Check(self.check.stage, subject, [reference], lambda: typed, self.check.policy)
        outcome = run_check(self.setup, check, lambda _: [Trial(feed)])
        return outcome if outcome.comparisons else None

    def _compare_earlier(self) -> Outcome[Any] | None:
        """Compare the last floats that vary before each output that is constant, empty, or a mere decision."""
        if not (outputs := self._thin_outputs()):
            return None
        try:
            tensors = self._last_varying(outputs)
        except RunError:
            return None
        if not tensors:
            return None
        sides = (self.check.subject, self._reference, self.steering.typed)
        subject, reference, typed = (side.variant(side.part(tensors)) for side in sides)
        policy = replace(self.check.policy, tolerance=replace(self.check.policy.tolerance, rtol={}, atol={}))
        check = Check(self.check.stage, subject, [reference], lambda: typed, policy)
        outcome = run_check(self.setup, check, lambda _: [Trial(self._feed)])
        self._earlier = tensors if outcome.passed else []
        return outcome if outcome.comparisons else None

    def _thin_outputs(self) -> list[str]:
        """Return the outputs that showed nothing, and the labels and masks behind which lie products of their own."""
        model, unseen = self.setup.prepared.model, self.findings.evidence.unseen
        outputs = dict(zip(model.output_names, model.graph.outputs, strict=True))
        discrete = {name: value for name, value in outputs.items() if value.dtype not in dtypes.FLOATS}
        telling = [value for name, value in outputs.items() if name not in unseen and name not in discrete]
        seen = upstream(telling) if discrete else set()
        decided = [name for name, value in discrete.items() if any(map(multiply_adds, upstream([value]) - seen))]
        return [name for name in dict.fromkeys([*unseen, *decided]) if name in outputs]

    def _last_varying(self, outputs: Sequence[str]) -> list[str]:
        """Walk back from the outputs through the reference's tensors, and stop at those that vary."""
        typed, feed = self.steering.typed, self._feed
        point = self.setup.prepared.plan.sizing.point_of(feed.shapes)
        sides = (self.check.subject.tensors, self._reference.tensors)
        unseen = self.findings.evidence.unseen
        kinds = dtypes.FLOATS - {dtypes.BFLOAT16}
        if all(name in unseen for name in outputs):
            kinds = kinds | dtypes.INTEGERS
        candidates = {
            name: value
            for name, value in typed.tensors.items()
            if value.node and value.from_data and value.dtype in kinds and not value.container
            if name not in outputs and all(name in side for side in sides)
        }
        ends = [typed.tensors[name] for name in outputs if name in typed.tensors]
        varying: dict[str, bool] = {}
        for _ in range(_ROUNDS):
            behind = upstream(ends, [name for name, varies in varying.items() if varies])
            unknown = [(name, v) for name, v in candidates.items() if v.node in behind and name not in varying]
            if not (chosen := _within_budget(reversed(unknown), point)):
                break
            arrays = self._reference.probe(chosen, feed.arrays)
            varying |= {name: array.size > 1 and not shows_nothing(array) for name, array in arrays.items()}
        stops = {name for name, varies in varying.items() if varies}
        read = {value.name for node in upstream(ends, stops) for value in reads(node)}
        return [name for name in candidates if name in stops and name in read]

    def conclude(self) -> tuple[Coverage, list[str], list[Blocker]]:
        """Return the coverage, the gaps for the verdict, and a blocker for each risky change that nothing covers."""
        unseen, missed = self.findings.evidence.unseen, self.steering.missed
        prepared = self.setup.prepared
        kinds = {repair.rule: repair.kind for repair in prepared.repairs}
        reasons = self._unreached() if unseen or missed else {}
        uncovered: dict[tuple[str, str], Uncovered] = {}
        for use in prepared.uses:
            op = use.before.origin[1] if use.before else ""
            why = reasons.get((use.place, op))
            if not why and not op and use.place in unseen:
                why = f"it was always {unseen[use.place]}"
            if why:
                uncovered[use.rule, use.place] = Uncovered(use.rule, use.place, op, why)
        coverage = Coverage(
            changes=len({(use.rule, use.place) for use in prepared.uses}),
            uncovered=list(uncovered.values()),
            branches=len(self.steering.branches),
            branches_forced=list(map(str, self._forced)),
            branches_missed=[str(branch) for branch in missed if branch not in self._forced],
            silent_outputs=dict(unseen),
        )
        risky = {entry.rule: entry for entry in reversed(coverage.uncovered) if kinds[entry.rule] in _RISKY}
        return coverage, list(self._gaps()), [_unproven(entry) for entry in risky.values()]

    def _unreached(self) -> dict[tuple[str, str], str]:
        """Return, by the original's name and operator, why a node's effect reached nothing that was compared."""
        typed, unseen = self.steering.typed, self.findings.evidence.unseen
        shown = [name for name in typed.model.output_names if name not in unseen] + self._earlier
        reached = upstream(typed.tensors[name] for name in shown)
        silent = upstream(typed.tensors[name] for name in unseen if name in typed.tensors) - reached
        reasons = dict.fromkeys(_origins(silent), "it only feeds outputs that never varied")
        for branch in self.steering.missed:
            reasons |= dict.fromkeys(_origins(branch.graph.nodes), f"no input took {branch}")
        return reasons

    def _gaps(self) -> Iterator[str]:
        unseen = self.findings.evidence.unseen
        instead = ", so it was compared only up to the last tensors that vary" if self._earlier else ""
        for name, why in list(unseen.items())[:_MOST_NAMED]:
            yield f"{name!r} was always {why}{instead}"
        if (more := len(unseen) - _MOST_NAMED) > 0:
            yield f"{more} more output{'s' * (more > 1)} never varied"
        never = [branch for branch in self.steering.missed if branch.computes and branch not in self._forced]
        if never:
            yield f"no input took {listed(never)}"
        if self._forced:
            yield f"{listed(self._forced)} ran only when forced to, and only in the repair check"


def _origins(nodes: Iterable[Node]) -> list[tuple[str, str]]:
    return [inner.origin for node in nodes for inner in with_inner(node) if any(v.from_data for v in inner.outputs)]


def _within_budget(tensors: Iterable[tuple[str, Value]], point: Point) -> list[str]:
    chosen: list[str] = []
    total = 0
    for name, value in tensors:
        if len(chosen) == _TENSORS_AT_ONCE or total > _BYTES_AT_ONCE:
            break
        chosen.append(name)
        total += bytes_of(value, point)
    return chosen


def _unproven(entry: Uncovered) -> Blocker:
    reason = f"The repair {entry.rule} can change results, and no check showed that it does not: {entry.reason}."
    return Blocker(entry.node, entry.op, reason, GIVE_INPUTS)
