"""From samples to figures and warnings, with trtexec's thresholds."""

import numpy as np

from trtready.backends.tensorrt.loaded import Feed
from trtready.backends.timing import Samples
from trtready.report.timing import Point, Timing

_NOISY = 0.025
"""The standard deviation, as a share of the mean, above which a run is noisy."""
_LAUNCH_BOUND = 0.8
"""The time to enqueue, as a share of the median, above which a run is launch-bound."""
_KEPT = 200
"""How many quantiles the report keeps for its histogram."""


def summarise(label: str, samples: Samples) -> Timing:
    times = np.array(samples.compute)
    # A percentile is always a time that was really measured.
    p90, p95, p99 = np.percentile(times, [90, 95, 99], method="inverted_cdf").tolist()
    ranks = np.linspace(0, len(times) - 1, min(len(times), _KEPT))
    kept = np.sort(times)[ranks.round().astype(int)]
    timing = Timing(
        label=label,
        runs=len(times),
        min=float(times.min()),
        mean=float(times.mean()),
        median=float(np.median(times)),
        p90=p90,
        p95=p95,
        p99=p99,
        max=float(times.max()),
        variation=float(times.std() / times.mean()) if times.any() else 0.0,
        throughput=len(times) / samples.seconds,
        enqueue=float(np.median(samples.enqueue)) if samples.enqueue else None,
        with_copies=float(np.median(samples.with_copies)) if samples.with_copies else None,
        memory_mib=samples.memory_mib,
        cuda_graph=samples.cuda_graph,
        samples=[float(f"{value:.5g}") for value in kept],
    )
    if timing.enqueue is not None:
        if timing.variation > _NOISY:
            timing.warnings.append(
                f"The run was noisy (variation {timing.variation:.1%}): free the GPU, or lock its clocks."
            )
        if timing.enqueue > _LAUNCH_BOUND * timing.median:
            timing.warnings.append("Launching takes nearly as long as computing, so the GPU may wait for the host.")
    return timing


def point(label: str, feed: Feed, subject: Timing, baseline: Timing | None) -> Point:
    speedup = baseline.median / subject.median if baseline and subject.median else None
    return Point(label, {name: list(array.shape) for name, array in feed.items()}, subject, baseline, speedup)
