"""The engine check, which needs a GPU: the engine itself, against the reference on the CUDA provider."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trtready.checks import variants
from trtready.checks.branches import listed
from trtready.checks.evidence import Evidence
from trtready.checks.excuses import FROM_OUTSIDE
from trtready.checks.feeds import battery_to_try, feeds_to_try, real_feeds, stretched_feeds
from trtready.checks.references import references
from trtready.checks.run import Check, Findings, Policy, run_check
from trtready.checks.runnable import Opener, Runnable, Runner
from trtready.checks.setup import CheckSetup, Trial
from trtready.checks.steering import Steering
from trtready.checks.tolerance import coarsest
from trtready.inputs import Arrays
from trtready.outcome import Outcome

_MOST_NAMED = 5
_MOST_BUILDS = 6
"""Engines for parts of the model only explain a mismatch, and each takes a build."""
_REPEATS = 32
"""A sampled label or a coin may come out the same in a few runs, by chance."""


@dataclass(frozen=True)
class Engines:
    delivered: Callable[[], AbstractContextManager[Runner]]
    """Loads the engine. It raises MachineError if that cannot be done on this GPU."""
    for_part: Opener
    """Builds and loads an engine for a part of the model, to trace a mismatch."""


def check_engine(setup: CheckSetup, engines: Engines) -> Outcome[Any]:
    """The reference runs without TF32, and the tolerance allows for the engine's."""
    model = setup.prepared.model
    arithmetic = coarsest(setup.tolerance.arithmetic, "tf32" if setup.options.tf32 else "float32")
    tolerance = replace(setup.tolerance, arithmetic=arithmetic)
    random = variants.random_tensors(model)
    varying: set[str] = set()
    check = Check(
        "engine_check",
        Runnable("the engine", model, engines.for_part, engines.delivered),
        (_repeatable(reference, random, varying) if random else reference for reference in _references(setup)),
        lambda: setup.runnable,
        Policy(tolerance, FROM_OUTSIDE, on_crash="mismatch", probes=_MOST_BUILDS, is_engine=True),
    )
    steering = Steering(setup, lambda: setup.runnable, any(node.op == "If" for node in model.graph.walk()))
    outcome = run_check(
        setup, check, lambda evidence: itertools.chain(_feeds(setup, evidence), _steered(setup, steering, evidence))
    )
    assert outcome.product
    if outcome.result == "skipped" and setup.options.require_gpu:
        return Outcome("fault", f"--require-gpu was given, but the engine was not compared: {outcome.reason}")
    gaps = [f"the engine's {name!r} depends on random draws, and was not compared" for name in sorted(varying)]
    compared = [feed.shapes for feed in outcome.product.evidence.feeds]
    if outcome.passed and (alone := [feed for feed in outcome.product.refused if feed.shapes not in compared]):
        gaps.append(f"the engine ran on {alone[-1].label}, but no reference did")
    if outcome.passed:
        gaps += [
            f"{name!r} was always {why} in the engine check" for name, why in outcome.product.evidence.unseen.items()
        ]
        named = [*setup.coverage.branches_missed, *setup.coverage.branches_forced] if setup.coverage else []
        if missed := [branch for branch in steering.missed if branch.computes and str(branch) not in named]:
            gaps.append(f"no input took {listed(missed)} in the engine check")
    return replace(outcome, gaps=[*outcome.gaps, *gaps], notes=[*outcome.notes, *_provider_notes(outcome.product)])


def _feeds(setup: CheckSetup, evidence: Evidence) -> Iterator[Trial]:
    """Yield the inputs for each profile's min, opt and max. The engine runs at all of them, whatever else does.

    Half precision that was chosen for real inputs need not hold for noise, so those inputs are brought to each size.
    """
    ends, seen = setup.sampler.ends(), []
    is_for_real_inputs = setup.precision is not None and setup.precision.inputs == "real"
    if is_for_real_inputs and real_feeds(setup):
        yield from map(Trial, [*real_feeds(setup), *stretched_feeds(setup, ends)])
        return
    for trial in feeds_to_try(setup, ends, evidence):
        seen.append(trial.feed.shapes)
        yield trial
        if _has_nothing_to_compare(evidence):
            break
    yield from (Trial(setup.sampler.feed(*end)) for end in ends if setup.sampler.plan.sizing.shapes(end[1]) not in seen)
    if not is_for_real_inputs and not _has_nothing_to_compare(evidence):
        yield from battery_to_try(setup, evidence, usual_only=setup.precision is not None)


def _has_nothing_to_compare(evidence: Evidence) -> bool:
    """Whether every output is random. On odd inputs, the engine's draws could then fail where the reference's ran."""
    return bool(evidence.comparisons) and not evidence.comparisons[-1].outputs


def _steered(setup: CheckSetup, steering: Steering, evidence: Evidence) -> Iterator[Trial]:
    """A precision that we chose does not answer to unusual inputs. What only they would reach is a gap."""
    return (trial for trial in steering.feeds(evidence) if not (setup.precision and trial.feed.unusual))


def _references(setup: CheckSetup) -> Iterator[Runnable]:
    """The original on the CUDA provider; else the prepared model there, which was checked against it; else the CPU.

    A model that we quantised is its own reference. Its loss is another matter than its engine's faults.
    """
    if setup.precision and setup.precision.quantisation:
        yield from (setup.open("the prepared model", setup.prepared.model, "cuda"), setup.runnable)
        return
    yield from references(setup, "cuda", fix_draws=False)
    yield setup.open("the prepared model", setup.prepared.model, "cuda")
    yield from references(setup, "cpu", fix_draws=False)


def _repeatable(reference: Runnable, random: set[str], varying: set[str]) -> Runnable:
    """An engine's draws cannot be fixed, so only the outputs that all runs of the reference agree on are compared.

    The names of the others are added to `varying`.
    """

    @dataclass
    class Repeated:
        runner: Runner

        def run(self, feed: Arrays) -> Arrays:
            first = self.runner.run(feed)
            for _ in range(_REPEATS):
                if not (doubtful := (first.keys() & random) - varying):
                    break
                again = self.runner.run(feed)
                varying.update(name for name in doubtful if not np.array_equal(first[name], again[name]))
            return {name: array for name, array in first.items() if name not in varying}

    @contextmanager
    def whole() -> Iterator[Runner]:
        with reference.loaded() as runner:
            yield Repeated(runner)

    return replace(reference, whole=whole)


def _provider_notes(findings: Findings) -> Iterator[str]:
    for reference in findings.served:
        if nodes := reference.on_cpu:
            yield f"The CUDA provider left {len(nodes)} nodes to the CPU: {', '.join(nodes[:_MOST_NAMED])}."
        if findings.refusals:
            why = findings.refusals[0]
            yield f"The CUDA provider does not run the original ({why}), so the reference was {reference.label}."
