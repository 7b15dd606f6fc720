"""Copy an `INetworkDefinition` as plain data. Runs in the builder's child."""

import bisect
import ctypes
import os
from pathlib import Path
from typing import Any

from trtready.backends.tensorrt.compat import type_name
from trtready.backends.tensorrt.readback.network import Layer, Network, Tensor, Unreadable, Weights

_WINDOW = "padding_mode pre_padding post_padding stride_nd"
_CONVOLUTION = f"kernel bias kernel_size_nd num_output_maps num_groups dilation_nd {_WINDOW}"

# The class and attributes of each kind of layer that has any. A `?` marks those that may be unset or absent.
CLASSES = {
    "ACTIVATION": ("IActivationLayer", "type alpha beta"),
    "ASSERTION": ("IAssertionLayer", "message"),
    "ATTENTION_INPUT": ("IAttentionInputLayer", ""),
    "CONCATENATION": ("IConcatenationLayer", "axis"),
    "CONDITION": ("IConditionLayer", "conditional"),
    "CONDITIONAL_INPUT": ("IIfConditionalInputLayer", "conditional"),
    "CONDITIONAL_OUTPUT": ("IIfConditionalOutputLayer", "conditional"),
    "CONSTANT": ("IConstantLayer", "weights"),
    "CONVOLUTION": ("IConvolutionLayer", _CONVOLUTION),
    "CUMULATIVE": ("ICumulativeLayer", "op exclusive reverse"),
    "DECONVOLUTION": ("IDeconvolutionLayer", _CONVOLUTION),
    "DEQUANTIZE": ("IDequantizeLayer", "axis block_shape?"),
    "EINSUM": ("IEinsumLayer", "equation"),
    "ELEMENTWISE": ("IElementWiseLayer", "op"),
    "FILL": ("IFillLayer", "operation alpha beta"),
    "GATHER": ("IGatherLayer", "mode axis num_elementwise_dims"),
    "GRID_SAMPLE": ("IGridSampleLayer", "interpolation_mode sample_mode align_corners"),
    "ITERATOR": ("IIteratorLayer", "loop axis reverse"),
    "KV_CACHE_UPDATE": ("IKVCacheUpdateLayer", "cache_mode update_form?"),
    "LOOP_OUTPUT": ("ILoopOutputLayer", "loop kind axis"),
    "LRN": ("ILRNLayer", "window_size alpha beta k"),
    "MATRIX_MULTIPLY": ("IMatrixMultiplyLayer", "op0 op1"),
    "NMS": ("INMSLayer", "bounding_box_format topk_box_limit"),
    "NORMALIZATION": ("INormalizationLayer", "axes epsilon num_groups is_v2?"),
    "ONE_HOT": ("IOneHotLayer", "axis"),
    "PADDING": ("IPaddingLayer", "pre_padding_nd post_padding_nd"),
    "POOLING": ("IPoolingLayer", f"type window_size_nd average_count_excludes_padding {_WINDOW}"),
    "QUANTIZE": ("IQuantizeLayer", "axis block_shape?"),
    "RECURRENCE": ("IRecurrenceLayer", "loop"),
    "REDUCE": ("IReduceLayer", "op axes keep_dims"),
    "RESIZE": (
        "IResizeLayer",
        "scales resize_mode coordinate_transformation selector_for_single_pixel nearest_rounding "
        "exclude_outside cubic_coeff",
    ),
    "REVERSE_SEQUENCE": ("IReverseSequenceLayer", "batch_axis sequence_axis"),
    "ROTARY_EMBEDDING": ("IRotaryEmbeddingLayer", "interleaved rotary_embedding_dim"),
    "SCALE": ("IScaleLayer", "mode scale shift power channel_axis"),
    "SCATTER": ("IScatterLayer", "mode axis"),
    "SHUFFLE": ("IShuffleLayer", "first_transpose reshape_dims second_transpose zero_is_placeholder"),
    "SLICE": ("ISliceLayer", "mode start shape stride axes"),
    "SOFTMAX": ("ISoftMaxLayer", "axes metadata"),
    "TOPK": ("ITopKLayer", "op k axes"),
    "TRIP_LIMIT": ("ITripLimitLayer", "loop kind"),
    "UNARY": ("IUnaryLayer", "op metadata"),
}
ATTENTION = "norm_op mask causal_kind? normalization_quantize_scale key_value_lengths? query_form? key_value_form?"

_SMALL = 1024
_BITS = {"int4": 4, "float4_e2m1fn": 4}
_MOST_DIMS = 8


def snapshot(trt: Any, network: Any, folder: Path) -> Network:
    """`folder` holds the parsed model and its weights."""
    reader = _Reader(trt, folder)
    return Network(
        [reader.tensor(network.get_input(index)) for index in range(network.num_inputs)],
        [reader.tensor(network.get_output(index)) for index in range(network.num_outputs)],
        [reader.layer(network.get_layer(index)) for index in range(network.num_layers)],
    )


class _Reader:
    def __init__(self, trt: Any, folder: Path) -> None:
        self._trt = trt
        self._mappings = _mappings(folder)
        # The bindings hand out one object for one pointer, for as long as that object lives.
        self._tensors: dict[Any, Tensor] = {}
        self._constructs: dict[Any, int] = {}

    def tensor(self, tensor: Any) -> Tensor:
        if tensor not in self._tensors:
            shape = _dims(tensor.shape)
            if shape is None:
                raise Unreadable(f"TensorRT gives tensor '{tensor.name}' no rank, so it cannot be read back")
            self._tensors[tensor] = Tensor(tensor.name, type_name(tensor.dtype), shape)
        return self._tensors[tensor]

    def layer(self, layer: Any) -> Layer:
        kind = self._trt.ILayer.type.fget(layer).name
        inputs = [tensor and self.tensor(tensor) for tensor in map(layer.get_input, range(layer.num_inputs))]
        outputs = [self.tensor(layer.get_output(index)) for index in range(layer.num_outputs)]
        attributes = {}
        if kind in CLASSES:
            layer.__class__ = getattr(self._trt, CLASSES[kind][0])
            attributes = self._attributes(layer, CLASSES[kind][1])
        if kind == "ATTENTION_INPUT":
            attributes = self._attributes(layer.attention, ATTENTION)
            if attributes["causal_kind"] is None:
                attributes["causal_kind"] = "UPPER_LEFT" if layer.attention.causal else "NONE"
            inputs += [value for value in attributes.values() if isinstance(value, Tensor)]
        return Layer(kind, layer.name, inputs, outputs, attributes)

    def _attributes(self, owner: Any, names: str) -> dict[str, Any]:
        attributes: dict[str, Any] = {}
        for name in names.split():
            try:
                attributes[name.rstrip("?")] = self._plain(getattr(owner, name.rstrip("?")))
            except (AttributeError, RuntimeError):
                if not name.endswith("?"):
                    raise
                attributes[name[:-1]] = None
        return attributes

    def _plain(self, value: Any) -> Any:
        trt = self._trt
        if value is None or isinstance(value, int | float | str | list):
            return value
        if isinstance(value, trt.Dims):
            return _dims(value)
        if isinstance(value, trt.Permutation):
            return [value[index] for index in range(_MOST_DIMS)]
        if isinstance(value, trt.ITensor):
            return self.tensor(value)
        if isinstance(value, trt.ILoop | trt.IIfConditional):
            return self._constructs.setdefault(value, len(self._constructs))
        if isinstance(value, trt.Weights):
            kind = type_name(value.dtype)
            size = (value.size * (_BITS.get(kind) or int(value.dtype.itemsize) * 8) + 7) // 8
            return self._weights(kind, value.size, _address(value), size)
        if hasattr(value, "ctypes"):
            return self._weights(value.dtype.name, value.size, value.ctypes.data, value.nbytes)
        return value.name

    def _weights(self, kind: str, count: int, address: int, size: int) -> Weights:
        if size > _SMALL and (at := bisect.bisect(self._mappings, address, key=lambda mapping: mapping[0])):
            start, end, offset, file = self._mappings[at - 1]
            if address + size <= end:
                return Weights(kind, count, (file, offset + address - start, size))
        return Weights(kind, count, ctypes.string_at(address, size) if size else b"")


def _dims(dims: Any) -> list[int] | None:
    count = dims.__len__()  # It is -1 for dimensions that are not set, which len() refuses.
    return [dims[index] for index in range(count)] if count >= 0 else None


def _mappings(folder: Path) -> list[tuple[int, int, int, str]]:
    """The parser maps weights files, so an address says where in which file its weights lie. Only Linux tells."""
    table, prefix = Path("/proc/self/maps"), f"{folder.resolve()}/"
    mappings = []
    for line in os.fsdecode(table.read_bytes()).split("\n") if table.exists() else []:
        fields = line.split(maxsplit=5)
        if len(fields) == 6 and fields[5].startswith(prefix) and "w" not in fields[1] and Path(fields[5]).exists():
            start, end = (int(number, 16) for number in fields[0].split("-"))
            mappings.append((start, end, int(fields[2], 16), fields[5].removeprefix(prefix)))
    return mappings


class _NativeWeights(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int32), ("values", ctypes.c_void_p), ("count", ctypes.c_int64))


def _address(weights: Any) -> int:
    """The bindings hide the data of types that NumPy lacks. pybind11 keeps the C++ object after the Python header."""
    native = _NativeWeights.from_address(ctypes.c_size_t.from_address(id(weights) + object.__basicsize__).value)
    if (native.type, native.count) != (int(weights.dtype), weights.size):
        raise Unreadable(f"this TensorRT's {type_name(weights.dtype)} weights cannot be read back")
    return int(native.values or 0)
