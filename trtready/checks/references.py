"""What the prepared model is held to: the most literal form of the original that some runtime can run."""

from collections.abc import Collection, Iterator

from trtready.backends.onnxruntime import Provider
from trtready.checks import variants
from trtready.checks.runnable import Runnable
from trtready.checks.saturation import without_saturation
from trtready.checks.setup import CheckSetup
from trtready.graph import Model, dtypes
from trtready.graph.naming import assign_names

_EVALUATOR_WORK = 2 * 10**8
"""onnx.reference is plain Python: past this many multiply-adds it comes last, and gives no second opinion."""


def is_small(setup: CheckSetup) -> bool:
    return min(setup.sampler.cost.work(points[0]) for points in setup.prepared.plan.points) <= _EVALUATOR_WORK


def references(
    setup: CheckSetup, provider: Provider = "cpu", without: Collection[str] = (), fix_draws: bool = True
) -> Iterator[Runnable]:
    """Yield the references in order of preference, each made only when the one before has failed.

    None has the repairs in `without`. With `fix_draws`, every model gets the same random numbers.
    """
    originals = setup.originals
    interpreted = [rule for rule in originals.interpreted if rule not in without]
    mended = [rule for rule in originals.mended if rule not in without]
    providers: tuple[Provider, ...] = ("cuda",) if provider == "cuda" else ("cpu", "reference")
    if not interpreted and _can_run_untouched(setup):
        for way in providers if is_small(setup) else providers[:1]:
            yield as_reference(setup, "the original", originals.untouched, way, fix_draws)
    for way in providers:
        yield as_reference(setup, *originals.with_repairs(interpreted), way, fix_draws)
    if set(mended) - set(interpreted):
        yield as_reference(setup, *originals.with_repairs([*interpreted, *mended]), provider, fix_draws)


def _can_run_untouched(setup: CheckSetup) -> bool:
    """Draws inside a function cannot be fixed, and the CPU provider has next to no bfloat16 kernels."""
    model = setup.originals.untouched
    if model.functions and variants.draw_keys(setup.prepared.model):
        return False
    return not variants.uses_type(model, dtypes.BFLOAT16)


def typed_reference(setup: CheckSetup) -> Runnable:
    """Return the original with inferred types, which a run with other rounding needs."""
    return as_reference(setup, *setup.originals.with_repairs(setup.originals.interpreted))


def as_reference(
    setup: CheckSetup, what: str, model: Model, provider: Provider = "cpu", fix_draws: bool = True
) -> Runnable:
    assign_names(model)
    if provider == "cpu":
        model = without_saturation(model)
    if fix_draws:
        model = variants.with_fixed_draws(model, variants.draw_keys(model))
    return setup.open(what, model, provider)
