"""The check that needs no GPU: what TensorRT's parser made of the prepared model, against the prepared model."""

import bisect
from contextlib import ExitStack, suppress
from pathlib import Path

from trtready.backends.onnxruntime import RunError
from trtready.checks import variants
from trtready.checks.compare import compare_all
from trtready.checks.inputs import Feed
from trtready.checks.runnable import Runnable
from trtready.graph import Node
from trtready.graph.files import open_model
from trtready.graph.load import load
from trtready.pipeline.checks import Checks
from trtready.pipeline.graph_stage import collector_paused
from trtready.pipeline.trials import Evidence, Running
from trtready.report.findings import Divergence
from trtready.serialised import SerialisedModel


def check_parse(checks: Checks, parsed: Path) -> Node | None:
    """`parsed` is the network as it was read back. Return a node that the parser has misread."""
    job, keys = checks.job, variants.draw_keys(checks.work.model)
    with job.stage("parse_check", "Checking what the parser built") as stage, ExitStack() as stack:
        with collector_paused():
            model = variants.with_fixed_draws(load(open_model(parsed)), keys)
        network = checks.subject(
            "TensorRT's parsed network", model, file=None if keys else SerialisedModel.read(parsed)
        )
        evidence = Evidence(job, stage.name, trouble="no inputs in the profile were found that the model runs on")
        ours, theirs = Running([network], stack), Running([checks.prepared], stack)
        if not ours.loads:
            stage.status, stage.reason = "skipped", f"the parsed network does not load ({ours.refusals[0]})"
            return None
        for trial in checks.trials:
            feed, label = trial.feed, checks.prepared.label
            try:
                want = trial.outputs or theirs.run(feed.arrays)[1]
            except RunError:
                continue
            try:
                got = ours.run(feed.arrays)[1]
            except RunError as error:
                if not checks.in_profile(feed):
                    continue
                stage.status, stage.reason = "failed", f"the parsed network fails on {feed.label}: {error}"
                return _first_failing(checks, network, feed)
            agrees = all(error.passed for error in compare_all(got, want, checks.tolerance))
            if not agrees and (meant := checks.by_the_book(checks.prepared_by_the_book, feed, got)):
                label, want = checks.prepared_by_the_book().label, meant
            ruling = checks.judge(network, checks.prepared, feed, checks.nudged).rule(feed.arrays, got, want)
            evidence.add(feed, label, ruling, want)
            if not ruling.passed:
                return checks.fail(stage, ruling, feed, checks.prepared)
        evidence.conclude(stage, "TensorRT's parsed network")
        if stage.status == "passed":
            stage.reason += "; this tests the parser, not the kernels"
    return None


def _first_failing(checks: Checks, network: Runnable, feed: Feed) -> Node | None:
    """Bisect for the first node whose layers do not run."""
    report = checks.job.report
    nodes = [node for node in checks.work.model.graph.nodes if node.output.name in network.tensors]

    def fails(count: int) -> bool:
        inside = set(nodes[:count])
        with suppress(RunError):
            network.probe(
                [n.output.name for n in nodes[:count] if inside.isdisjoint(n.output.consumers())], feed.arrays
            )
            return False
        return True

    report.status = "mismatch"
    index = bisect.bisect_left(range(1, len(nodes) + 1), True, key=fails)
    if index == len(nodes):
        return None
    report.divergence = Divergence(nodes[index].output.name, *nodes[index].origin, list(nodes[index].rules))
    return nodes[index]
