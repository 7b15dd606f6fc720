"""How much of a model the checks reached."""

from dataclasses import dataclass, field


@dataclass
class Uncovered:
    """A use of a repair whose effect reached nothing that was compared."""

    rule: str
    node: str
    op: str
    reason: str


@dataclass
class Coverage:
    changes: int = 0
    """The number of places at which a repair was used."""
    uncovered: list[Uncovered] = field(default_factory=list)
    branches: int = 0
    """Two for each If in the original."""
    branches_forced: list[str] = field(default_factory=list)
    """Those that no input took, and that were compared with their condition overridden."""
    branches_missed: list[str] = field(default_factory=list)
    silent_outputs: dict[str, str] = field(default_factory=dict)
    """The outputs that never varied, each with what it always was."""
    gaps: list[str] = field(default_factory=list)
    """Every sentence with which the verdict names something unchecked."""
