"""Decide whether a difference between outputs is a fault, or something that the model does to any rounding error."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from trtready.backends.onnxruntime import RunError
from trtready.checks import ties
from trtready.checks.compare import Tolerance, compare, compare_all, is_float, relative_error
from trtready.checks.inputs import Arrays
from trtready.checks.locate import FirstDifference, Search
from trtready.graph import Node, dtypes
from trtready.graph.walk import reads, upstream
from trtready.report.findings import OutputError

SECONDS = 120
UNSTABLE = "unstable"
_MOST_PINS = 8
_MOST_UNSTABLE_PINS = 2
_NOISE_MARGIN = 3
_MOST_NOISE = 0.05
_ROUNDING = {"float32": 2e-5, "tf32": 2e-3, "float16": 2e-3, "bfloat16": 2e-2}
"""The largest relative error before a threshold that still counts as rounding."""
_JUMPS = frozenset(
    {"ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less", "LessOrEqual"}
    | {"NonMaxSuppression", "NonZero", "QuantizeLinear", "DynamicQuantizeLinear", "Round", "Sign", "TopK", "Mod"}
)


@dataclass
class Ruling:
    """`parting` is set where the outputs differ for a reason that is a fault. `note` says what else was found."""

    errors: list[OutputError]
    parting: FirstDifference | None = None
    note: str = ""

    @property
    def passed(self) -> bool:
        return all(error.passed for error in self.errors)


@dataclass
class Judge:
    """`nudged` runs the reference with other rounding; None where no allowance for rounding may be made.

    `free_order` is for an engine, whose kernels may order equal values as they like.
    """

    search: Search
    nudged: Callable[[Arrays], Arrays] | None
    tolerance: Tolerance
    free_order: bool = False
    deadline: float = field(default_factory=lambda: time.monotonic() + SECONDS)

    def rule(self, feed: Arrays, got: Arrays, want: Arrays) -> Ruling:
        ruling = Ruling(compare_all(got, want, self.tolerance))
        if ruling.passed:
            return ruling
        try:
            if self.free_order:
                self._allow_ties(ruling, feed, got, want)
            unstable = not ruling.passed and self._allow_noise(ruling, feed, got, want)
            if not ruling.passed:
                self._follow(ruling, feed, want, unstable)
        except RunError as error:
            ruling.note = f"The search for the first tensor that differs stopped: {error}"
        return ruling

    def _allow_ties(self, ruling: Ruling, feed: Arrays, got: Arrays, want: Arrays) -> None:
        model = self.search.subject.model
        if (ordered := ties.reorder_rows(model, got, want, self.tolerance)) is not None:
            errors = compare_all(ordered, want, self.tolerance)
            if all(error.passed for error in errors):
                ruling.errors, ruling.note = errors, "Rows with equal scores came in another order."
        for error in ruling.errors:
            node = (
                None if error.passed or error.name not in got else ties.chooser(self.search.subject.tensors[error.name])
            )
            if node is not None and node[0].name in self.search.reference.tensors:
                scores = self.search.reference.probe([node[0].name], feed)[node[0].name]
                if ties.is_tie(node, scores, got[error.name], want[error.name], self.tolerance):
                    error.passed, error.note = True, "the indices that differ are ties"

    def _allow_noise(self, ruling: Ruling, feed: Arrays, got: Arrays, want: Arrays) -> bool:
        """Pass what lies within the reference's disagreement with itself. Say whether the rest is unstable too."""
        try:
            other = self.nudged(feed) if self.nudged else want
        except RunError:
            return False
        unstable = True
        for error in ruling.errors:
            name = error.name
            if error.passed:
                continue
            if (
                name not in got
                or self.tolerance.is_given(name)
                or compare(name, other[name], want[name], self.tolerance).passed
            ):
                unstable = False
                continue
            noise = relative_error(other[name], want[name]) if is_float(want[name]) else 1.0
            if noise <= _MOST_NOISE and relative_error(got[name], want[name]) <= _NOISE_MARGIN * noise:
                error.passed, error.note = True, f"rounding alone moves the reference by {noise:.1e} (relative RMS)"
                ruling.note = "The model amplifies rounding, and the difference is within what it does to itself."
        return unstable

    def _follow(self, ruling: Ruling, feed: Arrays, want: Arrays, unstable: bool) -> None:
        """Walk from one parting to the next. Where the model only amplified rounding, hold that tensor and go on."""
        pins: Arrays = {}
        errors = ruling.errors
        subject = self.search.subject
        while wrong := [error.name for error in errors if not error.passed]:
            if wrong[0] not in subject.tensors or wrong[0] not in self.search.reference.tensors:
                return
            spent = time.monotonic() > self.deadline or len(pins) >= (_MOST_UNSTABLE_PINS if unstable else _MOST_PINS)
            if pins and spent:
                for error in errors:
                    if not error.passed:
                        error.passed, error.vacuous = True, UNSTABLE if unstable else "decided by near ties"
                break
            parting = self.search.first_difference(wrong[0], feed, pins)
            if self.nudged is None or not self._only_amplifies(parting, feed, unstable):
                ruling.parting = parting
                return
            pins[parting.tensor] = parting.want[parting.tensor]
            errors = compare_all(subject.probe(list(want), feed, pins), want, self.tolerance)
        first = next(iter(pins))
        for error in errors:
            error.note = error.note or f"compared with {first!r} held at the reference's value"
        what = "The model disagrees with itself under rounding" if unstable else "A near tie fell the other way"
        reach = "It was checked up to there" if wrong else "Both sides of it agree"
        ruling.errors, ruling.note = errors, f"{what}, first at {first!r}. {reach}."

    def _only_amplifies(self, parting: FirstDifference, feed: Arrays, unstable: bool) -> bool:
        """Whether the nodes at the parting are right, given the reference's own values before them."""
        tensor, subject = parting.tensor, self.search.subject
        held = {name: parting.want[name] for name in parting.frontier if subject.tensors[name].node}
        if not held or tensor not in parting.want:
            return False
        if not unstable:
            maker = self.search.reference.tensors[tensor].node
            nodes = {maker, *upstream(reads(maker), parting.frontier)} if maker else set()
            limit = _ROUNDING[self.tolerance.arithmetic]
            if not any(map(_jumps, nodes)) or any(relative_error(parting.got[n], held[n]) > limit for n in held):
                return False
        again = subject.probe([tensor], feed, held)[tensor]
        return compare(tensor, again, parting.want[tensor], self.search.tolerance).passed


def _jumps(node: Node) -> bool:
    if node.op == "Cast":
        return node.attrs.get("to") not in dtypes.FLOATS
    return node.op in _JUMPS or any(_jumps(inner) for graph in node.subgraphs for inner in graph.nodes)
