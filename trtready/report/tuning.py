"""What `--tune` tried."""

from dataclasses import dataclass, field


@dataclass
class Candidate:
    """One form of the model that was tried."""

    rules: list[str]
    """The trades that it has. The first candidate has none."""
    kernels: int | None = None
    activation_bytes: int | None = None
    median_ms: float | None = None
    """The sum over the profiles, each at its opt shapes. None without a GPU."""
    kept: bool = False
    failure: str = ""
    """Why it was out of the running."""


@dataclass
class Tuning:
    timed: bool
    """Whether the candidates were timed. If not, the one with the leanest plan was kept."""
    candidates: list[Candidate] = field(default_factory=list)
