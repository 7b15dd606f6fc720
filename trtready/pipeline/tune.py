"""`--tune`: build the model with and without each trade, and keep the fastest, or with no GPU the leanest."""

import shutil
from dataclasses import replace

from trtready.benchmark import NotTimed
from trtready.checks.engine import check_engine
from trtready.checks.setup import CheckSetup
from trtready.graph.collector import collector_paused
from trtready.graph.save import save
from trtready.outcome import Outcome
from trtready.output.folder import ENGINE, MODEL
from trtready.pipeline.benchmark import feeds_to_time, timed_alone
from trtready.pipeline.build import Build
from trtready.pipeline.context import Context
from trtready.pipeline.engines import engines_of
from trtready.report.tuning import Candidate, Tuning
from trtready.speed.catalogue import chosen, sped_up
from trtready.speed.check import check_speedups

_LEAST_GAIN = 0.02
"""A trade must save this share of the time, since two timings of one engine differ too."""


def tune(context: Context, plain: Outcome[CheckSetup]) -> Outcome[CheckSetup]:
    """Try each trade on top of the best form so far. `plain` holds the model without any."""
    assert plain.product
    trades = chosen(context.options, trades=True)
    trades = [trade for trade in trades if trade.applies_to(plain.product.prepared)]
    if not trades:
        return replace(plain, notes=[*plain.notes, "--tune found nothing to try in this model at this precision."])
    best, setup, leader = plain, plain.product, _measured(context, plain.product, [])
    candidates = [leader]
    for trade in trades:
        outcome, rules = check_speedups(setup, sped_up(setup.prepared, [trade])), [*leader.rules, trade.rule.name]
        if outcome.product is None:
            candidates.append(Candidate(rules, failure=outcome.reason))
            continue
        candidates.append(_measured(context, outcome.product, rules))
        if _beats(candidates[-1], leader):
            best = replace(outcome, comparisons=[*best.comparisons, *outcome.comparisons], notes=best.notes)
            setup, leader = outcome.product, candidates[-1]
    leader.kept = True
    tuning = Tuning(leader.median_ms is not None, candidates)
    setup = replace(setup, prepared=replace(setup.prepared, tuning=tuning))
    return replace(best, product=setup, notes=[*best.notes, _note(tuning, leader)])


def _beats(candidate: Candidate, leader: Candidate) -> bool:
    if candidate.failure or leader.failure:
        return False  # What is wrong with the plain model is for the later stages to find and explain.
    if candidate.median_ms is not None and leader.median_ms is not None:
        return candidate.median_ms < leader.median_ms * (1 - _LEAST_GAIN)
    if candidate.kernels is None or leader.kernels is None:
        return False
    return (candidate.kernels, candidate.activation_bytes or 0) < (leader.kernels, leader.activation_bytes or 0)


def _measured(context: Context, setup: CheckSetup, rules: list[str]) -> Candidate:
    """Build a candidate in a folder of its own. With a GPU, check its engine and time it."""
    apart = replace(context, staging=context.scratch / "candidate", cache=None)
    apart.staging.mkdir()
    try:
        with collector_paused():
            save(setup.prepared.model, apart.staging / MODEL, adopt=False)
        with Build(apart, setup.prepared) as build:
            build.start(read_back=False)
            built = build.finish()
        if built.product is None:
            return Candidate(rules, failure=built.reason)
        candidate = Candidate(rules, built.product.kernels, built.product.activation_bytes)
        return _on_the_gpu(apart, setup, build, candidate) if context.workers.machine.result().gpu else candidate
    finally:
        shutil.rmtree(apart.staging)


def _on_the_gpu(context: Context, setup: CheckSetup, build: Build, candidate: Candidate) -> Candidate:
    engine = context.staging / ENGINE
    if context.options.verify:
        checked = check_engine(
            replace(setup, file=context.staging / MODEL), engines_of(context, engine, build.profiles)
        )
        if checked.stops_the_run:
            return replace(candidate, failure=checked.reason)
    context.listener("Timing a candidate", None)
    try:
        timed = timed_alone(context, engine, feeds_to_time(context, setup))
    except NotTimed as error:
        return replace(candidate, failure=str(error))
    return replace(candidate, median_ms=sum(point.subject.median for point in timed.points))


def _note(tuning: Tuning, leader: Candidate) -> str:
    kept = " and ".join(leader.rules) or "the model without trades"
    if tuning.timed:
        return f"--tune kept {kept}, the fastest of {len(tuning.candidates)} candidates on this GPU."
    if leader.failure:
        return f"--tune chose nothing: {leader.failure}."
    return f"--tune kept {kept}, the leanest plan of {len(tuning.candidates)}. It was not timed, and may not be faster."
