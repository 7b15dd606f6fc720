"""Findings as plain data. `Report` is what `report.json` holds."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trtready.report.coverage import Coverage
from trtready.report.engine import Engine as Engine
from trtready.report.findings import Basis, Blocker, Boundary, Comparison, Divergence, Profile, Repair, Stage
from trtready.report.precision import Precision
from trtready.report.state import Stateful
from trtready.report.timing import Benchmark
from trtready.report.tuning import Tuning
from trtready.version import __version__

SCHEMA_VERSION = 1
TITLES = {"tensorrt": "TensorRT", "rtx": "TensorRT for RTX"}
"""What each target is called in a sentence."""
Status = Literal["ready", "prepared", "blocked", "mismatch"]


@dataclass
class Source:
    """The model that was read, and its size before and after. `from_folder` is its path from the output folder."""

    path: str = ""
    from_folder: str = ""
    opset: int = 0
    nodes: int = 0
    prepared_opset: int = 0
    prepared_nodes: int = 0


@dataclass
class Report:
    """The result of `prepare`, `check` or `verify`."""

    schema_version: int = SCHEMA_VERSION
    status: Status = "prepared"
    verdict: str = ""
    machine_fault: str | None = None
    target: str = ""
    source: Source = field(default_factory=Source)
    folder: str | None = None
    stages: list[Stage] = field(default_factory=list)
    repairs: list[Repair] = field(default_factory=list)
    speedups: list[Repair] = field(default_factory=list)
    tuning: Tuning | None = None
    blockers: list[Blocker] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    inputs: list[Boundary] = field(default_factory=list)
    outputs: list[Boundary] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)
    dims: list[dict[str, list[int]]] = field(default_factory=list)
    proposed_dims: list[str] = field(default_factory=list)
    state: Stateful | None = None
    dim_bases: dict[str, Basis] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list)
    coverage: Coverage | None = None
    divergence: Divergence | None = None
    precision: Precision | None = None
    engine: Engine | None = None
    benchmark: Benchmark | None = None
    trtexec: str = ""
    provider_options: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=lambda: {"trtready": __version__})
    hashes: dict[str, str] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    cached: bool = False

    @property
    def exit_status(self) -> int:
        if self.status in ("blocked", "mismatch"):
            return 1
        return 3 if self.machine_fault else 0

    def stage(self, name: str) -> Stage | None:
        return next((stage for stage in self.stages if stage.name == name), None)
