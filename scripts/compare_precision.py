"""Compare `--precision` with ONNX Runtime's float16 converter: share of work in half, engine size and error.

    python scripts/compare_precision.py [--precision fp16] MODEL_FOLDER...

A folder holds `model.onnx` and real inputs, `inputs_0.npz` and `inputs_1.npz`. It may hold a `case.json`, whose
`profile` maps each input to its min, opt and max shapes. trtready sees only the first inputs, and the error is measured
on the second, against the original. Both results run on the CPU with every tensor really rounded.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16

import trtready
from trtready.backends.onnxruntime import Runtime
from trtready.checks.compare import cosine, relative_error
from trtready.checks.runnable import on_runtime
from trtready.checks.variants import in_float32
from trtready.graph.dtypes import HALVES
from trtready.graph.files import open_model
from trtready.graph.naming import assign_names
from trtready.pipeline.graph_stage import analyse
from trtready.profiles.cost import multiply_adds, volume


def shape_options(folder):
    case = folder / "case.json"
    profile = json.loads(case.read_text()).get("profile", {}) if case.exists() else {}
    return {
        f"{end}_shapes": [f"{name}:{'x'.join(map(str, shapes[index]))}" for name, shapes in profile.items()]
        for index, end in enumerate(("min", "opt", "max"))
    }


def run(path, report, feed, scratch):
    """The outputs, and the share of multiply-adds in half precision at the profile's opt shapes."""
    work = analyse(open_model(path), report.target, report.profiles, [])
    assign_names(work.model)
    products = [(node, factors) for node in work.model.graph.walk() if (factors := multiply_adds(node))]
    counts = [(volume(factors, work.plan.points[0][1]), node.output.dtype in HALVES) for node, factors in products]
    with Runtime() as runtime, on_runtime("", in_float32(work.model, HALVES), runtime, scratch).loaded() as runner:
        return runner.run(feed), sum(count for count, half in counts if half) / sum(count for count, _ in counts)


def cells(got, share, want):
    cosines = [cosine(got[name], want[name]) for name in want]
    if None in cosines:
        return f"{share:.1%} | NaN | NaN"
    return f"{share:.1%} | {min(cosines):.6f} | {max(relative_error(got[name], want[name]) for name in want):.1e}"


def row(folder, precision, scratch):
    options = shape_options(folder) | {"inputs": folder / "inputs_0.npz", "benchmark": False}
    feed = dict(np.load(folder / "inputs_1.npz"))
    full = trtready.prepare(folder / "model.onnx", output=scratch / "full", verify=False, **options)
    half = trtready.prepare(folder / "model.onnx", output=scratch / "half", precision=precision, **options)
    if half.status != "ready":
        return f"| {folder.name} | {half.verdict} |"
    want, _ = run(scratch / "full/model.onnx", full, feed, scratch)
    line = f"| {folder.name} | {half.engine.bytes / full.engine.bytes:.0%} | "
    line += cells(*run(scratch / "half/model.onnx", half, feed, scratch), want)
    if precision == "fp16":
        theirs = convert_float_to_float16(onnx.load(scratch / "full/model.onnx"), keep_io_types=True)
        onnx.save(theirs, scratch / "theirs.onnx")
        line += " | " + cells(*run(scratch / "theirs.onnx", full, feed, scratch), want)
    return line + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--precision", choices=("fp16", "bf16"), default="fp16")
    arguments = parser.parse_args()
    print("| Model | Engine size | In half | Cosine | RMS error | Theirs: in half | Cosine | RMS error |")
    for folder in arguments.folders:
        with tempfile.TemporaryDirectory() as scratch:
            print(row(folder, arguments.precision, Path(scratch).resolve()), flush=True)


if __name__ == "__main__":
    main()
