"""An engine's layer list, read from the text that the builder logs and the engine inspector prints.

The text is no API. Where it is not in the known format, there is no list.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from trtready.backends.tensorrt.faults import nodes_of
from trtready.report.engine import Arithmetic, Engine, Kernel

LAYER_LIST = "Layers:\n"
"""How the message that lists the layers starts."""
DROPPED_TARGETS = "will not be able to run on target(s):"
"""Words of the message in which the RTX builder says that it has left some cards out."""

_LAYER = re.compile(
    r"(?P<name>.*?), LayerType: (?P<type>\w+)"
    r"(?:, Inputs: (?P<inputs>.*?)(?:, Constants: (?P<constants>.*?))?, Outputs: (?P<outputs>\[.*?\}\]|\[\]))?"
    r"(?P<rest>.*?)(?:, Metadata: (?P<metadata>.*))?",
    re.DOTALL,
)
_TENSOR = re.compile(r"\{ Name: (.*?), (?:Location: \w+, )?Dimensions: \[([-\d,]*)\].*?Datatype: ([^,}]*)", re.DOTALL)
_TYPES = {
    "float32": "Float|FP32",
    "float16": "Half|FP16",
    "bfloat16": "BFloat16|BF16",
    "int8": "Int8",
    "int4": "Int4",
    "fp8": "FP8",
    "fp4": r"FP4\w*",
}
_FLOATS: tuple[Arithmetic, ...] = ("float32", "float16", "bfloat16")
_NARROW: tuple[Arithmetic, ...] = ("int8", "fp8", "fp4")
_WEIGHTS_ONLY: dict[str, Arithmetic] = {
    "int8": "int8_weights",
    "fp8": "fp8_weights",
    "int4": "int4_weights",
    "fp4": "fp4_weights",
}
_PRODUCTS = ("gemm", "correlation", "deconv", "conv")
_COMPILED_KERNELS = (*_PRODUCTS, "kgen", "fusion", "runtime_fusion", "runtime_function", "maxpool", "avgpool")
"""The graph compiler's layer types, which are in lower case. Its others are events, jumps and sums on the host."""
_NO_KERNELS = ("Constant", "NoOp", "TrainStation", "ShapeHostToDevice", "DeviceToShapeHost")
"""Every other layer type of TensorRT's own is a kernel."""


@dataclass(frozen=True)
class _Tensor:
    name: str
    dims: str
    dtype: str


@dataclass(frozen=True)
class _Layer:
    name: str
    type: str
    inputs: list[_Tensor]
    constants: list[_Tensor]
    outputs: list[_Tensor]
    nodes: list[str]
    details: str
    """Its tactic, stream and parameters."""
    profile: int | None
    """The optimisation profile, if a name in the layer shows it."""

    @property
    def is_kernel(self) -> bool:
        return self.type in _COMPILED_KERNELS if self.type.islower() else self.type not in _NO_KERNELS

    @property
    def is_round_trip(self) -> bool:
        return self.type == "DeviceToShapeHost" or (self.type == "copy" and self.name.startswith("copy_d2h"))

    @property
    def region(self) -> str:
        """The part of the network that the graph compiler took as a whole, or the layer's own name outside one."""
        found = re.search(r"_(myl\d+)_\d+$", self.name)
        return found[1] if found else self.name

    @property
    def operations(self) -> str:
        """What a generated kernel does, as its name spells it: `FcAddAdd`."""
        found = re.match(r"__myl_([A-Za-z]+)_", self.name)
        return found[1] if found else ""

    @property
    def is_attention(self) -> bool:
        return self.type == "kgen" and bool(re.match(r"_?gem[mv]_mha", self.name))

    @property
    def is_product(self) -> bool:
        of_its_own = re.search("Convolution|Deconvolution|Gemm|MatrixMultiply", self.type)
        return bool(self.type in _PRODUCTS or of_its_own or re.search("Fc|Corr|Conv|Deco|Gemm", self.operations))


def with_log(engine: Engine, log: Sequence[str], layer_list: str) -> Engine:
    """Return the engine with its memory from one build's log, and with its kernels if the layer list can be read."""
    activations = _numbers(log, "Total Activation Memory")
    most = max(activations, default=None)
    profile = 0 if most is None else activations.index(most)
    weights = max(_numbers(log, "Total Weights Memory"), default=None)
    engine = replace(engine, activation_bytes=most, weight_bytes=weights, profile=profile)
    layers = _of_profile(_read(layer_list), profile)
    if not layers:
        return engine
    kernels = _kernels(layers)
    products = Counter(str(kernel.runs_in) for kernel in kernels if kernel.kind == "product")
    return replace(
        engine,
        kernels=len(kernels),
        fused_attentions=sum(kernel.kind == "attention" for kernel in kernels),
        host_round_trips=sum(layer.is_round_trip for layer in layers),
        round_trips_in_loops=sum(layers[index].is_round_trip for index in _in_loops(layers)),
        products=dict(sorted(products.items())),
        layers=kernels,
    )


def kernels_in(layer_list: str) -> list[Kernel]:
    """Return the kernels of all profiles."""
    return _kernels(_read(layer_list))


def dropped_capabilities(messages: Iterable[str]) -> set[int]:
    """Return the compute capabilities for which the RTX builder says that the engine is of no use."""
    lists = [message.partition(DROPPED_TARGETS)[2].partition("because")[0] for message in messages]
    return {int(number) for listed in lists for number in re.findall(r"\bsm_?(\d+)", listed)}


def _numbers(log: Sequence[str], title: str) -> list[int]:
    return [int(found[1]) for line in log if (found := re.search(rf"{title}: (\d+)", line))]


def _read(text: str) -> list[_Layer]:
    """Return the layers, or none if any of them is in an unknown format."""
    listed = re.split(r"\n\n(?:I/O Tensors|Bindings):", text)[0]
    layers = []
    for entry in f"\n{listed}".split("\nName: ")[1:]:
        found = _LAYER.fullmatch(entry.rstrip("\n"))
        if found is None:
            return []
        inputs, constants, outputs = (_tensors(found[side] or "") for side in ("inputs", "constants", "outputs"))
        marked = re.search(r" \[profile (\d+)\]", entry)
        nodes = list(dict.fromkeys(nodes_of(found["metadata"] or "")))
        profile = int(marked[1]) if marked else None
        layers.append(_Layer(found["name"], found["type"], inputs, constants, outputs, nodes, found["rest"], profile))
    return layers if any(layer.outputs for layer in layers) else []


def _tensors(text: str) -> list[_Tensor]:
    return [_Tensor(name, dims, _type_name(described)) for name, dims, described in _TENSOR.findall(text)]


def _type_name(described: str) -> str:
    """Return the type in a description such as "Half" or "Row major linear FP16 format"."""
    named = (name for name, words in _TYPES.items() if re.search(rf"\b(?:{words})\b", described, re.IGNORECASE))
    return next(named, described.strip().lower())


def _of_profile(layers: list[_Layer], profile: int) -> list[_Layer]:
    """Return one profile's layers. Profiles are listed in turn, and all but the first mark some of their names."""
    marked = {layer.region: layer.profile for layer in layers if layer.profile}
    chosen, current = [], 0
    for layer in layers:
        current = marked.get(layer.region, current)
        if current == profile:
            chosen.append(layer)
    return chosen


def _in_loops(layers: list[_Layer]) -> set[int]:
    """Return the places of the layers that lie between a jump backwards and its target."""
    places = {layer.name: index for index, layer in enumerate(layers)}
    inside: set[int] = set()
    for index, layer in enumerate(layers):
        for target in re.findall(r"JumpTarget\w*: (.*?)(?=, JumpTarget|$)", layer.details, re.DOTALL):
            inside.update(range(places.get(target, index), index))
    return inside


def _kernels(layers: list[_Layer]) -> list[Kernel]:
    expanded: set[str] = set()
    kernels = []
    for layer in (layer for layer in layers if layer.is_kernel):
        outputs = [f"{tensor.dtype}[{tensor.dims}]" for tensor in layer.outputs]
        kernel = Kernel(layer.name, "other", None, layer.nodes, outputs)
        if layer.is_attention:
            kernel.kind, kernel.runs_in = "attention", _operand_type(layer)
        elif layer.is_product:
            kernel.kind, kernel.runs_in = "product", _product_type(layer, expanded)
        elif _expands_weights(layer, expanded):
            expanded.update(tensor.name for tensor in layer.outputs)
        kernels.append(kernel)
    return kernels


def _expands_weights(layer: _Layer, expanded: set[str]) -> bool:
    """Whether the kernel reads nothing but weights, of which some are or were quantised."""
    quantised = any(tensor.dtype in _WEIGHTS_ONLY for tensor in layer.constants)
    return all(tensor.name in expanded for tensor in layer.inputs) and (quantised or bool(layer.inputs))


def _product_type(layer: _Layer, expanded: set[str]) -> Arithmetic:
    if any(tensor.name in expanded for tensor in layer.inputs):
        return "expanded_weights"
    operands = _operand_type(layer)
    if operands in _NARROW and not re.search("CastMul.*(Fc|Corr)", layer.operations):
        return operands
    for tensor in layer.constants:
        if tensor.dtype in _WEIGHTS_ONLY:
            return _WEIGHTS_ONLY[tensor.dtype]
    return _first_type([*layer.inputs, *layer.constants, *layer.outputs], _FLOATS)


def _operand_type(layer: _Layer) -> Arithmetic:
    return _first_type([*layer.inputs, *layer.constants], (*_FLOATS, *_NARROW))


def _first_type(tensors: list[_Tensor], wanted: tuple[Arithmetic, ...]) -> Arithmetic:
    return next((kind for tensor in tensors for kind in wanted if tensor.dtype == kind), "unknown")
