"""Run the jobs on a Ray cluster. Ray places and retries them; models and results travel on a shared file system."""

import contextlib
import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trtready.backends.machine import RTX_CAPABILITIES
from trtready.errors import InputError, MachineError
from trtready.farm.gpus import GpuType
from trtready.farm.plan import PlannedBuild
from trtready.farm.worker import Worker, unfinished
from trtready.option_values import product_of
from trtready.report.builds import Build
from trtready.version import __version__

_TYPE = "accelerator_type:"
_RETRIES = 3
_SECONDS_BETWEEN_LOOKS = 5
_SECONDS_TO_CONNECT = 10


def needs_of(job: PlannedBuild, resources: Mapping[str, float]) -> dict[str, float]:
    """What the job asks of Ray. It takes a whole GPU, so that no benchmark shares one."""
    if not job.options.build:
        return {}
    if job.gpu is None:
        return {"GPU": 1} if resources.get("GPU") else {}
    types = sorted(name.removeprefix(_TYPE) for name in resources if name.startswith(_TYPE) and resources.get("GPU"))
    for name in types:
        with contextlib.suppress(ValueError):
            if job.gpu.is_called(name) or (not job.gpu.name and GpuType.read(name).capability == job.gpu.capability):
                return {"GPU": 1, _TYPE + name: 0.001}
    if not job.gpu.name and job.gpu.capability in RTX_CAPABILITIES and product_of(job.options.target) != "tensorrt":
        return {}
    raise MachineError(
        f"no node of the Ray cluster has the GPU type {job.gpu}; it has {', '.join(types) or 'no GPU type'}: "
        "add such a node, or change `gpus` in the plan"
    )


def run_on_ray(jobs: Sequence[PlannedBuild], folder: Path, address: str) -> Generator[Build]:
    """Yield each build as it ends."""
    with _connected(address) as ray, tempfile.NamedTemporaryFile(dir=folder, prefix=".shared-") as token:
        resources = ray.cluster_resources()
        needs = [needs_of(job, resources) for job in jobs]
        task = ray.remote(max_retries=_RETRIES, max_calls=1)(_on_node)
        pending = {}
        for job, need in zip(jobs, needs, strict=True):
            labels = {name: amount for name, amount in need.items() if name != "GPU"}
            placed = task.options(name=job.name, num_cpus=1, num_gpus=need.get("GPU", 0), resources=labels)
            pending[placed.remote(job, Path(token.name), __version__, bool(need))] = job, need
        try:
            while pending:
                done, _ = ray.wait(list(pending), timeout=_SECONDS_BETWEEN_LOOKS)
                for reference in done:
                    job, _ = pending.pop(reference)
                    try:
                        yield ray.get(reference)
                    except ray.exceptions.RayError as error:
                        yield unfinished(job, folder, f"Ray gave up on it: {str(error).strip().splitlines()[-1]}")
                resources = ray.cluster_resources()
                for reference, (job, need) in list(pending.items()):
                    if not done and not all(map(resources.get, need)):  # Ray would wait for such a node for ever.
                        ray.cancel(reference, force=True)
                        del pending[reference]
                        yield unfinished(job, folder, f"the last node with {job.gpu or 'a GPU'} has left the cluster")
        finally:
            for reference in pending:
                ray.cancel(reference, force=True)


def _on_node(job: PlannedBuild, token: Path, version: str, has_gpu: bool) -> Build:
    """The Ray task. `token` is a file in the output folder, which shows whether the node shares it."""
    folder, node = token.parent, socket.gethostname()
    if version != __version__:
        return unfinished(job, folder, f"node {node} has trtready {__version__}: install {version} on every node")
    if not token.exists():
        return unfinished(job, folder, f"node {node} does not see {folder}: mount it at the same path on every node")
    with contextlib.closing(Worker(environment=None if has_gpu else {"CUDA_VISIBLE_DEVICES": "-1"})) as worker:
        return worker.run(job, folder)


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # It answers SIGTERM with a C++ stack dump.
    try:
        import ray
    except ImportError:
        raise MachineError("--ray needs Ray: run `pip install 'trtready[ray]'`") from None
    if ray.is_initialized():
        yield ray
        return
    if address != "auto":
        _knock(address)
    try:
        with _keeping_sigterm_handler():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise MachineError(f"cannot join the Ray cluster at {address}: {' '.join(str(error).split())[:600]}") from None
    try:
        yield ray
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Put back the handler that `ray.init` replaces with an exit, and pass on a signal that Ray's took."""
    handler = signal.getsignal(signal.SIGTERM)
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, handler)
    except SystemExit as stop:
        if stop.code == signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)
        raise


def _knock(address: str) -> None:
    """Raise at once if nothing listens at the address. Ray itself would keep trying for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), _SECONDS_TO_CONNECT).close()
    except ValueError:
        raise InputError(f"--ray {address!r}: expected HOST:PORT, or auto") from None
    except OSError as error:
        reason = error.strerror or "no answer"
        raise MachineError(
            f"no Ray cluster answers at {address} ({reason}): start one with `ray start --head`"
        ) from None
