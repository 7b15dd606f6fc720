"""Decide whether a difference between outputs is a fault, or something that the model does to any rounding error."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from trtready.backends.onnxruntime import RunError
from trtready.checks import ties, variants
from trtready.checks.compare import compare, compare_all, is_float, relative_error
from trtready.checks.inputs import Arrays, Feed
from trtready.checks.locate import FirstDifference, Search
from trtready.checks.runnable import Runnable
from trtready.checks.tolerance import Tolerance
from trtready.graph import Node, Value, dtypes
from trtready.graph.walk import reads, tensors_of, upstream
from trtready.profiles.cost import bytes_of
from trtready.report.findings import OutputError
from trtready.rewrite.prepared import Prepared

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
class Assessment:
    """`parting` is set where the outputs differ for a reason that is a fault. `note` says what else was found."""

    errors: list[OutputError]
    first_difference: FirstDifference | None = None
    note: str = ""
    gaps: list[str] = field(default_factory=list)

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
    follows: bool = True

    def rule(self, feed: Arrays, got: Arrays, want: Arrays) -> Assessment:
        assessment = Assessment(compare_all(got, want, self.tolerance))
        if assessment.passed:
            return assessment
        try:
            if self.free_order:
                self._allow_ties(assessment, feed, got, want)
            unstable = not assessment.passed and self._allow_noise(assessment, feed, got, want)
            if not assessment.passed and self.follows:
                self._follow(assessment, feed, want, unstable)
        except RunError as error:
            assessment.note = f"The search for the first tensor that differs stopped: {error}"
        return assessment

    def _allow_ties(self, assessment: Assessment, feed: Arrays, got: Arrays, want: Arrays) -> None:
        model = self.search.subject.model
        if (ordered := ties.reorder_rows(model, got, want, self.tolerance)) is not None:
            errors = compare_all(ordered, want, self.tolerance)
            if all(error.passed for error in errors):
                assessment.errors, assessment.note = errors, "Rows with equal scores came in another order."
        for error in assessment.errors:
            node = (
                None if error.passed or error.name not in got else ties.chooser(self.search.subject.tensors[error.name])
            )
            if node is not None and node[0].name in self.search.reference.tensors:
                scores = self.search.reference.probe([node[0].name], feed)[node[0].name]
                if ties.is_tie(node, scores, got[error.name], want[error.name], self.tolerance):
                    error.passed, error.note = True, "the indices that differ are ties"

    def _allow_noise(self, assessment: Assessment, feed: Arrays, got: Arrays, want: Arrays) -> bool:
        """Pass what lies within the reference's disagreement with itself. Say whether the rest is unstable too."""
        try:
            other = self.nudged(feed) if self.nudged else want
        except RunError:
            return False
        unstable = True
        for error in assessment.errors:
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
                assessment.note = "The model amplifies rounding, and the difference is within what it does to itself."
        return unstable

    def _follow(self, assessment: Assessment, feed: Arrays, want: Arrays, unstable: bool) -> None:
        """Walk from one parting to the next. Where the model only amplified rounding, hold that tensor and go on."""
        pins: Arrays = {}
        errors = assessment.errors
        subject = self.search.subject
        while wrong := [error.name for error in errors if not error.passed]:
            if wrong[0] not in subject.tensors or wrong[0] not in self.search.reference.tensors:
                return
            spent = len(pins) >= (_MOST_UNSTABLE_PINS if unstable else _MOST_PINS)
            if pins and spent:
                for error in errors:
                    if not error.passed:
                        error.passed = True
                        assessment.gaps.append(f"{error.name!r} amplifies rounding, and was compared only up to there")
                break
            parting = self.search.first_difference(wrong[0], feed, pins)
            if self.nudged is None or not self._only_amplifies(parting, feed, unstable):
                assessment.first_difference = parting
                return
            pins[parting.tensor] = parting.want[parting.tensor]
            errors = compare_all(subject.probe(list(want), feed, pins), want, self.tolerance)
        first = next(iter(pins))
        for error in errors:
            error.note = error.note or f"compared with {first!r} held at the reference's value"
        what = "The model disagrees with itself under rounding" if unstable else "A near tie fell the other way"
        reach = "It was checked up to there" if wrong else "Both sides of it agree"
        assessment.errors, assessment.note = errors, f"{what}, first at {first!r}. {reach}."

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


class Excuse(Enum):
    """A kind of difference that a check may allow."""

    TIES = "equal scores in another order"
    NOISE = "no more than rounding moves the reference itself"
    DECISIONS = "a threshold that falls the other way on a rounding error"


ROUNDING = frozenset({Excuse.NOISE, Excuse.DECISIONS})
_FETCHABLE = dtypes.INTEGERS | {dtypes.FLOAT16, dtypes.FLOAT, dtypes.DOUBLE, dtypes.BOOL}


@dataclass(frozen=True)
class Pair:
    """Two models that were run on one set of inputs."""

    subject: Runnable
    reference: Runnable
    typed: Callable[[], Runnable]
    prepared: Prepared
    feed: Feed

    def bytes_of(self, tensor: str) -> int | None:
        """Return a tensor's size, or None for one that a runtime cannot hand back."""
        value = self._tensors.get(tensor)
        if value is None or value.container or value.dtype not in _FETCHABLE:
            return None
        return bytes_of(value, self.prepared.plan.sizing.point_of(self.feed.shapes))

    @cached_property
    def _tensors(self) -> dict[str, Value]:
        return tensors_of(self.prepared.model)


def assess(
    pair: Pair, got: Arrays, want: Arrays, tolerance: Tolerance, excuses: frozenset[Excuse], locates: bool
) -> Assessment:
    def nudged(feed: Arrays) -> Arrays:
        if Excuse.NOISE not in excuses:
            return want
        typed, step = pair.typed(), 2.0**-11 if tolerance.arithmetic == "tf32" else 2.0**-22
        return typed.variant(variants.with_other_rounding(typed.model, step)).run(feed)

    search = Search(pair.subject, pair.reference, Tolerance(tolerance.arithmetic), pair.bytes_of)
    decides = Excuse.DECISIONS in excuses and any(map(_jumps, pair.prepared.model.graph.nodes))
    judge = Judge(search, nudged if excuses & ROUNDING else None, tolerance, Excuse.TIES in excuses, locates or decides)
    return judge.rule(pair.feed.arrays, got, want)
