"""Decide whether a difference between outputs is a fault, or what the model does to any rounding error.

Every excuse rests on evidence from the reference. One that cannot be shown, for whatever reason, is not given.
"""

from dataclasses import replace
from enum import Enum

from trtready.backends.onnxruntime import RunError, RunTimeout
from trtready.checks.compare import relative_error
from trtready.checks.excuses import holding, rows, thresholds
from trtready.checks.excuses.held_model import Holds
from trtready.checks.excuses.noise import Noise
from trtready.checks.excuses.pair import Assessment, Pair, unreproducible
from trtready.checks.locate import Search
from trtready.checks.tolerance import MOST_NOISE, Tolerance
from trtready.inputs import Arrays

__all__ = ["FROM_OUTSIDE", "ON_CPU", "Assessment", "Excuse", "Pair", "explain"]


class Excuse(Enum):
    """A kind of difference that a check may allow."""

    NOISE = "no more than simulated rounding moves the reference itself"
    HELD = "the subject agrees once each threshold is given the reference's values; it must be on the CPU"
    NEAR_TIES = "labels, masks and detections differ only where rounding can tip the reference's decisions"


ON_CPU = frozenset({Excuse.NOISE, Excuse.HELD})
"""For two models on the CPU, where equal scores must come in the same order."""
FROM_OUTSIDE = frozenset({Excuse.NOISE, Excuse.NEAR_TIES})
"""For a subject of which only the outputs count."""


def explain(
    found: Assessment,
    pair: Pair,
    got: Arrays,
    want: Arrays,
    tolerance: Tolerance,
    excuses: frozenset[Excuse],
    probes: int,
) -> None:
    """Excuse the outputs that can be, and look for where the others first differ, in at most `probes` runs."""
    if found.passed or not all(name in got and name in pair.subject.tensors for name in found.wrong):
        return
    try:
        if Excuse.HELD in excuses:
            stretch = _excuse_on_cpu(found, pair, got, want, tolerance, Excuse.NOISE in excuses)
        else:
            stretch = None
            _excuse_from_outside(found, pair, got, want, tolerance, excuses)
        if not found.passed and probes:
            stretch = stretch or holding.Stretch(found.wrong[0], {})
            search = Search(pair.subject, pair.reference, replace(tolerance, rtol={}, atol={}), pair.bytes_of, probes)
            found.first_difference = search.first_difference(stretch.tensor, pair.feed.arrays, stretch.held)
            if stretch.held and not found.first_difference:  # The error came through a tensor that was held.
                found.first_difference = search.first_difference(stretch.tensor, pair.feed.arrays, {})
    except RunTimeout:
        found.notes.append("The search for the cause of the difference took too long.")
    except RunError as error:
        found.notes.append(f"The search for the cause of the difference stopped: {error}")


def _excuse_on_cpu(
    found: Assessment, pair: Pair, got: Arrays, want: Arrays, tolerance: Tolerance, allows_noise: bool
) -> holding.Stretch | None:
    """Try the narrowest explanation first. Return the stretch that differs, if one was found."""
    if not all(name in pair.typed.tensors and name in pair.reference.tensors for name in found.wrong):
        return None
    stretch, holds = None, holding.at_decisions(pair, tolerance)
    if holds.names:
        stretch = holding.first_wrong_stretch(pair, holds, found.wrong, tolerance, allows_noise)
        if stretch is None:
            _allow_ties(found, pair, holds, want)
        if found.wrong and allows_noise and holding.agrees_up_to_rounding(pair, holds, found.wrong, tolerance):
            _allow_amplified(found, got, want)
        if found.passed:
            return None
    if not allows_noise:
        return stretch
    unstable = _allow_noise(found, Noise(pair.typed, pair.feed.arrays, tolerance.arithmetic), got, want, tolerance)
    if not found.wrong or set(found.wrong) - set(unstable):
        return stretch
    stretch = holding.first_wrong_stretch(pair, holding.at_every_tensor(pair, tolerance), unstable, tolerance, True)
    for name in unstable if stretch is None else ():
        found.excuse(name, "the model amplifies rounding, and agrees node by node")
        found.gaps.append(unreproducible(name, "it was compared only node by node"))
    return stretch


def _allow_ties(found: Assessment, pair: Pair, holds: Holds, want: Arrays) -> None:
    """Excuse the outputs, which agree once the decisions are held."""
    for error in [error for error in found.errors if not error.passed]:
        name = error.name
        if thresholds.changes_too_many(pair, name, error.outside, want[name].size):
            continue
        found.excuse(name, "a near tie fell the other way, and both sides of it agree")
        if holding.hides_errors(pair, holds, name):
            found.gaps.append(f"{name!r} was compared only before and after a loop or branch with a threshold")


def _allow_amplified(found: Assessment, got: Arrays, want: Arrays) -> None:
    for name in found.wrong:
        found.excuse(name, "the model amplifies rounding, and agrees from one threshold to the next")
        if relative_error(got[name], want[name]) > MOST_NOISE:
            found.gaps.append(unreproducible(name, "it was compared only from one threshold to the next"))


def _excuse_from_outside(
    found: Assessment, pair: Pair, got: Arrays, want: Arrays, tolerance: Tolerance, excuses: frozenset[Excuse]
) -> None:
    """Judge the outputs as they were delivered. Rows and decisions get their own judgement, and no other."""
    judged = {name for name in found.wrong if name not in pair.typed.tensors}
    if Excuse.NEAR_TIES in excuses:
        for name in found.wrong:
            if name in judged or got[name].shape != want[name].shape:
                continue
            if thresholds.last_decisions(pair.typed.tensors[name]):
                thresholds.allow_near_ties(found, name, pair, got[name], want[name], tolerance)
                judged |= set() if want[name].dtype.kind == "f" else {name}
        for group in rows.groups_of(pair, got, want):
            if not group.axes.keys().isdisjoint(found.wrong):
                rows.allow_other_rows(found, group, pair, got, want, tolerance)
                judged |= group.axes.keys()
    rest = [name for name in found.wrong if name not in judged]
    if Excuse.NOISE in excuses and rest:
        noise = Noise(pair.typed.variant(pair.typed.part(rest)), pair.feed.arrays, tolerance.arithmetic, True)
        for name in _allow_noise(found, noise, got, want, tolerance):
            found.excuse(name, "it is within what rounding does to the reference, which is a lot")
            found.gaps.append(unreproducible(name, "it was held only to that spread"))


def _allow_noise(found: Assessment, noise: Noise, got: Arrays, want: Arrays, tolerance: Tolerance) -> list[str]:
    """Excuse what a stable output's own noise explains. Return the unstable outputs whose noise explains theirs."""
    open_names = [name for name in found.wrong if name in noise.clean and not tolerance.is_given(name)]
    unstable: list[str] = []
    for runs in noise.runs() if open_names else ():
        for name in [name for name in open_names if noise.explains(name, got[name], want[name], tolerance, runs)]:
            open_names.remove(name)
            if noise.is_unstable(name, runs):
                unstable.append(name)
            else:
                found.excuse(name, "it is within what rounding alone does to the reference")
        open_names = [name for name in open_names if noise.may_explain(name, got[name], want[name], runs)]
        if not open_names:
            break
    return unstable
