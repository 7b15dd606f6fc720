"""Run the jobs on this machine: one at a time on each GPU, so that no benchmark shares its card."""

import queue
import threading
from collections.abc import Generator, Sequence
from pathlib import Path

from trtready.backends import machine
from trtready.backends.machine import RTX_CAPABILITIES, Gpu
from trtready.errors import MachineError, internal_fault
from trtready.farm.plan import PlannedBuild
from trtready.farm.worker import Worker, unfinished
from trtready.report.builds import Build


def devices_for(job: PlannedBuild, gpus: Sequence[Gpu]) -> list[int]:
    """The GPUs that may take a job: those of its type, or else of the first card's. With no GPU, that is `[0]`."""
    anywhere = [gpu.index for gpu in gpus] or [0]
    if not job.options.build:
        return anywhere
    if job.gpu is None:
        return [gpu.index for gpu in gpus if gpu.name == gpus[0].name] or anywhere
    if matching := [gpu.index for gpu in gpus if job.gpu.matches(gpu)]:
        return matching
    from_afar = job.gpu.capability in RTX_CAPABILITIES
    if from_afar and machine.choose_target(job.options.target) == "rtx":
        return anywhere
    have = ", ".join(dict.fromkeys(gpu.name for gpu in gpus)) or "no GPU"
    raise MachineError(
        f"the plan asks for the GPU type {job.gpu}, and this machine has {have}: build on a cluster with --ray"
        + (', or set target = "rtx", which needs no card' if from_afar else "")
    )


def run_here(jobs: Sequence[PlannedBuild], folder: Path) -> Generator[Build]:
    """Yield each build as it ends."""
    gpus = machine.ask_driver().gpus if any(job.options.build for job in jobs) else []
    waiting = [(job, devices_for(job, gpus)) for job in jobs]
    ended: queue.SimpleQueue[Build] = queue.SimpleQueue()
    workers = [Worker(device) for device in range(max(len(gpus), 1))]
    choosing = threading.Lock()

    def work(device: int) -> None:
        while True:
            with choosing:
                index = next((index for index, (_, devices) in enumerate(waiting) if device in devices), None)
                if index is None:
                    return workers[device].close()
                job, _ = waiting.pop(index)
            try:
                ended.put(workers[device].run(job, folder))
            except Exception as error:  # Every job must give a result, or the loop below would wait for ever.
                ended.put(unfinished(job, folder, str(internal_fault("build-all", error))))

    for device in range(len(workers)):
        threading.Thread(target=work, args=(device,), daemon=True).start()
    try:
        for _ in jobs:
            yield ended.get()
    finally:
        with choosing:
            waiting.clear()
        for worker in workers:
            worker.close()
