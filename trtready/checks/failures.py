"""The ways in which a check fails, each as an outcome in the user's own names."""

import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from trtready.backends.onnxruntime import RunError
from trtready.checks.compare import is_float
from trtready.checks.excuses import Assessment, Pair
from trtready.checks.locate import FirstDifference
from trtready.checks.runnable import Runnable
from trtready.checks.setup import CheckSetup
from trtready.graph import Node, dtypes
from trtready.graph.walk import reads, upstream, with_inner
from trtready.inputs import Arrays, Feed
from trtready.outcome import Outcome, Repro
from trtready.report.findings import Blocker, Divergence
from trtready.rewrite.findings import blocker_at
from trtready.rewrite.prepared import Prepared

GIVE_INPUTS = "Give real inputs with --inputs, or accept the risk with --no-verify."
_BAD_VALUE = re.compile(r"out of (data )?(bounds|range)|invalid indice|by zero", re.IGNORECASE)
"""How ONNX Runtime refuses an index or a divisor."""


def mismatch(setup: CheckSetup, stage: str, pair: Pair, assessment: Assessment) -> Outcome[Any]:
    error = next(error for error in assessment.errors if not error.passed)
    how = error.note or f"by up to {error.max_abs:.3g}, in {error.outside:.1%} of its elements"
    first = assessment.first_difference
    tensor = first.tensor if first else error.name
    node = next((n for n in setup.prepared.model.graph.nodes if any(v.name == tensor for v in n.outputs)), None)
    divergence = Divergence(tensor, "", "", [])
    if node:
        divergence = Divergence(tensor, *node.origin, _rules_behind(setup.prepared, node, first))
    is_ours = stage == "repair_check"
    repro = None
    if first:
        repro = _repro(pair.reference if is_ours else setup.runnable, first, "trtready" if is_ours else "polygraphy")
    suspects = [node] if node and first and stage in ("parse_check", "engine_check") else []
    reason = f"output {error.name!r} differs from the reference on {pair.feed.label}: {how}"
    return Outcome("mismatch", reason, divergence=divergence, repro=repro, suspects=suspects)


def _rules_behind(prepared: Prepared, node: Node, first: FirstDifference | None) -> list[str]:
    """Return the repairs that touched the nodes between the last tensors that agree and the first that does not."""
    inside = {node} | (upstream(reads(node), first.frontier) if first else set())
    members = [member for member in prepared.model.graph.nodes if member in inside]
    members = [inner for member in members for inner in with_inner(member)]
    names = {member.origin[0] for member in members}
    touched = [rule for member in reversed(members) for rule in member.rules]
    return list(dict.fromkeys([*touched, *(use.rule for use in prepared.uses if use.place in names)]))


def _repro(model: Runnable, first: FirstDifference, tool: Literal["trtready", "polygraphy"]) -> Repro:
    part = model.part([first.tensor], first.frontier)
    given = {value.name: first.want[value.name] for value in part.graph.inputs if value.name in first.want}
    for value in part.graph.inputs:
        if value.name in given:
            value.dtype, value.shape = dtypes.from_numpy(given[value.name].dtype), given[value.name].shape
    expected = {first.tensor: first.want[first.tensor]} if first.tensor in first.want else {}
    return Repro(part, tool, inputs=given, expected=expected)


def crash(
    setup: CheckSetup, subject: Runnable, result: Literal["blocked", "mismatch"], feed: Feed | None, message: str
) -> Outcome[Any]:
    """Return the outcome for a subject that fails on this feed, or with none does not load."""
    reason = f"{subject.what} fails on {feed.label}: {message}" if feed else f"{subject.what} does not load: {message}"
    if result == "mismatch":
        return Outcome("mismatch", reason)
    text = f"On ONNX Runtime, {reason}"
    hint = "Export the node in another form, or replace it with --surgery."
    node = node_named_in(message, list(setup.prepared.model.graph.walk()))
    return Outcome("blocked", reason, blockers=[blocker_at(node, text, hint) if node else Blocker("", "", text, hint)])


def node_named_in(message: str, nodes: Sequence[Node]) -> Node | None:
    """Return the node with the longest name that a runtime's message quotes."""
    quoted = (node for node in nodes if any(f"{a}{node.name}{b}" in message for a, b in ("''", '""', "()")))
    return max(quoted, key=lambda node: len(node.name), default=None)


def timeout(error: RunError) -> Outcome[Any]:
    reason = f"a run of the model gave {error}"
    hint = "Allow more time with --timeout, give inputs that end sooner with --inputs, or pass --no-verify."
    return Outcome("blocked", reason, blockers=[Blocker("", "", f"Nothing was compared: {reason}.", hint)])


def is_bad_value(error: RunError) -> bool:
    """Whether ONNX Runtime refused an index or a divisor, which NumPy and so onnx.reference may let pass."""
    return bool(_BAD_VALUE.search(str(error)))


def passes_size_limit(setup: CheckSetup, got: Arrays, want: Arrays) -> bool:
    """Whether the outputs are the NaN by which a prepared model says that a size went past `--size-limit`."""
    floats = [name for name, array in want.items() if is_float(array) and name in got and got[name].size]
    if setup.options.size_limit is None or not floats or any(np.isnan(want[name]).all() for name in floats):
        return False
    return all(np.isnan(got[name]).all() for name in floats)


def size_limit(feed: Feed) -> Outcome[Any]:
    reason = f"a size passes --size-limit on {feed.label}"
    blocker = Blocker("", "", f"The prepared model gives NaN: {reason}.", "Raise --size-limit.")
    return Outcome("blocked", reason, blockers=[blocker])
