"""The speed stage: rewrites that only remove work, and with `--tune` the trades that turn out to pay."""

from dataclasses import replace

from trtready.checks.setup import CheckSetup, Trial
from trtready.options import Options
from trtready.outcome import Outcome
from trtready.pipeline.context import Context
from trtready.pipeline.tune import tune
from trtready.rewrite.prepared import Prepared
from trtready.speed.caches import shared_buffers
from trtready.speed.catalogue import chosen
from trtready.speed.check import with_speedups


def cache_notes(options: Options, prepared: Prepared) -> list[str]:
    """Say which buffers the caller must share, since a wrong guess either way gives wrong results."""
    if not options.in_place_cache:
        return []
    if pairs := [f"{name} with {output}" for name, output in shared_buffers(prepared.model).items()]:
        rest = f", and {len(pairs) - 2} more in report.json's engine" if len(pairs) > 2 else ""
        return [f"These must share one buffer, and no others may: {', '.join(pairs[:2])}{rest}."]
    return [
        "No cache is updated in place, so give each input and output its own buffer. It takes a TensorScatter or a "
        "GroupQueryAttention whose cache has a fixed length (--dim) and is not cast (--io-precision)."
    ]


def speed_up(context: Context, setup: CheckSetup) -> Outcome[CheckSetup]:
    """The product is the setup with the faster model. A rewrite that fails its check is dropped, and stops nothing."""
    outcome = with_speedups(setup, chosen(context.options, trades=False))
    if outcome.product is None:
        note = f"The rewrites for speed were dropped: {outcome.reason}."
        outcome = Outcome("skipped", outcome.reason, setup, skip="cannot_run", notes=[note])
    if context.options.tune:
        outcome = tune(context, outcome)
    assert outcome.product
    if outcome.product.prepared.model is setup.prepared.model:
        return outcome
    return replace(outcome, product=replace(outcome.product, trials=[Trial(trial.feed) for trial in setup.trials]))
