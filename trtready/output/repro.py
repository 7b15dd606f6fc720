"""Write `repro/`: the smallest model that still shows a fault, its inputs, and the command for a bug report."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trtready.backends.machine import Product
from trtready.backends.tensorrt.trtexec import trtexec_line
from trtready.graph.dtypes import Array
from trtready.graph.save import save
from trtready.inputs.arrays import to_polygraphy
from trtready.options import Options
from trtready.outcome import Repro

FOLDER = "repro"


def write_repro(repro: Repro, staging: Path, target: Product, options: Options) -> list[str]:
    """Return the names of the files, from the staging folder."""
    folder = staging / FOLDER
    folder.mkdir()
    save(repro.model, folder / "model.onnx", adopt=False)
    (folder / "command.txt").write_text(_command(repro, target, options) + "\n", encoding="utf-8")
    if repro.shown_by != "trtexec":
        _write_arrays(folder / "inputs.npz", repro.inputs)
        _write_arrays(folder / "expected.npz", repro.expected)
    if repro.shown_by == "polygraphy":
        (folder / "inputs.json").write_text(to_polygraphy(dict(repro.inputs)))
    return sorted(f"{FOLDER}/{path.name}" for path in folder.iterdir())


def _command(repro: Repro, target: Product, options: Options) -> str:
    if repro.shown_by == "trtexec":
        return trtexec_line(target, options, list(repro.profiles), repro.model.output_names)
    if repro.shown_by == "trtready":
        return "trtready prepare model.onnx --inputs inputs.npz"
    command = "polygraphy run model.onnx --trt --onnxrt --load-inputs inputs.json"
    return f"POLYGRAPHY_USE_TENSORRT_RTX=1 {command}" if target == "rtx" else command


def _write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write an .npz file. numpy.savez would take a tensor named "file" for its own parameter."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            plain = array.astype(str) if array.dtype.hasobject else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, plain, allow_pickle=False)
