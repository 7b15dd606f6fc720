"""Benchmark results. Every time is in milliseconds."""

from dataclasses import dataclass, field


@dataclass
class Timing:
    """One runtime on one set of shapes. On a GPU, the statistics are of device time without copies.

    `variation` is the standard deviation over the mean, and `throughput` counts runs per second.
    `enqueue` and `with_copies` are medians. `samples` are evenly spaced quantiles, for a histogram.
    """

    label: str
    runs: int
    min: float
    mean: float
    median: float
    p90: float
    p95: float
    p99: float
    max: float
    variation: float
    throughput: float
    enqueue: float | None = None
    with_copies: float | None = None
    memory_mib: float | None = None
    cuda_graph: bool = False
    samples: list[float] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass
class LayerTime:
    """One layer of an engine, with its mean time in a run under TensorRT's profiler."""

    name: str
    ms: float
    nodes: list[str] = field(default_factory=list)
    """The user's nodes that it covers, or the prepared model's where no report says what they stand for."""


@dataclass
class Point:
    """`subject` is the engine or the prepared model, and `baseline` the CUDA provider or the original.

    `speedup` is the ratio of their medians. `label` names the point in a sweep, as in `batch=4`.
    """

    label: str
    shapes: dict[str, list[int]]
    subject: Timing
    baseline: Timing | None = None
    speedup: float | None = None
    layers: list[LayerTime] = field(default_factory=list)
    """In running order, if they were asked for."""
    float16: Timing | None = None
    """Beside a quantised engine: that of the same model in float16."""


@dataclass
class Benchmark:
    """What was timed, how and where. `prepare` times one point, and a sweep several."""

    method: str
    device: str
    on_gpu: bool = False
    points: list[Point] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    first_token_ms: float | None = None
    """For a decoder: the engine's median on a prompt with no past."""
    per_token_ms: float | None = None
    """For a decoder: the engine's median on one step with a past."""


@dataclass
class Change:
    """One point against a stored baseline. `slower` is a share of the baseline's median: 0.05 means 5%."""

    label: str
    before: float
    after: float
    slower: float
    passed: bool


@dataclass
class BenchResult:
    """The result of `bench`. As JSON, it serves as a later run's `--baseline`."""

    schema_version: int
    path: str
    benchmark: Benchmark
    changes: list[Change] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return 0 if all(change.passed for change in self.changes) else 1
