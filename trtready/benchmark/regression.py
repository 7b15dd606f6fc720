"""Compare a benchmark with a stored baseline."""

import re
from pathlib import Path

from trtready.errors import InputError
from trtready.report.codec import read_report
from trtready.report.timing import Benchmark, Change


def read_share(value: str | float) -> float:
    """A percentage as a fraction: `5%` and `5` both give 0.05."""
    match = re.fullmatch(r"\s*([0-9]{1,6}(?:\.[0-9]+)?)\s*%?\s*", str(value))
    if not match:
        raise InputError(f"--max-regression {value!r}: expected a percentage such as 5%")
    return float(match[1]) / 100


def read_baseline(path: Path) -> Benchmark:
    """Read a `report.json`, the folder that holds one, or the output of `bench --json`."""
    stored = read_report(path / "report.json" if path.is_dir() else path).benchmark
    if stored is None or not stored.on_gpu or not stored.points:
        raise InputError(f"{path} holds no timing of an engine: make a baseline on a GPU, with `trtready bench --json`")
    return stored


def compare(before: Benchmark, after: Benchmark, allowed: float) -> list[Change]:
    """The change in each point's median. A point with no baseline at its shapes is an error, not a pass."""
    changes = []
    for point in after.points:
        same = [old for old in before.points if old.shapes == point.shapes]
        if not same:
            raise InputError(f"the baseline has no timing for the shapes {point.shapes}: time the same shapes in both")
        closest = next((old for old in same if old.label == point.label), same[0])
        was, now = closest.subject.median, point.subject.median
        slower = now / was - 1 if was else 0.0
        changes.append(Change(point.label, was, now, slower, slower <= allowed))
    return changes
