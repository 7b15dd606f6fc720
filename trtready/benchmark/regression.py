"""Hold a benchmark against a stored one."""

import re
from pathlib import Path

from trtready.errors import InputError
from trtready.report.codec import read_report
from trtready.report.timing import Benchmark, Change


def read_share(value: str | float) -> float:
    """`5%` and `5` both mean five per cent."""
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
    """Medians are compared at equal shapes. A point with no baseline is an error, since it could hide a regression."""
    changes = []
    for point in after.points:
        same = [old for old in before.points if old.shapes == point.shapes]
        if not same:
            raise InputError(f"the baseline has no timing for the shapes {point.shapes}: time the same shapes in both")
        old = next((old for old in same if old.label == point.label), same[0]).subject.median
        slower = point.subject.median / old - 1 if old else 0.0
        changes.append(Change(point.label, old, point.subject.median, slower, slower <= allowed))
    return changes
