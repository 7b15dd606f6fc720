"""Print a table of each raw export's engine against the prepared model's, in its own precision and in float16.

    python scripts/compare_engines.py [--no-fp16] [--keep DIR] MODEL... [-- FLAGS OF PREPARE]

A model is an ONNX file, or a folder with `model.onnx`. In a folder's `case.json`, `profile` maps each input to its
min, opt and max shapes, and `flags` go to `trtready prepare`. The raw export is built over the prepared model's
profiles. Exits 1 if a prepared engine is worse than the raw one, and its report gives no reason.
No engine is run, so nothing here is a time.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from trtready.backends.tensorrt.builder import EngineBuilder
from trtready.options import Options
from trtready.report.codec import read_report

HEAD = ["Model", "Raw export", "Prepared", "`--fp16 --tune`", "Kernels without `--tune`"]
UNEXPLAINED = "Its report gives no reason."


def flags_of(folder):
    case = json.loads(file.read_text()) if (file := folder / "case.json").exists() else {}
    flags = list(case.get("flags", []))
    for index, end in enumerate(("min", "opt", "max") if case.get("profile") else ()):
        shapes = (f"'{name}':{'x'.join(map(str, ends[index])) or 'scalar'}" for name, ends in case["profile"].items())
        flags += [f"--{end}-shapes", ",".join(shapes)]
    return flags


def prepare(model, folder, flags):
    command = [sys.executable, "-m", "trtready", "prepare", model, "-o", folder, "--no-benchmark", "-q", *flags]
    if (ended := subprocess.run(command, capture_output=True, text=True)).returncode > 1:
        sys.exit(f"{model}: {ended.stderr.strip()}")
    return read_report(folder / "report.json")


def raw_engine(model, report):
    with EngineBuilder(report.target, Options()) as builder:
        return None if builder.parse(model).faults else builder.build(report.profiles).engine


def cell(engine, otherwise):
    """Kernels / activation MiB / fused attentions / host round trips."""
    if engine is None or engine.kernels is None:
        return otherwise if engine is None else "no layer list"
    fused = f"{engine.fused_attentions} of {engine.attentions}" if engine.attentions else engine.fused_attentions
    return f"{engine.kernels} / {(engine.activation_bytes or 0) / 2**20:,.0f} / {fused} / {engine.host_round_trips}"


def compare(path, flags, keep, fp16):
    """Return the model's row, and what is to be said below the table."""
    model, name = (path / "model.onnx", path.name) if path.is_dir() else (path, path.stem)
    flags = [*(flags_of(path) if path.is_dir() else []), *flags]
    plain = prepare(model, keep / name, flags)
    raw = raw_engine(model, plain)
    row, remarks = [name, cell(raw, "refused"), cell(plain.engine, plain.status), "", ""], []
    if worse := plain.engine and raw and plain.engine.worse_than(raw):
        reasons = [miss.cause for miss in plain.engine.misses if miss.kind in ("cache", "repair")]
        remarks.append(f"{name} is worse than its raw export in {', '.join(worse)}. {' '.join(reasons) or UNEXPLAINED}")
    if fp16:
        half = prepare(model, keep / f"{name}.fp16", [*flags, "--fp16", "--tune"])
        row[3:] = cell(half.engine, half.status), str(half.tuning.candidates[0].kernels) if half.tuning else ""
        misses = half.engine.misses if half.engine else []
        remarks += [f"{name} with --fp16: {miss.cause}" for miss in misses if miss.kind == "attention"]
    return row, remarks


def main():
    own, flags = sys.argv[1:], []
    if "--" in own:
        own, flags = own[: own.index("--")], own[own.index("--") + 1 :]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--no-fp16", action="store_true", help="leave out the last two columns")
    parser.add_argument("--keep", type=Path, help="a folder for the results")
    arguments = parser.parse_args(own)
    print("Each cell is kernels / activation MiB / fused attentions / host round trips.\n")
    print(f"| {' | '.join(HEAD)} |\n|{'---|' * len(HEAD)}")
    remarks = []
    for path in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            row, said = compare(path, flags, arguments.keep or Path(scratch), not arguments.no_fp16)
        print(f"| {' | '.join(row)} |", flush=True)
        remarks += said
    print("", *remarks, sep="\n")
    return any(UNEXPLAINED in remark for remark in remarks)


if __name__ == "__main__":
    sys.exit(main())
