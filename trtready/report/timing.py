"""Benchmark results."""

from dataclasses import dataclass


@dataclass
class Benchmark:
    """What was timed, how and where."""

    method: str
    device: str
