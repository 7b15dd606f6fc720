"""Print a table of each raw export's engine against the prepared model's, as it is, with --fp16, and tuned.

    python scripts/compare_engines.py [--only fp16] [--keep DIR] MODEL... [-- FLAGS OF PREPARE]

A model is an ONNX file, or a folder with `model.onnx`. A folder's `inputs_*.npz` are used as real inputs, and in its
`case.json`, `profile` maps each input to its min, opt and max shapes, and `flags` go to `trtready prepare`.
The raw export is built over the prepared model's profiles. Exits 1 if a prepared engine is worse than the raw one
at the same precision, and its report gives no reason. No engine is run, so nothing here is a time.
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

VARIANTS = {"prepared": [], "fp16": ["--fp16"], "tuned": ["--fp16", "--tune"]}
HEAD = ["Model", "Raw export", "Prepared", "`--fp16`", "`--fp16 --tune`"]


def flags_of(folder):
    case = json.loads(file.read_text()) if (file := folder / "case.json").exists() else {}
    flags = [*case.get("flags", []), *(f"--inputs={path}" for path in sorted(folder.glob("inputs_*.npz")))]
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


def compare(path, variants, flags, keep):
    """Return the model's row, and what is to be said below the table."""
    model, name = (path / "model.onnx", path.name) if path.is_dir() else (path, path.stem)
    flags = [*(flags_of(path) if path.is_dir() else []), *flags]
    reports = {
        variant: prepare(model, keep / f"{name}.{variant}", [*flags, *VARIANTS[variant]]) for variant in variants
    }
    raw = raw_engine(model, reports[variants[0]])
    cells = [cell(reports[key].engine, reports[key].status) if key in reports else "" for key in VARIANTS]
    last, plain = reports[variants[-1]].engine, reports["prepared"].engine if "prepared" in reports else None
    remarks = [f"{name}: {miss.cause}" for miss in (last.misses if last else [])]
    worse = plain.worse_than(raw) if plain and raw else []
    if worse and not any(miss.kind == "repair" for miss in plain.misses):
        remarks.append(f"{name}: WORSE than the raw export in {', '.join(worse)}.")
    return [name, cell(raw, "refused"), *cells], remarks


def main():
    own, flags = sys.argv[1:], []
    if "--" in own:
        own, flags = own[: own.index("--")], own[own.index("--") + 1 :]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--only", action="append", choices=VARIANTS, help="the columns to fill")
    parser.add_argument("--keep", type=Path, help="a folder for the results")
    arguments = parser.parse_args(own)
    variants = [variant for variant in VARIANTS if variant in (arguments.only or VARIANTS)]
    print("Each cell is kernels / activation MiB / fused attentions / host round trips.\n")
    print(f"| {' | '.join(HEAD)} |\n|{'---|' * len(HEAD)}")
    remarks = []
    for path in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            row, said = compare(path, variants, flags, arguments.keep or Path(scratch))
        print(f"| {' | '.join(row)} |", flush=True)
        remarks += said
    print("", *remarks, sep="\n")
    return any("WORSE" in remark for remark in remarks)


if __name__ == "__main__":
    sys.exit(main())
