"""The places where a draft's nodes may stand. Each gives the model, and its runs with their right outputs.

The right outputs come from the nodes alone, so they do not depend on how a runtime treats a branch or a loop.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

from .draft import Input
from .reference import Invalid
from .sizes import RUNS, Size


@dataclass
class Run:
    """One set of inputs."""

    feed: dict[str, np.ndarray]
    expect: Callable
    """Gives the right outputs, from a function that gives those of the nodes alone."""


@dataclass
class Case:
    """A model to prepare."""

    model: onnx.ModelProto
    runs: list[Run]


@dataclass
class Sample:
    """Inputs for the nodes alone, and their results, which are None if the nodes cannot run on them."""

    run: int
    feed: dict[str, np.ndarray]
    results: list[np.ndarray] | None


def samples_of(draft, reference):
    """Return a sample for each run, those that have results first."""
    found, refusal = [], None
    for run in range(RUNS):
        feed = {name: draft.draw(port, run) for name, port in draft.inputs.items()}
        try:
            found.insert(0, Sample(run, feed, reference(feed)))
        except Invalid as error:
            refusal = error
            found.append(Sample(run, feed, None))
    if found[0].results is None:
        raise refusal
    return found


def _plain_run(feed, extra=None):
    return Run(feed | (extra or {}), lambda reference: reference(feed))


def _case(draft, outputs, samples, runs):
    return Case(draft.model(outputs, [result.dtype for result in samples[0].results]), runs)


def top_level(draft, outputs, samples, reference):
    return _case(draft, outputs, samples, [_plain_run(s.feed) for s in samples if s.results is not None])


def constants(draft, outputs, samples, reference):
    """Every input is a constant, so the nodes are folded."""
    draft.constants |= samples[0].feed
    draft.inputs = {}
    return _case(draft, outputs, samples, [_plain_run(samples[0].feed)])


def branch(draft, outputs, samples, reference):
    """The other branch gives constants. It is taken wherever the nodes could not run."""
    nodes, draft.nodes = draft.nodes, []
    others = [np.ones_like(result) for result in samples[0].results]

    def work():
        draft.nodes += nodes
        return outputs

    def rest():
        return list(map(draft.constant, others))

    condition, works_when = draft.input("bool", []), draft.chance()
    results = draft.branch(condition, *((work, rest) if works_when else (rest, work)))
    runs = [_plain_run(s.feed, {condition: np.array(works_when)}) for s in samples if s.results is not None]
    runs.append(Run(samples[-1].feed | {condition: np.array(not works_when)}, lambda _: others))
    return _case(draft, results, samples, runs)


def loop_body(draft, outputs, samples, reference):
    """Each pass reads one row of a stack for the first input. Its results are stacked, or the last ones are kept."""
    if not draft.inputs:
        return top_level(draft, outputs, samples, reference)
    first, port = next(iter(draft.inputs.items()))
    count = draft.size(1, 3)
    by_run = {}
    for sample in samples:
        more = (count.by_run[sample.run] if isinstance(count, Size) else count) - 1
        feeds = [sample.feed, *(sample.feed | {first: draft.draw(port, sample.run)} for _ in range(more))]
        try:
            by_run[sample.run] = feeds, list(map(reference, feeds))
        except Invalid:
            continue
    if not by_run:
        return top_level(draft, outputs, samples, reference)
    columns = [column for _, rows in by_run.values() for column in zip(*rows, strict=True)]
    stacks = all(len({result.shape for result in column}) == 1 for column in columns) and draft.chance(0.7)

    nodes, draft.nodes = draft.nodes, []
    stack = draft.name("x")
    del draft.inputs[first]
    draft.inputs[stack] = Input(port.dtype, [count, *port.shape], port.fill)

    def body(index, going, *_):
        draft.Gather(stack, index)
        draft.nodes[-1].output[0] = first
        draft.nodes += nodes
        return [going, *outputs]

    state = [] if stacks else [(np.ones_like(result), result.dtype) for result in samples[0].results]
    results = draft.loop(draft.Gather(draft.Shape(stack), 0), True, state, body)

    def run(feeds):
        def expect(reference):
            rows = list(map(reference, feeds))
            return list(map(np.stack, zip(*rows, strict=True))) if stacks else rows[-1]

        return Run(feeds[0] | {stack: np.stack([feed[first] for feed in feeds])}, expect)

    return _case(draft, results, samples, [run(feeds) for feeds, _ in by_run.values()])


PLACES = [top_level] * 5 + [branch] * 2 + [loop_body] * 2 + [constants]
