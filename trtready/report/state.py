"""A model's state, which its caller feeds back from one step to the next."""

from dataclasses import dataclass, field


@dataclass
class StatePair:
    input: str
    output: str
    axis: int | None = None
    """The axis along which a cache grows. None for a state that keeps its size."""


@dataclass
class Stateful:
    pairs: list[StatePair] = field(default_factory=list)
    steps: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    """For a decoder, the input shapes at which the "first token" and each "next token" are timed."""


FIRST_TOKEN, NEXT_TOKEN = "first token", "next token"
