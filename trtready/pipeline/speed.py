"""The speed stage: rewrites that only remove work, and with `--tune` the trades that turn out to pay."""

from trtready.checks.setup import CheckSetup
from trtready.options import Options
from trtready.outcome import Outcome
from trtready.pipeline.context import Context
from trtready.pipeline.tune import tune
from trtready.rewrite.prepared import Prepared
from trtready.speed.caches import shared_buffers
from trtready.speed.catalogue import chosen, sped_up
from trtready.speed.check import check_speedups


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


def without_waste(context: Context, prepared: Prepared) -> Prepared:
    """Return the model with the rewrites that only remove work. They have yet to be checked."""
    context.listener("Rewriting for speed", None)
    return sped_up(prepared, chosen(context.options, trades=False))


def kept_or_dropped(setup: CheckSetup, faster: Prepared) -> Outcome[CheckSetup]:
    """The product is the setup with the faster model. Rewrites that fail their check are dropped, and stop nothing."""
    outcome = check_speedups(setup, faster)
    if outcome.product is None:
        note = f"The rewrites for speed were dropped: {outcome.reason}."
        return Outcome("skipped", outcome.reason, setup, skip="cannot_run", notes=[note])
    return outcome


def tuned(context: Context, setup: CheckSetup) -> Outcome[CheckSetup]:
    """The product is the setup with those rewrites, and with the trades that pay."""
    return tune(context, kept_or_dropped(setup, without_waste(context, setup.prepared)))
