"""Measure a quantised model's loss against the model in float32, on samples that stay on disk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from trtready.backends.onnxruntime import Provider, RunError, RunTimeout
from trtready.checks import variants
from trtready.checks.loss import LIMITS, STATE_LIMIT, Meter, power_of
from trtready.checks.runnable import Runnable, Runner
from trtready.checks.setup import CheckSetup
from trtready.checks.tolerance import by_output
from trtready.graph import Model, Shape
from trtready.graph.dtypes import HALVES, Array
from trtready.graph.naming import assign_names
from trtready.inputs import Arrays, Feed
from trtready.inputs.spool import Spool
from trtready.profiles.decoder import ENCODER
from trtready.profiles.state import states_of
from trtready.quantisation.watched import Watch, Watched
from trtready.report.precision import Loss, Measure

_NOTABLE = 0.1
_MOST_OWN_ROUNDING = 9
"""A float form that lies further from the model than this many limits, as variances, is not taken for that model."""

Pair = tuple[Feed, Arrays]
"""A sample, and the reference's outputs on it."""


class SampleError(RunError):
    """A model does not run on one of the samples."""

    def __init__(self, sample: Feed, error: RunError) -> None:
        super().__init__(f"{sample.label} of shape {', '.join(map(str, sample.shapes.values()))}: {error}")


def run_on(runner: Runner, sample: Feed, more: Arrays) -> Arrays:
    try:
        return runner.run(sample.arrays | more)
    except RunTimeout:  # That is no fault of the sample's.
        raise
    except RunError as error:
        raise SampleError(sample, error) from None


@dataclass
class Judge:
    """Holds copies of one model to that model. Their nodes must have kept its names."""

    setup: CheckSetup
    model: Model
    samples: Spool[Feed]
    provider: Provider = "cpu"
    given: Model | None = None
    """The model as it came, if that was quantised already. It is then the reference."""

    @cached_property
    def watch(self) -> Watch:
        return Watch(self.model)

    def losses(self, model: Model, activity: str = "") -> list[Loss]:
        """Return the losses of a copy that rounds as its types say, the worst first."""
        return self._judged(self._measured(model, activity))

    def losses_of(self, runner: Runner, tensors: Sequence[Watched], activity: str = "") -> list[Loss]:
        """Return the losses of anything that runs, in some of the watched tensors."""
        return self._judged(self._meters(runner, tensors, activity))

    def gaps(self, losses: Sequence[Loss]) -> list[str]:
        """Return what the verdict must say of the outputs that these losses leave out, and of their standard."""
        shown = {loss.tensor for loss in losses}
        measured = {tensor.output for tensor in self.watch.tensors if tensor.value.name in shown}
        blank = [tensor.output for tensor in self.watch.tensors if tensor.output not in measured | self._states]
        gaps = [f"{name!r} held no number on the held-back samples, so its loss is unknown" for name in blank[:1]]
        return [*gaps, *self._standard()]

    def _standard(self) -> list[str]:
        if self.given is not None and self._reference is self.model:
            return ["the loss is against the model's float form, and leaves out the rounding that the model came with"]
        raised = [
            (value / LIMITS[measure], f"{measure} of {value:.3g} on {tensor.value.name!r}")
            for (tensor, measure), value in self._own_rounding.items()
            if value > _NOTABLE * LIMITS[measure] and self._asked(tensor) is None
        ]
        return (
            [f"the rounding that the model came with is a {max(raised)[1]}, and the limit allows for it"]
            if raised
            else []
        )

    @cached_property
    def _reference(self) -> Model:
        return self.given if self.given is not None and self.watch.fits(self.given) else self.model

    @cached_property
    def _expected(self) -> Spool[Pair]:
        with self._runnable(self._reference, holds=False).loaded() as runner:
            pairs = ((sample, run_on(runner, sample, {})) for sample in self.samples)
            return Spool.write(self.setup.scratch(), pairs)

    @cached_property
    def _own_rounding(self) -> dict[tuple[Watched, Measure], float]:
        """How far a model that came quantised lies from its float form. No choice of layers can take that back."""
        meters = {} if self._reference is self.model else self._measured(self.model, "")
        return {(tensor, measure): value for tensor, meter in meters.items() for measure, value in meter.figures()}

    def _measured(self, model: Model, activity: str) -> dict[Watched, Meter]:
        _ = self._expected  # The two models are then never in memory together.
        with self._runnable(model, holds=True).loaded() as runner:
            return self._meters(runner, self.watch.tensors, activity)

    def _meters(self, runner: Runner, tensors: Sequence[Watched], activity: str) -> dict[Watched, Meter]:
        meters = {tensor: tensor.meter() for tensor in tensors}
        for index, (sample, want) in enumerate(self._expected):
            if activity:
                self.setup.listener(activity, index / len(self.samples))
            got = run_on(runner, sample, {key: array for key, array in want.items() if key not in sample.arrays})
            for tensor, meter in meters.items():
                meter.add(got[tensor.key], want[tensor.key], self._unpadded(tensor, sample, want[tensor.key]))
        return {tensor: meter for tensor, meter in meters.items() if meter.shows_something}

    def _judged(self, meters: Mapping[Watched, Meter]) -> list[Loss]:
        losses = [
            Loss(tensor.value.name, measure, value, self._limit(tensor, measure), meter.top1)
            for tensor, meter in meters.items()
            for measure, value in meter.figures()
        ]
        return sorted(losses, key=lambda loss: -loss.excess)

    def _runnable(self, model: Model, holds: bool) -> Runnable:
        assign_names(model)
        model = self.watch.exposed(model, holds)
        if any(variants.uses_type(model, dtype) for dtype in HALVES):
            model = variants.in_float32(model, HALVES)
        return self.setup.open("", variants.with_fixed_draws(model, variants.draw_keys(model)), self.provider)

    @cached_property
    def _limits(self) -> dict[str, float]:
        return by_output(self.setup.options.max_error, self.model.output_names, "--max-error")

    @cached_property
    def _states(self) -> set[str]:
        """The outputs that only the next step reads, where others are the answer."""
        states = {state.output for state in states_of(self.model)}
        return states if len(states) < len(self.model.output_names) else set()

    def _asked(self, tensor: Watched) -> float | None:
        return self._limits.get(tensor.output, self._limits.get(""))

    def _limit(self, tensor: Watched, measure: Measure) -> float:
        asked = self._asked(tensor)
        limit = LIMITS[measure] if asked is None else asked
        if tensor.is_second_view or (tensor.output in self._states and tensor.output not in self._limits):
            limit = max(limit, STATE_LIMIT)
        if asked is None and (own := self._own_rounding.get((tensor, measure))):
            power = power_of(measure)
            limit = round((limit**power + min(own**power, _MOST_OWN_ROUNDING * limit**power)) ** (1 / power), 4)
        return limit

    def _unpadded(self, tensor: Watched, sample: Feed, want: Array) -> Array | None:
        """Return the mask of tokens that count, if the tensor has a row for each token and an input masks some."""
        name = self._masks.get((tensor.value.shape or ())[:2])
        if name is None or want.ndim < (2 if tensor.is_label else 3):
            return None
        mask, length = sample.arrays[name], want.shape[1]
        return mask[:, -length:] != 0 if len(mask) == len(want) and 0 < length <= mask.shape[1] else None

    @cached_property
    def _masks(self) -> dict[Shape, str]:
        """The inputs whose zeros are surely padding, by the batch and length that they cover.

        A decoder's mask ends with the new tokens. Its encoder's mask says nothing about those.
        """
        masks: dict[Shape, str] = {}
        for value in self.model.graph.inputs:
            role = self.setup.sampler.roles[value.name]
            is_mask = role.reading.keeps or (role.kind == "mask" and "attention_mask" in value.name.lower())
            if is_mask and value.shape and value.rank == 2 and not ENCODER.search(value.name):
                masks[value.shape] = value.name
        if len(masks) == 1 and any(state.axis is not None for state in states_of(self.model)):
            (name,) = masks.values()
            tokens = (value for value in self.model.graph.inputs if not ENCODER.search(value.name))
            masks |= {value.shape[:2]: name for value in tokens if value.shape and value.rank in (2, 3)}
        return masks
