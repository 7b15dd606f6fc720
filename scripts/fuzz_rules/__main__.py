"""The command line, which exits 1 if any graph differs."""

import argparse
import faulthandler
import fnmatch
import itertools
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from trtready.repairs.catalogue import all_rules
from trtready.speed.catalogue import RULES as SPEED_RULES

from . import __doc__ as manual
from . import families
from .draft import GENERATORS
from .trial import AGREES, DIFFERS, INVALID, UNRUN, trial


def keep(result, folder):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(result.case.model, folder / "model.onnx")
    if result.prepared:
        onnx.save(result.prepared, folder / "prepared.onnx")
    for number, run in enumerate(result.case.runs):
        np.savez(folder / f"inputs_{number}.npz", **run.feed)


def summarise(verdicts, fired, seconds):
    print("Rules:", ", ".join(f"{rule} {count}" for rule, count in fired.most_common()))
    print("Never fired:", ", ".join(rule for rule in all_rules() | SPEED_RULES if rule not in fired))
    counts = ", ".join(f"{verdict} {count}" for verdict, count in verdicts.most_common())
    print(f"{verdicts.total()} graphs, {verdicts.total() / seconds:.0f} in a second of processor time: {counts}")


def main():
    parser = argparse.ArgumentParser(description=manual, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("generators", nargs="*", default=["*"], help="Globs, such as 'windows.*'.")
    parser.add_argument("--graphs", type=int, default=2000, help="How many graphs to compare.")
    parser.add_argument("--seed", type=int, default=0, help="The first seed. Every generator gets each seed in turn.")
    parser.add_argument("--keep", type=Path, help="Write each model that differs into this folder, with its inputs.")
    parser.add_argument("-v", "--verbose", action="store_true", help="Name each graph, and say why one is blocked.")
    arguments = parser.parse_args()
    families.load()
    names = sorted(name for name in GENERATORS if any(fnmatch.fnmatch(name, glob) for glob in arguments.generators))
    if not names:
        parser.error(f"no such generator: the choices are {', '.join(GENERATORS)}")
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    faulthandler.enable()

    verdicts, fired, started = Counter(), Counter(), time.process_time()
    for seed, name in ((seed, name) for seed in itertools.count(arguments.seed) for name in names):
        if arguments.verbose:
            print(f"{name} --seed {seed}", flush=True)
        result = trial(name, seed)
        verdicts[result.verdict] += 1
        fired.update(result.rules if result.verdict != UNRUN else ())
        if result.verdict == DIFFERS or (arguments.verbose and result.verdict != AGREES):
            print(f"{result.verdict}: {name} --seed {seed}: {result.reason} ({result.setting})", flush=True)
        if result.verdict == DIFFERS and arguments.keep:
            keep(result, arguments.keep / f"{name}.{seed}")
        if max(verdicts.total() - verdicts[INVALID] - verdicts[UNRUN], verdicts[INVALID]) >= arguments.graphs:
            break
    print(f"Seeds {arguments.seed} to {seed} of {len(names)} generators.")
    summarise(verdicts, fired, time.process_time() - started)
    raise SystemExit(bool(verdicts[DIFFERS]))


if __name__ == "__main__":
    main()
