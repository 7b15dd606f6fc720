"""From a source to a filled staging folder, in the one retry loop."""

from trtready.options import Options
from trtready.output.triton_config import check_boundary
from trtready.pipeline.assemble import Result, describe, graph_outcomes
from trtready.pipeline.attempt_model import graph_stage, save_model
from trtready.pipeline.blame import may_build_anyway, refused_by_tables
from trtready.pipeline.context import Context
from trtready.pipeline.retry import Avoid
from trtready.pipeline.stages import Stages
from trtready.profiles.state import states_of
from trtready.rewrite.prepared import Prepared
from trtready.speed.catalogue import has_work

MOST_RETRIES = 3


def run(context: Context) -> Result:
    """Make attempts until one ends with nothing new to avoid."""
    avoid = Avoid()
    result, following = _attempt(context, graph_stage(context, avoid), avoid)
    for _ in range(MOST_RETRIES):
        if following is None:
            break
        prepared = graph_stage(context, following)
        if prepared.blockers and (following.sizes, following.speeds_up) == (avoid.sizes, avoid.speeds_up):
            break  # No rule has another way to write the node, so the mismatch stands.
        avoid = following
        result, following = _attempt(context, prepared, avoid)
    return result


def _attempt(context: Context, prepared: Prepared, avoid: Avoid) -> tuple[Result, Avoid | None]:
    """A run that ends with the graph work is spared the later stages' imports, which take as long as that work."""
    options, stages = context.options, Stages(context.options, context.listener)
    stages.outcomes |= graph_outcomes(prepared)
    is_blocked = bool(prepared.blockers) and not may_build_anyway(context, prepared)
    if options.triton and not is_blocked:
        check_boundary(describe(prepared), options.triton_batching)
    if not is_blocked and _has_later_work(options, prepared):
        from trtready.pipeline.attempt import attempt

        return attempt(context, prepared, avoid, stages)
    files = save_model(context, prepared)
    if prepared.blockers:
        stages.record("repair", refused_by_tables(prepared))
    return Result(describe(prepared), stages.completed(), files), None


def _has_later_work(options: Options, prepared: Prepared) -> bool:
    """Describing a model's state counts, since that takes the checks' inputs."""
    changes = options.precision or options.io_precision or options.in_place_cache or has_work(options, prepared)
    return bool(options.build or options.verify or options.benchmark or changes or states_of(prepared.model))
