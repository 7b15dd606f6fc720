"""Timings for a terminal."""

from trtready.render.table import table
from trtready.render.text import plain
from trtready.report.timing import Benchmark, BenchResult, Point, Timing

_HEAD = ("", "", "min", "mean", "median", "p90", "p95", "p99", "enqueue", "with copies", "runs/s", "MiB", "speed-up")
_MOST_KERNELS = 20


def milliseconds(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def headline(benchmark: Benchmark) -> str:
    """An engine's first point, in one line."""
    point = benchmark.points[0]
    subject = point.subject
    if tokens := _tokens(benchmark):
        return f"{tokens}, on {benchmark.device}"
    against = f", {point.speedup:.2f} times the CUDA provider's speed" if point.speedup else ""
    against += f", against {milliseconds(point.float16.median)} ms in float16" if point.float16 else ""
    figures = f"median {milliseconds(subject.median)} ms, p99 {milliseconds(subject.p99)} ms"
    line = f"{figures}, {subject.throughput:,.0f} runs/s on {benchmark.device}{against}"
    return ". ".join(text.removesuffix(".") for text in (line, *subject.warnings))


def _tokens(benchmark: Benchmark) -> str:
    """A decoder's two times, or "" for another model."""
    times = {"to the first token": benchmark.first_token_ms, "per token": benchmark.per_token_ms}
    return " and ".join(f"{milliseconds(time)} ms {what}" for what, time in times.items() if time is not None)


def summary(result: BenchResult) -> str:
    benchmark = result.benchmark
    timings = [(point, timing) for point in benchmark.points for timing in (point.subject, point.baseline) if timing]
    remarks = [f"{point.label} {timing.label}: {text}".strip() for point, timing in timings for text in timing.warnings]
    remarks += [f"The engine takes {tokens}."] if (tokens := _tokens(benchmark)) else []
    for change in result.changes:
        verdict = "within the limit" if change.passed else "past the limit"
        times = f"from {milliseconds(change.before)} to {milliseconds(change.after)} ms"
        remarks.append(f"{change.label or 'The median'} went {times} ({change.slower:+.1%}): {verdict}.")
    heading = [f"{result.path} on {benchmark.device}. Times are in milliseconds.", f"Method: {benchmark.method}."]
    rows = table(_HEAD, [_row(*timing) for timing in timings], right=range(2, len(_HEAD)))
    kernels = [_kernels(point) for point in benchmark.points if point.layers]
    notes = "\n".join(map(plain, [*benchmark.notes, *remarks]))
    return "\n\n".join(filter(None, ["\n".join(map(plain, heading)), rows, *kernels, notes]))


def _kernels(point: Point) -> str:
    """The kernels that take longest."""
    total = sum(layer.ms for layer in point.layers) or 1
    slowest = sorted(point.layers, key=lambda layer: -layer.ms)[:_MOST_KERNELS]
    rows = [
        [plain(layer.name, 50), milliseconds(layer.ms), f"{layer.ms / total:.1%}", plain(", ".join(layer.nodes), 100)]
        for layer in slowest
    ]
    title = f"the slowest {len(slowest)} of {len(point.layers)} kernels"
    return table((f"{point.label}: {title}" if point.label else title, "mean", "share", "nodes"), rows, right=(1, 2))


def _row(point: Point, timing: Timing) -> list[str]:
    times = (timing.min, timing.mean, timing.median, timing.p90, timing.p95, timing.p99)
    return [
        point.label,
        timing.label + ", CUDA graph" * timing.cuda_graph,
        *map(milliseconds, (*times, timing.enqueue, timing.with_copies)),
        f"{timing.throughput:,.1f}",
        "" if timing.memory_mib is None else f"{timing.memory_mib:,.0f}",
        f"{point.speedup:.2f}x" if point.speedup and timing is point.subject else "",
    ]
