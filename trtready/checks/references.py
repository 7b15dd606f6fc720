"""What the prepared model is held to. The untouched file on ONNX Runtime has the first word."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

from google.protobuf.message import EncodeError

from trtready.backends.onnxruntime import Provider, RunError
from trtready.checks import variants
from trtready.checks.runnable import Runnable, Runner
from trtready.checks.runtime_faults import evaluator_knows
from trtready.checks.saturation import without_saturation
from trtready.checks.second_opinion import without_known_faults
from trtready.checks.setup import CheckSetup
from trtready.graph import Model, dtypes
from trtready.graph.naming import assign_names
from trtready.graph.verbatim import verbatim

_EVALUATOR_WORK = 2 * 10**8
"""onnx.reference is plain Python: past this many multiply-adds it comes last."""


def _is_small(setup: CheckSetup) -> bool:
    plan = setup.prepared.plan
    least = (plan.least_telling(low, high) for low, _, high in plan.points)
    return min(map(setup.sampler.cost.work, least)) <= _EVALUATOR_WORK


def references(
    setup: CheckSetup, provider: Provider = "cpu", without: Collection[str] = (), fix_draws: bool = True
) -> Iterator[Runnable]:
    """Yield the references in order of preference, each made only when those before it have failed.

    None has the repairs in `without`. With `fix_draws`, every model gets the same random numbers.
    """
    originals = setup.originals
    interpreted = [rule for rule in originals.interpreted if rule not in without]
    mended = [rule for rule in originals.mended if rule not in without]
    evaluates = provider == "cpu"

    if not (originals.overruled and interpreted) and _can_run_untouched(setup):
        original = _untouched(setup, provider, fix_draws)
        if original.model is originals.untouched and not setup.options.outputs:
            yield replace(original, whole=lambda: _open_verbatim(setup, provider), on_cpu=[])
        yield original
        if evaluates and not interpreted and _is_small(setup) and evaluator_knows(originals.untouched.graph.walk()):
            yield _untouched(setup, "reference", fix_draws)
    what, upgraded = originals.with_repairs(interpreted)
    yield as_reference(setup, what, upgraded, provider, fix_draws)
    if evaluates and evaluator_knows(upgraded.graph.walk()):
        yield as_reference(setup, what, upgraded, "reference", fix_draws)
    if set(mended) - set(interpreted):
        yield as_reference(setup, *originals.with_repairs([*interpreted, *mended]), provider, fix_draws)


def _untouched(setup: CheckSetup, provider: Provider, fix_draws: bool) -> Runnable:
    reference = as_reference(setup, "the original", setup.originals.untouched, provider, fix_draws)
    return replace(reference, is_untouched=True)


def _open_verbatim(setup: CheckSetup, provider: Provider) -> AbstractContextManager[Runner]:
    try:
        return setup.runtime().load(verbatim(setup.originals.source, setup.scratch()), provider)
    except EncodeError:
        raise RunError("the model is too large for one protobuf message") from None


def _can_run_untouched(setup: CheckSetup) -> bool:
    """Draws inside a function cannot be fixed, and the CPU provider has next to no bfloat16 kernels."""
    model = setup.originals.untouched
    if model.functions and variants.draw_keys(setup.prepared.model):
        return False
    return not variants.uses_type(model, dtypes.BFLOAT16)


def typed_reference(setup: CheckSetup) -> Runnable:
    """Return the original with inferred types, which a run with other rounding needs."""
    return as_reference(setup, *setup.originals.with_repairs(setup.originals.interpreted))


def second_opinion(setup: CheckSetup, reference: Runnable) -> tuple[Runnable, Runnable, str] | None:
    """Return the prepared model and the reference, the one on ONNX Runtime without its known faults, and the faults."""
    if reference.provider == "reference":
        corrected = without_known_faults(setup, setup.runnable, setup.runnable.model)
        return corrected and (corrected[0], reference, corrected[1])
    corrected = without_known_faults(setup, reference, typed_reference(setup).model)
    return corrected and (setup.runnable, *corrected)


def as_reference(
    setup: CheckSetup, what: str, model: Model, provider: Provider = "cpu", fix_draws: bool = True
) -> Runnable:
    assign_names(model)
    if provider == "cpu":
        model = without_saturation(model)
    if fix_draws:
        model = variants.with_fixed_draws(model, variants.draw_keys(model))
    return setup.open(what, model, provider)
