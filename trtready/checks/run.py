"""The one loop of every check: run a subject and its reference on sets of inputs, compare, and conclude."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from trtready.backends.onnxruntime import NAMES, RunError, RunTimeout
from trtready.checks import failures
from trtready.checks.compare import compare_all
from trtready.checks.evidence import Evidence
from trtready.checks.excuses import Assessment, Excuse, Pair, explain
from trtready.checks.runnable import FirstThatRuns, Runnable
from trtready.checks.setup import CheckSetup, Trial
from trtready.checks.tolerance import Tolerance
from trtready.graph import Model
from trtready.inputs import Arrays, Feed
from trtready.inputs.spool import Spool
from trtready.outcome import Outcome
from trtready.report.findings import OutputError

_IN_MEMORY, _ON_DISK = 1 << 20, 1 << 27
"""How many bytes of one run's outputs are kept for later checks, in each place."""


@dataclass(frozen=True)
class Policy:
    """How strict a check is."""

    tolerance: Tolerance
    excuses: frozenset[Excuse]
    on_crash: Literal["blocked", "mismatch"]
    """The result when the subject fails on inputs that the reference runs."""
    probes: int = 64
    """How many runs of the subject the search for a mismatch's first tensor may take."""
    is_engine: bool = False
    """An engine takes only inputs within its profile, and must run all of those, with a reference or without."""


@dataclass(frozen=True)
class Check:
    """What to compare with what."""

    stage: str
    subject: Runnable
    references: Iterable[Runnable]
    """In order of preference. Each set of inputs goes to the first that runs it."""
    typed: Callable[[], Runnable]
    """Returns a model with inferred types that means what the reference means, to run with other rounding."""
    policy: Policy
    second_opinion: Callable[[Runnable], tuple[Runnable, Runnable, str] | None] = lambda _: None
    """For a reference, returns another subject and reference whose agreement settles a difference, and why."""
    also: Callable[[Feed, Arrays], list[OutputError]] = lambda *_: []
    """Returns further faults of the subject's outputs."""


@dataclass
class Findings:
    """What a check leaves behind, besides its outcome."""

    evidence: Evidence
    trials: list[Trial] = field(default_factory=list)
    """The inputs that the subject ran, with its own outputs."""
    served: list[Runnable] = field(default_factory=list)
    """The references that were compared with."""
    refusals: list[str] = field(default_factory=list)
    """Why earlier references did not load."""
    reference_error: str = ""
    """Why no reference ran the last inputs that none did."""
    refused: list[Feed] = field(default_factory=list)
    """The inputs that no reference ran."""
    loaded: bool = False
    crashed_on: Feed | None = None


FeedSource = Callable[[Evidence], Iterable[Trial]]


def run_check(setup: CheckSetup, check: Check, feeds: FeedSource) -> Outcome[Findings]:
    """Compare until the inputs run out or one shows a fault."""
    findings = Findings(Evidence(check.stage))
    findings.evidence.fixed.update(_always_empty(setup.prepared.model))
    with ExitStack() as stack:
        outcome = _Loop(setup, check, findings, stack).run(feeds)
    evidence = findings.evidence
    notes = [*evidence.notes, *outcome.notes]
    return replace(outcome, product=findings, comparisons=evidence.comparisons, notes=notes)


def _always_empty(model: Model) -> list[str]:
    outputs = zip(model.output_names, model.graph.outputs, strict=True)
    return [name for name, value in outputs if 0 in (value.shape or ())]


class _Loop:
    def __init__(self, setup: CheckSetup, check: Check, findings: Findings, stack: ExitStack) -> None:
        self._setup, self._check, self._findings, self._evidence = setup, check, findings, findings.evidence
        self._subject = FirstThatRuns([check.subject], stack)
        self._references = FirstThatRuns(check.references, stack, skips_out_of_memory=True)
        findings.refusals = self._references.refusals
        self._to_feed_back: tuple[Arrays, Arrays] | None = None
        """The subject's and the reference's latest outputs, where a further step may follow."""

    def run(self, feeds: FeedSource) -> Outcome[Any]:
        setup, check = self._setup, self._check
        if self._subject.first() is None:
            return failures.crash(setup, check.subject, check.policy.on_crash, None, self._subject.refusals[0])
        self._findings.loaded = True
        try:
            for trial in feeds(self._evidence):
                if failure := self._try(trial) or self._try_later_steps(trial.feed):
                    return failure
        except RunTimeout as error:  # Other inputs would most likely take as long.
            if not self._evidence.count:
                return failures.timeout(error)
            self._evidence.gaps.append(f"a run of the reference gave {error}, so no more inputs were tried")
        if not self._evidence.count and self._references.out_of_memory:
            raise self._references.out_of_memory
        return self._conclude()

    def _try_later_steps(self, first: Feed) -> Outcome[Any] | None:
        """Go on from a first step, with each model feeding its own state back."""
        stepper, ours, theirs = self._setup.stepper, first.arrays, first.arrays
        for step in range(1, first.steps + 1):
            if self._to_feed_back is None:
                break
            got, want = self._to_feed_back
            ours, theirs = stepper.after(first, ours, got, step), stepper.after(first, theirs, want, step)
            feed = Feed(f"{first.label}, step {step + 1}", theirs, unusual=first.unusual)
            if not self._setup.in_profile(feed):
                if step == 1 and not first.real:
                    self._evidence.add_gaps(["no profile holds a second step, so the state was not fed back"])
                break
            if failure := self._try(Trial(feed), {state.input: ours[state.input] for state in stepper.states}):
                return failure
        return None

    def _try(self, trial: Trial, own_state: Arrays | None = None) -> Outcome[Any] | None:
        """Compare on one set of inputs, and return the failure that it shows, if any."""
        setup, check, feed, evidence = self._setup, self._check, trial.feed, self._evidence
        self._to_feed_back = None
        if check.policy.is_engine and not setup.in_profile(feed):
            evidence.gaps.append(f"{feed.label} lies outside the profile, so {check.subject.what} did not run it")
            return None
        expected = self._expected(trial)
        if expected is None and not check.policy.is_engine:
            return None
        try:
            got = self._subject.run(feed.arrays | (own_state or {}))[1]
        except RunError as error:
            if not self._must_run(feed, expected[0] if expected else None, error):
                return None
            self._findings.crashed_on = feed
            return failures.crash(setup, check.subject, check.policy.on_crash, feed, str(error))
        if expected is None:
            return None
        reference, want = expected
        if self._passes_size_limit(feed, got, want):
            evidence.notes.append(f"A size passes --size-limit on {feed.label}, so the outputs there are NaN.")
            evidence.add_gaps(["some made-up inputs pass --size-limit, and were not compared"])
            return failures.size_limit(feed) if feed.real or not evidence.count else None
        if own_state is None:
            self._keep(feed, got)
        return self._compare(feed, reference, got, want, own_state or {})

    def _expected(self, trial: Trial) -> tuple[Runnable, Arrays] | None:
        """Return the reference that runs these inputs and its outputs, or None if there is none."""
        if (known := trial.outputs) is not None:
            return self._references.preferred(), known
        try:
            return self._references.run(trial.feed.arrays)
        except RunTimeout:
            raise
        except RunError as error:
            self._findings.reference_error = str(error)
            self._findings.refused.append(trial.feed)
            self._evidence.trouble = f"no runtime runs the reference ({error})"
            if trial.feed.real:
                self._evidence.gaps.append(f"the reference does not run on {trial.feed.label} ({error})")
            return None

    def _passes_size_limit(self, feed: Feed, got: Arrays, want: Arrays) -> bool:
        """Whether NaN outputs come from `--size-limit`. Those of any other subject must be the prepared model's too."""
        if not failures.passes_size_limit(self._setup, got, want):
            return False
        if self._check.stage == "repair_check":
            return True
        try:
            return failures.passes_size_limit(self._setup, self._check.typed().run(feed.arrays), want)
        except RunError:
            return False

    def _must_run(self, feed: Feed, reference: Runnable | None, error: RunError) -> bool:
        """Whether it is the subject's fault that it failed, and not that of inputs which the original refuses too."""
        if reference is None:
            return not self._references.refused_last_feed
        if feed.real or reference.provider != "reference":
            return True
        return not self._references.refused_last_feed and not failures.is_bad_value(error)

    def _compare(
        self, feed: Feed, reference: Runnable, got: Arrays, want: Arrays, own_state: Arrays
    ) -> Outcome[Any] | None:
        check, policy = self._check, self._check.policy
        found = Assessment(compare_all(got, want, policy.tolerance))
        if not found.passed and (second := self._second_opinion(feed, reference, got, want)):
            reference, want, found = second
        # A difference that needs an excuse is not fed back, since the next step could not tell it from a fault.
        self._to_feed_back = (got if found.passed else want, want) if feed.steps or own_state else None
        pair = Pair(check.subject, reference, check.typed, self._setup.prepared, feed, own_state)
        explain(found, pair, got, want, policy.tolerance, policy.excuses, policy.probes)
        found.errors += check.also(feed, got)
        self._evidence.add(feed, reference.label, found, want)
        if reference not in self._findings.served:
            self._findings.served.append(reference)
        return None if found.passed else failures.mismatch(self._setup, check.stage, pair, found)

    def _second_opinion(
        self, feed: Feed, reference: Runnable, got: Arrays, want: Arrays
    ) -> tuple[Runnable, Arrays, Assessment] | None:
        """Return the second opinion's reference, its outputs and the comparison, if there is one and it agrees."""
        if (other := self._check.second_opinion(reference)) is None:
            return None
        subject, second, fault = other
        try:
            again = got if subject is self._check.subject else subject.run(feed.arrays)
            meant = want if second is reference else second.run(feed.arrays)
        except RunError:
            return None
        note = f"ONNX Runtime {fault}, so onnx.reference ran such nodes."
        found = Assessment(compare_all(again, meant, self._check.policy.tolerance), [note])
        return (second, meant, found) if found.passed else None

    def _keep(self, feed: Feed, outputs: Arrays) -> None:
        """Only the repair check's outputs serve later checks."""
        size = sum(array.nbytes for array in outputs.values())
        if self._check.stage != "repair_check" or size > _ON_DISK:
            self._findings.trials.append(Trial(feed))
        else:
            kept = outputs if size <= _IN_MEMORY else Spool.write(self._setup.scratch(), [outputs])
            self._findings.trials.append(Trial(feed, kept))

    def _conclude(self) -> Outcome[Any]:
        evidence = self._evidence
        if not evidence.count:
            reason = evidence.trouble or "no valid inputs were found: give some with --inputs"
            return Outcome("skipped", reason, skip="cannot_run", gaps=evidence.gaps)
        unseen = evidence.describe_unseen()
        if not evidence.is_enough:
            reason = f"the comparison showed nothing ({unseen}): give other --inputs"
            reason = reason if unseen else "it has no output that can be compared"
            return Outcome("skipped", reason, skip="showed_nothing", gaps=evidence.gaps)
        served = self._findings.served
        references = " and ".join(dict.fromkeys(reference.what for reference in served))
        runtimes = " and ".join(dict.fromkeys(NAMES[reference.provider] for reference in served if reference.provider))
        sets = f"{evidence.count} set{'s' * (evidence.count > 1)} of inputs"
        reason = f"{self._check.subject.what} matches {references} on {sets}{', using ' * bool(runtimes)}{runtimes}"
        return Outcome("passed", f"{reason}; {unseen}" if unseen else reason, gaps=evidence.gaps)
