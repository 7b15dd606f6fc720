"""The engine that was built, and what TensorRT's layer list says of it."""

from dataclasses import dataclass, field
from typing import Literal

Arithmetic = Literal[
    "float32",
    "float16",
    "bfloat16",
    "int8",
    "fp8",
    "fp4",
    "int8_weights",
    "fp8_weights",
    "int4_weights",
    "fp4_weights",
    "expanded_weights",
    "unknown",
]
"""What a product really runs in. With `..._weights` it is in floating point, and dequantises the weights as it reads
them. With `expanded_weights` another kernel writes them out in floating point on every run."""

EIGHT_BIT = ("int8", "fp8")
_COSTS = ("kernels", "activation_bytes", "host_round_trips")
_GAINS = ("fused_attentions", "eight_bit_products")


@dataclass
class Kernel:
    """One kernel of an engine."""

    name: str
    kind: Literal["attention", "product", "other"]
    """A product is a convolution or a matrix product. An attention is a fused one, with both its products."""
    runs_in: Arithmetic | None = None
    """Set for a product or an attention."""
    nodes: list[str] = field(default_factory=list)
    """The nodes of the prepared model that it covers. A node may be spread over several kernels."""
    outputs: list[str] = field(default_factory=list)
    """The tensors that it writes, such as `float16[-1,512]`."""
    origins: list[str] = field(default_factory=list)
    """The nodes of the user's model that `nodes` stand for."""


@dataclass
class LargeTensor:
    """A tensor that a kernel writes, at the profile's max shapes."""

    node: str
    """The node of the user's model that makes it."""
    type: str
    shape: list[int]
    bytes: int


@dataclass
class Miss:
    """Something in the engine that costs time or memory, and that a leaner one would not have."""

    kind: Literal["attention", "weights", "loop", "cache", "repair"]
    count: int
    cause: str
    cure: str = ""
    """Empty where there is none."""
    nodes: list[str] = field(default_factory=list)
    """In the user's model."""


@dataclass
class Engine:
    """An engine, where it can run, and what it holds. What TensorRT did not say in a known format is None."""

    builder: str
    version: str
    runs_on: str
    bytes: int
    gpu: str | None = None
    compute_capabilities: list[int] = field(default_factory=list)
    activation_bytes: int | None = None
    weight_bytes: int | None = None
    profile: int = 0
    """The optimisation profile that takes the most activation memory. The figures below are those of its plan."""
    kernels: int | None = None
    attentions: int | None = None
    fused_attentions: int | None = None
    host_round_trips: int | None = None
    """The places at which the GPU's work waits for a size or a condition to be copied to the host."""
    round_trips_in_loops: int | None = None
    """Those of them that are made on every pass of a loop."""
    products: dict[str, int] | None = None
    """The number of product kernels, by what they run in."""
    layers: list[Kernel] | None = None
    """The kernels, in running order."""
    largest_tensors: list[LargeTensor] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    shared_buffers: dict[str, str] = field(default_factory=dict)
    """By input, the output that must be given the same buffer, because a cache is updated in place."""

    @property
    def eight_bit_products(self) -> int:
        return sum((self.products or {}).get(kind, 0) for kind in EIGHT_BIT)

    def worse_than(self, other: "Engine") -> list[str]:
        """Return the names of the figures in which this engine is known to be the worse of the two."""
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in _COSTS}
        pairs |= {name: (getattr(other, name), getattr(self, name)) for name in _GAINS}
        return [name for name, (low, high) in pairs.items() if None not in (low, high) and low > high]
