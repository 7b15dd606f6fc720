"""The command that builds the same engine with NVIDIA's own tool."""

import shlex
from collections.abc import Collection

from trtready.backends.machine import Product
from trtready.backends.tensorrt.compat import RENAMED
from trtready.options import Options
from trtready.report.findings import Profile

_COMPATIBILITY = {"ampere+": "ampere+", "same-compute-capability": "sameComputeCapability"}


def trtexec_line(target: Product, options: Options, profiles: list[Profile], outputs: Collection[str] = ()) -> str:
    """The command, quoted for a POSIX shell. `outputs` names the model's, since the parser renames an input among them.

    TensorRT for RTX calls its tool `tensorrt_rtx`.
    """
    words = ["trtexec", "--stronglyTyped"] if target == "tensorrt" else ["tensorrt_rtx"]
    words += ["--onnx=model.onnx", "--saveEngine=model.engine"]
    for index, profile in enumerate(profiles):
        if len(profiles) > 1:
            words.append(f"--profile={index}")
        if profile:
            words += [f"--{end}Shapes={_shapes(profile, end, outputs)}" for end in ("min", "opt", "max")]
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


def _shapes(profile: Profile, end: str, outputs: Collection[str]) -> str:
    entries = []
    for name, ranges in profile.items():
        parsed_name = RENAMED + name if name in outputs else name
        quoted = f"'{parsed_name}'" if ":" in name else parsed_name
        sizes = "x".join(map(str, getattr(ranges, end)))
        entries.append(f"{quoted}:{sizes or 'scalar'}")
    return ",".join(entries)
