"""The speed stage: rewrites that only remove work, and with `--tune` the trades that turn out to pay."""

from dataclasses import replace

from trtready.checks.setup import CheckSetup, Trial
from trtready.options import Options
from trtready.outcome import Outcome
from trtready.pipeline.context import Context
from trtready.pipeline.tune import tune
from trtready.rewrite.prepared import Prepared
from trtready.speed.catalogue import chosen
from trtready.speed.check import with_speedups


def has_work(options: Options, prepared: Prepared) -> bool:
    return options.tune or any(entry.applies_to(prepared) for entry in chosen(options.skip_rule, trades=False))


def speed_up(context: Context, setup: CheckSetup) -> Outcome[CheckSetup]:
    """The product is the setup with the faster model. A rewrite that fails its check is dropped, and stops nothing."""
    outcome = with_speedups(setup, chosen(context.options.skip_rule, trades=False))
    if outcome.product is None:
        note = f"The rewrites for speed were dropped: {outcome.reason}."
        outcome = Outcome("skipped", outcome.reason, setup, skip="cannot_run", notes=[note])
    if context.options.tune:
        outcome = tune(context, outcome)
    assert outcome.product
    if outcome.product.prepared.model is setup.prepared.model:
        return outcome
    return replace(outcome, product=replace(outcome.product, trials=[Trial(trial.feed) for trial in setup.trials]))
