"""What the comparisons of one check have shown, output by output."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from trtready.checks.excuses import Assessment
from trtready.inputs import Arrays, Feed
from trtready.report.findings import Comparison, OutputError

_MOST_NAMED = 3


@dataclass
class Evidence:
    stage: str
    comparisons: list[Comparison] = field(default_factory=list)
    feeds: list[Feed] = field(default_factory=list)
    """The inputs that were compared."""
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    trouble: str = ""
    """Why the last set of inputs could not be compared."""
    fixed: set[str] = field(default_factory=set)
    """The outputs that are known beforehand never to vary, so that comparing their one value shows all."""
    _shown: set[str] = field(default_factory=set)
    _vacuous: dict[str, str] = field(default_factory=dict)
    _levels: dict[str, object] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.comparisons)

    @property
    def unseen(self) -> dict[str, str]:
        """The outputs that have shown nothing so far, each with what it always was."""
        return {name: why for name, why in self._vacuous.items() if name not in self._shown}

    @property
    def is_enough(self) -> bool:
        """Whether some output has varied, and none was only ever empty or NaN."""
        return bool(self._shown) and all(why == "constant" for why in self.unseen.values())

    def add(self, feed: Feed, reference: str, assessment: Assessment, want: Arrays) -> None:
        self.comparisons.append(Comparison(self.stage, feed.label, reference, assessment.errors))
        self.feeds.append(feed)
        self.notes += assessment.notes
        self.add_gaps(assessment.gaps)
        for error in assessment.errors:
            if not error.vacuous or error.name in self.fixed or self._has_moved(error, want):
                self._shown.add(error.name)
            elif self._vacuous.get(error.name) != "constant":
                self._vacuous[error.name] = error.vacuous

    def add_gaps(self, gaps: Iterable[str]) -> None:
        self.gaps += [gap for gap in gaps if gap not in self.gaps]

    def settle(self, outputs: Iterable[str]) -> None:
        """Count outputs as shown that can never vary, since their one value was compared."""
        self._shown.update(list(outputs))

    def describe_unseen(self) -> str:
        return "; ".join(f"{name!r} was always {why}" for name, why in list(self.unseen.items())[:_MOST_NAMED])

    def _has_moved(self, error: OutputError, want: Arrays) -> bool:
        """Whether an output that is constant within each run has had two values."""
        if error.vacuous != "constant":
            return False
        level = want[error.name].flat[0]
        return bool(self._levels.setdefault(error.name, level) != level)
