"""Meet people who come from trtexec and Polygraphy."""

import re
from collections.abc import Sequence

_DEFAULT = "that is what trtready does anyway"
_TIMING = "timing follows trtexec's default method; see `trtready bench --help`"
_EQUALS = {
    "onnx": "give the model as an argument: trtready prepare MODEL",
    "saveEngine": "use -o DIR, and the engine is DIR/model.engine",
    "loadEngine": "use `trtready bench ENGINE`, or `trtready verify DIR`",
    "loadInputs": "use --inputs FILE, with an .npz file",
    "best": "use --fp16, or --int8 with --calibration",
    "calib": "strongly typed engines take no calibration cache, so give the samples with --calibration FILE",
    "memPoolSize": "use --workspace SIZE",
    "staticPlugins": "use --plugin LIB.so",
    "dynamicPlugins": "use --plugin LIB.so",
    "hardwareCompatibilityLevel": "use --hardware-compatible ampere+",
    "computeCapabilities": "use --compute-capability 8.9",
    "layerPrecisions": "use --keep-fp32 PATTERN",
    "layerOutputTypes": "use --keep-fp32 PATTERN",
    "precisionConstraints": "use --keep-fp32 PATTERN, which is always obeyed",
    "inputIOFormats": "use --io-precision fp16",
    "outputIOFormats": "use --io-precision fp16",
    "batch": "use --dim batch=N, or --dynamic-batch",
    "maxBatch": "use --dim batch=1:N, or --dynamic-batch",
    "skipInference": "use --no-verify --no-benchmark",
    "buildOnly": "use --no-verify --no-benchmark",
    "exportTimes": "the times are in report.json",
    "exportOutput": "the errors of each output are in report.json",
    "dumpOutput": "the errors of each output are in report.json",
    "useDLACore": "trtready does not build for DLA",
    "markDebug": "use --outputs NAMES",
    **dict.fromkeys(("stronglyTyped", "explicitBatch", "useCudaGraph", "noDataTransfers"), _DEFAULT),
    **dict.fromkeys(("warmUp", "duration", "iterations", "avgRuns", "percentile", "useSpinWait"), _TIMING),
    **dict.fromkeys(("noCudaGraph", "noSpinWait", "includeDataTransfers", "streams", "infStreams"), _TIMING),
}


def explain_flag(flag: str) -> str | None:
    """Our equal of a trtexec flag that we do not have."""
    name = flag.lstrip("-")
    if name in _EQUALS:
        return f"{flag} is trtexec's: {_EQUALS[name]}"
    if re.fullmatch(r"[a-z]+([A-Z][a-z0-9]*)+", name):
        return f"{flag} looks like a flag of trtexec's, and has no equal here: report.json has a trtexec line for it"
    return None


def join_shape_lists(arguments: Sequence[str]) -> list[str]:
    """Polygraphy takes `--trt-min-shapes a:[1,3] b:[1]` as several words."""
    joined: list[str] = []
    for word in arguments:
        if len(joined) > 1 and re.fullmatch(r"--[a-z-]*shapes", joined[-2]) and re.fullmatch(r".+:\[[0-9, ]*\]", word):
            joined[-1] += f",{word}"
        else:
            joined.append(word)
    return joined
