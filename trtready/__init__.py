"""From an ONNX file to a checked TensorRT engine. Each command is one function here, loaded on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from trtready.errors import InputError, MachineError, TrtreadyError
from trtready.version import __version__

if TYPE_CHECKING:
    from trtready.api.bench import bench
    from trtready.api.cache import cache
    from trtready.api.doctor import doctor
    from trtready.api.engine import Engine
    from trtready.api.prepare import check, prepare
    from trtready.api.rules import rules
    from trtready.api.run import run
    from trtready.api.verify import verify
    from trtready.farm import build_all
    from trtready.report import Report

__all__ = [
    "Engine",
    "InputError",
    "MachineError",
    "Report",
    "TrtreadyError",
    "__version__",
    "bench",
    "build_all",
    "cache",
    "check",
    "doctor",
    "prepare",
    "rules",
    "run",
    "verify",
]

_HOMES = {
    "Engine": "api.engine",
    "Report": "report",
    "bench": "api.bench",
    "build_all": "farm",
    "cache": "api.cache",
    "check": "api.prepare",
    "doctor": "api.doctor",
    "prepare": "api.prepare",
    "rules": "api.rules",
    "run": "api.run",
    "verify": "api.verify",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
