"""Have a real tritonserver load each kind of config that trtready writes, and refuse each kind that trtready refuses.

    python scripts/check_triton.py [--into DIR]

The server comes from NVIDIA's nvidia-pytriton wheel, and listens on loopback only. Its TensorRT backend needs a GPU, so
an empty one stands in. This shows that the server accepts a config, not that the backend accepts the plan beside it.
"""

import argparse
import http.client
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

from trtready.errors import InputError
from trtready.output import triton_config
from trtready.output.triton import deliver
from trtready.report import Engine, Report
from trtready.report.findings import Boundary, ShapeRange

WHEEL, SERVER = "nvidia-pytriton==0.7.0", "pytriton/tritonserver/bin/tritonserver"
BACKEND = "void *TRITONBACKEND_ModelInstanceExecute(void *instance, void **requests, unsigned count) { return 0; }\n"
SECONDS_TO_START = 60

PLAIN = Report(
    inputs=[Boundary("x", "float32", ["batch", "length"])],
    outputs=[Boundary("y", "float32", ["batch", 8])],
    profiles=[{"x": ShapeRange([1, 1], [4, 8], [32, 64])}],
    dims=[{"batch": [1, 4, 32], "length": [1, 8, 64]}],
    engine=Engine("tensorrt", "10.16.1", "", 1, "card", [89]),
)
BATCHING = replace(PLAIN, options={"triton_batching": True})
LOADED = {
    "dynamic": PLAIN,
    "static": replace(PLAIN, inputs=[Boundary("x", "float32", [1, 3])], outputs=[Boundary("y", "float32", [1])]),
    "batching": BATCHING,
    "batching_one_axis": replace(BATCHING, outputs=[Boundary("y", "int64", ["batch"])]),
    "profiles": replace(PLAIN, profiles=PLAIN.profiles * 2, dims=PLAIN.dims * 2),
    "batching_profiles": replace(BATCHING, profiles=PLAIN.profiles * 2, dims=PLAIN.dims * 2),
    "shape_input": replace(
        PLAIN, inputs=[Boundary("k", "int64", [1])], profiles=[{"k": ShapeRange([1], [2], [3], values=True)}]
    ),
    "sized_by_data": replace(PLAIN, outputs=[Boundary("y", "float32", ["count", 4])]),
    "input_as_output": replace(PLAIN, outputs=[*PLAIN.outputs, *PLAIN.inputs]),
    "awkward_names": replace(PLAIN, outputs=[Boundary('a"}\n# \\ é:0/', "float32", ["batch", 8])]),
    "every_type": replace(PLAIN, outputs=[Boundary(name, name, ["batch", 2]) for name in triton_config._TYPES]),
    "version_compatible": replace(PLAIN, options={"version_compatible": True}),
    "no_input": replace(PLAIN, inputs=[]),
    "several_cards": replace(PLAIN, engine=replace(PLAIN.engine, compute_capabilities=[80, 89, 120])),
}
REFUSED = {
    "scalar_input": replace(PLAIN, inputs=[*PLAIN.inputs, Boundary("k", "float32", [])]),
    "scalar_output": replace(PLAIN, outputs=[Boundary("y", "float32", [])]),
    "dimension_of_0": replace(PLAIN, outputs=[Boundary("y", "float32", ["batch", 0])]),
}


def install(folder):
    if not (folder / SERVER).exists():
        uv = shutil.which("uv")
        pip = [uv, "pip", "install", "--python", sys.executable] if uv else [sys.executable, "-m", "pip", "install"]
        subprocess.run([*pip, "--quiet", "--no-deps", "--target", folder, WHEEL], check=True)
    return folder / SERVER


def write_repository(work):
    """Write an entry for every case, those that trtready refuses with its check switched off. Return its misses."""
    plan, misses = work / "model.engine", []
    plan.write_text("plan")
    for name, report in LOADED.items():
        deliver(report, plan, work / "models", name)
    for name, report in REFUSED.items():
        try:
            triton_config.check_boundary(report, batching=False)
            misses.append(f"{name}: trtready does not refuse it")
        except InputError:
            with mock.patch.object(triton_config, "check_boundary"):
                deliver(report, plan, work / "models", name)
    return misses


def start(server, work, port):
    backend = work / "backends" / "tensorrt"
    backend.mkdir(parents=True)
    compile_it = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", backend / "libtriton_tensorrt.so"]
    subprocess.run(compile_it, input=BACKEND, text=True, check=True)
    options = [f"--allow-{service}=false" for service in ("grpc", "metrics", "sagemaker", "vertex-ai")]
    options += ["--http-address=127.0.0.1", f"--http-port={port}", "--exit-on-error=false"]
    options += [f"--model-repository={work / 'models'}", f"--backend-directory={backend.parent}"]
    with (work / "server.log").open("w") as log:
        return subprocess.Popen([server, *options], stdout=log, stderr=log)


def ask(port, path):
    """Return the server's answer, or None for a model that it has not loaded."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return json.loads(response.read()) if response.status == 200 else None
    finally:
        connection.close()


def wait_for(process, port, log):
    deadline = time.monotonic() + SECONDS_TO_START
    while "Started HTTPService" not in log.read_text(errors="replace"):
        if process.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"tritonserver did not start:\n{log.read_text(errors='replace')[-2000:]}")
        time.sleep(0.2)
    return ask(port, "/v2")["version"]


def faults_of(port):
    for name, report in LOADED.items():
        config = ask(port, f"/v2/models/{name}/config")
        if config is None:
            yield f"{name}: not loaded"
        elif [port["name"] for port in config["output"]] != [port.name for port in report.outputs]:
            yield f"{name}: the outputs' names changed"
        elif (config["max_batch_size"] > 0, "dynamic_batching" in config) != (name.startswith("batching"),) * 2:
            yield f"{name}: batching is not as it was asked for"
    yield from (f"{name}: loaded, so it need not be refused" for name in REFUSED if ask(port, f"/v2/models/{name}"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--into", type=Path, help="Keep the server in this folder between runs.")
    into = parser.parse_args().into
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        server, faults = install(into or work / "wheel"), write_repository(work)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        process = start(server, work, port)
        try:
            version = wait_for(process, port, work / "server.log")
            faults += faults_of(port)
        finally:
            process.kill()
            process.wait()
        if faults:
            print((work / "server.log").read_text(errors="replace"))
    summary = f"tritonserver {version}: {len(LOADED)} to load, {len(REFUSED)} to refuse, {len(faults)} faults"
    print(summary, *faults, sep="\n  ")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(int(main()))
