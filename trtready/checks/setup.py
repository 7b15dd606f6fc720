"""What the checks of one prepared model share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trtready.backends.onnxruntime import Provider, Runtime
from trtready.checks import variants
from trtready.checks.originals import Originals
from trtready.checks.runnable import Runnable, on_runtime
from trtready.checks.samples import Sampler
from trtready.checks.stand_ins import without_plugins
from trtready.checks.steps import Stepper
from trtready.checks.tolerance import Tolerance
from trtready.graph import Model, dtypes
from trtready.graph.naming import assign_names
from trtready.inputs import Arrays, Feed
from trtready.inputs.spool import Spool
from trtready.options import Options
from trtready.progress import Listener, silent
from trtready.report.coverage import Coverage
from trtready.report.precision import Precision
from trtready.rewrite.prepared import Prepared
from trtready.serialised import SerialisedModel


@dataclass(frozen=True)
class Trial:
    """One set of inputs, with the reference's outputs where they are known. Large ones wait on disk."""

    feed: Feed
    kept: Arrays | Spool[Arrays] | None = None

    @property
    def outputs(self) -> Arrays | None:
        return next(iter(self.kept)) if isinstance(self.kept, Spool) else self.kept


@dataclass(frozen=True)
class CheckSetup:
    """A prepared model with the means to check it. A stage that learns or changes something returns a new one."""

    prepared: Prepared
    originals: Originals
    sampler: Sampler
    stepper: Stepper
    options: Options
    feeds: Sequence[Feed]
    """The user's own inputs."""
    runtime: Callable[[], Runtime]
    scratch: Callable[[], Path]
    listener: Listener = silent
    trials: Sequence[Trial] = ()
    """The inputs that the prepared model has run, with its outputs."""
    coverage: Coverage | None = None
    file: Path | None = None
    """The saved model, once there is one."""
    precision: Precision | None = None
    """What a change of precision did to the model."""

    @cached_property
    def tolerance(self) -> Tolerance:
        assign_names(self.prepared.model)
        return Tolerance.of(self.options, self.prepared.model)

    @cached_property
    def runnable(self) -> Runnable:
        """The prepared model on the CPU: the delivered file itself, unless draws must be fixed or a type emulated.

        Emulated types round only at casts, as they do in the network that the parse check reads back.
        """
        model = self.prepared.model
        assign_names(model)
        emulated = {dtypes.BFLOAT16, dtypes.FLOAT16} if self.precision else {dtypes.BFLOAT16}
        if any(variants.uses_type(model, dtype) for dtype in emulated):
            model = variants.in_float32(model, frozenset(emulated), every_node=self.precision is None)
        model = variants.with_fixed_draws(model, variants.draw_keys(model))
        file = SerialisedModel.read(self.file) if self.file and model is self.prepared.model else None
        return self.open("the prepared model", model, file=file)

    def open(
        self, what: str, model: Model, provider: Provider = "cpu", file: SerialisedModel | None = None
    ) -> Runnable:
        standard = without_plugins(model)
        return on_runtime(what, standard, self.runtime(), self.scratch(), provider, file if standard is model else None)

    def work_of(self, feed: Feed) -> int:
        """Return the cost of one run, in multiply-adds."""
        return self.sampler.cost.work(self.prepared.plan.sizing.point_of(feed.shapes))

    def in_profile(self, feed: Feed) -> bool:
        return self.prepared.plan.holds(feed.shapes) and not self.prepared.declared.values_outside(feed.arrays)
