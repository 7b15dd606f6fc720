"""The text of Triton's `config.pbtxt`, and the inputs and outputs that Triton cannot serve."""

import json
import shlex
from collections.abc import Iterator, Mapping

from google.protobuf.text_encoding import CEscape

from trtready.backends.machine import dotted
from trtready.backends.tensorrt.compat import RENAMED
from trtready.errors import InputError
from trtready.options import Options
from trtready.report import Report
from trtready.report.findings import Boundary

_TYPES = {
    "bool": "BOOL",
    "uint8": "UINT8",
    "int8": "INT8",
    "int32": "INT32",
    "int64": "INT64",
    "float16": "FP16",
    "bfloat16": "BF16",
    "float32": "FP32",
}


def check_boundary(report: Report, batching: bool) -> None:
    """Raise InputError if Triton would refuse the config for these inputs and outputs. No engine is needed."""
    for side, port in _ports(report):
        remove = "fix its value with --set" if side == "input" else "leave it out with --outputs"
        if port.type not in _TYPES or port.shape is None:
            problem = f"of type {port.type}" if port.shape is not None else "of unknown rank"
        elif not port.shape:
            problem = "which is a scalar"
        elif 0 in (_size(report, size) for size in port.shape):
            problem = "which has a dimension of 0"
        else:
            continue
        raise InputError(
            f"--triton: Triton cannot take the {side} {port.name!r}, {problem}",
            f"{remove}, or change it with --surgery",
        )
    if batching and not _largest_batch(report):
        raise InputError(
            "--triton-batching needs one first dimension in all inputs and outputs, from 1 up, and no shape input",
            "give its range with --dim, or leave the option out",
        )


def server_notes(options: Options) -> list[str]:
    """Return a note for each option without which tritonserver does not load the plan."""
    settings = ["version-compatible=true"] if options.version_compatible else []
    settings += [f"plugins={';'.join(map(str, options.plugin))}"] if options.plugin else []
    words = (shlex.quote(f"--backend-config=tensorrt,{setting}") for setting in settings)
    return [f"Start tritonserver with {word}, or it does not load this plan." for word in words if options.triton]


def config_text(report: Report, plans: Mapping[int, str]) -> str:
    """The body of `config.pbtxt`. `plans` holds the file names by compute capability.

    With a `max_batch_size` above 1, Triton joins requests unasked. So that is 0 unless the user vouches for the rows.
    """
    batching = bool(report.options.get("triton_batching"))
    check_boundary(report, batching)
    shape_inputs, output_names = _shape_inputs(report), {port.name for port in report.outputs}
    lines = ['platform: "tensorrt_plan"', f"max_batch_size: {_largest_batch(report) if batching else 0}"]
    if report.options.get("version_compatible"):
        lines.insert(0, "# Start tritonserver with --backend-config=tensorrt,version-compatible=true")
    for side, port in _ports(report):
        dims = [_size(report, size) for size in (port.shape or [])[batching:]]
        name = RENAMED + port.name if side == "input" and port.name in output_names else port.name
        fields = [f'name: "{CEscape(name.encode(), as_utf8=False)}"', f"data_type: TYPE_{_TYPES[port.type]}"]
        fields.append(f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }")
        if side == "input" and port.name in shape_inputs:
            fields.append("is_shape_tensor: true")
        lines.append(f"{side} {{ {' '.join(fields)} }}")
    if batching:
        lines.append("dynamic_batching {}")
    if len(report.profiles) > 1:
        lines.append(f"instance_group {{ profile: {json.dumps([str(n) for n in range(len(report.profiles))])} }}")
    lines += [f'cc_model_filenames {{ key: "{dotted(key)}" value: "{name}" }}' for key, name in sorted(plans.items())]
    return "\n".join(lines) + "\n"


def _ports(report: Report) -> Iterator[tuple[str, Boundary]]:
    yield from (("input", port) for port in report.inputs)
    yield from (("output", port) for port in report.outputs)


def _shape_inputs(report: Report) -> set[str]:
    return {name for profile in report.profiles for name, sizes in profile.items() if sizes.values}


def _size(report: Report, size: int | str) -> int:
    """A dimension as the engine has it: -1, unless every profile gives it the same one size."""
    if isinstance(size, int):
        return size
    sizes = {number for ranges in report.dims for number in ranges.get(size, [-1])}
    return sizes.pop() if len(sizes) == 1 else -1


def _largest_batch(report: Report) -> int:
    """The most rows, if all tensors start with one dimension that reaches down to 1 and is nowhere else. Or else 0."""
    shapes = [port.shape or [] for _, port in _ports(report)]
    name = shapes[0][0]
    if not isinstance(name, str) or _shape_inputs(report) or any(s[0] != name or name in s[1:] for s in shapes):
        return 0
    sizes = [number for ranges in report.dims for number in ranges.get(name, [])]
    return max(sizes) if sizes and min(sizes) == 1 < max(sizes) else 0
