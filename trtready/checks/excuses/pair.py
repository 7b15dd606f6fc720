"""The two models of a comparison, and what was made of their difference."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from trtready.checks.compare import all_passed
from trtready.checks.locate import FirstDifference
from trtready.checks.runnable import Runnable
from trtready.graph import Value, dtypes
from trtready.graph.walk import tensors_of
from trtready.inputs import Arrays, Feed
from trtready.profiles.cost import bytes_of
from trtready.report.findings import OutputError
from trtready.rewrite.prepared import Prepared

_FETCHABLE = dtypes.INTEGERS | {dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT, dtypes.DOUBLE, dtypes.BOOL}


@dataclass(frozen=True)
class Pair:
    """Two models that were run on one set of inputs."""

    subject: Runnable
    reference: Runnable
    make_typed: Callable[[], Runnable]
    prepared: Prepared
    feed: Feed
    own_state: Arrays = field(default_factory=dict)
    """What the subject was given instead of the feed's state."""

    @cached_property
    def typed(self) -> Runnable:
        """A model with inferred types that means what the reference means."""
        return self.make_typed()

    def bytes_of(self, tensor: str) -> int | None:
        """Return a tensor's size, or None for one that a runtime cannot hand back."""
        value = self._tensors.get(tensor)
        if value is None or value.container or value.dtype not in _FETCHABLE:
            return None
        return bytes_of(value, self.prepared.plan.sizing.point_of(self.feed.shapes))

    @cached_property
    def _tensors(self) -> dict[str, Value]:
        return tensors_of(self.prepared.model)


@dataclass
class Assessment:
    errors: list[OutputError]
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    first_difference: FirstDifference | None = None

    @property
    def passed(self) -> bool:
        return all_passed(self.errors)

    @property
    def wrong(self) -> list[str]:
        return [error.name for error in self.errors if not error.passed]

    def excuse(self, name: str, why: str) -> None:
        """Let an output pass. Its figures stay those of the outputs as they were delivered."""
        for error in self.errors:
            if error.name == name and not error.passed:
                error.passed, error.note = True, why


def unreproducible(name: str, compared: str) -> str:
    """Return the gap for an output that rounding alone changes."""
    return f"the original cannot reproduce {name!r} under other rounding, so {compared}"
