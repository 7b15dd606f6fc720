"""TensorRT's runtime: `Runtime`, `ICudaEngine` and `IExecutionContext`, as strict as NVIDIA documents them to be."""

import ctypes
import functools
import math
import os
import pickle
import signal
import traceback
import weakref
from types import SimpleNamespace

import numpy as np
import tensorrt_rtx as trt

from trtready.backends.tensorrt.layers import kernels_in

from .state import SimulatedGpu

ALIGNMENT = 256
NO_MEMORY = (
    "[defaultAllocator.cpp::allocate::64] Error Code 1: Cuda Runtime (In allocate at defaultAllocator.cpp:64)",
    "Error Code 2: OutOfMemory (Requested size was 1073741824 bytes.)",
)

Work = ctypes.CFUNCTYPE(None)
gpu = SimulatedGpu.of_this_process()
driver, cudart = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(os.environ["SIMULATED_GPU_CUDART"])
driver.simulated_allocate.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
driver.simulated_on_device.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
driver.simulated_check_stream.argtypes = [ctypes.c_void_p]
driver.simulated_enqueue.argtypes = [ctypes.c_void_p, Work, ctypes.c_int]
clock = ctypes.c_double.in_dll(driver, "simulated_clock")
being_timed = ctypes.c_int.in_dll(driver, "simulated_events_recorded")


class Refusal(Exception):
    """TensorRT logs these messages as errors, and returns None or False."""


def misuse(reason):
    return Refusal(f"Error Code 3: API Usage Error ({reason})")


def refuses_with(result):
    """Decorate a method, so that a `Refusal` reaches the logger and the caller gets `result`."""

    def decorate(method):
        @functools.wraps(method)
        def call(self, *arguments, **keywords):
            try:
                return method(self, *arguments, **keywords)
            except Refusal as refusal:
                for message in refusal.args:
                    self._logger.log(trt.ILogger.Severity.ERROR, message)
                return result
            except Exception:
                gpu.log("error", message=traceback.format_exc())
                raise

        return call

    return decorate


def _within(values, low, high):
    return len(values) == len(low) and all(a <= b <= c for a, b, c in zip(low, values, high, strict=True))


class InvalidDims:
    """TensorRT's answer for a shape that it cannot work out."""

    def __len__(self):
        return -1

    def __iter__(self):
        return iter(())


class Runtime:
    __slots__ = ("_logger", "engine_host_code_allowed")

    def __init__(self, logger):
        self._logger = logger

    @refuses_with(None)
    def deserialize_cuda_engine(self, plan):
        if error := cudart.cudaSetDevice(0):
            raise Refusal(f"Error Code 6: API Usage Error (CUDA initialization failure with error: {error}.)")
        file = gpu.record_of(bytes(plan))
        engine = Engine(self._logger, file) if file.exists() else None
        if engine is None or engine._failure == "load":
            raise Refusal("Error Code 1: Serialization (The engine plan file is not compatible with this runtime.)")
        weights = ctypes.c_void_p()
        if engine._failure == "memory_at_load" or driver.simulated_allocate(ctypes.byref(weights), len(bytes(plan)), 1):
            raise Refusal(*NO_MEMORY)
        weakref.finalize(engine, driver.cuMemFree_v2, weights)
        return engine


class RuntimeConfig:
    __slots__ = ("__weakref__", "dynamic_shapes_kernel_specialization_strategy")


class Engine:
    def __init__(self, logger, file):
        self._logger, self._key, self._settings = logger, file.name, gpu.settings
        self._record = pickle.loads(file.read_bytes())
        self._ports = self._record.ports
        planted = self._record.delivered or self._settings.all_engines
        self._fault = self._settings.fault if planted else ""
        self._failure = self._settings.failure if planted else ""
        self.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        self.num_io_tensors = len(self._ports)
        self.num_optimization_profiles = len(self._record.profiles)

    @functools.cached_property
    def _kernels(self):
        from .kernels import Kernels

        return Kernels(self._record, self._settings)

    @functools.cached_property
    def _operators(self):
        import onnx

        return {node.op_type for node in onnx.load_from_string(self._record.model).graph.node}

    def create_engine_inspector(self):
        return SimpleNamespace(get_engine_information=lambda layout: self._record.layer_list)

    def __iter__(self):
        return iter(self._ports)

    def get_tensor_name(self, index):
        return list(self._ports)[index]

    def get_tensor_mode(self, name):
        return trt.TensorIOMode.INPUT if self._ports[name].is_input else trt.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return getattr(trt.DataType, self._ports[name].dtype)

    def get_tensor_shape(self, name):
        return trt.Dims(self._ports[name].shape)

    def get_tensor_location(self, name):
        return trt.TensorLocation.HOST if self._ports[name].is_shape_input else trt.TensorLocation.DEVICE

    def get_tensor_format(self, name, profile_index=0):
        return trt.TensorFormat.CHW32 if self._failure == "packed" else trt.TensorFormat.LINEAR

    def is_shape_inference_io(self, name):
        return self._ports[name].is_shape_input

    def get_aliased_input_tensor(self, name):
        return self._ports[name].alias

    def get_tensor_profile_shape(self, name, profile_index):
        port = self._ports[name]
        shapes = [port.shape] * 3 if port.is_shape_input else self._record.profiles[profile_index][name]
        return [trt.Dims(shape) for shape in shapes]

    def get_tensor_profile_values(self, profile_index, name):
        assert self._ports[name].is_shape_input
        return self._record.profiles[profile_index][name]

    def create_runtime_config(self):
        return RuntimeConfig()

    @refuses_with(None)
    def create_execution_context(self, runtime_config=None):
        if self._failure == "memory_for_context":
            raise Refusal(*NO_MEMORY)
        return Context(self, runtime_config)


class Context:
    def __init__(self, engine, runtime_config):
        self.engine, self.active_optimization_profile = engine, 0
        self._logger, self._ports = engine._logger, engine._ports
        # A context does not own its runtime config, which must outlive it.
        self._runtime_config = runtime_config and weakref.ref(runtime_config)
        self._shapes = {name: port.shape for name, port in self._ports.items() if port.is_input}
        self._addresses, self._allocators = {}, {}
        run = weakref.WeakMethod(self._run_on_stream)  # With no cycle, a context is freed at once, as a real one is.
        self._work = Work(lambda: run()())  # A CUDA graph may call it later.
        self._stream, self._succeeded = 0, True
        self.profiler = None

    @property
    def _ranges(self):
        return self.engine._record.profiles[self.active_optimization_profile]

    def set_all_tensors_debug_state(self, flag):
        return True

    def set_debug_listener(self, listener):
        return True

    def is_stream_capturable(self, stream):
        return True

    @refuses_with(False)
    def set_optimization_profile_async(self, profile_index, stream_handle):
        if driver.simulated_check_stream(stream_handle) or profile_index >= self.engine.num_optimization_profiles:
            raise misuse(f"profile {profile_index} cannot be set on this stream")
        self.active_optimization_profile = profile_index
        return True

    @refuses_with(False)
    def set_input_shape(self, name, shape):
        low, _, high = self.engine.get_tensor_profile_shape(name, self.active_optimization_profile)
        if not _within(list(shape), low, high):
            raise misuse(f"the shape {list(shape)} of {name} does not satisfy the profile")
        self._shapes[name] = list(shape)
        return True

    @refuses_with(False)
    def set_tensor_address(self, name, memory):
        if memory % ALIGNMENT and not self._ports[name].is_shape_input:
            raise misuse(f"the address of {name} is not aligned")
        self._addresses[name] = memory
        return True

    def get_tensor_address(self, name):
        return self._addresses.get(name, 0)

    def set_output_allocator(self, name, output_allocator):
        assert isinstance(output_allocator, trt.IOutputAllocator)
        self._allocators[name] = output_allocator
        return True

    @refuses_with(InvalidDims())
    def get_tensor_shape(self, name):
        port = self._ports[name]
        if port.is_input or port.sized_by_data or -1 not in port.shape:
            return trt.Dims(self._shapes.get(name, port.shape))
        return trt.Dims(list(self._compute(self._read_inputs())[name].shape))

    @refuses_with(False)
    def execute_async_v3(self, stream_handle):
        if self._runtime_config and self._runtime_config() is None:
            raise misuse("the runtime config was destroyed before its context")
        capturable = self.engine._settings.capturable and not any(port.sized_by_data for port in self._ports.values())
        self._stream, self._succeeded = stream_handle, True
        if error := driver.simulated_enqueue(stream_handle, self._work, capturable):
            raise Refusal(f"Error Code 1: Cuda Runtime (error {error} on this stream)")
        return self._succeeded

    def _run_on_stream(self):
        self._succeeded = False
        self._succeeded = self._run()

    @refuses_with(False)
    def _run(self):
        engine, inputs = self.engine, self._read_inputs()
        if not being_timed.value:
            shapes = {name: list(value.shape) for name, value in inputs.items()}
            profile = self.active_optimization_profile
            gpu.log("run", engine=engine._key, delivered=engine._record.delivered, profile=profile, shapes=shapes)
        _fail_as_planted(engine._failure)
        outputs = self._compute(inputs)
        names = {"np": np, "inputs": inputs, "outputs": outputs, "ranges": self._ranges}
        names |= {"milliseconds": engine._settings.engine_ms, "operators": engine._fault and engine._operators}
        exec(engine._fault, names)
        for name, value in outputs.items():
            self._write_output(name, np.asarray(value, self._ports[name].numpy_type))
        clock.value += names["milliseconds"]
        if self.profiler:
            self._report_layers(names["milliseconds"])
        return True

    def _report_layers(self, milliseconds):
        """Share the run's time evenly among the kernels, those of other profiles too."""
        assert isinstance(self.profiler, trt.IProfiler)
        kernels = kernels_in(self.engine._record.layer_list)
        for kernel in kernels:
            self.profiler.report_layer_time(kernel.name, milliseconds / len(kernels))

    def _compute(self, inputs):
        kernels = self.engine._kernels
        try:
            return kernels.run(inputs)
        except Exception as error:  # The inputs do not suit the model.
            raise Refusal(f"Error Code 7: Internal Error ({' '.join(str(error).split())})") from None

    def _read_inputs(self):
        inputs = {}
        for name, shape in self._shapes.items():
            port, address = self._ports[name], self._addresses.get(name)
            if -1 in shape or not address:
                raise misuse(f"the shape or the address of {name} is not set")
            size = math.prod(shape) * np.dtype(port.numpy_type).itemsize
            if driver.simulated_on_device(address, size) == port.is_shape_input:
                raise misuse(f"{name} is in the wrong kind of memory, or its buffer is too small")
            inputs[name] = np.frombuffer(ctypes.string_at(address, size), port.numpy_type).reshape(shape)
            low, _, high = self._ranges[name]
            if port.is_shape_input and not _within(inputs[name].ravel(), low, high):
                raise misuse(f"the values of {name} do not satisfy the profile")
        return inputs

    def _write_output(self, name, value):
        address, alias = self._addresses.get(name, 0), self._ports[name].alias
        if alias and address != self._addresses[alias]:
            raise misuse(f"the output {name} must share the buffer of {alias}")
        if allocator := self._allocators.get(name):
            try:
                address = allocator.reallocate_output_async(name, address, value.nbytes or 1, ALIGNMENT, self._stream)
            except Exception:  # The bindings swallow what a callback raises.
                address = 0
            allocator.notify_shape(name, trt.Dims(list(value.shape)))
        if not address:
            raise misuse(f"the output {name} has no buffer")
        if not driver.simulated_on_device(address, value.nbytes):
            _fail_as_planted("run")
        ctypes.memmove(address, value.tobytes(), value.nbytes)


def _fail_as_planted(failure):
    if failure == "run":
        raise Refusal("Error Code 1: Cuda Runtime (an illegal memory access was encountered)")
    if failure == "memory_in_run":
        raise Refusal(*NO_MEMORY)
    if failure == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if failure == "hang":
        signal.pause()
