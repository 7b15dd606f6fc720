"""Run a model on ONNX Runtime, but for the nodes that it is known to get wrong, which go to onnx.reference."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from trtready.checks.runnable import Runnable, Runner
from trtready.checks.runtime_faults import evaluator_knows, known_faults
from trtready.checks.setup import CheckSetup
from trtready.graph import Model, Node
from trtready.graph.walk import reads, with_inner
from trtready.inputs import Arrays

_MOST_NODES = 32
"""Each takes a run of all that lies before it."""


def without_known_faults(setup: CheckSetup, model: Runnable, typed: Model) -> tuple[Runnable, str] | None:
    """Return the model so corrected and what ONNX Runtime gets wrong in it, or None if nothing is known to be.

    `typed` is the same model with inferred types.
    """
    faults = known_faults(typed)
    nodes = [node for node in model.model.graph.nodes if any(n.origin[0] in faults for n in with_inner(node))]
    nodes = [node for node in nodes if evaluator_knows(with_inner(node))]
    if model.provider != "cpu" or not 0 < len(nodes) <= _MOST_NODES:
        return None

    @contextmanager
    def whole() -> Iterator[Runner]:
        yield _Corrected(model, setup.open(model.what, model.model, "reference"), nodes)

    return replace(model, whole=whole), " and ".join(dict.fromkeys(faults.values()))


@dataclass
class _Corrected:
    model: Runnable
    evaluator: Runnable
    nodes: Sequence[Node]

    def run(self, feed: Arrays) -> Arrays:
        results: Arrays = {}
        for node in self.nodes:
            computed = dict.fromkeys(value.name for value in reads(node) if value.node)
            operands = self.model.probe(computed, feed, results) if computed else {}
            results |= self.evaluator.probe([value.name for value in node.outputs], feed, operands)
        return self.model.probe(self.model.model.output_names, feed, results)
