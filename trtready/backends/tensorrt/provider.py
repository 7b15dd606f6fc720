"""The options with which ONNX Runtime's TensorRT provider builds the prepared model as trtready does."""

from collections.abc import Sequence

from trtready.options import Options
from trtready.report.findings import Profile


def provider_options(options: Options, profiles: Sequence[Profile]) -> dict[str, str]:
    """The precision flags stay off: with any of them the provider ignores the model's types, and chooses its own.

    It runs only one profile, so it gets the first. Its syntax cannot hold a name with a colon or a comma.
    """
    settings = {"device_id": str(options.device)} if options.device else {}
    profile = profiles[0] if profiles else {}
    if profile and not any(":" in name or "," in name for name in profile):
        for end in ("min", "opt", "max"):
            shapes = (
                f"{name}:{'x'.join(map(str, getattr(ranges, end)))}" for name, ranges in profile.items() if ranges.min
            )
            settings[f"trt_profile_{end}_shapes"] = ",".join(shapes)
    if options.workspace is not None:
        settings["trt_max_workspace_size"] = str(int(options.workspace) << 20)
    if options.optimization_level is not None:
        settings["trt_builder_optimization_level"] = str(options.optimization_level)
    if options.hardware_compatible == "ampere+":
        settings["trt_engine_hw_compatible"] = "True"
    if options.plugin:
        settings["trt_extra_plugin_lib_paths"] = ";".join(map(str, options.plugin))
    return settings
