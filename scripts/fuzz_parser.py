"""Look for operators that TensorRT's parser misreads, on small graphs with random attributes.

    python scripts/fuzz_parser.py [--rounds 100] [--seed 0] [--keep DIR] [OPERATOR ...]

Each graph that parses is read back and run. It is reported when the result differs from the graph's own on
ONNX Runtime and on ONNX's reference evaluator. The graphs are not repaired first, so known misreads show too.
"""

import argparse
import random
import shutil
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from trtready.backends.machine import choose_target
from trtready.backends.tensorrt.builder import EngineBuilder
from trtready.options import Options

pick, between = random.choice, random.randint
PADDINGS = ["NOTSET", "NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]
ACTIVATIONS = ["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "HardSigmoid", "LeakyRelu", "Elu"]


class Fed:
    """Marks an operand as a graph input. Every other operand becomes a constant."""

    def __init__(self, array):
        self.array = array


def numbers(shape, dtype="float32"):
    values = np.random.default_rng(random.getrandbits(32)).normal(size=shape)
    return np.asarray(values * 3 if dtype.startswith("float") else values * 5).astype(dtype)


def sizes(count, low=1, high=5):
    return [between(low, high) for _ in range(count)]


def data(low=1, high=4, dtype="float32"):
    return numbers(sizes(between(low, high)), dtype)


def ints(values):
    return np.array(values, np.int64)


def axis_of(x):
    return between(-x.ndim, x.ndim - 1)


def some_axes(x, least=1):
    return [axis - pick([0, x.ndim]) for axis in random.sample(range(x.ndim), between(least, x.ndim))]


def maybe(**attributes):
    return {name: value for name, value in attributes.items() if random.random() < 0.7}


def window(rank):
    attributes = {"kernel_shape": sizes(rank, 1, 3), **maybe(strides=sizes(rank, 1, 3), auto_pad=pick(PADDINGS))}
    if attributes.get("auto_pad", "NOTSET") == "NOTSET":
        attributes["pads"] = [between(0, size - 1) for size in attributes["kernel_shape"] * 2]
    return attributes


def pool(op):
    rank = between(1, 3)
    extra = {"AveragePool": {"count_include_pad": between(0, 1)}, "LpPool": {"p": between(1, 2)}}.get(op, {})
    return [Fed(numbers([2, 2, *sizes(rank, 3, 8)]))], window(rank) | maybe(ceil_mode=between(0, 1), **extra)


def convolution(op):
    rank, group = between(1, 3), between(1, 2)
    attributes = window(rank) | {"group": group} | maybe(dilations=sizes(rank, 1, 2))
    x = numbers([1, 2 * group, *sizes(rank, 5, 8)])
    kernel = numbers(([3 * group, 2] if op == "Conv" else [2 * group, 3]) + attributes["kernel_shape"])
    if op == "ConvTranspose":
        strides = attributes.get("strides", [1] * rank)
        attributes |= maybe(output_padding=[between(0, stride - 1) for stride in strides])
        if random.random() < 0.2:
            attributes.pop("pads", None)
            attributes["output_shape"] = [size * stride for size, stride in zip(x.shape[2:], strides, strict=True)]
    return [Fed(x), pick([kernel, Fed(kernel)]), pick([None, numbers([3 * group])])], attributes


def reduction(op):
    x = data(dtype=pick(["float32", "float32", "int32"]))
    x = np.abs(x) + 1 if op == "ReduceLogSum" else x
    axes = pick([None, ints(some_axes(x, 0))])
    return [Fed(x), axes], maybe(keepdims=between(0, 1), noop_with_empty_axes=between(0, 1))


def arg_extreme(op):
    x = data().round()
    return [Fed(x)], maybe(axis=axis_of(x), keepdims=between(0, 1), select_last_index=between(0, 1))


def along_axis(op):
    x = data(2)
    extra = {"p": between(1, 2)} if op == "LpNormalization" else {}
    return [Fed(x.round() if op == "Hardmax" else x)], maybe(axis=axis_of(x), **extra)


def activation(op):
    names = {"Selu": ["alpha", "gamma"], "HardSigmoid": ["alpha", "beta"], "Shrink": ["bias", "lambd"]}
    return [Fed(data())], maybe(**{name: random.uniform(-1, 2) for name in names.get(op, ["alpha"])})


def binary(op):
    dtype = pick(["float32", "int32", "int64"])
    a = data(dtype=dtype)
    b = numbers([pick([1, size]) for size in a.shape[between(0, a.ndim) :]], dtype)
    b = np.abs(b) % 4 if op == "Pow" else np.where(b == 0, 1, b)
    return [Fed(a), Fed(np.asarray(b, dtype))], {"fmod": between(dtype == "float32", 1)} if op == "Mod" else {}


def resize(op):
    x = numbers([1, 2, *sizes(between(1, 3), 2, 7)])
    coordinates = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    attributes = maybe(
        mode=pick(["nearest", "linear", "cubic"]),
        coordinate_transformation_mode=pick(coordinates),
        nearest_mode=pick(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        cubic_coeff_a=pick([-0.5, -0.75]),
    )
    if attributes.get("mode") == "cubic":
        attributes["exclude_outside"] = between(0, 1)
    lead = pick([0, 2])
    if lead:
        attributes["axes"] = [axis - pick([0, x.ndim]) for axis in range(2, x.ndim)]
    scales = np.float32([1, 1, *(pick([0.5, 0.7, 1, 1.5, 2]) for _ in x.shape[2:])][lead:])
    return [Fed(x), None, *pick([[scales], [None, ints([1, 2, *sizes(x.ndim - 2, 1, 9)][lead:])]])], attributes


def pad(op):
    x = numbers(sizes(between(1, 4), 3, 5))
    axes = pick([None, ints(some_axes(x))])
    pads = ints(sizes(2 * (x.ndim if axes is None else len(axes)), -1, 2))
    return [Fed(x), pads, pick([None, numbers([])]), axes], {"mode": pick(["constant", "reflect", "edge", "wrap"])}


def slicing(op):
    x = data()
    axes = some_axes(x)
    starts, ends = ([pick([between(-7, 7), between(-7, 7), 2**63 - 1, -(2**63)]) for _ in axes] for _ in range(2))
    return [Fed(x), ints(starts), ints(ends), ints(axes), ints([pick([1, 1, 2, -1, -2]) for _ in axes])], {}


def indexing(op):
    x = data()
    axis = axis_of(x)
    shape = sizes(between(0, 2)) if op == "Gather" else [between(1, size) for size in x.shape]
    if op == "ScatterElements":
        shape[axis] = 1
    indices = np.asarray(numbers(shape, "int64") % (2 * x.shape[axis]) - x.shape[axis])
    updates = [Fed(numbers(shape))] if op == "ScatterElements" else []
    return [Fed(x), pick([indices, Fed(indices)]), *updates], {"axis": axis}


def recurrent(op):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[op]
    direction = pick(["forward", "reverse", "bidirectional"])
    ways = 1 + (direction == "bidirectional")
    attributes = {"hidden_size": 3, "direction": direction}
    attributes |= pick([{}, {}, {"clip": 0.5}, {"activations": [pick(ACTIVATIONS) for _ in range(functions)] * ways}])
    attributes |= maybe(**{"GRU": {"linear_before_reset": 1}, "LSTM": {"input_forget": 0}}.get(op, {}))
    weights = [numbers([ways, 3 * gates, width]) / 9 for width in (2, 3)]
    optional = [numbers([ways, 6 * gates]) / 9, Fed(np.int32(sizes(2, 1, 4))), Fed(numbers([ways, 2, 3]))]
    if op == "LSTM":
        optional += [Fed(numbers([ways, 2, 3])), numbers([ways, 9]) / 9]
    return [Fed(numbers([4, 2, 2])), *weights, *(pick([None, operand]) for operand in optional)], attributes


def normalisation(op):
    x = numbers([2, 4, *sizes(between(1, 3), 2, 4)])
    attributes, shape = maybe(epsilon=pick([1e-2, 1.0])), [4]
    if op in ("LayerNormalization", "RMSNormalization"):
        attributes["axis"] = axis_of(x)
        shape = x.shape[attributes["axis"] :]
    if op == "GroupNormalization":
        attributes["num_groups"] = pick([1, 2, 4])
    count = {"BatchNormalization": 4, "RMSNormalization": 1}.get(op, 2)
    operands = [np.abs(numbers(shape)) for _ in range(count)]
    return [Fed(x), *pick([operands, list(map(Fed, operands))])], attributes


def quantisation(op):
    x = numbers([4, 4, 4], "float32" if op == "QuantizeLinear" else "int8")
    axis, block = axis_of(x), pick([0, 0, 2])
    shape = [2 if index == axis % 3 else 4 for index in range(3)] if block else pick([[], [4]])
    scale = np.asarray(np.abs(numbers(shape)) / 9 + 0.01, np.float32)
    return [Fed(x), scale, np.zeros(shape, np.int8)], {"axis": axis, "block_size": block}


def attention(op):
    heads, length = pick([1, 2]), between(1, 4)
    operands = [numbers([2, 2, 3, 8]) / 3, numbers([2, heads, length, 8]) / 3, numbers([2, heads, length, 8])]
    mask = numbers(pick([[3, length], [2, 1, 3, length], [2, 3, length]]))
    mask = pick([None, Fed(mask), Fed((mask > 0) | (np.arange(length) == 0))])
    return [*map(Fed, operands), mask], maybe(scale=pick([0.5, 2.0]), is_causal=int(mask is None))


def other(op):
    x, image = data(), numbers([2, 4, 4, 6])
    axis, wide = axis_of(x), numbers([2, 4, *sizes(between(1, 3), 2, 4)])
    flips = between(0, 1), between(0, 1)
    grid = {"mode": pick(["linear", "nearest", "cubic"]), "padding_mode": pick(["zeros", "border", "reflection"])}
    return {
        "CumSum": ([Fed(x), ints(axis)], maybe(exclusive=flips[0], reverse=flips[1])),
        "TopK": ([Fed(x), ints([between(1, x.shape[axis])])], {"axis": axis} | maybe(largest=flips[0])),
        "Trilu": ([Fed(data(2)), pick([None, ints(between(-3, 3))])], {"upper": flips[0]}),
        "Tile": ([Fed(x), ints(sizes(x.ndim, 0, 3))], {}),
        "Expand": ([Fed(x), ints([between(1, 3), *(pick([1, size]) for size in x.shape)])], {}),
        "Flatten": ([Fed(x)], maybe(axis=between(-x.ndim, x.ndim))),
        "Shape": ([Fed(x)], maybe(start=between(-5, 5), end=between(-5, 5))),
        "Squeeze": ([Fed(numbers(sizes(3, 1, 2)))], {}),
        "Unsqueeze": ([Fed(x), ints(some_axes(x))], {}),
        "Transpose": ([Fed(x)], maybe(perm=random.sample(range(x.ndim), x.ndim))),
        "EyeLike": ([Fed(data(2, 2))], maybe(k=between(-3, 3), dtype=pick([1, 6, 7]))),
        "OneHot": ([Fed(x.astype("int64")), ints(4), np.float32([2, 5])], maybe(axis=axis)),
        "Clip": ([Fed(x), pick([None, numbers([])]), pick([None, numbers([]), Fed(numbers([]))])], {}),
        "Cast": ([Fed(x)], {"to": pick([3, 6, 7, 9, 10])}),
        "Range": ([pick([ints, np.float32])(between(-9, 9) or 1) for _ in range(3)], {}),
        "LRN": ([Fed(wide)], {"size": between(1, 5)} | maybe(alpha=0.5, beta=0.6, bias=2.0)),
        "GlobalLpPool": ([Fed(wide)], maybe(p=between(1, 4))),
        "MeanVarianceNormalization": ([Fed(image)], maybe(axes=some_axes(image, 2))),
        "DepthToSpace": ([Fed(image)], {"blocksize": 2} | maybe(mode=pick(["DCR", "CRD"]))),
        "SpaceToDepth": ([Fed(image)], {"blocksize": 2}),
        "GridSample": ([Fed(image), Fed(numbers([2, 3, 3, 2]) / 3)], maybe(align_corners=flips[0], **grid)),
        "ReverseSequence": ([Fed(wide[:, :2]), Fed(ints(sizes(2, 1, 2)))], {"batch_axis": 1, "time_axis": 0}),
        "PRelu": ([Fed(x), numbers(x.shape[axis:])], {}),
        "MatMul": ([Fed(numbers([*sizes(between(0, 3), 2, 2), 3])), Fed(numbers(pick([[3], [3, 2], [2, 3, 2]])))], {}),
        "Gemm": (
            [Fed(numbers([3, 3])), numbers([3, 3]), pick([None, numbers(pick([[], [3], [3, 1]]))])],
            maybe(alpha=0.5, beta=pick([0.0, 2.0]), transA=flips[0], transB=flips[1]),
        ),
        "GatherND": ([Fed(image), Fed(numbers([2, 3, between(1, 2)], "int64") % 2)], maybe(batch_dims=flips[0])),
    }[op]


RECIPES = {
    pool: "MaxPool AveragePool LpPool",
    convolution: "Conv ConvTranspose",
    reduction: "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare "
    "ReduceLogSum ReduceLogSumExp",
    arg_extreme: "ArgMax ArgMin",
    along_axis: "Softmax LogSoftmax Hardmax LpNormalization",
    activation: "Elu Celu Selu LeakyRelu HardSigmoid ThresholdedRelu Shrink Swish",
    binary: "Div Mod Pow Max Mean GreaterOrEqual",
    resize: "Resize",
    pad: "Pad",
    slicing: "Slice",
    indexing: "Gather GatherElements ScatterElements",
    recurrent: "RNN GRU LSTM",
    normalisation: "BatchNormalization InstanceNormalization GroupNormalization LayerNormalization RMSNormalization",
    quantisation: "QuantizeLinear DequantizeLinear",
    attention: "Attention",
    other: "CumSum TopK Trilu Tile Expand Flatten Shape Squeeze Unsqueeze Transpose EyeLike OneHot Clip Cast Range LRN "
    "GlobalLpPool MeanVarianceNormalization DepthToSpace SpaceToDepth GridSample ReverseSequence PRelu MatMul Gemm "
    "GatherND",
}
OPERATORS = {op: recipe for recipe, ops in RECIPES.items() for op in ops.split()}
OUTPUTS = {"TopK": 2, "RNN": 2, "GRU": 2, "LSTM": 3}


def random_model(op):
    """Half of the models have dynamic inputs, for which the parser takes other routes."""
    operands, attributes = OPERATORS[op](op)
    names = ["" if operand is None else f"x{index}" for index, operand in enumerate(operands)]
    feed, inputs, constants, dynamic = {}, [], [], between(0, 1)
    for name, operand in zip(names, operands, strict=True):
        if isinstance(operand, Fed):
            feed[name] = array = np.asarray(operand.array)
            free = dynamic and name == "x0"
            shape = [None if free and axis != 1 else size for axis, size in enumerate(array.shape)]
            inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape))
        elif operand is not None:
            constants.append(numpy_helper.from_array(np.asarray(operand), name))
    while not names[-1]:
        names.pop()
    node = helper.make_node(op, names, [f"y{index}" for index in range(OUTPUTS.get(op, 1))], op, **attributes)
    graph = helper.make_graph([node], op, inputs, [onnx.ValueInfoProto(name=name) for name in node.output], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)], ir_version=12)
    return onnx.shape_inference.infer_shapes(model), feed


def on_runtime(path, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, feed)


def on_evaluator(path, feed):
    return ReferenceEvaluator(str(path)).run(None, feed)


def attempt(run, path, feed):
    try:
        return run(path, feed)
    except Exception as error:
        return error


def agree(results, expected):
    return all(
        got.shape == np.shape(want) and np.allclose(got, want, rtol=1e-3, atol=1e-3, equal_nan=True)
        for got, want in zip(results, expected, strict=True)
    )


def verdict(builder, folder, feed):
    model, parsed = folder / "model.onnx", folder / "parsed.onnx"
    if builder.parse(model).faults:
        return "refused"
    references = [attempt(run, model, feed) for run in (on_runtime, on_evaluator)]
    references = [results for results in references if isinstance(results, list)]
    if not references:
        return "invalid"
    builder.read_back(parsed)
    results = attempt(on_runtime, parsed, feed)
    if isinstance(results, Exception):
        return f"does not run: {str(results)[-200:]}"
    return "agrees" if any(agree(results, expected) for expected in references) else "differs"


def describe(model, feed):
    small = {t.name: numpy_helper.to_array(t).tolist() for t in model.graph.initializer if np.prod(t.dims) < 9}
    given = {name: f"{array.dtype}{list(array.shape)}" for name, array in feed.items()}
    return f"{onnx.printer.to_text(model.graph.node[0]).strip()} {given} {small}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("operators", nargs="*", default=list(OPERATORS))
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="Copy each reported model here.")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    with EngineBuilder(choose_target("auto"), Options()) as builder, tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for op in arguments.operators:
            counts = Counter()
            for turn in range(arguments.rounds):
                random.seed(f"{arguments.seed} {op} {turn}")
                model, feed = random_model(op)
                onnx.save(model, folder / "model.onnx")
                found = verdict(builder, folder, feed)
                counts[found.partition(":")[0]] += 1
                if found not in ("agrees", "refused", "invalid"):
                    print(f"  {turn} {found}: {describe(model, feed)}")
                    if arguments.keep:
                        np.savez(folder / "inputs.npz", **feed)
                        shutil.copytree(folder, arguments.keep / f"{op}_{turn}", dirs_exist_ok=True)
            print(f"{op}: {dict(counts)}", flush=True)


if __name__ == "__main__":
    main()
