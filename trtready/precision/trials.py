"""The inputs on which a conversion is measured and checked: the user's own, or else every usual scale."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

from trtready.backends.onnxruntime import RunError, RunTimeout
from trtready.checks.feeds import real_feeds, stretched_feeds
from trtready.checks.runnable import FirstThatRuns
from trtready.checks.samples import Guesses
from trtready.checks.setup import CheckSetup, Trial
from trtready.inputs import Feed
from trtready.profiles.sizing import Point


@dataclass(frozen=True)
class Trials:
    """The inputs for one conversion."""

    checked: list[Trial]
    """What the conversion must pass on, with the outputs of the model in its own precision."""
    measured: list[Feed]
    """What the ranges come from. Measuring is cheap, so there may be more of these."""
    are_real: bool
    """Whether they all come from the user's inputs."""

    def and_also(self, trial: Trial) -> "Trials":
        return replace(self, checked=[*self.checked, trial], measured=[*self.measured, trial.feed])


def trials_for(setup: CheckSetup) -> Trials:
    """Real inputs are tiled or cropped to the profile's other sizes, so that no noise has a say."""
    sampler = setup.sampler
    if real := real_feeds(setup):
        stretched = stretched_feeds(setup, sampler.affordable())
        return Trials(_with_outputs(setup, [[feed] for feed in (*real, *stretched)]), [*real, *stretched], True)
    points, usual = sampler.smallest(), sampler.battery(["usual"])

    def at_each_size(guesses: Guesses) -> Iterator[Feed]:
        return (sampler.feed(*point, guesses=guesses) for point in points)

    ordinary = [trial for trial in setup.trials if not trial.feed.unusual]
    labels = {trial.feed.label for trial in ordinary}
    scales = [trial for trial in _with_outputs(setup, map(at_each_size, usual)) if trial.feed.label not in labels]
    measured = [trial.feed for trial in (*ordinary, *scales)]
    if not setup.options.verify:
        measured = [*setup.feeds, *(sampler.feed(*point) for point in points)]
    if len(points) > 1 or (points and not setup.options.verify):
        measured += [sampler.feed(*_largest(setup), guesses=guesses) for guesses in usual]
    return Trials([*ordinary, *scales], measured, False)


def unseen(setup: CheckSetup, seed: int) -> Trial | None:
    """Return new made-up values at the largest affordable size, if there is one."""
    if not setup.sampler.affordable():
        return None
    feed = setup.sampler.feed(*_largest(setup), seed=seed)
    return Trial(replace(feed, label=f"{feed.label}, new values"))


def _largest(setup: CheckSetup) -> tuple[str, Point]:
    return max(setup.sampler.affordable(), key=lambda pair: setup.sampler.cost.work(pair[1]))


def _with_outputs(setup: CheckSetup, choices: Iterable[Iterable[Feed]]) -> list[Trial]:
    """Return the first feed of each choice that the model runs, with its outputs."""
    if not setup.options.verify or not setup.trials:
        return []
    known = {trial.feed.label: trial for trial in setup.trials if not trial.feed.real}
    known_real = {id(trial.feed): trial for trial in setup.trials if trial.feed.real}
    trials = []
    with ExitStack() as stack:
        model = FirstThatRuns([setup.runnable], stack)
        for feeds in choices:
            for feed in feeds:
                try:
                    trial = known_real.get(id(feed)) or known.get(feed.label)
                    trials.append(trial or Trial(feed, model.run(feed.arrays)[1]))
                    break
                except RunTimeout:  # The check meets it again, and reports it.
                    return [*trials, Trial(feed)]
                except RunError:
                    continue
    return trials
