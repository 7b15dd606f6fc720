"""Sets of inputs, and the readers of the user's own."""

from dataclasses import dataclass

from trtready.graph.dtypes import Array

Arrays = dict[str, Array]


@dataclass
class Feed:
    """One set of inputs, in the original model's types."""

    label: str
    arrays: Arrays
    real: bool = False
    steps: int = 0
    """For a model with state: how many steps follow, each on the outputs of the one before."""
    unusual: bool = False
    """Made up to reach a corner of the graph, at a scale that says nothing about real inputs."""

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: list(array.shape) for name, array in self.arrays.items()}
