"""The prepared model of one attempt: making it, and saving it."""

import tempfile
from dataclasses import replace
from pathlib import Path

from trtready.graph.collector import collector_paused
from trtready.graph.save import save
from trtready.output.folder import MODEL, MODEL_FILES
from trtready.pipeline.context import Context
from trtready.pipeline.emulation import with_emulation_figure
from trtready.pipeline.graph_stage import make_target, prepare_graph
from trtready.pipeline.retry import Avoid
from trtready.profiles.plan import ProfilePlan
from trtready.rewrite.prepared import Prepared


def graph_stage(context: Context, avoid: Avoid, dequantises: bool = False) -> Prepared:
    context.listener("Inferring shapes, folding and repairing", None)
    target = make_target(context.workers.target, context.options, avoid.misread, avoid.heeded)
    prepared = prepare_graph(context.source, context.options, target, context.feeds, context.left_out, dequantises)
    plan = avoid.narrowed(prepared.plan)
    notes = [*context.notes, *prepared.notes, *avoid.notes, *_inputs_outside(context, prepared, plan)]
    prepared = replace(prepared, plan=plan, notes=notes)
    return prepared if dequantises else with_emulation_figure(prepared)


def _inputs_outside(context: Context, prepared: Prepared, plan: ProfilePlan) -> list[str]:
    """Return a note if the engine would refuse some of the user's own inputs."""
    shapes = (shapes for shapes in context.examples if not plan.holds(shapes))
    values = (prepared.declared.values_outside(feed.arrays) for feed in context.feeds)
    outside = next(shapes, None) or next(filter(None, values), None)
    if outside is None or plan.blockers:
        return []
    shown = ", ".join(f"{name} {shape}" for name, shape in outside.items())
    return [f"No profile holds some of the --inputs, so the engine will refuse them: {shown}."]


def save_model(context: Context, prepared: Prepared) -> list[str]:
    context.listener("Writing the prepared model", None)
    for name in MODEL_FILES:  # An earlier attempt's.
        (context.staging / name).unlink(missing_ok=True)
    with collector_paused():
        return [path.name for path in save(prepared.model, context.staging / MODEL)]


def release_saved_weights(context: Context, prepared: Prepared) -> None:
    """Let a model that shares weights with the saved one read them from a copy, so that it can replace that one."""
    save(prepared.model, Path(tempfile.mkdtemp(dir=context.scratch), MODEL))
