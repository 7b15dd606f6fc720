"""A parsed network as plain data."""

from dataclasses import dataclass
from typing import Any

from trtready.errors import TrtreadyError


class Unreadable(TrtreadyError):
    """A parsed network cannot be read back. The message names the layer."""


@dataclass(eq=False, slots=True)
class Tensor:
    """`dtype` is NumPy's name, and a dynamic dimension is -1."""

    name: str
    dtype: str
    shape: list[int]

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(slots=True)
class Weights:
    """Either the bytes themselves, or the file, offset and length where they lie."""

    dtype: str
    count: int
    data: bytes | tuple[str, int, int]


@dataclass(eq=False, slots=True)
class Layer:
    """`kind` is the name of its `LayerType`. Attributes keep TensorRT's names, with enumerations as text."""

    kind: str
    name: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    attributes: dict[str, Any]

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def optional(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def input(self, index: int = 0) -> Tensor:
        tensor = self.optional(index)
        if tensor is None:
            raise self.unreadable(f"it has no input {index}")
        return tensor

    def unreadable(self, why: str) -> Unreadable:
        return Unreadable(f"layer '{self.name}' ({self.kind}) cannot be read back: {why}")


@dataclass
class Network:
    inputs: list[Tensor]
    outputs: list[Tensor]
    layers: list[Layer]
