"""Choose which layers stay quantised, so that the loss on the held-back samples is within its limit."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from trtready.checks.loss import power_of
from trtready.checks.setup import CheckSetup
from trtready.inputs import Feed
from trtready.inputs.spool import Spool
from trtready.precision.sensitivity import in_order_of_return, sensitivities
from trtready.quantisation.draft import Draft, Unit
from trtready.quantisation.judge import Judge
from trtready.report.precision import Loss

LEAST_SHARE = 0.5
"""With less of the multiply-adds quantised, the model does not count as quantised."""
_MARGIN = 0.9
"""The search aims this far inside the limit, so that its result also holds on other samples."""
_FLOAT16_PART = 0.5
"""How much of the limit float16 alone may take."""
_FLOAT16_SAMPLES, _RANKING_SAMPLES = 4, 2
_LITTLE_COST = 0.04
"""The most that units may cost together, to be returned with no ranking."""
_SEARCH_WORK = 5 * 10**11
"""In multiply-adds: about 15 s. Counting work and not time gives the same model on every machine."""
_FEWEST_TRIALS, _MOST_TRIALS = 16, 24
_WEIGHT_COST = 30
"""Loading a weight takes about as long as this many multiply-adds."""


@dataclass(frozen=True)
class Choice:
    """The quantised units, and their losses with the worst first."""

    units: Sequence[Unit]
    losses: list[Loss]

    @property
    def excess(self) -> float:
        return self.losses[0].excess if self.losses else 0.0


def choose(setup: CheckSetup, draft: Draft, judge: Judge, measured: Spool[Feed]) -> Choice:
    """Return the choice that passes with the fewest units left out, or else the one with the least loss.

    Units are ranked on the `measured` samples. The held-back ones decide only how many go.
    """

    def without(returned: Sequence[Unit]) -> Choice:
        units = [unit for unit in draft.fitted if unit not in returned]
        activity = f"Measuring the loss with {draft.share(units):.0%} quantised"
        return Choice(units, judge.losses(draft.written(units), activity))

    whole = without([])
    if whole.excess <= _MARGIN:
        return whole
    ranking = replace(judge, samples=measured.first(_RANKING_SAMPLES), given=None)
    if whole.excess > 1 and _float16_is_to_blame(draft, judge):
        draft.give_up_float16()
        whole = without([])
        if whole.excess <= _MARGIN:
            return whole
    tried: dict[frozenset[Unit], Choice] = {frozenset(): whole}

    def passes(returned: Sequence[Unit]) -> bool:
        if (key := frozenset(returned)) not in tried:
            tried[key] = without(returned)
        return tried[key].excess <= _MARGIN

    if order := next(filter(passes, _orders_of_return(setup, draft, ranking)), None):
        count = bisect.bisect_left(range(len(order) + 1), True, lo=1, key=lambda count: passes(order[:count]))
        return tried[frozenset(order[:count])]
    return whole if whole.excess <= 1 else min(tried.values(), key=lambda choice: choice.excess)


def _float16_is_to_blame(draft: Draft, judge: Judge) -> bool:
    few = replace(judge, samples=judge.samples.first(_FLOAT16_SAMPLES), given=None)
    return Choice([], few.losses(draft.in_float16(), "Measuring the loss of float16")).excess > _FLOAT16_PART


def _orders_of_return(setup: CheckSetup, draft: Draft, judge: Judge) -> Iterator[list[Unit]]:
    """The first order takes no trial: it has the units with the most error of their own, as long as they cost little.

    The second is by harm for cost, which is a unit's share of the multiply-adds and of the weights.
    The third is by harm alone, since many small units may leave no room for the large one that does most of it.
    """
    sizes = {unit: unit.size for unit in draft.fitted}
    weights = sum(sizes.values())
    shares, spare = {unit: draft.share([unit]) for unit in sizes}, draft.share(sizes) - LEAST_SHARE
    costs = {unit: shares[unit] + sizes[unit] / weights for unit in sizes}
    errors = {unit: draft.fitted[unit].error ** 2 for unit in sizes}
    yield in_order_of_return(errors, costs.__getitem__, costs.__getitem__, min(spare, _LITTLE_COST))

    work = sum(map(setup.work_of, judge.samples)) + _WEIGHT_COST * weights
    trials = min(max(_SEARCH_WORK // (work + 1), _FEWEST_TRIALS), _MOST_TRIALS, 2 * len(sizes))
    done = 0

    def harm(units: Sequence[Unit]) -> float:
        nonlocal done
        setup.listener("Finding the most sensitive layers", done / trials)
        done += 1
        losses = judge.losses(draft.alone(units))
        return sum(min(loss.excess, 1e9) ** power_of(loss.measure) for loss in losses)

    harms = sensitivities(list(sizes), errors.__getitem__, harm, trials)
    yield in_order_of_return(harms, costs.__getitem__, shares.__getitem__, spare)
    yield in_order_of_return(harms, lambda _: 1, shares.__getitem__, spare)
