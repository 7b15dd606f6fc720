"""Measure the repair check's power: plant small faults in real models, and count how many it catches with no --inputs.

    python scripts/measure_checks.py [--faults 30] [--seed 0] [--at-least 98] MODEL_FOLDER...

A folder holds `model.onnx` and real inputs, `inputs_N.npz`. It may hold a `case.json`, whose `profile` maps each input
to its min, opt and max shapes. Each fault goes into the prepared model, at a random live node, as a wrong repair would.
It counts if the model still runs on the real inputs and an output changes there: in shape, in any integer, or in a
float by more than 0.1% plus 0.0001. The check never sees those inputs.
"""

import argparse
import json
import random
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtready.backends.onnxruntime import RunError
from trtready.checks.repair import check_repairs
from trtready.graph import dtypes
from trtready.graph.clone import clone
from trtready.graph.files import open_model
from trtready.graph.naming import assign_names
from trtready.graph.operators import names
from trtready.options import Options
from trtready.pipeline.attempt_model import graph_stage
from trtready.pipeline.check_setup import check_setup
from trtready.pipeline.context import Context
from trtready.pipeline.retry import Avoid
from trtready.pipeline.workers import Workers

RTOL, ATOL = 1e-3, 1e-4
TRIES_PER_FAULT = 12
NEIGHBOURS = {
    "Add": "Sub",
    "And": "Or",
    "Ceil": "Floor",
    "Cos": "Sin",
    "Div": "Mul",
    "Erf": "Tanh",
    "Floor": "Ceil",
    "Greater": "GreaterOrEqual",
    "GreaterOrEqual": "Greater",
    "Less": "LessOrEqual",
    "LessOrEqual": "Less",
    "Max": "Min",
    "Min": "Max",
    "ReduceMax": "ReduceMean",
    "ReduceMean": "ReduceMax",
    "Relu": "LeakyRelu",
    "Sigmoid": "HardSigmoid",
    "Sin": "Cos",
    "Sub": "Add",
    "Tanh": "Erf",
}
ALONG_AN_AXIS = names("ArgMax CumSum Gather LayerNormalization LogSoftmax Softmax Concat Split TopK")


def drop(node, model, chance):
    """Skip a node whose result has the shape of an operand."""
    same = [v for v in node if v.tensor is None and (v.dtype, v.shape) == (node.output.dtype, node.output.shape)]
    if not same or len(node.outputs) > 1 or node.subgraphs or node.op in ("Identity", "Reshape", "Cast"):
        return False
    node.op, node.attrs = "Identity", {}
    node.set_inputs([chance.choice(same)])
    return True


def wrong_axis(node, model, chance):
    if node.op == "Transpose" and len(order := list(node.attrs.get("perm", ()))) > 1:
        a, b = chance.sample(range(len(order)), 2)
        if node[0].dims[order[a]] != node[0].dims[order[b]]:
            return False
        order[a], order[b] = order[b], order[a]
        node.attrs["perm"] = tuple(order)
        return True
    if node.op not in ALONG_AN_AXIS or len(node[0].shape or ()) < 2 or "axis" not in node.attrs:
        return False
    node.attrs["axis"] = (node.attrs["axis"] + chance.randrange(1, node[0].rank)) % node[0].rank
    return True


def wrong_attribute(node, model, chance):
    """Scale a float, flip a switch, or move the padding to one side."""
    changes = {
        name: content * 100 if name == "epsilon" else content * 1.1
        for name, content in node.attrs.items()
        if type(content) is float
    }
    changes |= {name: 1 - node.attrs[name] for name in ("count_include_pad", "largest", "upper") if name in node.attrs}
    pads = node.attrs.get("pads", ())
    if pads and pads[0]:
        half = len(pads) // 2
        changes["pads"] = (pads[0] - 1, *pads[1:half], pads[half] + 1, *pads[half + 1 :])
    if not changes:
        return False
    name = chance.choice(sorted(changes))
    node.attrs[name] = changes[name]
    return True


def off_by_one(node, model, chance):
    """Move one element of a small constant by 1."""
    small = [
        at for at, v in enumerate(node.inputs) if v and v.tensor and 0 < v.tensor.size <= 8 and v.dtype != dtypes.BOOL
    ]
    if not small or node.op in ("Reshape", "Squeeze", "Unsqueeze"):
        return False
    index = chance.choice(small)
    numbers = np.array(node[index].const)
    numbers.flat[chance.randrange(numbers.size)] += np.array(chance.choice([1, -1])).astype(numbers.dtype)
    node.set_input(index, model.constant(numbers))
    return True


def wrong_operator(node, model, chance):
    if node.op not in NEIGHBOURS:
        return False
    node.op = NEIGHBOURS[node.op]
    return True


FAULTS = (drop, wrong_axis, wrong_attribute, off_by_one, wrong_operator)


def planted(model, fault, chance):
    """Return a copy with the fault at a random node that can take it, and that node's name."""
    copy = clone(model).model
    nodes = list(copy.graph.walk())
    chance.shuffle(nodes)
    return next(((copy, node.name) for node in nodes if fault(node, copy, chance)), (None, None))


def differs(got, want):
    def same(a, b):
        if a.shape != b.shape:
            return False
        return np.allclose(a, b, RTOL, ATOL, equal_nan=True) if b.dtype.kind == "f" else np.array_equal(a, b)

    return not all(same(got[name], want[name]) for name in want)


def options_for(folder):
    case = folder / "case.json"
    profile = json.loads(case.read_text()).get("profile", {}) if case.exists() else {}
    shapes = {
        f"{end}_shapes": [f"'{name}':{'x'.join(map(str, three[index]))}" for name, three in profile.items()]
        for index, end in enumerate(("min", "opt", "max"))
    }
    return Options(target="rtx", build=False, benchmark=False, timeout=120, **shapes)


def measure(folder, wanted, seed, scratch):
    """Return how many faults of each kind changed the real outputs, and how many of those were caught."""
    options, chance = options_for(folder), random.Random(f"{seed}/{folder.name}")
    feeds = [dict(np.load(path)) for path in sorted(folder.glob("inputs_*.npz"))]
    changed, caught, tried = Counter(), Counter(), set()
    with Workers("rtx", options) as workers:
        context = Context(open_model(folder / "model.onnx"), options, [], workers, scratch)
        prepared = graph_stage(context, Avoid())
        assign_names(prepared.model)
        sound = check_setup(context, prepared)
        if not check_repairs(sound).passed:
            sys.exit(f"{folder.name} does not pass the check as it is")
        with sound.runnable.loaded() as runner:
            right = [runner.run(feed) for feed in feeds]
        for _ in range(TRIES_PER_FAULT * wanted):
            fault = chance.choice(FAULTS)
            model, place = planted(prepared.model, fault, chance)
            if model is None or (fault, place) in tried:
                continue
            tried.add((fault, place))
            faulty = replace(check_setup(context, replace(prepared, model=model)), originals=sound.originals)
            try:
                with faulty.runnable.loaded() as runner:
                    results = [runner.run(feed) for feed in feeds]
            except RunError:
                continue
            if not any(map(differs, results, right)):
                continue
            changed[fault.__name__] += 1
            if check_repairs(faulty).stops_the_run:
                caught[fault.__name__] += 1
            else:
                print(f"missed in {folder.name}: {fault.__name__} at {place}", file=sys.stderr, flush=True)
            if changed.total() == wanted:
                break
    return changed, caught


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--faults", type=int, default=30, metavar="N", help="faults that count, for each model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-least", type=float, default=0, metavar="PERCENT", help="fail if fewer are caught")
    arguments = parser.parse_args()
    all_changed, all_caught = Counter(), Counter()
    for folder in arguments.folders:
        with tempfile.TemporaryDirectory() as scratch:
            changed, caught = measure(folder, arguments.faults, arguments.seed, Path(scratch).resolve())
        print(f"{folder.name}: {caught.total()} of {changed.total()}", flush=True)
        all_changed += changed
        all_caught += caught
    for kind, count in sorted(all_changed.items()):
        print(f"{kind}: {all_caught[kind]} of {count}")
    percent = 100 * all_caught.total() / max(all_changed.total(), 1)
    print(f"{all_caught.total()} of {all_changed.total()} caught ({percent:.1f}%)")
    return percent < arguments.at_least


if __name__ == "__main__":
    sys.exit(main())
