"""Choose the inputs for a check, as its evidence comes in."""

from collections.abc import Iterator, Sequence

from trtready.checks.evidence import Evidence
from trtready.checks.samples import STYLES
from trtready.checks.setup import CheckSetup, Trial
from trtready.profiles.sizing import Point


def feeds_to_try(setup: CheckSetup, points: Sequence[tuple[str, Point]], evidence: Evidence) -> Iterator[Trial]:
    """Yield the user's inputs, made-up ones at these sizes, and then other styles until something is shown."""
    sampler = setup.sampler
    yield from map(Trial, setup.feeds)
    if setup.feeds and not sampler.plan.sizing.symbols and evidence.is_enough:
        return
    if not points:
        evidence.trouble = "the model's tensors are too large to run here"
        return
    for style in STYLES:
        before = evidence.count
        yield Trial(sampler.feed(*points[0], style))
        if evidence.count > before and (style == STYLES[0] or evidence.is_enough):
            yield from (Trial(sampler.feed(*point, style)) for point in points[1:])
        if evidence.is_enough and (evidence.count > before or setup.feeds):
            return
    if len(points) > 1:
        yield Trial(sampler.feed(*points[-1], STYLES[1]))
