import numpy as np
import onnx
import pytest

from trtready.backends.machine import Machine
from trtready.backends.timing import Method, Samples, measure
from trtready.benchmark import NotTimed, benchmark_cpu, benchmark_engine
from trtready.benchmark.regression import compare, read_baseline, read_share
from trtready.benchmark.statistics import point, summarise
from trtready.errors import InputError
from trtready.options import Options
from trtready.report import Report
from trtready.report.codec import to_json
from trtready.report.timing import Benchmark, BenchResult
from trtready.serialised import SerialisedModel


class SimulatedStream:
    """A queue with a clock of its own. It tests the order of the harness's calls, and says nothing of a GPU."""

    handle = 7

    def __init__(self, compute, launch):
        self.compute, self.launch, self.host, self.device = compute, launch, 0.0, 0.0

    def enqueue(self, handle):
        assert handle == self.handle
        self.host += self.launch
        self.device = max(self.device, self.host) + self.compute

    def new_event(self):
        return []

    def record(self, event):
        self.device = max(self.device, self.host)
        event[:] = [self.device]

    def between(self, start, end):
        self.host = max(self.host, end[0])
        return (end[0] - start[0]) * 1000

    def timing(self, method):
        return summarise("engine", measure(self.enqueue, self, method, lambda: self.host))


def test_launch_cost_hides_behind_the_run_before():
    timing = SimulatedStream(compute=1e-3, launch=2e-4).timing(Method())
    assert (timing.median, timing.enqueue) == pytest.approx((1.0, 0.2))
    assert timing.throughput == pytest.approx(1000, rel=1e-3)
    assert (timing.runs >= 3000, len(timing.samples), timing.warnings) == (True, 200, [])


def test_a_slow_engine_still_runs_ten_times():
    assert SimulatedStream(compute=2.0, launch=1e-4).timing(Method()).runs == 10


def test_a_launch_bound_run_is_called_so():
    (warning,) = SimulatedStream(compute=1e-5, launch=1e-3).timing(Method(seconds=0.1)).warnings
    assert "Launching" in warning


def test_figures_of_a_known_series():
    timing = summarise("engine", Samples([*range(100, 0, -1)], [0.1], seconds=5, with_copies=[3, 1, 2]))
    assert (timing.min, timing.mean, timing.median, timing.max) == (1, 50.5, 50.5, 100)
    assert (timing.p90, timing.p95, timing.p99, timing.throughput, timing.with_copies) == (90, 95, 99, 20, 2)
    assert "noisy (variation 57.2%)" in timing.warnings[0]


def timed(median, batch=1, on_gpu=True):
    subject = summarise("engine", Samples([median], seconds=1))
    return Benchmark("method", "card", on_gpu, [point("", {"x": np.zeros(batch)}, subject, None)])


@pytest.mark.parametrize(("median", "status"), [(0.5, 0), (1.04, 0), (1.06, 1)])
def test_only_a_regression_past_the_limit_fails(median, status):
    changes = compare(timed(1.0), timed(median), read_share("5%"))
    assert BenchResult(1, "engine", timed(median), changes).exit_status == status


def test_other_shapes_are_no_baseline():
    with pytest.raises(InputError, match="no timing for the shapes"):
        compare(timed(1.0), timed(1.0, batch=2), 0.05)


def test_a_baseline_is_a_report_or_a_bench_result_from_a_gpu(tmp_path):
    for result in (Report(benchmark=timed(2.0)), BenchResult(1, "engine", timed(2.0))):
        (tmp_path / "report.json").write_text(to_json(result))
        assert read_baseline(tmp_path) == timed(2.0)
    (tmp_path / "report.json").write_text(to_json(Report(benchmark=timed(2.0, on_gpu=False))))
    with pytest.raises(InputError, match="no timing of an engine"):
        read_baseline(tmp_path / "report.json")


def serialise(body, folder):
    text = f'<ir_version: 10, opset_import: ["": 18]> g (float[4] x) => (float[4] y) {{ {body} }}'
    return SerialisedModel(onnx.parser.parse_model(text).SerializeToString(), folder)


def test_the_cpu_benchmark_is_labelled_and_survives_an_original_that_does_not_run(workers, tmp_path):
    good, bad, feed = (
        serialise("y = Relu(x)", tmp_path),
        serialise("y = Absent(x)", tmp_path),
        {"x": np.zeros(4, np.float32)},
    )
    both = benchmark_cpu(workers.runtime, good, good, feed, feed)
    assert (both.on_gpu, "not the engine" in both.method, both.points[0].speedup > 0) == (False, True, True)
    alone = benchmark_cpu(workers.runtime, bad, good, feed, feed)
    assert (alone.points[0].baseline, len(alone.notes)) == (None, 1)
    with pytest.raises(NotTimed, match="does not run on the CPU"):
        benchmark_cpu(workers.runtime, good, bad, feed, feed)


def test_an_engine_is_not_timed_without_a_gpu(tmp_path):
    with pytest.raises(NotTimed, match="no card"):
        benchmark_engine(Machine("rtx", None, "no card"), tmp_path / "model.engine", None, {}, Options())
