"""Hold a quantised model's engine to what the report says of the model: its types, and its loss."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trtready.backends.onnxruntime import RunError
from trtready.checks import variants
from trtready.checks.engine import Engines, check_engine
from trtready.checks.runnable import Runnable
from trtready.checks.setup import CheckSetup
from trtready.graph import Model
from trtready.inputs import Feed
from trtready.inputs.spool import Spool
from trtready.outcome import Outcome
from trtready.quantisation.judge import Judge
from trtready.report.engine import Engine
from trtready.report.precision import Loss, Precision

_RUNS_IN = {"int8": "int8", "fp8": "fp8", "int4": "int4_weights"}
_COMPARED_SAMPLES = 2
_SCATTER = 1.25
"""Two runs that round differently differ in their loss by up to this factor."""


def unconfirmed(engine: Engine | None, precision: Precision | None) -> dict[str, str | None]:
    """Return the quantised products that the engine's layer list does not confirm, by name, with what they run in.

    That is None for one that the list does not show.
    """
    if not (engine and precision and precision.quantisation):
        return {}
    layers = [layer for layer in precision.quantisation.layers if layer.type == precision.type and layer.op != "Gather"]
    kernels = [kernel for kernel in engine.layers or () if kernel.runs_in not in (None, "unknown")]
    right = {name for kernel in kernels if kernel.runs_in == _RUNS_IN[precision.type] for name in kernel.nodes}
    shown = {name: kernel.runs_in for kernel in kernels for name in kernel.nodes}
    return {layer.prepared_node: shown.get(layer.prepared_node) for layer in layers if layer.prepared_node not in right}


def confirmed(outcome: Outcome[Any], setup: CheckSetup, engine: Engine | None) -> Outcome[Any]:
    """Return the precision stage's outcome, once the builder's layer list has had its say."""
    kind, types = setup.options.precision, unconfirmed(engine, setup.precision)
    if wrong := [node for node in setup.prepared.model.graph.walk() if types.get(node.name)]:
        reason = f"TensorRT runs {len(wrong)} of the {kind} products otherwise, such as {wrong[0].origin[0]!r}"
        return replace(outcome, result="mismatch", reason=f"{reason} in {types[wrong[0].name]}", suspects=wrong)
    if types:
        gap = f"the builder's layer list does not show whether {len(types)} of the products run in {kind}"
        return replace(outcome, gaps=[*outcome.gaps, gap])
    return outcome


def check_quantised_engine(setup: CheckSetup, engines: Engines, judge: Judge) -> Outcome[Any]:
    """The engine must match the quantised model, and lose no more than that may."""
    if not all(map(setup.in_profile, judge.samples)):
        judge = replace(judge, samples=Spool.write(setup.scratch(), (_in_profile(setup, s) for s in judge.samples)))
    outcome = check_engine(replace(setup, feeds=[*setup.feeds, *judge.samples.first(_COMPARED_SAMPLES)]), engines)
    if not outcome.passed:
        return outcome
    try:
        losses = _engine_losses(setup, engines, judge)
        worst = _unexpected(losses, judge, setup.prepared.model)
    except RunError as error:
        return Outcome("mismatch", f"the engine's loss could not be measured: {error}")
    if worst:
        return Outcome("mismatch", f"the engine loses more than the quantised model: {worst}")
    return replace(outcome, reason=f"{outcome.reason}; {losses[0]}") if losses else outcome


def _in_profile(setup: CheckSetup, sample: Feed) -> Feed:
    if setup.in_profile(sample):
        return sample
    return replace(setup.sampler.stretched(sample, "opt", setup.prepared.plan.points[0][1]), real=True)


def _engine_losses(setup: CheckSetup, engines: Engines, judge: Judge) -> list[Loss]:
    """An engine shows only its outputs, and neither its selections nor its draws can be held."""
    model = setup.prepared.model
    shown = set(model.output_names) - variants.random_tensors(model)
    tensors = [tensor for tensor in judge.watch.tensors if tensor.key in shown and not tensor.is_held]
    with Runnable("the engine", model, engines.for_part, engines.delivered).loaded() as runner:
        return judge.losses_of(runner, tensors, "Measuring the engine's loss")


def _unexpected(losses: Sequence[Loss], judge: Judge, model: Model) -> Loss | None:
    """Samples that were cropped to fit the profile may cost the model itself more than its limit."""
    if not (over := [loss for loss in losses if loss.excess > 1]):
        return None
    own = {(loss.tensor, loss.measure): loss.value for loss in judge.losses(model)}
    return next((loss for loss in over if loss.value > _SCATTER * own.get((loss.tensor, loss.measure), 0)), None)
