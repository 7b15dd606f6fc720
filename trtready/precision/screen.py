"""A quick way for the search to turn a conversion down, for a model with thresholds or selections.

There the whole check runs each failing model three times, to see whether a near tie excuses it. None can if the scores
before the first decisions differ already.
"""

from dataclasses import dataclass

from trtready.backends.onnxruntime import RunError
from trtready.checks.compare import all_passed, compare_all
from trtready.checks.excuses.holding import decides
from trtready.checks.runnable import Runnable
from trtready.checks.tolerance import Tolerance
from trtready.graph import dtypes
from trtready.graph.walk import downstream, reads
from trtready.inputs import Arrays, Feed


@dataclass(frozen=True)
class Screen:
    """The scores and outputs of the model in its own precision, on one set of inputs."""

    feed: Feed
    scores: Arrays
    outputs: Arrays
    tolerance: Tolerance

    @staticmethod
    def of(reference: Runnable, feed: Feed, tolerance: Tolerance) -> "Screen | None":
        """Return None for a model without decisions, and where the user's own tolerance says what may pass."""
        graph = reference.model.graph
        deciding = [node for node in graph.nodes if decides(node)]
        later = downstream(graph, [value for node in deciding for value in node.outputs])
        first = (value for node in deciding for value in reads(node) if value not in later)
        names = {v.name: None for v in first if v.name and v.node and v.from_data and v.dtype == dtypes.FLOAT}
        if not names or tolerance.rtol or tolerance.atol:
            return None
        try:
            return Screen(feed, reference.probe(names, feed.arrays), reference.run(feed.arrays), tolerance)
        except RunError:
            return None

    def passes(self, converted: Runnable) -> bool:
        """Whether the scores agree, or the outputs do all the same. What cannot be screened passes."""
        scores = {name: array for name, array in self.scores.items() if name in converted.tensors}
        if not scores:
            return True
        try:
            got = converted.probe(scores | self.outputs, self.feed.arrays)
        except RunError:
            return True
        return any(
            all_passed(compare_all({name: got[name] for name in want}, want, self.tolerance))
            for want in (scores, self.outputs)
        )
