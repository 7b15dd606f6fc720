"""Which TensorRT is installed, which GPUs answer, and whether the two can work together."""

import importlib.metadata
import importlib.util
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trtready.backends.child import Child, ChildError
from trtready.errors import InputError, MachineError, OutOfMemory
from trtready.option_values import product_of, read_release, release_of
from trtready.options import Options
from trtready.report import TITLES

Product = Literal["tensorrt", "rtx"]
"""Classic TensorRT, or TensorRT for RTX."""

MODULES: dict[Product, str] = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
INSTALL: dict[Product, str] = {"tensorrt": "pip install 'trtready[tensorrt]'", "rtx": "pip install tensorrt-rtx"}
RTX_CAPABILITIES = (75, 80, 86, 89, 120, 121)
OLDEST_CAPABILITY = 75
CUDA_MAJOR = 13

_DISTRIBUTIONS: dict[Product, tuple[str, ...]] = {
    "tensorrt": ("tensorrt", "tensorrt-cu13", "tensorrt-cu12"),
    "rtx": ("tensorrt-rtx", "tensorrt-rtx-cu13", "tensorrt-rtx-cu12"),
}
_SECONDS_TO_ANSWER = 60
_FIRST_CAPABILITY = {"fp8": 89, "int4": 80}


@dataclass(frozen=True)
class Gpu:
    """A card that CUDA can use."""

    index: int
    """CUDA's ordinal, which `--device` takes."""
    name: str
    capability: int
    """The compute capability: 89 means 8.9."""
    memory_mib: int

    def __str__(self) -> str:
        return f"{self.name} (compute capability {dotted(self.capability)})"


@dataclass(frozen=True)
class NvidiaDriver:
    """What the NVIDIA driver reports."""

    gpus: list[Gpu] = field(default_factory=list)
    version: str = ""
    cuda: int = 0
    """The newest major version of CUDA that it supports."""
    fault: str = ""
    """The error, if a card is there and does not answer."""


@dataclass(frozen=True)
class Machine:
    """The TensorRT that builds here, and the GPU that runs its engines."""

    target: Product
    gpu: Gpu | None
    why_not: str = ""
    """Why the GPU stages are skipped, if there is no `gpu`."""


def out_of_gpu_memory(cause: str) -> OutOfMemory:
    return OutOfMemory(f"the GPU ran out of memory ({cause}): narrow the profile, free the card, or use a larger one")


def dotted(capability: int) -> str:
    """A compute capability as NVIDIA writes it: 8.9 for 89."""
    return f"{capability // 10}.{capability % 10}"


def lacking(precision: str | None, capability: int) -> str:
    """Say what is missing, if cards of this compute capability cannot run the type."""
    first = _FIRST_CAPABILITY.get(precision or "", 0)
    return f"{precision} needs compute capability {dotted(first)} or later: use --int8" if capability < first else ""


def is_installed(target: Product) -> bool:
    """Whether its module can be found. A plain folder of that name, such as a project's own, does not count."""
    spec = importlib.util.find_spec(MODULES[target])
    return spec is not None and spec.origin is not None


def installed_version(target: Product) -> str:
    """The version of its package, or an empty string if no package records one."""
    for name in _DISTRIBUTIONS[target]:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return ""


def choose_target(asked: str) -> Product:
    """Resolve `--target` from the installed packages alone: no import, and no question to the GPU."""
    if asked == "auto":
        return "tensorrt" if is_installed("tensorrt") else "rtx"
    return "tensorrt" if product_of(asked) == "tensorrt" else "rtx"


def on_device(device: int) -> dict[str, str]:
    """The environment in which a child sees the chosen GPU alone, as its device 0."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return {"CUDA_VISIBLE_DEVICES": str(device)}
    return {"CUDA_VISIBLE_DEVICES": "".join(visible.split(",")[device : device + 1])}


def rtx_capabilities(options: Options, gpu: Gpu | None) -> list[int]:
    """The compute capabilities to pass to the RTX builder. Given none, it builds for Ampere and later."""
    if options.compute_capability:
        return sorted(set(map(int, options.compute_capability)))
    is_turing = gpu is not None and gpu.capability == OLDEST_CAPABILITY
    return [OLDEST_CAPABILITY] if is_turing else []


def ask_driver() -> NvidiaDriver:
    with Child(timeout=_SECONDS_TO_ANSWER) as child:
        try:
            return child.call(_ask_driver)
        except (ChildError, OutOfMemory) as error:
            return NvidiaDriver(fault=str(error))


def probe(target: Product, options: Options) -> Machine:
    """Raise MachineError, with the way out, unless this machine can build what the options ask for."""
    check_options(target, options)
    if not is_installed(target):
        raise MachineError(
            f"{TITLES[target]} is not installed: run `{INSTALL[target]}` (Linux or Windows), or pass --no-build"
        )
    asked, installed = release_of(options.target), installed_version(target)
    if asked and installed and read_release(installed) != asked:
        raise MachineError(
            f"--target {options.target} names another release than the installed {installed}",
            "pass --no-build and build on the server, or use --target tensorrt",
        )
    return choose_gpu(target, options, ask_driver())


def check_options(target: Product, options: Options) -> None:
    """Refuse build options that the target does not have."""
    if target == "tensorrt" and options.compute_capability:
        raise InputError(
            "--compute-capability is for --target rtx: classic TensorRT builds for the GPU that it runs on"
        )
    if target == "rtx" and (options.hardware_compatible or options.version_compatible):
        flag = "--hardware-compatible" if options.hardware_compatible else "--version-compatible"
        raise InputError(
            f"{flag} is for --target tensorrt: an RTX engine loads in its own release only, "
            "on the GPUs named by --compute-capability"
        )
    for capability in map(int, options.compute_capability):
        if capability not in RTX_CAPABILITIES:
            raise InputError(
                f"TensorRT for RTX cannot build for compute capability {dotted(capability)}: choose from "
                f"{', '.join(map(dotted, RTX_CAPABILITIES))}, or use --target tensorrt on that GPU"
            )
    for library in options.plugin:
        if not Path(library).is_file():
            raise InputError(f"--plugin {library}: no such file")


def choose_gpu(target: Product, options: Options, driver: NvidiaDriver) -> Machine:
    """Decide from the driver's answer whether to build, and whether the engine can run here."""
    build_only = "To build without running the engine, set CUDA_VISIBLE_DEVICES=-1"
    if driver.fault:
        way_out = build_only if target == "rtx" else "Or pass --no-build"
        raise MachineError(f"the NVIDIA GPU does not answer ({driver.fault})", f"run `trtready doctor`. {way_out}")
    if not driver.gpus:
        if target == "tensorrt":
            raise MachineError(
                "classic TensorRT needs an NVIDIA GPU to build, and none was found",
                "pass --no-build and build on the server, or use --target rtx",
            )
        return _without_gpu(target, options, "no NVIDIA GPU was found")
    if options.device >= len(driver.gpus):
        cards = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in driver.gpus)
        raise MachineError(f"--device {options.device}: this machine has only GPU {cards}")
    gpu = driver.gpus[options.device]
    named = [int(capability) for capability in options.compute_capability]
    if named and gpu.capability not in named:
        return _without_gpu(target, options, f"the engine is built for other GPUs than this {gpu}")
    if gpu.capability < OLDEST_CAPABILITY:
        raise MachineError(
            f"{TITLES[target]} needs compute capability {dotted(OLDEST_CAPABILITY)} or later, not this {gpu}",
            "pass --no-build, or build for another card with --target rtx --compute-capability 8.9",
        )
    if target == "rtx" and gpu.capability not in RTX_CAPABILITIES:
        raise MachineError(
            f"TensorRT for RTX does not support this {gpu}",
            f"run `{INSTALL['tensorrt']}` and use --target tensorrt, "
            "or build for another card with --compute-capability",
        )
    if lack := lacking(options.precision, gpu.capability):
        raise MachineError(f"this is a {gpu}, and {lack}", "or build for another card")
    if driver.cuda < CUDA_MAJOR:
        raise MachineError(
            f"NVIDIA driver {driver.version} supports CUDA {driver.cuda}, and CUDA {CUDA_MAJOR} is needed",
            "install driver 580 or later" + (f". {build_only}" if target == "rtx" else ""),
        )
    return Machine(target, gpu)


def _without_gpu(target: Product, options: Options, reason: str) -> Machine:
    if options.require_gpu:
        raise MachineError(f"--require-gpu was given, but {reason}: run `trtready doctor`")
    return Machine(target, None, reason)


def _ask_driver() -> NvidiaDriver:
    """NVML says whether there is a driver. CUDA lists the cards, in the order that `--device` counts them."""
    if importlib.util.find_spec("pynvml") is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return NvidiaDriver()
    import pynvml

    try:
        pynvml.nvmlInit()
        version, cards = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            present = Path("/dev/nvidiactl").exists()
        else:
            present = error.value != pynvml.NVML_ERROR_DRIVER_NOT_LOADED or _card_on_bus()
        return NvidiaDriver(fault=str(error) if present else "")
    cuda = pynvml.nvmlSystemGetCudaDriverVersion() // 1000
    if not cards:
        return NvidiaDriver(version=version, cuda=cuda)
    from trtready.backends.cuda import visible_cards

    return NvidiaDriver([Gpu(index, *card) for index, card in enumerate(visible_cards())], version, cuda)


def _card_on_bus() -> bool:
    return any(path.read_text().strip() == "0x10de" for path in Path("/sys/bus/pci/devices").glob("*/vendor"))
