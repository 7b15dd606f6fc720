"""A simulated GPU for the child processes. It proves control flow only: no kernel runs, and no time is measured.

Real: the parser and builder of TensorRT for RTX, cuda-bindings, pynvml, Polygraphy, and how ONNX Runtime's CUDA
provider loads and places nodes. Simulated: NVIDIA's libraries (`native/`) and TensorRT's runtime (`runtime.py`), whose
engines compute on the CPU. Each process has all of the card's memory, and there is no classic TensorRT.

    def test_a_wrong_engine(simulated_gpu, tmp_path):
        simulated_gpu.set(fault="outputs['y'][-1] = 0", tf32=True)
        assert trtready.prepare(model, output=tmp_path / "out").status == "mismatch"
        assert [run.shapes for run in simulated_gpu.runs if run.delivered] == [{"x": [1, 8]}]

`state.Settings` lists what can be set. From a shell: `python -m tests.simulated_gpu --help`.
"""
