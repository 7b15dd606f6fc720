"""The model as the user means it: a file, a protobuf or a graph, after the user's own surgery."""

import importlib
import inspect
import os
import pkgutil
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx

from trtready.errors import InputError
from trtready.graph import Claim, dtypes
from trtready.graph.files import Source, open_model
from trtready.graph.load import claim_of, load
from trtready.graph.verbatim import external_tensors
from trtready.graph.weights import Weights
from trtready.inputs import Feed
from trtready.inputs.reader import read_feeds
from trtready.options import Options, StrPath
from trtready.output.versions import Versions
from trtready.pipeline.fixed_inputs import fixed_values, without_fixed_inputs

if TYPE_CHECKING:
    import onnx_graphsurgeon as gs

ModelLike: TypeAlias = "StrPath | onnx.ModelProto | gs.Graph"

STARTER = """def edit(graph):  # An onnx_graphsurgeon.Graph.
    for node in graph.nodes:
        if node.op == {op!r}:  # Such as {name!r}.
            # Name a plugin, or a standard operator with the same inputs and outputs.
            node.op, node.domain = "MyPlugin", None"""


def open_source(model: ModelLike) -> Source:
    if isinstance(model, str | os.PathLike):
        return open_model(Path(model))
    if isinstance(model, onnx.ModelProto):
        return Source(model, None)
    import onnx_graphsurgeon as gs

    if not isinstance(model, gs.Graph):
        raise InputError(f"the model is a {type(model).__name__}: give a path, an onnx.ModelProto or a gs.Graph")
    return Source(gs.export_onnx(model, do_type_check=False), None)


def watch_sources(model: ModelLike, options: Options) -> Versions:
    """Note the versions of the files that the user named, before any is read. `weight_files` adds the rest."""
    paths = [Path(model)] if isinstance(model, str | os.PathLike) else []
    paths += [Path(path) for path in (*options.plugin, options.surgery) if path]
    for path in map(Path, options.inputs):
        paths += [*path.glob("*.pb"), *path.glob("test_data_set_*/*.pb")] if path.is_dir() else [path]
    return Versions(paths)


def weight_files(source: Source, versions: Versions) -> list[Path]:
    """The model file and every file that it keeps weights in. They are noted in `versions`."""
    weights = Weights(source.path)
    one_per_file = {_location(tensor): tensor for tensor in external_tensors(source.proto.graph)}
    for tensor in one_per_file.values():
        weights.tensor(tensor)
    versions.note(weights.links)
    return list(dict.fromkeys([source.path.resolve(), *weights.files])) if source.path else []


def user_feeds(source: Source, options: Options) -> list[Feed]:
    """The real inputs from --inputs, in the model's own types. One that has a default is there only if it is given."""
    if not options.inputs:
        return []
    graph = source.proto.graph
    constants = {tensor.name for tensor in graph.initializer} | {t.values.name for t in graph.sparse_initializer}
    infos = load(source, options.outputs).declared.values() if options.outputs else graph.input
    wanted: dict[str, Claim] = {info.name: claim_of(info.type) for info in infos if info.name not in constants}
    optional = {info.name: claim_of(info.type) for info in graph.input if info.name in constants}
    fixed = fixed_values(options)
    optional |= dict.fromkeys(fixed, Claim(dtypes.UNKNOWN, None))
    feeds = read_feeds(options.inputs, wanted, [info.name for info in graph.input], options.dynamic_batch, optional)
    return [without_fixed_inputs(feed, fixed) for feed in feeds]


def run_surgery(source: Source, script: Path) -> Source:
    """Run the user's script on the model. Its weights are read into memory for that."""
    import onnx_graphsurgeon as gs

    if not script.is_file():
        raise InputError(f"--surgery {script}: no such file")
    load(source)
    whole, weights = onnx.ModelProto(), Weights(source.path)
    whole.CopyFrom(source.proto)
    for tensor in external_tensors(whole.graph):
        tensor.raw_data = bytes(weights.tensor(tensor).raw())
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    try:
        with redirect_stdout(sys.stderr), _importing_from(script.parent.absolute()):
            graph = gs.import_onnx(whole)
            result = _entry(runpy.run_path(str(script), run_name="surgery"), script)(graph)
            edited = gs.export_onnx(result if isinstance(result, gs.Graph) else graph, do_type_check=False)
    except (InputError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(script)]
        place = f"{script}, line {lines[-1]}" if lines else script
        raise InputError(f"--surgery {place}: {type(error).__name__}: {error}") from None
    for field in ("graph", "opset_import", "functions"):
        whole.ClearField(field)
    whole.graph.CopyFrom(edited.graph)
    whole.opset_import.extend(edited.opset_import)
    whole.functions.extend(edited.functions)
    return Source(whole, source.path)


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


def _entry(names: dict[str, Any], script: Path) -> Callable[[Any], Any]:
    """The function to call: `edit`, or else the script's only function."""
    own = {name: item for name, item in names.items() if inspect.isfunction(item) and item.__module__ == "surgery"}
    function = names.get("edit") or (next(iter(own.values())) if len(own) == 1 else None)
    if not callable(function):
        raise InputError(f"--surgery {script}: define a function edit(graph), which takes an onnx_graphsurgeon.Graph")
    return function


def _location(tensor: onnx.TensorProto) -> str:
    entries: dict[str, str] = {entry.key: entry.value for entry in tensor.external_data}
    return entries.get("location", "")
