"""The calls into TensorRT's Python bindings that differ between TensorRT 10, TensorRT 11 and TensorRT for RTX.

Layer attributes that only some releases have are marked in `readback/snapshot.py`. Which product is installed, and
which cards it supports, is in `backends/machine.py`. Only `trtready.Engine` makes a `Library` outside a child.
"""

import contextlib
import ctypes
import functools
import importlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trtready.backends.machine import INSTALL, MODULES, Gpu, Product, check_release, rtx_capabilities
from trtready.backends.tensorrt.layers import DROPPED_TARGETS, LAYER_LIST
from trtready.errors import InputError, MachineError
from trtready.options import Options, StrPath
from trtready.report import TITLES

_TYPE_NAMES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "FP4": "float4_e2m1fn",
    "E8M0": "float8_e8m0fnu",
}
RENAMED = "__"
"""The parser puts this before the name of an input that is also an output, since an engine's names are unique."""
_HEADING = 40
"""Some releases put a title before the layer list, in this many characters."""
_COMPATIBILITY = {"ampere+": "AMPERE_PLUS", "same-compute-capability": "SAME_COMPUTE_CAPABILITY"}


def type_name(dtype: Any) -> str:
    """The name of a TensorRT type in NumPy and ml_dtypes."""
    return _TYPE_NAMES.get(dtype.name, str(dtype.name).lower())


class Library:
    """One TensorRT, with its plugins loaded. TensorRT gives the reason for a failure only to its logger."""

    def __init__(self, target: Product, plugins: Sequence[StrPath]) -> None:
        try:
            trt = importlib.import_module(MODULES[target])
        except (ImportError, OSError, RuntimeError) as error:
            raise MachineError(f"{TITLES[target]} does not load ({error})", f"run `{INSTALL[target]}`") from None
        self.trt: Any = trt
        self.target = target
        self.version = str(trt.__version__)
        check_release(target, self.version)
        self.lines: list[str] = []
        self.errors: list[str] = []
        self.remarks: list[str] = []
        """The verbose messages that describe an engine."""
        lines, errors, remarks = self.lines, self.errors, self.remarks

        class Logger(trt.ILogger):  # type: ignore[name-defined,misc]
            def log(self, severity: Any, message: str) -> None:
                if severity.name != "VERBOSE":
                    lines.append(f"[{severity.name[0]}] {message}")
                if LAYER_LIST in message[:_HEADING] or DROPPED_TARGETS in message:
                    remarks.append(message)
                if severity.name in ("ERROR", "INTERNAL_ERROR"):
                    errors.append(message)

        self.logger = Logger()
        trt.init_libnvinfer_plugins(self.logger, "")
        for path in plugins:
            self.load_plugin(Path(path).resolve())

    def load_plugin(self, path: Path) -> None:
        """Load a plugin library. Older ones register themselves as they load, and newer ones export creators."""
        try:
            loaded = ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise InputError(f"--plugin {path.name} does not load: {error}") from None
        if hasattr(loaded, "getCreators") or hasattr(loaded, "getPluginCreators"):
            self.trt.get_plugin_registry().load_library(str(path))

    def forget_log(self) -> None:
        """Empty the log, which would grow without end in a long-lived program."""
        for messages in (self.lines, self.errors, self.remarks):
            messages.clear()

    def take_errors(self) -> list[str]:
        """The errors logged since the last call."""
        errors = list(self.errors)
        self.errors.clear()
        return errors

    @functools.cached_property
    def builder(self) -> Any:
        try:
            return self.trt.Builder(self.logger)
        except TypeError:
            reason = "; ".join(self.take_errors()) or "no GPU answers"
            raise MachineError(f"{TITLES[self.target]} cannot start ({reason})", "run `trtready doctor`") from None

    def new_network(self) -> Any:
        """A strongly typed network. Strong typing is optional in TensorRT 10, and always on elsewhere."""
        return self.builder.create_network(1 << int(self.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))

    def new_config(self, options: Options, gpu: Gpu | None) -> Any:
        """A builder config with the build options set."""
        trt = self.trt
        config = self.builder.create_builder_config()
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # Only then does the layer list say anything.
        if not options.tf32:
            config.clear_flag(trt.BuilderFlag.TF32)
        if options.workspace is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, int(options.workspace) << 20)
        if options.optimization_level is not None:
            config.builder_optimization_level = options.optimization_level
        if options.version_compatible:
            config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        if options.hardware_compatible:
            level = _COMPATIBILITY[options.hardware_compatible]
            if not hasattr(trt.HardwareCompatibilityLevel, level):
                raise MachineError(
                    f"TensorRT {self.version} has no --hardware-compatible {options.hardware_compatible}",
                    "install 10.9 or later, or use ampere+",
                )
            config.hardware_compatibility_level = getattr(trt.HardwareCompatibilityLevel, level)
        if self.target == "rtx" and (capabilities := rtx_capabilities(options, gpu)):
            config.num_compute_capabilities = len(capabilities)
            for index, capability in enumerate(capabilities):
                if not config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{capability}"), index):
                    raise InputError(f"--compute-capability {capability}: {'; '.join(self.take_errors())}")
        return config

    @contextlib.contextmanager
    def timing_cache(self, config: Any, file: StrPath | None) -> Iterator[None]:
        """Read the cache before a build and replace it whole afterwards. RTX times nothing while it builds."""
        if file is None or self.target == "rtx":
            yield
            return
        path = Path(file)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stored = path.read_bytes() if path.exists() else b""
        except OSError as error:
            raise InputError(f"--timing-cache {path}: {error.strerror}") from None
        cache = config.create_timing_cache(stored)
        if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):
            raise InputError(f"--timing-cache {path} is not a timing cache of this TensorRT and GPU: name a new file")
        yield
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as new:
            new.write(config.get_timing_cache().serialize())
        Path(new.name).chmod(0o644)
        Path(new.name).replace(path)

    def new_runtime(self, trusted: bool) -> Any:
        """A runtime. Only a `trusted` one loads version-compatible plans, since those carry code."""
        runtime = self.trt.Runtime(self.logger)
        if trusted:
            runtime.engine_host_code_allowed = True
        return runtime

    def new_runtime_config(self, engine: Any) -> Any:
        """What tells RTX to compile its kernels for a new shape at once, and not while general ones stand in."""
        if self.target != "rtx":
            return None
        runtime_config = engine.create_runtime_config()
        at_once = self.trt.DynamicShapesKernelSpecializationStrategy.EAGER
        runtime_config.dynamic_shapes_kernel_specialization_strategy = at_once
        return runtime_config

    def new_context(self, engine: Any, runtime_config: Any) -> Any:
        """An execution context, or None. It leaves out the detailed NVTX ranges, which slow down each launch.

        A context does not own its config, which must outlive it.
        """
        is_plain = runtime_config is None
        context = engine.create_execution_context() if is_plain else engine.create_execution_context(runtime_config)
        if context is not None and engine.profiling_verbosity == self.trt.ProfilingVerbosity.DETAILED:
            context.nvtx_verbosity = self.trt.ProfilingVerbosity.LAYER_NAMES_ONLY
        return context

    def inspect(self, engine: Any) -> str:
        """A loaded engine's layer list, in the format in which the builder logs it."""
        inspector = engine.create_engine_inspector()
        return str(inspector.get_engine_information(self.trt.LayerInformationFormat.ONELINE))

    def can_capture(self, context: Any, stream: int) -> bool:
        """Whether to try capturing a CUDA graph. Classic TensorRT cannot be asked, so it is always tried."""
        return self.target != "rtx" or bool(context.is_stream_capturable(stream))

    def aliased_input(self, engine: Any, output: str) -> str | None:
        """The input whose buffer an output must share, as a KV cache does. Releases before 10.15 have no aliases."""
        if not hasattr(engine, "get_aliased_input_tensor"):
            return None
        return engine.get_aliased_input_tensor(output) or None
