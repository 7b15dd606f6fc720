"""Watch the real parser and builder, and record what each plan holds, so that `runtime.py` can run it."""

import os
import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path

from trtready.backends.tensorrt.compat import type_name
from trtready.backends.tensorrt.layers import LAYER_LIST

from .state import SimulatedGpu

SIZE_INPUT = {"FILL": 0, "LOOP_OUTPUT": 1, "NMS": 0, "NON_ZERO": 0, "RESIZE": 1, "SHUFFLE": 1, "SLICE": 2, "TOPK": 1}
"""For each kind of layer that has one, the input whose values decide the size of the output."""


@dataclass
class Port:
    """An input or output of an engine."""

    dtype: str
    """The name of its `DataType`."""
    numpy_type: str
    shape: list
    is_input: bool
    is_shape_input: bool = False
    sized_by_data: bool = False
    alias: str | None = None
    """The input whose buffer an output must share."""


@dataclass
class Record:
    """What a plan holds."""

    ports: dict
    profiles: list
    """For each profile, each input's min, opt and max."""
    tf32: bool
    delivered: bool
    model: bytes
    """The ONNX file, with its weights inside."""
    network: bytes | None
    """The parser's network as an ONNX model, if it can be read back."""
    half_tensors: set
    """The float16 tensors of that network, which it holds in float32."""
    layer_list: str
    """As the builder logged it."""


def patch(trt):
    from . import runtime

    trt.Runtime, trt.ICudaEngine, trt.IExecutionContext = runtime.Runtime, runtime.Engine, runtime.Context
    if runtime.gpu.settings.oldest_calls:
        del runtime.Engine.get_aliased_input_tensor, trt.INormalizationLayer.is_v2
    # The bindings cannot be asked for these later. A process works on one network at a time.
    last = {}

    def watch(owner, method, watcher):
        real = getattr(owner, method)

        def watched(self, *arguments):
            result = real(self, *arguments)
            watcher(result, self, *arguments)
            return result

        setattr(owner, method, watched)

    real_build = trt.Builder.build_serialized_network

    def build(builder, network, config):
        logger, lists = builder.logger, [""]
        real_log = logger.log

        def log(severity, message):
            lists.extend([message] * (LAYER_LIST in message[:40]))
            real_log(severity, message)

        logger.log = log
        try:
            plan = real_build(builder, network, config)
        finally:
            del logger.log
        if plan is not None:
            _record(trt, plan, builder, network, config, lists[-1], **last)
        return plan

    watch(trt.OnnxParser, "parse_from_file", lambda _, parser, path: last.update(source=Path(os.fsdecode(path))))
    watch(trt.OnnxParser, "parse", lambda _, parser, content: last.update(source=bytes(content)))
    watch(trt.Builder, "create_network", lambda *_: runtime.driver.simulated_hold_card())
    watch(trt.Builder, "create_builder_config", lambda *_: last.update(profiles=[]))
    watch(trt.IBuilderConfig, "add_optimization_profile", lambda _, config, profile: last["profiles"].append(profile))
    trt.Builder.build_serialized_network = build


def _record(trt, plan, builder, network, config, layer_list, source, profiles):
    gpu = SimulatedGpu.of_this_process()
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    ranges = [{tensor.name: _range(tensor, profile) for tensor in inputs} for profile in profiles or [None]]
    ports = {tensor.name: _input(tensor, ranges) for tensor in inputs}
    sized_by_data = _sized_by_data(trt, network, inputs)
    for tensor in map(network.get_output, range(network.num_outputs)):
        late = tensor.name in sized_by_data and -1 in tensor.shape
        ports[tensor.name] = _port(tensor, list(tensor.shape), False, sized_by_data=late)
    for layer in map(network.get_layer, range(network.num_layers)):
        if trt.ILayer.type.fget(layer).name == "KV_CACHE_UPDATE":
            ports[layer.get_output(0).name].alias = layer.get_input(0).name
    tf32 = config.get_flag(trt.BuilderFlag.TF32)
    delivered = isinstance(source, Path) and source.name == "model.onnx"
    record = Record(
        ports, ranges, tf32, delivered, _with_weights(source), *_read_back(trt, builder, network), layer_list
    )
    file = gpu.record_of(bytes(plan))
    if delivered or not file.exists():
        file.write_bytes(pickle.dumps(record))
    outputs = [name for name, port in ports.items() if not port.is_input]
    gpu.log("build", engine=file.name, delivered=delivered, outputs=outputs, profiles=ranges, tf32=tf32)


def _port(tensor, shape, is_input, **rest):
    return Port(tensor.dtype.name, type_name(tensor.dtype), shape, is_input, **rest)


def _range(tensor, profile):
    if tensor.is_shape_tensor:
        return [list(values) for values in profile.get_shape_input(tensor.name)]
    if -1 in tensor.shape:
        return [list(shape) for shape in profile.get_shape(tensor.name)]
    return [list(tensor.shape)] * 3


def _input(tensor, ranges):
    """An engine's dimension is static if it has one size in all profiles."""
    if tensor.is_shape_tensor:
        return _port(tensor, list(tensor.shape), True, is_shape_input=True)
    shapes = [shape for profile in ranges for shape in profile[tensor.name]]
    return _port(tensor, [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=True)], True)


def _sized_by_data(trt, network, inputs):
    """The names of the tensors whose size is not known before a run."""
    data = {tensor.name for tensor in inputs if not tensor.is_shape_tensor}
    sized = set()
    for layer in map(network.get_layer, range(network.num_layers)):
        kind = trt.ILayer.type.fget(layer).name
        reads = [tensor and tensor.name for tensor in map(layer.get_input, range(layer.num_inputs))]
        writes = [layer.get_output(index).name for index in range(layer.num_outputs)]
        if (sized if kind == "SHAPE" else data).intersection(reads):
            data.update(writes)
        size = dict(enumerate(reads)).get(SIZE_INPUT.get(kind))
        if size in data or sized.intersection(reads):
            sized.update(writes)
    return sized


def _with_weights(source):
    if isinstance(source, bytes):
        return source
    import onnx

    return onnx.load(source).SerializeToString()


def _read_back(trt, builder, network):
    """The network as an ONNX model with its weights inside, and the names of its float16 tensors."""
    from trtready.backends.tensorrt.readback.snapshot import snapshot
    from trtready.backends.tensorrt.readback.translate import write_model

    logger = builder.logger
    logger.log = lambda *_: None  # Reading a layer's attributes logs errors that are no part of the build.
    try:
        with tempfile.TemporaryDirectory() as folder:
            plain = snapshot(trt, network, Path(folder))
            write_model(plain, Path(folder, "network.onnx"))
            halves = {tensor.name for layer in plain.layers for tensor in layer.outputs if tensor.dtype == "float16"}
            return Path(folder, "network.onnx").read_bytes(), halves
    except Exception:  # The product's own readback reports why.
        return None, set()
    finally:
        del logger.log
