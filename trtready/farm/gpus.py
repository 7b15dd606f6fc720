"""GPU types as a plan names them: a card, such as `L4`, or a compute capability, such as `8.9`."""

import re
from dataclasses import dataclass

from trtready.backends.machine import Gpu, dotted
from trtready.option_values import capability

# Known cards by compute capability. With this, TensorRT for RTX builds for a card that is not there.
_CAPABILITIES = {
    75: r"T4|RTX-?20[5-8]0\b.*",
    80: r"A100\b.*|A30",
    86: r"A2|A10|A10G|A16|A40|RTX-?A[0-9]{4}|RTX-?30[5-9]0\b.*",
    89: r"L4|L20|L40|L40S|RTX-?40[5-9]0\b.*",
    90: r"G?H[12]00\b.*|H20",
    100: r"G?B200",
    120: r"RTX-?50[5-9]0\b.*",
}


@dataclass(frozen=True)
class GpuType:
    """`name` is empty for a bare capability, and `capability` is None for a card that is not in the table."""

    name: str
    capability: int | None

    @classmethod
    def read(cls, value: object) -> "GpuType":
        try:
            return cls("", capability(value))
        except ValueError:
            if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9 _-]{0,63}", value.strip()):
                raise ValueError("expected a card such as L4, or a compute capability such as 8.9") from None
        name = "-".join(_words(value))
        return cls(name, next((n for n, cards in _CAPABILITIES.items() if re.fullmatch(cards, name)), None))

    def __str__(self) -> str:
        return self.name or dotted(self.capability or 0)

    @property
    def slug(self) -> str:
        return self.name or f"sm{self.capability}"

    def is_called(self, name: str) -> bool:
        """Whole words count, so that `L4` is no `L40`, and `A100` is an `NVIDIA A100-SXM4-80GB`."""
        return bool(self.name) and set(_words(self.name)) <= set(_words(name))

    def matches(self, gpu: Gpu) -> bool:
        return self.is_called(gpu.name) if self.name else gpu.capability == self.capability


def _words(name: str) -> list[str]:
    words = re.findall(r"[A-Z0-9]+", re.sub(r"RTX(?=[A0-9])", "RTX ", name.upper()))
    return [word for word in words if word not in ("NVIDIA", "GEFORCE", "TESLA")] or words
