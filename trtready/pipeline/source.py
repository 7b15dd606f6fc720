"""The model as the user means it: a file, a protobuf or a graph, after the user's own surgery."""

import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx

from trtready.checks.inputs import Feed, read_feeds
from trtready.errors import InputError
from trtready.graph import Claim
from trtready.graph.files import Source, open_model
from trtready.graph.load import claim_of, load
from trtready.graph.weights import Weights
from trtready.options import Options, StrPath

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


def weight_files(source: Source) -> list[Path]:
    """The model file and every file that it keeps weights in."""
    weights = Weights(source.path)
    places = {tuple(e.value for e in t.external_data if e.key == "location"): t for t in _external(source.proto.graph)}
    for tensor in places.values():
        weights.tensor(tensor)
    return list(dict.fromkeys([source.path.resolve(), *weights.files])) if source.path else []


def user_feeds(source: Source, options: Options) -> list[Feed]:
    if not options.inputs:
        return []
    graph = source.proto.graph
    constants = {tensor.name for tensor in graph.initializer} | {t.values.name for t in graph.sparse_initializer}
    infos = load(source, options.outputs).declared.values() if options.outputs else graph.input
    wanted: dict[str, Claim] = {info.name: claim_of(info.type) for info in infos if info.name not in constants}
    return read_feeds(options.inputs, wanted, [info.name for info in graph.input], options.dynamic_batch)


def run_surgery(source: Source, script: Path) -> Source:
    """Run the user's script on the model. Its weights are read into memory for that."""
    import onnx_graphsurgeon as gs

    if not script.is_file():
        raise InputError(f"--surgery {script}: no such file")
    load(source)
    whole, weights = onnx.ModelProto(), Weights(source.path)
    whole.CopyFrom(source.proto)
    for tensor in _external(whole.graph):
        tensor.raw_data = bytes(weights.tensor(tensor).raw())
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    sys.path.insert(0, str(script.parent.absolute()))
    try:
        with redirect_stdout(sys.stderr):
            graph = gs.import_onnx(whole)
            result = _entry(runpy.run_path(str(script), run_name="surgery"), script)(graph)
            edited = gs.export_onnx(result if isinstance(result, gs.Graph) else graph, do_type_check=False)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(script)]
        place = f"{script}, line {lines[-1]}" if lines else script
        raise InputError(f"--surgery {place}: {type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(str(script.parent.absolute()))
    for field in ("graph", "opset_import", "functions"):
        whole.ClearField(field)
    whole.graph.CopyFrom(edited.graph)
    whole.opset_import.extend(edited.opset_import)
    whole.functions.extend(edited.functions)
    return Source(whole, source.path)


def _entry(names: dict[str, Any], script: Path) -> Callable[[Any], Any]:
    """`edit`, or else the script's only function."""
    own = {name: item for name, item in names.items() if inspect.isfunction(item) and item.__module__ == "surgery"}
    function = names.get("edit") or (next(iter(own.values())) if len(own) == 1 else None)
    if not callable(function):
        raise InputError(f"--surgery {script}: define a function edit(graph), which takes an onnx_graphsurgeon.Graph")
    return function


def _external(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from (tensor for tensor in graph.initializer if tensor.external_data)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _external(attribute.g)
            elif attribute.HasField("t") and attribute.t.external_data:
                yield attribute.t
