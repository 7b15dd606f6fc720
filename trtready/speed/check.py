"""The speed check: a model with its rewrites for speed, against the model without them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trtready.checks import variants
from trtready.checks.excuses import ON_CPU
from trtready.checks.run import Check, Policy, run_check
from trtready.checks.runnable import Runnable
from trtready.checks.setup import CheckSetup, Trial
from trtready.checks.tolerance import Tolerance
from trtready.graph import Model, dtypes
from trtready.graph.naming import assign_names
from trtready.graph.walk import tensors_of
from trtready.outcome import Outcome
from trtready.rewrite.prepared import Prepared
from trtready.speed.catalogue import Speedup, sped_up


def with_speedups(setup: CheckSetup, speedups: Sequence[Speedup]) -> Outcome[CheckSetup]:
    """Apply the rewrites and check them. The product is the setup with the new model, or None if the check failed."""
    faster = sped_up(setup.prepared, speedups)
    after = replace(setup, prepared=faster)
    if faster.model is setup.prepared.model:
        return Outcome("skipped", "there was nothing to rewrite", after, skip="not_needed")
    if not setup.options.verify:
        return Outcome("skipped", "--no-verify was given, so the rewrites were not checked", after, skip="not_asked")
    outcome = _check(setup, faster)
    return replace(outcome, product=after if outcome.passed else None)


def _check(setup: CheckSetup, faster: Prepared) -> Outcome[Any]:
    """Compare twice with the model of `setup`, which is computed in float32.

    Without rounding, each rewritten tensor must agree closely, which shows a wrong formula even where it hardly moves
    an output. With every result really rounded, the outputs must keep to the tolerance of the model's precision,
    on the inputs on which they did so before: a made-up one may overflow with or without the rewrites.
    """
    after = replace(setup, prepared=faster)
    trials = [Trial(trial.feed) for trial in setup.trials]
    reference = _in_float32(setup, "the model without them", setup.prepared.model, rounds=False)
    exact = _in_float32(setup, "the model with its rewrites for speed", faster.model, rounds=False)
    rewritten = (use.before.output.name for use in faster.speed_uses if use.before)
    shared = tensors_of(faster.model).keys() & tensors_of(setup.prepared.model).keys()
    tensors = list(dict.fromkeys([*(name for name in rewritten if name in shared), *faster.model.output_names]))

    def compare(subject: Runnable, wanted: Runnable, tolerance: Tolerance, trials: Sequence[Trial]) -> Outcome[Any]:
        policy = Policy(tolerance, ON_CPU, on_crash="mismatch", probes=0)
        return run_check(after, Check("speed", subject, [wanted], lambda: wanted, policy), lambda _: trials)

    # A constant that a rewrite folds is rounded to 11 bits, as an operand of TF32 is.
    close = Tolerance("tf32", meaning=setup.tolerance.meaning)
    formulas = compare(exact.variant(exact.part(tensors)), reference.variant(reference.part(tensors)), close, trials)
    if not formulas.passed:
        return formulas
    subject = _in_float32(setup, exact.what, faster.model, rounds=True)
    rounded = compare(subject, reference, setup.tolerance, trials)
    if rounded.stops_the_run:
        before = _in_float32(setup, reference.what, setup.prepared.model, rounds=True)
        fair = [trial for trial in trials if not compare(before, reference, setup.tolerance, [trial]).stops_the_run]
        rounded = compare(subject, reference, setup.tolerance, fair) if 0 < len(fair) < len(trials) else rounded
    deciding = rounded if rounded.stops_the_run else formulas
    return replace(deciding, comparisons=rounded.comparisons, gaps=rounded.gaps)


def _in_float32(setup: CheckSetup, what: str, model: Model, rounds: bool) -> Runnable:
    assign_names(model)
    model = variants.in_float32(model, dtypes.HALVES, every_node=rounds, casts=rounds)
    opened = setup.open(what, variants.with_fixed_draws(model, variants.draw_keys(model)))
    assign_names(opened.model)
    return opened
