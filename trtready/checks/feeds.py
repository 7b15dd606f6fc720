"""Choose the inputs for a check, as its evidence comes in."""

from collections.abc import Iterator, Sequence

from trtready.checks.dummies import vouching
from trtready.checks.evidence import Evidence
from trtready.checks.guesses import Group
from trtready.checks.samples import CPU_WORK, STYLES
from trtready.checks.setup import CheckSetup, Trial
from trtready.inputs import Feed
from trtready.profiles.sizing import Point

_MOST_POINTS = 3
"""At how many sizes a feed of the battery is tried, until the reference runs it."""
_GUESSED = "The last inputs were a guess at how large the real ones are. If yours are not so, give some with --inputs."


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


def real_feeds(setup: CheckSetup) -> list[Feed]:
    """Return the user's inputs, less the dummies."""
    return vouching(setup.feeds, setup.prepared.readings)


def battery_to_try(setup: CheckSetup, evidence: Evidence, usual_only: bool = False) -> Iterator[Trial]:
    """Yield the battery: the guesses for each input's role at a small size, awkward sizes, and several steps."""
    sampler, repairs = setup.sampler, setup.prepared.repairs
    narrows = any(repair.kind == "narrowing" for repair in repairs)
    in_float64 = any(role.reading.in_float64 for role in sampler.roles.values())
    groups: list[Group] = ["timestamp"] if (narrows or in_float64) and not usual_only else []
    groups += ["usual"] if usual_only else ["usual", "edge"]
    points = sampler.smallest()[:_MOST_POINTS]
    for guesses in sampler.battery(groups, magnitudes=_may_guess_magnitudes(setup, narrows)):
        hint = [_GUESSED] if narrows and any(guess.is_magnitude for guess in guesses.values()) else []
        for point in points:
            before = evidence.count
            evidence.notes += hint
            yield Trial(sampler.feed(*point, guesses=guesses))
            # A check that fails asks for no more inputs, so only then does the hint stay.
            evidence.notes[:] = [note for note in evidence.notes if note not in hint]
            if evidence.count > before:
                break
    yield from (Trial(sampler.feed(*point)) for point in sampler.awkward())
    yield from map(Trial, setup.stepper.first_feeds())


def _may_guess_magnitudes(setup: CheckSetup, narrows: bool) -> bool:
    """Real inputs settle it for a narrowed type. A model that came in float16 may overflow at another's scale."""
    if narrows:
        return not real_feeds(setup)
    was_measured_on_guesses = setup.precision is not None and setup.precision.inputs == "made-up"
    return setup.tolerance.arithmetic != "float16" or was_measured_on_guesses


def is_worth_a_battery(setup: CheckSetup) -> bool:
    """Whether the CPU should run it. It is spared a heavy model without state that no rule has touched."""
    points = setup.sampler.smallest()
    return bool(points) and (
        bool(setup.prepared.repairs or setup.stepper.states) or setup.sampler.cost.work(points[0][1]) <= CPU_WORK
    )


def stretched_feeds(setup: CheckSetup, points: Sequence[tuple[str, Point]]) -> list[Feed]:
    """Return the real inputs in turn, tiled or cropped to those of these sizes that none of them has."""
    real, sampler = real_feeds(setup), setup.sampler
    given = [feed.shapes for feed in real]
    missing = [point for point in points if sampler.plan.sizing.shapes(point[1]) not in given]
    return [sampler.stretched(real[index % len(real)], *point) for index, point in enumerate(missing)]
