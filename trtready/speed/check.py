"""The speed check: a model with its rewrites for speed, against the model without them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trtready.checks import variants
from trtready.checks.excuses import ON_CPU
from trtready.checks.run import Check, Policy, run_check
from trtready.checks.runnable import Runnable
from trtready.checks.setup import CheckSetup, Trial
from trtready.checks.tolerance import Tolerance
from trtready.graph import Model, dtypes
from trtready.graph.edit import Editor
from trtready.graph.naming import assign_names
from trtready.graph.walk import tensors_of
from trtready.outcome import Outcome
from trtready.rewrite.prepared import Prepared

_SMALL_SIZES = 16
"""Made-up inputs are small if they take at most this many times the work of the battery's first."""


def check_speedups(setup: CheckSetup, faster: Prepared) -> Outcome[CheckSetup]:
    """The product is the setup with the new model, or None if the check failed."""
    after = replace(setup, prepared=faster)
    if faster.model is setup.prepared.model:
        return Outcome("skipped", "there was nothing to rewrite", after, skip="not_needed")
    after = replace(after, trials=[Trial(trial.feed) for trial in setup.trials])
    if not setup.options.verify:
        return Outcome("skipped", "--no-verify was given, so the rewrites were not checked", after, skip="not_asked")
    outcome = _check(setup, faster)
    return replace(outcome, product=after if outcome.passed else None)


def _check(setup: CheckSetup, faster: Prepared) -> Outcome[Any]:
    """Compare twice with the model of `setup`. It is computed in float32, where its outputs are not known already.

    Without rounding, each rewritten tensor must agree closely, which shows a wrong formula even where it hardly moves
    an output. That takes no large sizes. With every result really rounded, the outputs must keep to the tolerance of
    the model's precision, on the inputs on which they did so before: a made-up one may overflow either way.
    """
    after = replace(setup, prepared=faster)
    trials = setup.trials
    reference = _in_float32(setup, "the model without them", setup.prepared.model, rounds=False)
    exact = _in_float32(setup, "the model with its rewrites for speed", faster.model, rounds=False)
    rewritten = (use.before.output.name for use in faster.speed_uses if use.before)
    shared = tensors_of(faster.model).keys() & tensors_of(setup.prepared.model).keys()
    inner = [name for name in dict.fromkeys(rewritten) if name in shared and name not in faster.model.output_names]

    def compare(subject: Runnable, wanted: Runnable, tolerance: Tolerance, trials: Sequence[Trial]) -> Outcome[Any]:
        policy = Policy(tolerance, ON_CPU, on_crash="mismatch", probes=0)
        return run_check(after, Check("speed", subject, [wanted], lambda: wanted, policy), lambda _: trials)

    # A constant that a rewrite folds is rounded to 11 bits, as an operand of TF32 is.
    close = Tolerance("tf32", meaning=setup.tolerance.meaning)
    formulas = compare(_showing(exact, inner), _showing(reference, inner), close, _small(setup))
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


def _small(setup: CheckSetup) -> list[Trial]:
    """Return the real inputs, and the made-up ones that cost little more than the battery's first."""
    points = setup.sampler.smallest()
    most = _SMALL_SIZES * setup.sampler.cost.work(points[0][1]) if points else 0
    small = [trial for trial in setup.trials if trial.feed.real or setup.work_of(trial.feed) <= most]
    return [Trial(trial.feed) for trial in small or setup.trials]


def _showing(runnable: Runnable, inner: Sequence[str]) -> Runnable:
    """Return the model with these tensors as outputs too, and 0 for their NaN.

    A row that is all masked is NaN in a Softmax and 0 in Attention. If no guard clears it, the outputs show that.
    """
    model = runnable.part([*inner, *runnable.model.output_names])
    outputs = model.graph.outputs
    with Editor(model) as edit:
        for index, value in enumerate(outputs[: len(inner)]):
            if value.dtype == dtypes.FLOAT:
                place = edit.at_end(model.graph)
                outputs[index] = place.add_like(value, "Where", place.add("IsNaN", value), np.float32(0), value)
    model.graph.exit.set_inputs(outputs)
    return runnable.variant(model)


def _in_float32(setup: CheckSetup, what: str, model: Model, rounds: bool) -> Runnable:
    assign_names(model)
    model = variants.in_float32(model, dtypes.HALVES, every_node=rounds, casts=rounds)
    opened = setup.open(what, variants.with_fixed_draws(model, variants.draw_keys(model)))
    assign_names(opened.model)
    return opened
