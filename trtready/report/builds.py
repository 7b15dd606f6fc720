"""The result of `build_all`."""

from dataclasses import dataclass, field
from typing import Literal

from trtready.report import SCHEMA_VERSION

Outcome = Literal["ready", "prepared", "blocked", "mismatch", "error"]


@dataclass
class Build:
    """One model at one precision for one GPU type. The status is its report's, or `error` if it could not finish."""

    name: str
    model: str
    precision: str | None
    gpu: str | None
    folder: str
    status: Outcome = "error"
    message: str = ""
    cached: bool = False
    seconds: float = 0.0
    engine_checked: bool = False
    engine_bytes: int | None = None
    median_ms: float | None = None
    node: str = ""
    gaps: list[str] = field(default_factory=list)
    """What a build that passed has left unchecked, as its verdict says it."""

    @property
    def passed(self) -> bool:
        return self.status in ("ready", "prepared")


@dataclass
class Summary:
    """What `summary.json` holds. Builds are in the plan's order."""

    plan: str
    folder: str
    builds: list[Build] = field(default_factory=list)
    seconds: float = 0.0
    schema_version: int = SCHEMA_VERSION

    @property
    def exit_status(self) -> int:
        return 0 if all(build.passed for build in self.builds) else 1
