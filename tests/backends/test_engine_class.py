"""`trtready.Engine` and `trtready run`, on the simulated GPU. Its libraries load only in a new process."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import trtready
from tests.speed.test_caches import SIZES, scattering, step
from tests.support import dense, model, normal, run, write

PRELUDE = '''
import ctypes, gc, sys, threading, tracemalloc
import numpy as np, pytest, trtready
from trtready.backends import cuda

def held(what):
    return ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "simulated_" + what).value

def refused(*words, error=trtready.InputError):
    return pytest.raises(error, match=".*".join(words))

class OnGpu:
    """Another library's tensor: NumPy's own DLPack capsule, over the simulated card's memory."""

    def __init__(self, array, offset=0, device=0):
        with cuda.Card().in_use():
            address = cuda.Buffers().get("", array.nbytes + offset) + offset
        memory = (ctypes.c_char * array.nbytes).from_address(address)
        self.array, self.device = np.frombuffer(memory, array.dtype).reshape(array.shape), device
        self.array[...] = array

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, stream):
        self.stream = stream
        return self.array.__dlpack__()

    def __array__(self):
        raise TypeError("it is on the GPU")
'''


@pytest.fixture
def program(simulated_gpu, tmp_path, monkeypatch):
    """Prepares a model into `out`, and runs Python statements beside it."""
    monkeypatch.chdir(tmp_path)

    def call(proto, statements, prelude=PRELUDE, **options):
        if proto:
            report = trtready.prepare(write(proto), output="out", verify=False, benchmark=False, **options)
            assert report.status == "ready", report.verdict
            simulated_gpu.clear_log()
        code = prelude + textwrap.dedent(statements)
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert not done.returncode and not done.stderr, done.stderr
        return done.stdout

    return call


def doubling(shape="n,4"):
    return model(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Add(x, x) }}")


def test_a_static_engine_from_a_folder_or_a_file(program):
    proto, x = dense(batch=3), normal(3, 64)
    np.savez("given.npz", x=x, y=run(proto, {"x": x})[0])
    statements = """
        given = np.load("given.npz")
        for path in ("out", "out/model.engine"):
            with trtready.Engine(path) as engine:
                assert (engine.inputs, engine.outputs) == ({"x": "float32"}, {"y": "float32"})
                for x in (given["x"], np.asfortranarray(given["x"], np.float64), given["x"].tolist()):
                    assert np.allclose(engine.run({"x": x})["y"], given["y"], atol=1e-4)
        """
    program(proto, statements)


def test_results_are_never_overwritten_and_nothing_leaks_over_a_thousand_runs(program):
    statements = """
        engine = trtready.Engine("out")
        first = engine.run({"x": np.ones((8, 4), "f")})["y"]
        allocations = held("allocations")
        tracemalloc.start()
        for index in range(1000):
            x = np.full((index % 8 + 1, 4), index, "f")
            assert np.array_equal(engine.run({"x": x})["y"], 2 * x)
            if index == 100:
                gc.collect()
                early = tracemalloc.get_traced_memory()[0]
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] - early < 20_000 and held("allocations") == allocations
        engine.close()
        engine.close()
        assert (held("blocks"), held("streams"), held("retains"), first.tolist()) == (0, 0, 0, [[2] * 4] * 8)
        with refused("closed"):
            engine.run({"x": x})
        trtready.Engine("out").run({"x": x})
        assert (held("blocks"), held("streams"), held("retains")) == (0, 0, 0)
        """
    program(doubling(), statements, dim="n=1:4:8")


def test_each_run_gets_the_profile_that_suits_it(program, simulated_gpu):
    statements = """
        with trtready.Engine("out") as engine:
            for size in (1, 50, 3, 8, 64):
                assert engine.run({"x": np.ones((size, 4), "f")})["y"].shape == (size, 4)
            with refused("'x' is .65, 4.", ".1, 4. to .8, 4.", ".2, 4. to .64, 4."):
                engine.run({"x": np.ones((65, 4), "f")})
            assert engine.profiles[1]["x"].opt == [32, 4]
        """
    program(doubling(), statements, profile=["n=1:2:8", "n=2:32:64"])
    assert [entry.profile for entry in simulated_gpu.runs] == [0, 1, 0, 0, 1]


def test_a_shape_input_is_read_on_the_host(program):
    proto = model("(float[1] x, int64[2] size) => (float[a,b] y) { y = Expand(x, size) }")
    statements = """
        with trtready.Engine("out") as engine:
            for size in ([2, 3], np.array([6, 5], np.int32), OnGpu(np.array([1, 2]))):
                y = engine.run({"x": [7], "size": size})["y"]
                assert (list(y.shape), set(y.flat)) == (list(getattr(size, "array", size)), {7})
            with refused("'size' is .9, 1., and may be .1, 1. to .6, 6."):
                engine.run({"x": [7], "size": [9, 1]})
            with refused("'size' holds 1.5"):
                engine.run({"x": [7], "size": [1.5, 1]})
        """
    program(proto, statements, min_shapes="size:1x1", opt_shapes="size:2x2", max_shapes="size:6x6")


def test_outputs_whose_size_depends_on_the_data(program):
    text = "(float[n] x) => (int64[1,k] places, float[n] y) { places = NonZero(x) \n y = Neg(x) }"
    statements = """
        with trtready.Engine("out") as engine:
            results = [(x, engine.run({"x": x})) for x in ([0, 1.0], [0, 0], [1] * 900, [1, 0, 0], [0] * 5)]
            assert engine.run({"x": [3]}, outputs=["y"]).keys() == {"y"}
        assert all(got["places"].tolist() == [np.flatnonzero(x).tolist()] for x, got in results) and not held("blocks")
        """
    program(model(text), statements, dim="n=1:10:1000")


def test_a_run_past_the_size_limit_raises(program):
    text = """(float[4] x) => (float[k] y) {
        total = ReduceSum<keepdims=0>(x) \n count = Cast<to=7>(total) \n steps = Range(zero, count, one)
        y = Cast<to=1>(steps) }"""
    statements = """
        for path in ("out", "out/model.engine"):
            with trtready.Engine(path) as engine:
                assert engine.run({"x": [1, 1, 1, 0]})["y"].tolist() == [0, 1, 2]
                with refused("--size-limit"):
                    engine.run({"x": [9, 9, 0, 0]})
        """
    program(model(text, zero=np.array(0), one=np.array(1)), statements, size_limit=10)


def test_nan_that_was_given_is_no_excess(program):
    statements = """
        for path in ("out", "out/model.engine"):
            assert np.isnan(trtready.Engine(path).run({"x": np.full((1, 4), np.nan, "f")})["y"]).all()
        """
    program(doubling(), statements)


def test_a_tensor_on_the_gpu_is_read_where_it_lies(program):
    statements = """
        x = np.arange(16, dtype="f").reshape(4, 4)
        aligned, shifted, turned = OnGpu(x), OnGpu(x, offset=16), OnGpu(x)
        turned.array = turned.array.T
        with trtready.Engine("out") as engine:
            before, references = held("allocations"), sys.getrefcount(aligned.array)
            assert np.array_equal(engine.run({"x": aligned})["y"], 2 * x) and aligned.stream
            assert (held("allocations") - before, sys.getrefcount(aligned.array)) == (1, references)
            assert np.array_equal(engine.run({"x": shifted})["y"], 2 * x)
            for wrong, words in [(turned, "contiguous"), (OnGpu(x.astype("d")), "float64"), (OnGpu(x, device=1), "GPU 1")]:
                with refused(words):
                    engine.run({"x": wrong})
        """
    program(doubling(), statements)


def test_a_cache_on_the_gpu_is_updated_in_place_and_an_array_is_not(program):
    proto, feed = scattering(), step()
    np.savez("step.npz", **feed)
    np.save("present.npy", run(proto, feed)[[output.name for output in proto.graph.output].index("present")])
    statements = """
        feed, present = dict(np.load("step.npz")), np.load("present.npy")
        cache = OnGpu(feed["past"])
        with trtready.Engine("out") as engine:
            assert engine.run(feed | {"past": cache}, outputs=[]) == {} and np.allclose(cache.array, present)
            assert np.allclose(engine.run(feed)["present"], present) and not np.allclose(feed["past"], present)
        """
    program(proto, statements, in_place_cache=True, **SIZES)


def test_wrong_inputs_get_one_clear_line_and_the_engine_goes_on(program):
    proto = model("(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")
    statements = """
        with trtready.Engine("out") as engine:
            for given, words in [
                ({"a": [1]}, "input 'b'"), ({"a": [1], "b": [1], "bb": [1]}, "did you mean 'b'"), ([1], "dict"),
                ({"a": ["one"], "b": [1]}, "'a' holds"), ({"a": [1e300], "b": [1]}, "cannot hold"),
                ({"a": [[1]], "b": [1]}, "'a' is .1, 1."), ({"a": [1, 2], "b": [1, 2, 3]}, "do not go together"),
            ]:
                with refused(words):
                    engine.run(given)
            assert engine.run({"a": [1], "b": [2]})["y"] == 3
        """
    program(proto, statements, dim="n=1:2:4")


def test_threads_take_turns_and_keep_their_own_context(program):
    statements = """
        from concurrent.futures import ThreadPoolExecutor
        from cuda.bindings import driver

        def call(size):
            y = engine.run({"x": np.full((size % 8 + 1, 4), size, "f")})["y"]
            return set(y.flat) == {2 * size} and not int(driver.cuCtxGetCurrent()[1])

        with trtready.Engine("out") as engine, ThreadPoolExecutor(4) as threads:
            assert all(threads.map(call, range(100)))
        """
    program(doubling(), statements, dim="n=1:4:8")


def test_the_machines_faults_are_its_own(program, simulated_gpu):
    program(doubling(), "")
    for settings, words in [
        ({"failure": "load"}, "does not load"),
        ({"failure": "memory_for_context"}, "out of memory"),
        ({"failure": "run"}, "illegal memory access"),
        ({"failure": "", "count": 0}, "needs an NVIDIA GPU"),
    ]:
        simulated_gpu.set(**settings)
        statements = f"""
            with refused({words!r}, error=trtready.MachineError), trtready.Engine("out") as engine:
                engine.run({{"x": np.ones((1, 4), "f")}})
            gc.collect()
            assert (held("blocks"), held("streams"), held("retains")) == (0, 0, 0)
            """
        program(None, statements)


def test_it_imports_neither_onnx_nor_onnx_runtime(program):
    """The simulator's own kernels import both, as an engine runs."""
    statements = """
        import sys, trtready
        trtready.Engine("out").close()
        print(*sorted({"onnx", "onnxruntime", "polygraphy", "google.protobuf"} & sys.modules.keys()))
        """
    assert program(doubling(), statements, prelude="") == "\n"


def test_without_a_gpu_it_says_so(prepare, tmp_path):
    prepare(doubling(), verify=False)
    code = (
        f"import trtready\ntry: trtready.Engine({str(tmp_path / 'out')!r})\nexcept trtready.MachineError as e: print(e)"
    )
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "-1"}
    assert "needs an NVIDIA GPU" in subprocess.check_output([sys.executable, "-c", code], text=True, env=environment)


def shell(*arguments):
    return subprocess.run([sys.executable, "-m", "trtready", "run", *arguments], capture_output=True, text=True)


def test_run_saves_the_outputs_of_each_set(program):
    text = "(float[n,4] x) => (float[n,4] file, bfloat16[n,4] y) { file = Add(x, x) \n y = Cast<to=16>(x) }"
    program(model(text), "", dim="n=1:4:8")
    np.savez("x.npz", x=np.ones((2, 4)))
    np.save("more.npy", np.ones((3, 4)))
    assert shell("out", "--inputs", "x.npz", "-o", "y.npz").returncode == 0
    saved = np.load("y.npz")
    assert (saved["file"].tolist(), saved["y"].tolist()) == ([[2] * 4] * 2, [[1] * 4] * 2)
    assert (
        program(None, "print(*trtready.run('out', inputs=['x.npz', 'more.npy'], output='y.npz'))")
        == "y-1.npz y-2.npz\n"
    )
    assert [len(np.load(f"y-{number}.npz")["file"]) for number in (1, 2)] == [2, 3]


def test_run_refuses_bad_input_in_one_line(program):
    program(doubling(), "", dim="n=1:4:8")
    np.savez("x.npz", x=np.ones((2, 4)))
    np.savez("large.npz", x=np.ones((9, 4)))
    for arguments, words in [
        (["--inputs", "x.npz", "-o", "x.npz"], "among the inputs"),
        (["--inputs", "large.npz", "-o", "y.npz"], "may be [1, 4] to [8, 4]"),
        (["--inputs", "x.npz", "-o", "nowhere/y.npz"], "cannot write"),
        (["--inputs", "x.npz", "-o", "out/model.engine"], ".npz file"),
        (["-o", "y.npz"], "needs --inputs"),
    ]:
        done = shell("out", *arguments)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1) and words in done.stderr
    assert list(np.load("x.npz")) == ["x"]
