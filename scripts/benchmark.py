"""Time trtready's graph work beside the folding of Polygraphy, onnxslim and onnxsim, in one run. Prints Markdown.

    pip install ".[peers]"
    python scripts/benchmark.py MODEL...

A MODEL is an .onnx file, or a folder that holds model.onnx. If a case.json lies beside it, its "profile"
({input: [min, opt, max]}) and "flags" are used. Linux only.
"""

import argparse
import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

BIN = Path(sys.executable).parent
MEMORY_CAP = 16 << 30
LARGE_MIB = 300
ONNXSIM = """import sys, onnx, onnxsim
model, _ = onnxsim.simplify(sys.argv[1])
onnx.save(model, sys.argv[2], save_as_external_data=len(sys.argv) > 3)"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    mib: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} / {self.mib:,.0f}"


def measure(command: list[object], timeout: float, accepted: tuple[int, ...] = (0,), **environment: str) -> Cost | None:
    """Wall time, and the peak resident memory of the largest process. None if it fails or runs out of time."""
    os.sync()  # No tool waits for what the one before it wrote.
    started = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=os.environ | environment
    )
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    timer = threading.Timer(timeout, process.kill)
    timer.start()
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    timer.cancel()
    process.returncode = os.waitstatus_to_exitcode(status)
    return Cost(seconds, usage.ru_maxrss / 1024) if process.returncode in accepted else None


def case_of(model: Path) -> dict:
    beside = model.with_name("case.json")
    return json.loads(beside.read_text()) if beside.exists() else {}


def weights_mib(model: Path) -> float:
    return sum(path.stat().st_size for path in model.parent.glob(f"{model.name}*")) / 2**20


def graph_commands(model: Path, out: Path) -> dict[str, list[object]]:
    external = weights_mib(model) > 2000
    ours = [
        "prepare",
        model,
        "-o",
        out,
        "--no-build",
        "--no-verify",
        "--no-benchmark",
        *case_of(model).get("flags", []),
    ]
    fold = ["surgeon", "sanitize", model, "--fold-constants", "-o", out]
    return {
        "trtready": [BIN / "trtready", *ours],
        "Polygraphy": [BIN / "polygraphy", *fold, *["--save-external-data"] * external],
        "onnxslim": [BIN / "onnxslim", model, out],
        "onnxsim": [sys.executable, "-c", ONNXSIM, model, out, *["external"] * external],
    }


def graph_table(models: list[Path], repeats: int, timeout: float) -> None:
    tools = list(graph_commands(models[0], Path()))
    row("Model", "MiB", *tools, "Speed-up", "Share of memory", head=True)
    speedups, large, shares = [], [], []
    for model in models:
        runs: dict[str, list[Cost | None]] = {tool: [] for tool in tools}
        for _ in range(repeats):
            for tool in tools:
                if runs[tool] and (runs[tool][0] is None or runs[tool][0].seconds > 10):
                    continue
                with tempfile.TemporaryDirectory() as folder:
                    runs[tool].append(measure(graph_commands(model, Path(folder, "out.onnx"))[tool], timeout))
        ours, *peers = best = [min(filter(None, runs[tool]), key=lambda c: c.seconds, default=None) for tool in tools]
        ratios = ["", ""]
        if ours and (finished := list(filter(None, peers))):
            speedups.append(min(peer.seconds for peer in finished) / ours.seconds)
            shares.append(ours.mib / min(peer.mib for peer in finished))
            large += speedups[-1:] if weights_mib(model) > LARGE_MIB else []
            ratios = [f"{speedups[-1]:.1f}x", f"{shares[-1]:.2f}"]
        row(model.parent.name, f"{weights_mib(model):.0f}", *(cost or "no result" for cost in best), *ratios)
    mean = statistics.geometric_mean
    print(
        f"\nGeometric means: {mean(speedups):.1f}x the fastest peer, in {mean(shares):.2f} of the leanest one's memory."
    )
    print(
        f"The least speed-up is {min(speedups):.1f}x."
        + (f" Over {LARGE_MIB} MiB: {mean(large):.1f}x." if large else "")
    )


def row(*cells: object, head: bool = False) -> None:
    print(f"| {' | '.join(map(str, cells))} |" + (f"\n|{'---|' * len(cells)}" if head else ""), flush=True)


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each process")
    return parser


@contextlib.contextmanager
def models_in(paths: list[Path]) -> Iterator[list[Path]]:
    """Yield the files, and work in a folder of our own meanwhile: some peers leave files where they run."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Every tool gets its bytecode.
    models = [(path / "model.onnx" if path.is_dir() else path).absolute() for path in paths]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield models


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--repeats", type=int, default=2, help="runs of each tool that takes under 10 s")
    args = parser.parse_args()
    with models_in(args.models) as models:
        graph_table(models, args.repeats, args.timeout)


if __name__ == "__main__":
    main()
