"""The model as the user means it: a file, a protobuf or a graph, after the user's own surgery."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx

from trtready.errors import InputError
from trtready.graph import Claim, dtypes
from trtready.graph.files import Source, open_model
from trtready.graph.load import claim_of, load
from trtready.graph.verbatim import external_tensors
from trtready.graph.weights import Weights
from trtready.inputs.calibration import Calibration, spool_samples
from trtready.inputs.folders import list_inputs
from trtready.inputs.reader import Reader, for_calibration, given_paths
from trtready.inputs.selection import Selection, select
from trtready.inputs.signature import Signature
from trtready.options import Options, StrPath
from trtready.output.versions import Versions
from trtready.pipeline.fixed_inputs import fixed_values, without_fixed_inputs
from trtready.report.findings import Profile
from trtready.user_code import Script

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
    paths += [file for path in given_paths(options) for file in list_inputs(path).files]
    return Versions(paths)


def weight_files(source: Source, versions: Versions) -> list[Path]:
    """The model file and every file that it keeps weights in. They are noted in `versions`."""
    weights = Weights(source.path)
    one_per_file = {_location(tensor): tensor for tensor in external_tensors(source.proto.graph)}
    for tensor in one_per_file.values():
        weights.tensor(tensor)
    versions.note(weights.links)
    return list(dict.fromkeys([source.path.resolve(), *weights.files])) if source.path else []


def user_feeds(source: Source, options: Options, profiles: Callable[[], Sequence[Profile]]) -> Selection:
    """The real inputs, in the model's own types. One that has a default is there only if it is given.

    `profiles` gives the sizes for pictures and audio.
    """
    if not options.inputs and not options.data_loader_script:
        return Selection()
    signature = _signature(source, options, profiles)
    reader = Reader(options, signature)
    with closing(reader.feeds()) as feeds:
        chosen = select((without_fixed_inputs(feed, signature.fixed) for feed in feeds), signature.optional)
    return replace(chosen, notes=[*reader.notes, *chosen.notes])


def calibration_samples(
    source: Source, options: Options, profiles: Callable[[], Sequence[Profile]], folder: Path
) -> Calibration:
    """Read --calibration into a file in `folder`. `profiles` is as for `user_feeds`."""
    signature = _signature(source, options, profiles)
    if options.dim:  # It may fix a size in the prepared model, such as the batch.
        signature = replace(signature, wanted=_with_fixed_sizes(signature.wanted, profiles()))
    reader = Reader(for_calibration(options), signature)
    with closing(reader.samples()) as samples:
        spooled = spool_samples((without_fixed_inputs(sample, signature.fixed) for sample in samples), folder)
    return replace(spooled, notes=[*reader.notes, *spooled.notes])


def _with_fixed_sizes(wanted: Mapping[str, Claim], profiles: Sequence[Profile]) -> dict[str, Claim]:
    claims = dict(wanted)
    for name, (dtype, shape) in wanted.items():
        ranges = [profile[name] for profile in profiles if name in profile and not profile[name].values]
        if shape and ranges:
            ends = zip(shape, *(end for entry in ranges for end in (entry.min, entry.max)), strict=True)
            claims[name] = Claim(dtype, tuple(sizes[0] if len(set(sizes)) == 1 else dim for dim, *sizes in ends))
    return claims


def _signature(source: Source, options: Options, profiles: Callable[[], Sequence[Profile]]) -> Signature:
    graph = source.proto.graph
    constants = {tensor.name for tensor in graph.initializer} | {t.values.name for t in graph.sparse_initializer}
    infos = load(source, options.outputs).declared.values() if options.outputs else graph.input
    wanted: dict[str, Claim] = {info.name: claim_of(info.type) for info in infos if info.name not in constants}
    optional = {info.name: claim_of(info.type) for info in graph.input if info.name in constants}
    fixed = fixed_values(options)
    optional |= dict.fromkeys(fixed, Claim(dtypes.UNKNOWN, None))
    listed = [info.name for info in graph.input]
    metadata = {entry.key: entry.value for entry in source.proto.metadata_props}
    return Signature(wanted, optional, listed, profiles, fixed, metadata)


def run_surgery(source: Source, script: Path) -> Source:
    """Run the user's script on the model. Its weights are read into memory for that."""
    import onnx_graphsurgeon as gs

    code = Script("--surgery", script)
    load(source)
    whole, weights = onnx.ModelProto(), Weights(source.path)
    whole.CopyFrom(source.proto)
    for tensor in external_tensors(whole.graph):
        tensor.raw_data = bytes(weights.tensor(tensor).raw())
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    with code, code.running():
        graph = gs.import_onnx(whole)
        result = _entry(code.load(), script)(graph)
        edited = gs.export_onnx(result if isinstance(result, gs.Graph) else graph, do_type_check=False)
    for field in ("graph", "opset_import", "functions"):
        whole.ClearField(field)
    whole.graph.CopyFrom(edited.graph)
    whole.opset_import.extend(edited.opset_import)
    whole.functions.extend(edited.functions)
    return Source(whole, source.path)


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
