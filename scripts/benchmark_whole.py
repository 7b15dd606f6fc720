"""Time the whole of `trtready prepare` beside Polygraphy and the bare builder, in one run. Prints Markdown.

    python scripts/benchmark_whole.py peers MODEL...        # against fold, build and compare in Polygraphy
    python scripts/benchmark_whole.py precisions MODEL...   # --fp16 and --int8 against the default run

A MODEL is as for `benchmark.py`. The others build for the profiles that trtready used. `--int8` is timed where a
folder of samples named `calibration` lies beside the model. Linux only.
"""

import contextlib
import json
import mmap
import statistics
import sys
import tempfile
import threading
from pathlib import Path

from benchmark import BIN, Cost, case_of, measure, models_in, parser_for, row, weights_mib

from trtready.graph.files import open_model
from trtready.graph.load import load

ENDS = ("min", "opt", "max")
SLACK_MIB = 300
ROUNDS = 2
"""The peers table gives each tool's best time, and trtready's most memory."""
BARE_BUILD = """import json, sys, tensorrt_rtx as trt
logger = trt.Logger(trt.Logger.ERROR)
builder = trt.Builder(logger)
network, config = builder.create_network(0), builder.create_builder_config()
parser = trt.OnnxParser(network, logger)
assert parser.parse_from_file(sys.argv[1])
for ranges in json.loads(sys.argv[2]):
    profile = builder.create_optimization_profile()
    for name, ends in ranges.items():
        (profile.set_shape_input if ends["values"] else profile.set_shape)(name, ends["min"], ends["opt"], ends["max"])
    config.add_optimization_profile(profile)
open(sys.argv[3], "wb").write(builder.build_serialized_network(network, config))"""


class MemoryWatch(threading.Thread):
    """The most resident memory that this process's descendants hold together, apart from TensorRT's builder."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.mib, self.done = 0.0, threading.Event()

    def run(self) -> None:
        while not self.done.wait(0.04):
            with contextlib.suppress(OSError):
                self.mib = max(self.mib, self._below(Path("/proc/self")))

    def _below(self, process: Path) -> float:
        total = 0.0
        for number in (word for file in process.glob("task/*/children") for word in file.read_text().split()):
            child = Path("/proc", number)
            if b"build_child" not in (child / "cmdline").read_bytes():
                total += int((child / "statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20 + self._below(child)
        return total


def shape_words(shapes: dict[str, list[int]]) -> list[str]:
    return [f"{name}:[{','.join(map(str, shape))}]" for name, shape in shapes.items()]


def prepare(model: Path, folder: Path, timeout: float, *flags: object) -> tuple[Cost | None, dict]:
    """Return the run's time and its memory beside the builder, and its report. A mismatch is timed too."""
    case = case_of(model)
    command = [BIN / "trtready", "prepare", model, "-o", folder, "--target", "rtx", *case.get("flags", []), *flags]
    for index, end in enumerate(ENDS if case.get("profile") else ()):
        command += [f"--{end}-shapes", ",".join(shape_words({n: ends[index] for n, ends in case["profile"].items()}))]
    watch = MemoryWatch()
    watch.start()
    cost = measure(command, timeout, accepted=(0, 1))
    watch.done.set()
    return (Cost(cost.seconds, watch.mib), json.loads((folder / "report.json").read_text())) if cost else (None, {})


def polygraphy_job(model: Path, profiles: list[dict], folder: Path, timeout: float) -> float | None:
    """Fold, build with TensorRT for RTX, and compare the folded model with the original at the opt shapes."""

    def at(profile: dict, end: str) -> list[str]:
        return shape_words({name: ranges[end] for name, ranges in profile.items()})

    folded, profiles = folder / "folded.onnx", list(filter(None, profiles))
    ends = [word for profile in profiles for end in ENDS for word in (f"--trt-{end}-shapes", *at(profile, end))]
    given = ["--input-shapes", *at(profiles[0], "opt")] if profiles else []
    saved = ["--save-inputs", folder / "in.json", "--save-outputs", folder / "out.json"]
    loaded = ["--load-inputs", folder / "in.json", "--load-outputs", folder / "out.json", "--atol", "1e-3"]
    steps = [
        ["surgeon", "sanitize", model, "--fold-constants", "-o", folded],
        ["convert", folded, "--convert-to", "trt", "-o", folder / "model.engine", *ends],
        ["run", model, "--onnxrt", *given, *saved],
        ["run", folded, "--onnxrt", *loaded],
    ]
    total = 0.0
    for step in steps:
        if (cost := measure([BIN / "polygraphy", *step], timeout, POLYGRAPHY_USE_TENSORRT_RTX="1")) is None:
            return None
        total += cost.seconds
    return total


def allowed_mib(model: Path, report: dict) -> float:
    """The weights, twice the largest weight or tensor of the engine, and a fixed amount."""
    weights = [value.tensor.nbytes for node in load(open_model(model)).graph.walk() for value in node if value.tensor]
    largest = max([0, *weights, *(tensor["bytes"] for tensor in report["engine"]["largest_tensors"])])
    return weights_mib(model) + 2 * largest / 2**20 + SLACK_MIB


def one_round(model: Path, timeout: float) -> tuple[Cost | None, dict, float | None, float | None]:
    """Return trtready's cost and report, and the seconds of Polygraphy and of the bare builder."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ours, report = prepare(model, folder / "out", timeout)
        if not ours or not report["engine"]:
            return None, report, None, None
        theirs = polygraphy_job(model, report["profiles"], folder, timeout)
        build = [sys.executable, "-c", BARE_BUILD, model, json.dumps(report["profiles"]), folder / "bare.engine"]
        bare = measure(build, timeout) if theirs else None
    return ours, report, theirs, bare and bare.seconds


def peers_table(models: list[Path], timeout: float) -> None:
    head = ["Model", "trtready", "Polygraphy", "Speed-up", "Bare build", "Times that", "MiB", "MiB allowed"]
    row(*head, head=True)
    speedups = []
    for model in models:
        costs, (report, *_), *others = zip(*(one_round(model, timeout) for _ in range(ROUNDS)), strict=True)
        if not all(costs):
            row(model.parent.name, "no engine")
            continue
        ours = Cost(min(cost.seconds for cost in costs), max(cost.mib for cost in costs))
        theirs, bare = (min(filter(None, times), default=None) for times in others)
        speedups += [theirs / ours.seconds] if theirs else []
        row(
            model.parent.name,
            f"{ours.seconds:.1f}",
            *((f"{theirs:.1f}", f"{speedups[-1]:.1f}x") if theirs else ("no result", "")),
            *((f"{bare:.1f}", f"{ours.seconds / bare:.2f}") if bare else ("", "")),
            f"{ours.mib:,.0f}",
            f"{allowed_mib(model, report):,.0f}",
        )
    if speedups:
        print(f"\nGeometric mean: {statistics.geometric_mean(speedups):.1f}x. The least is {min(speedups):.1f}x.")


def precisions_table(models: list[Path], timeout: float) -> None:
    row("Model", "Default", "--fp16", "--int8", head=True)
    for model in models:
        samples = model.with_name("calibration")
        choices = [[], ["--fp16"], *[["--int8", "--calibration", samples]] * samples.exists()]
        with tempfile.TemporaryDirectory() as name:
            (usual, _), *others = (prepare(model, Path(name, "out"), timeout, *flags) for flags in choices)
        cells = [f"{cost.seconds / usual.seconds:.1f}x" if cost and usual else "no result" for cost, _ in others]
        row(model.parent.name, f"{usual.seconds:.1f}" if usual else "no result", *cells)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("table", choices=["peers", "precisions"])
    parser.add_argument("models", nargs="+", type=Path)
    args = parser.parse_args()
    with models_in(args.models) as models:
        (peers_table if args.table == "peers" else precisions_table)(models, args.timeout)


if __name__ == "__main__":
    main()
