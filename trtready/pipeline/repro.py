"""Write `repro/`: the smallest model that still shows a fault, its inputs, and the command for a bug report."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from trtready.backends.tensorrt.trtexec import trtexec_line
from trtready.checks.inputs import to_polygraphy
from trtready.checks.locate import FirstDifference
from trtready.checks.runnable import Runnable
from trtready.graph import Model, Node, dtypes
from trtready.graph.dtypes import Array
from trtready.graph.save import save
from trtready.graph.walk import reads, upstream
from trtready.pipeline.graph_stage import Work
from trtready.pipeline.job import Job
from trtready.report.findings import Profile

FOLDER = "repro"


def rules_behind(work: Work, node: Node, parting: FirstDifference | None) -> list[str]:
    """The repairs that made or changed the nodes between the last tensors that agree and the first that does not."""
    inside = {node} | (upstream(reads(node), parting.frontier) if parting else set())
    members = [n for n in work.model.graph.nodes if n in inside]
    members += [inner for member in members for graph in member.subgraphs for inner in graph.walk()]
    names = {member.origin[0] for member in members}
    touched = [rule for member in reversed(members) for rule in member.rules]
    return list(dict.fromkeys([*touched, *(use.rule for use in work.driver.uses if use.place in names)]))


def of_mismatch(job: Job, stage: str, parting: FirstDifference, reference: Runnable, prepared: Runnable) -> None:
    """`model.onnx` is a part of the original for a wrong repair, and of the prepared model for TensorRT's fault."""
    ours = stage == "repair_check"
    part = (reference if ours else prepared).part([parting.tensor], parting.frontier)
    given = {value.name: parting.want[value.name] for value in part.graph.inputs if value.name in parting.want}
    for value in part.graph.inputs:
        if value.name in given:
            value.dtype, value.shape = dtypes.from_numpy(given[value.name].dtype), given[value.name].shape
    if ours:
        command = "trtready prepare model.onnx --inputs inputs.npz"
    else:
        command = "polygraphy run model.onnx --trt --onnxrt --load-inputs inputs.json"
        if job.workers.target == "rtx":
            command = f"POLYGRAPHY_USE_TENSORRT_RTX=1 {command}"
    folder = _start(job, part, command)
    _keep_arrays(job, folder / "inputs.npz", given)
    _keep_arrays(
        job,
        folder / "expected.npz",
        {parting.tensor: parting.want[parting.tensor]} if parting.tensor in parting.want else {},
    )
    if not ours:
        (folder / "inputs.json").write_text(to_polygraphy(given))
        job.keep(folder / "inputs.json")


def of_blocker(job: Job, part: Model, profiles: Sequence[Profile]) -> None:
    """No inputs are needed: the fault shows before anything runs."""
    _start(job, part, trtexec_line(job.workers.target, job.options, list(profiles), part.output_names))


def _start(job: Job, part: Model, command: str) -> Path:
    folder = job.staging / FOLDER
    folder.mkdir(exist_ok=True)
    for old in folder.iterdir():
        old.unlink()
    job.report.files = [name for name in job.report.files if not name.startswith(f"{FOLDER}/")]
    (folder / "command.txt").write_text(command + "\n", encoding="utf-8")
    for path in (*save(part, folder / "model.onnx", adopt=False), folder / "command.txt"):
        job.keep(path)
    return folder


def _keep_arrays(job: Job, path: Path, arrays: Mapping[str, Array]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(
                    member, array.astype(str) if array.dtype.hasobject else array, allow_pickle=False
                )
    job.keep(path)
