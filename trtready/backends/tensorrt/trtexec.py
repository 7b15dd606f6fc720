"""The command that builds the same engine with NVIDIA's own tool."""

import shlex

from trtready.backends.machine import Target
from trtready.options import Options
from trtready.report.findings import Profile

_COMPATIBILITY = {"ampere+": "ampere+", "same-compute-capability": "sameComputeCapability"}


def trtexec_line(
    target: Target, options: Options, profiles: list[Profile], model: str = "model.onnx", engine: str = "model.engine"
) -> str:
    """Quoted for a POSIX shell. TensorRT for RTX calls its tool `tensorrt_rtx`."""
    words = ["trtexec", "--stronglyTyped"] if target == "tensorrt" else ["tensorrt_rtx"]
    words += [f"--onnx={model}", f"--saveEngine={engine}"]
    for index, profile in enumerate(profiles):
        if len(profiles) > 1:
            words.append(f"--profile={index}")
        if profile:
            words += [f"--{end}Shapes={_shapes(profile, end)}" for end in ("min", "opt", "max")]
    words += [f"--staticPlugins={library}" for library in options.plugin]
    if options.device:
        words.append(f"--device={options.device}")
    if options.workspace is not None:
        words.append(f"--memPoolSize=workspace:{options.workspace}M")
    if options.optimization_level is not None:
        words.append(f"--builderOptimizationLevel={options.optimization_level}")
    if options.timing_cache and target == "tensorrt":
        words.append(f"--timingCacheFile={options.timing_cache}")
    if options.version_compatible:
        words.append("--versionCompatible")
    if options.hardware_compatible:
        words.append(f"--hardwareCompatibilityLevel={_COMPATIBILITY[options.hardware_compatible]}")
    if options.compute_capability:
        words.append("--computeCapabilities=" + ",".join(map(str, options.compute_capability)))
    if not options.tf32:
        words.append("--noTF32")
    return shlex.join(words)


def _shapes(profile: Profile, end: str) -> str:
    return ",".join(
        (f"'{name}'" if ":" in name else name) + ":" + ("x".join(map(str, getattr(ranges, end))) or "scalar")
        for name, ranges in profile.items()
    )
