"""Run one stage after another: skip what was not asked for or cannot run, time the rest, and catch faults."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

from trtready.errors import InternalError, MachineError
from trtready.options import Options, flag
from trtready.outcome import Outcome
from trtready.progress import Listener

P = ParamSpec("P")
T = TypeVar("T")

STAGES = (
    "load",
    "fold",
    "repair",
    "repair_check",
    "precision",
    "speed",
    "build",
    "parse_check",
    "engine_check",
    "benchmark",
)
"""In the order in which the report lists them."""

_SWITCHES = {
    "repair_check": ("verify",),
    "build": ("build",),
    "parse_check": ("verify", "build", "parse_check"),
    "engine_check": ("verify", "build"),
    "benchmark": ("benchmark",),
}
"""The options that must all be on for a stage to run."""

_ACTIVITIES = {
    "repair_check": "Checking the repairs",
    "precision": "Changing the precision",
    "speed": "Checking the rewrites for speed",
    "build": "Building the engine",
    "parse_check": "Checking what the parser built",
    "engine_check": "Comparing the engine",
    "benchmark": "Timing",
}


class Stages:
    """The outcomes of one attempt, by stage."""

    def __init__(self, options: Options, listener: Listener) -> None:
        self._options, self._listener = options, listener
        self.outcomes: dict[str, Outcome[Any]] = {}

    def run(self, name: str, stage: Callable[P, Outcome[T]], /, *args: P.args, **kwargs: P.kwargs) -> Outcome[T]:
        """Run the stage, unless it is switched off or an earlier one has stopped the run."""
        skipped = self._switched_off(name) or self._stopped()
        if skipped:
            return self.record(name, skipped)
        return self.run_anyway(name, stage, *args, **kwargs)

    def run_anyway(self, name: str, stage: Callable[P, Outcome[T]], /, *args: P.args, **kwargs: P.kwargs) -> Outcome[T]:
        """Run the stage whatever came before. A fault of the machine's or of ours becomes its outcome."""
        self._listener(_ACTIVITIES[name], None)
        started = time.perf_counter()
        try:
            outcome = stage(*args, **kwargs)
        except (MachineError, InternalError) as error:
            outcome = Outcome("fault", str(error))
        return self.record(name, replace(outcome, seconds=outcome.seconds or time.perf_counter() - started))

    def record(self, name: str, outcome: Outcome[T]) -> Outcome[T]:
        self.outcomes[name] = outcome
        return outcome

    def is_asked_for(self, name: str) -> bool:
        return self._switched_off(name) is None

    def passed(self, name: str) -> bool:
        return name in self.outcomes and self.outcomes[name].passed

    def ended_in(self, *results: str) -> bool:
        return any(outcome.result in results for outcome in self.outcomes.values())

    @property
    def stopped(self) -> bool:
        return self._stopped() is not None

    @property
    def found_other_profiles(self) -> bool:
        """Whether trial runs have narrowed the profiles, so that an engine for these would be of no use."""
        return any(outcome.narrowing for outcome in self.outcomes.values())

    def completed(self) -> dict[str, Outcome[Any]]:
        """Return the outcomes, with a reason for each stage that was never reached."""
        for name in _SWITCHES:
            if name not in self.outcomes:
                self.outcomes[name] = self._switched_off(name) or self._stopped() or Outcome("skipped")
        return self.outcomes

    def _switched_off(self, name: str) -> Outcome[Any] | None:
        for switch in _SWITCHES.get(name, ()):
            if not getattr(self._options, switch):
                return Outcome("skipped", f"{flag(f'no_{switch}')} was given", skip="not_asked")
        return None

    def _stopped(self) -> Outcome[Any] | None:
        if any(outcome.stops_the_run for outcome in self.outcomes.values()):
            return Outcome("skipped", "an earlier stage failed", skip="earlier_failure")
        return None
