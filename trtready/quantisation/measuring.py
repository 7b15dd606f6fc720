"""The one pass over the calibration samples."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from trtready.backends.onnxruntime import Provider
from trtready.checks import variants
from trtready.checks.feeds import real_feeds
from trtready.checks.setup import CheckSetup
from trtready.graph import Model
from trtready.inputs import Feed
from trtready.inputs.calibration import Calibration
from trtready.precision import ranges
from trtready.quantisation.judge import SampleError, run_on
from trtready.quantisation.layers import Layer
from trtready.quantisation.statistics import Statistics, Taps


@dataclass(frozen=True)
class Measured:
    ranges: ranges.Ranges
    """Those of every tensor, which decide what may be float16."""
    statistics: dict[Layer, Statistics]
    unchecked: set[Layer]
    """The layers in branches and loops that no held-back sample reaches, so that their loss would not be measured."""

    def obstacle(self, layer: Layer) -> str:
        """Return why the samples do not allow a layer to be quantised, if they do not."""
        if not self.statistics[layer].count:
            return "no sample reached it"
        if not self.statistics[layer].is_moderate:
            return "its input was huge or not finite on some sample"
        return "no held-back sample reached it" if layer in self.unchecked else ""


def measure(
    setup: CheckSetup, model: Model, layers: Sequence[Layer], calibration: Calibration, provider: Provider
) -> Measured:
    """Run the samples one at a time. Raises RunError."""
    samples, unchecked = calibration.measured, {layer for layer in layers if layer.graph is not model.graph}
    probe, folder = ranges.Probe(model), setup.scratch() / "rows"
    folder.mkdir(exist_ok=True)
    taps = Taps(probe.model, layers, len(samples), folder)
    runnable = variants.with_fixed_draws(probe.model, variants.draw_keys(probe.model))
    ends = np.array(-np.inf, np.float32)
    with setup.open("", runnable, provider).loaded() as runner:
        for index, sample in enumerate(samples):
            setup.listener("Calibrating", index / len(samples))
            outputs = run_on(runner, sample, taps.feed())
            ends = np.fmax(ends, outputs[ranges.OUTPUT])
            taps.read(outputs)
        for feed in _other_inputs(setup, next(iter(samples))):
            with suppress(SampleError):
                ends = np.fmax(ends, run_on(runner, feed, taps.feed())[ranges.OUTPUT])
        for sample in calibration.held_back:
            if not unchecked:
                break
            unchecked -= taps.reached(run_on(runner, sample, taps.feed()))
    return Measured(probe.read([ends]), taps.statistics, unchecked)


def _other_inputs(setup: CheckSetup, sample: Feed) -> list[Feed]:
    """Return what else float16 must hold: the user's inputs, and the longest sums that the CPU can afford."""
    points = setup.sampler.affordable()
    longest = sorted(points, key=lambda pair: setup.sampler.cost.work(pair[1]))[-1:]
    return [*real_feeds(setup), *(setup.sampler.stretched(sample, *point) for point in longest)]
