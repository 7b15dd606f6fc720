"""`trtready.Engine`: run a built engine in your own program. It imports neither onnx nor ONNX Runtime."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtready.api.locate import locate_engine
from trtready.backends import machine
from trtready.backends.child_errors import LibraryError
from trtready.backends.closable import Closable
from trtready.backends.tensorrt.loaded import Interface
from trtready.errors import InputError, MachineError, choices
from trtready.options import Options, StrPath
from trtready.report import TITLES
from trtready.report.findings import Profile


class Engine(Closable):
    """An engine on the GPU, from an output folder or an engine file.

        with trtready.Engine("model.trtready") as engine:
            scores = engine.run({"image": batch})["scores"]

    Plugins and version-compatible plans run code, so they are loaded only when asked for here, never from a report.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        device: int = 0,
        target: str = "auto",
        plugin: StrPath | Sequence[StrPath] = (),
        version_compatible: bool = False,
    ) -> None:
        options = Options.from_mapping(
            {"device": device, "target": target, "plugin": plugin, "version_compatible": version_compatible}
        )
        file, report = locate_engine(Path(path).expanduser())
        product = machine.choose_target(report.target if report and target == "auto" else target)
        if not machine.is_installed(product):
            raise MachineError(f"{TITLES[product]} is not installed", f"run `{machine.INSTALL[product]}`")
        from trtready.backends.tensorrt.in_process import OpenEngine

        plugins = [Path(library).resolve() for library in options.plugin]
        self._open = OpenEngine(product, file, options.device, plugins, options.version_compatible)
        self._close = weakref.finalize(self, self._open.close)
        self._size_limit = report and report.options.get("size_limit")
        self._may_be_limited = report is None or bool(self._size_limit)

    @property
    def inputs(self) -> dict[str, str]:
        """NumPy's name for each input's type."""
        return dict(self._interface.types)

    @property
    def outputs(self) -> dict[str, str]:
        """NumPy's name for each output's type."""
        return dict(self._open.loaded.outputs)

    @property
    def profiles(self) -> list[Profile]:
        """For each profile, each input's `min`, `opt` and `max`."""
        return [dict(profile) for profile in self._interface.profiles]

    def run(self, inputs: Mapping[str, Any], outputs: Iterable[str] | None = None) -> dict[str, NDArray[Any]]:
        """Return new arrays by name: of all outputs, or of those named. An input on the GPU is read where it lies."""
        if not isinstance(inputs, Mapping):
            raise InputError(f"run takes a dict of arrays by input name: {', '.join(map(repr, self.inputs))}")
        wanted = list(self.outputs if outputs is None else [outputs] if isinstance(outputs, str) else outputs)
        for side, names, known in (("input", inputs, self.inputs), ("output", wanted, self.outputs)):
            if unknown := [name for name in names if name not in known]:
                raise InputError(f"the engine has no {side} {unknown[0]!r}: {choices(str(unknown[0]), known)}")
        limit = f"--size-limit {self._size_limit}" if self._size_limit else "the engine's --size-limit"
        try:
            results = self._open.run(inputs, self.outputs if self._size_limit else wanted)
        except LibraryError as error:
            if self._size_limit:
                raise InputError(f"the engine failed ({error}), as it does on a run past {limit}") from None
            raise MachineError(f"the engine failed: {error}") from None
        if self._may_be_limited and _is_marked(results.values()) and (self._size_limit or not _has_nan(inputs)):
            raise InputError(f"every output is NaN, which marks a run past {limit}", "prepare with a larger one")
        return {name: results[name] for name in wanted}

    def close(self) -> None:
        """Free the engine and its buffers. Arrays that it has returned stay valid."""
        self._close()

    @property
    def _interface(self) -> Interface:
        return self._open.loaded.interface


def _is_marked(outputs: Iterable[NDArray[Any]]) -> bool:
    """Whether the outputs are what the repair `unbounded_size` leaves of a run that needed more than its limit."""
    arrays = [array for array in outputs if array.size]
    floats = [array for array in arrays if "float" in array.dtype.name]
    is_all_nan = bool(floats) and all(np.isnan(array.flat[0]) and np.isnan(array).all() for array in floats)
    return is_all_nan and all((array == np.iinfo(array.dtype).min).all() for array in arrays if array.dtype.kind == "i")


def _has_nan(inputs: Mapping[str, Any]) -> bool:
    arrays = [value for value in inputs.values() if isinstance(value, np.ndarray)]
    return any("float" in array.dtype.name and not np.isfinite(array).all() for array in arrays)
