"""The parse check, which needs no GPU: what TensorRT's parser made of the prepared model, against that model."""

import bisect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trtready.backends.onnxruntime import RunError
from trtready.backends.tensorrt.readback.network import Network, Unreadable
from trtready.checks import variants
from trtready.checks.excuses import ON_CPU
from trtready.checks.run import Check, Policy, run_check
from trtready.checks.runnable import Runnable
from trtready.checks.second_opinion import without_known_faults
from trtready.checks.setup import CheckSetup
from trtready.graph import Node
from trtready.graph.collector import collector_paused
from trtready.graph.files import open_model
from trtready.graph.load import load
from trtready.inputs import Feed
from trtready.outcome import Outcome
from trtready.report.findings import Divergence
from trtready.serialised import SerialisedModel


def check_parse(setup: CheckSetup, parsed: Callable[[], Network]) -> Outcome[Any]:
    """`parsed` returns the parser's layers. They run on the inputs that the repair check found."""
    try:
        network = _as_runnable(setup, parsed())
    except Unreadable as error:
        return Outcome("skipped", str(error), skip="unreadable")

    def second_opinion(_: Runnable) -> tuple[Runnable, Runnable, str] | None:
        corrected = without_known_faults(setup, setup.runnable, setup.runnable.model)
        return corrected and (network, *corrected)

    policy = Policy(setup.tolerance, ON_CPU, on_crash="mismatch")
    check = Check("parse_check", network, [setup.runnable], lambda: setup.runnable, policy, second_opinion)
    outcome = run_check(setup, check, lambda _: [trial for trial in setup.trials if setup.in_profile(trial.feed)])
    assert outcome.product
    if not outcome.product.loaded:
        return Outcome("skipped", outcome.reason, skip="unreadable")
    if (feed := outcome.product.crashed_on) and (node := _first_failing(setup, network, feed)):
        divergence = Divergence(node.output.name, *node.origin, list(node.rules))
        return replace(outcome, divergence=divergence, suspects=[node])
    if outcome.passed:
        return replace(outcome, reason=f"{outcome.reason}; this tests the parser, not the kernels")
    return outcome


def _as_runnable(setup: CheckSetup, network: Network) -> Runnable:
    """The file is written beside the prepared model, whose weights it reads."""
    from trtready.backends.tensorrt.readback.translate import write_model

    assert setup.file
    path = setup.file.with_name("parsed.onnx")
    write_model(network, path)
    keys = variants.draw_keys(setup.prepared.model)
    with collector_paused():
        model = variants.with_fixed_draws(load(open_model(path)), keys)
    return setup.open("TensorRT's parsed network", model, file=None if keys else SerialisedModel.read(path))


def _first_failing(setup: CheckSetup, network: Runnable, feed: Feed) -> Node | None:
    """Bisect for the first node whose layers do not run."""
    nodes = [node for node in setup.prepared.model.graph.nodes if node.output.name in network.tensors]

    def fails(count: int) -> bool:
        inside = set(nodes[:count])
        ends = [node.output.name for node in nodes[:count] if inside.isdisjoint(node.output.consumers())]
        try:
            network.probe(ends, feed.arrays)
        except RunError:
            return True
        return False

    index = bisect.bisect_left(range(1, len(nodes) + 1), True, key=fails)
    return nodes[index] if index < len(nodes) else None
