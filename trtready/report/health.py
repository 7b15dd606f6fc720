"""What `doctor` found."""

from dataclasses import dataclass, field
from typing import Literal

Condition = Literal["works", "absent", "problem"]


@dataclass
class Finding:
    """`absent` is no fault on this machine, such as cuDNN where there is no GPU. `fix` is a command or a step."""

    subject: str
    condition: Condition
    detail: str
    fix: str = ""


@dataclass
class Health:
    """The result of `doctor`. `verdict` says what `prepare` can do here."""

    verdict: str
    findings: list[Finding] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return 3 if any(finding.condition == "problem" for finding in self.findings) else 0
