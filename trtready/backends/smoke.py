"""Small real trials of the installed libraries, for `doctor`. Each runs in a child, and raises if it fails."""

import importlib

from trtready.backends.child import LibraryError
from trtready.backends.machine import Gpu, Product
from trtready.backends.tensorrt.compat import Library
from trtready.options import Options

CUDA_LIBRARIES = ("cudart", "cublas", "cublasLt", "cufft", "curand", "nvrtc", "cudnn")

# y = Relu(x), serialised, so that a broken onnx package is not blamed on a runtime.
RELU = bytes.fromhex(
    "08083a350a0e0a0178120179220452656c753a001201675a0f0a0178120a0a08080112040a020801"
    "620f0a0179120a0a08080112040a02080142040a001011"
)


def import_module(name: str) -> str:
    return str(importlib.import_module(name).__version__)


def load_tensorrt(target: Product) -> str:
    return Library(target, ()).version


def build_engine(target: Product, gpu: Gpu | None) -> None:
    """Build a one-node engine, and load it if there is a GPU."""
    library = Library(target, ())
    network = library.new_network()
    parser = library.trt.OnnxParser(network, library.logger)
    config = library.new_config(Options(), gpu)
    plan = library.builder.build_serialized_network(network, config) if parser.parse(RELU) else None
    if plan is None or (gpu and library.new_runtime(trusted=False).deserialize_cuda_engine(plan) is None):
        raise LibraryError("; ".join(library.take_errors()))


def missing_cuda_libraries() -> list[str]:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    missing = []
    for name in CUDA_LIBRARIES:
        try:
            load_nvidia_dynamic_lib(name)
        except (RuntimeError, OSError):
            missing.append(name)
    return missing


def run_on_provider(provider: str) -> None:
    """Run a one-node model. ONNX Runtime lists providers that cannot load, and then uses the CPU without an error."""
    import numpy as np
    import onnxruntime

    if provider not in onnxruntime.get_available_providers():
        raise LibraryError("this build of ONNX Runtime does not have it")
    if provider != "CPUExecutionProvider":
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(RELU, providers=[provider], enable_fallback=False)
    session.disable_fallback()
    if provider not in session.get_providers():
        raise LibraryError("it is listed, but does not load")
    if session.run(None, {"x": np.array([-1], np.float32)})[0].tolist() != [0]:
        raise LibraryError("it computes a wrong result")
