"""Run a script of the user's, for --surgery and --data-loader-script."""

import importlib
import pkgutil
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from trtready.errors import InputError


class Script:
    """A Python file that an option names. While it is entered, it can import the modules beside it."""

    def __init__(self, option: str, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"{option} {path}: no such file")
        self._option, self._path, self._stack = option, path, ExitStack()
        self.module = option.strip("-").replace("-", "_")
        """Its `__name__`."""

    def __enter__(self) -> Self:
        self._stack.enter_context(_importing_from(self._path.parent.absolute()))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def load(self) -> dict[str, Any]:
        """Run the file, and return the names that it defines."""
        return runpy.run_path(str(self._path), run_name=self.module)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Send what the script prints to standard error, and turn what it raises into one line."""
        try:
            with redirect_stdout(sys.stderr):
                yield
        except (InputError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(self._path)]
            place = f"{self._path}, line {lines[-1]}" if lines else self._path
            cause = " ".join(str(error).split())
            raise InputError(f"{self._option} {place}: {type(error).__name__}: {cause}") from None


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Let a script import the modules beside it, and forget them afterwards, so that the next script gets its own.

    The calling program's modules of the same names, loaded from elsewhere, are set aside meanwhile.
    """
    beside = {module.name for module in pkgutil.iter_modules([str(folder)])}
    namesakes = {name for name in beside & sys.modules.keys() if _may_be_shadowed(sys.modules[name], folder)}
    set_aside = _unload(namesakes)
    loaded, wrote_no_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # A cached file would hide an edit of equal size that came in the same second.
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        _unload({name for name in sys.modules.keys() - loaded if "." not in name and _lies_in(name, folder)})
        sys.modules.update(set_aside)
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = wrote_no_bytecode


def _may_be_shadowed(module: ModuleType, folder: Path) -> bool:
    """Whether it is a program's own module from another folder, rather than Python's or an installed one."""
    file = getattr(module, "__file__", None)
    if not file or module.__name__ in (*sys.stdlib_module_names, "__main__", "trtready"):
        return False
    return not _lies_in(module.__name__, folder) and not {"site-packages", "dist-packages"} & set(Path(file).parts)


def _lies_in(name: str, folder: Path) -> bool:
    """Whether a loaded top-level module or package lies directly in the folder."""
    module = sys.modules.get(name)
    places = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    return any(place and Path(place).parent == folder for place in places)


def _unload(packages: set[str]) -> dict[str, ModuleType]:
    """Take top-level modules and their submodules out of `sys.modules`, and return them."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}
