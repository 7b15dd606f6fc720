"""Small models in ONNX's text syntax, and the real runtimes to try them on."""

import atexit
import functools
import itertools
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as refusals

from trtready.backends.tensorrt.builder import EngineBuilder
from trtready.graph.files import Source
from trtready.graph.save import save
from trtready.inputs import Feed
from trtready.option_values import product_of
from trtready.options import Options
from trtready.pipeline.folding import fold_graph
from trtready.pipeline.graph_stage import make_target, prepare_graph
from trtready.repairs.catalogue import all_rules
from trtready.rewrite.opsets import opset_to_save
from trtready.rewrite.settings import Settings
from trtready.speed.catalogue import chosen, sped_up
from trtready.speed.findings import explained
from trtready.target import Target

_FOLDER = tempfile.TemporaryDirectory()
atexit.register(_FOLDER.cleanup)
_COUNT = itertools.count()
_REFUSED = (
    refusals.Fail,
    refusals.InvalidArgument,
    refusals.InvalidGraph,
    refusals.NotImplemented,
    refusals.RuntimeException,
)
"""How ONNX Runtime turns down a model."""


def model(text, opset=21, domains=None, **weights):
    """`text` is a graph, `(float[n] x) => (float[n] y) { y = Relu(x) }`. `weights` become initializers."""
    imports = ", ".join(f'"{name}": {version}' for name, version in {"": opset, **(domains or {})}.items())
    proto = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> main {text}")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    return proto


def write(proto):
    path = Path(_FOLDER.name, f"{next(_COUNT)}.onnx")
    path.write_bytes(proto.SerializeToString())
    return path


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape)).astype(dtype)


def run(source, feed):
    return runner(source)(feed)


def runner(source):
    """ONNX Runtime's CPU provider with no optimisations. Inputs are cast to the model's own types."""
    path = source if isinstance(source, Path) else write(source)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    types = {i.name: i.type.tensor_type.elem_type for i in onnx.load(path, load_external_data=False).graph.input}
    types = {name: onnx.helper.tensor_dtype_to_np_dtype(number) for name, number in types.items() if number}
    return lambda feed: session.run(None, {name: np.asarray(a).astype(types[name]) for name, a in feed.items()})


def run_reference(proto, feed):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return [np.asarray(result) for result in ReferenceEvaluator(proto).run(None, feed)]


@functools.cache
def builder():
    shared = EngineBuilder("rtx", Options(timeout=300))
    atexit.register(shared.close)
    return shared


def build_faults(path, profiles):
    return builder().parse(path).faults or builder().build(profiles).faults


def built(path, profiles=()):
    """The real builder's engine, with what its layer list says. None if TensorRT refuses the model."""
    return None if builder().parse(path).faults else builder().build(list(profiles)).engine


def saved(graph):
    path = Path(_FOLDER.name, f"{next(_COUNT)}.onnx")
    save(graph, path)
    return path


def run_parsed(path, feed):
    """What TensorRT's parser made of the file, read back and run on the CPU."""
    assert not builder().parse(path).faults
    builder().read_back(path.with_suffix(".parsed"))
    return run(path.with_suffix(".parsed"), feed)


@dataclass
class Prepared:
    work: object
    path: Path

    @property
    def rules(self):
        return [repair.rule for repair in self.work.repairs]

    @property
    def ops(self):
        return [node.op for node in self.work.model.graph.walk()]

    @property
    def profiles(self):
        return self.work.plan.profiles()

    def run(self, feed):
        return run(self.path, feed)


def prepared(proto, feeds=(), target="rtx", **options):
    """The graph work alone. The profile covers the feeds."""
    settings = Options(target=target, **options)
    given = [Feed("given", {name: np.asarray(array) for name, array in feed.items()}, real=True) for feed in feeds]
    work = prepare_graph(Source(proto, None), settings, make_target(product_of(target), settings), given)
    return Prepared(work, saved(work.model))


def folded(proto, feeds=()):
    """Shapes and folding alone: no rule runs."""
    shapes = [{name: list(np.shape(array)) for name, array in feed.items()} for feed in feeds]
    work = fold_graph(Source(proto, None), Options(), shapes, Settings(Target("rtx"), rules=()))
    work.model.opsets[""] = opset_to_save(work.model)
    return Prepared(work, saved(work.model))


def same(got, want, rtol=1e-4, atol=1e-5):
    """Integers and booleans must be equal."""
    return len(got) == len(want) and all(
        a.shape == b.shape
        and (np.allclose(a, b, rtol, atol, equal_nan=True) if b.dtype.kind == "f" else np.array_equal(a, b))
        for a, b in zip(got, map(np.asarray, want), strict=True)
    )


def assert_same(got, want, rtol=1e-4, atol=1e-5):
    assert same(got, want, rtol, atol), (got, want)


def assert_shapes_true(path, feed):
    """Every tensor of the main graph has a rank, each number is true, and each name means one size."""
    proto = onnx.load(path, load_external_data=False)
    graph = proto.graph
    infos = {info.name: info.type.tensor_type for info in (*graph.value_info, *graph.input, *graph.output)}
    names = [info.name for info in graph.input] + [name for node in graph.node for name in node.output]
    assert all(name in infos and infos[name].HasField("shape") for name in names), "a tensor has no rank"
    stated = [[dim.dim_param or dim.dim_value for dim in infos[name].shape.dim] for name in names]
    del graph.value_info[:], graph.output[:]
    for name in names:
        graph.node.append(onnx.helper.make_node("Shape", [name], [f"{name}.shape"]))
        graph.output.add(name=f"{name}.shape")
    sizes = {}
    for name, dims, real in zip(names, stated, run(proto, feed), strict=True):
        meant = [d if isinstance(d, int) else sizes.setdefault(d, n) for d, n in zip(dims, real.tolist(), strict=False)]
        assert len(dims) == len(real) and meant == real.tolist(), f"{name} is stated as {dims}, and is {real}"


def assert_repairs(rule, proto, feeds, expected=None, *, rtol=1e-4, atol=1e-5, **options):
    """The whole proof of a rule, over one feed or several.

    TensorRT or ONNX Runtime refuses or misreads the original. The rule fires and nothing blocks. The result builds,
    has true shapes, and gives the right values both on ONNX Runtime and as TensorRT's parser reads it.
    Its engine is no worse than the original's.
    `expected` is a function of the feed; by default the original on ONNX Runtime, or else on onnx.reference.
    """
    feeds = [feeds] if isinstance(feeds, dict) else feeds
    wanted = [expected(feed) if expected else _run_anywhere(proto, feed) for feed in feeds]
    result = prepared(proto, feeds, **options)
    assert rule in result.rules, (result.rules, result.work.blockers)
    assert not result.work.blockers
    engine = built(result.path, result.profiles)
    assert engine, build_faults(result.path, result.profiles)
    for feed, want in zip(feeds, wanted, strict=True):
        assert_same(result.run(feed), want, rtol, atol)
        assert_same(run_parsed(result.path, feed), want, rtol, atol)
        assert_shapes_true(result.path, feed)
    assert not _works_as_it_is(write(proto), result.profiles, feeds, wanted, rtol, atol), "the original needs no repair"
    assert_no_worse(engine, proto, result)
    return result


def assert_no_worse(engine, proto, result):
    """Where the original builds, the engine is at least as lean as its, or the report says why not."""
    raw = built(write(proto), result.profiles)
    if raw and engine.worse_than(raw):
        faster = sped_up(result.work, chosen(Options(), trades=False))
        engine = explained(built(saved(faster.model), result.profiles), faster, None)
        excused = any(miss.kind in ("repair", "cache") for miss in engine.misses)
        assert excused or not engine.worse_than(raw), (
            f"worse in {engine.worse_than(raw)}: {engine.kernels} kernels for {raw.kernels}"
        )


def assert_left_alone(rule, proto, feeds=(), **options):
    assert rule in all_rules(), f"there is no rule {rule!r}"
    result = prepared(proto, [feeds] if isinstance(feeds, dict) else feeds, **options)
    assert rule not in result.rules
    return result


def _run_anywhere(proto, feed):
    try:
        return run(proto, feed)
    except _REFUSED:
        return run_reference(proto, feed)


def _works_as_it_is(path, profiles, feeds, wanted, rtol, atol):
    """Only a refusal by one of the runtimes, or a wrong result, counts as no. Any other exception fails the test."""
    if builder().parse(path).faults:
        return False
    try:
        for attempt, (feed, want) in itertools.product((run, run_parsed), zip(feeds, wanted, strict=True)):
            if not same(attempt(path, feed), want, rtol, atol):
                return False
    except _REFUSED:
        return False
    return not build_faults(path, profiles)


GRAPH_ONLY = ("--target", "rtx", "--no-build", "--no-verify", "--no-benchmark")


def dense(width=64, batch="batch"):
    """A model whose weight is large enough to be left on disk."""
    text = f"(float[{batch},{width}] x) => (float[{batch},{width}] y) {{ h = MatMul(x, w) \n y = Relu(h) }}"
    return model(text, w=normal(width, width))
