"""Give the checks their means: the original, the inputs and the runtime."""

from trtready.checks.samples import Sampler
from trtready.checks.setup import CheckSetup
from trtready.checks.steps import Stepper
from trtready.pipeline.context import Context
from trtready.pipeline.graph_stage import originals_of
from trtready.rewrite.prepared import Prepared


def check_setup(context: Context, prepared: Prepared) -> CheckSetup:
    sampler = Sampler(
        prepared.model, prepared.plan, prepared.original_types, prepared.declared.values, prepared.readings
    )
    stepper = Stepper(sampler)
    return CheckSetup(
        prepared,
        originals_of(context.source, context.options, prepared, context.examples),
        sampler,
        stepper,
        context.options,
        stepper.followed(context.feeds),
        lambda: context.workers.runtime,
        lambda: context.scratch,
        context.listener,
    )
