"""The folder through which a test and the simulated processes talk: settings go in, and a log comes out."""

import dataclasses
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

FAILURES = ("load", "run", "crash", "hang", "memory_at_load", "memory_for_context", "memory_in_run", "packed")


@dataclass(frozen=True)
class Settings:
    """The machine, and what is wrong with it. A change holds for processes that start after it."""

    count: int = 1
    """The number of cards. With none, builds are still recorded, and load once there is one."""
    name: str = "Simulated GPU"
    capability: str = "8.9"
    memory_mib: int = 2048
    driver: str = "580.95.05"
    cuda: str = "13.0"
    """The newest CUDA that the driver supports."""
    init_error: int = 0
    """The error that cuInit returns, for a card that does not answer."""
    exclusive: bool = False
    """Exclusive-process mode. A builder then holds the card too, as classic TensorRT's does."""
    oldest_calls: bool = False
    """Take away the calls that TensorRT 10.3 lacks."""
    provider: bool = True
    """Whether ONNX Runtime's CUDA provider loads."""

    parsed: bool = True
    """An engine computes the parser's network where that can be read back. Otherwise, it computes the ONNX file."""
    tf32: bool = False
    """Round the operands of products to TF32, in engines whose build allowed it."""
    half: bool = False
    """Round each node's float16 results, as an engine that fuses nothing would. Needs `parsed`; not in subgraphs."""
    capturable: bool = True
    """Whether an engine can be captured as a CUDA graph."""
    engine_ms: float = 20.0
    """How far a run of an engine moves the card's clock."""
    provider_ms: float = 40.0
    """The same for a run of the CUDA provider."""

    fault: str = ""
    """Python statements to run after each run. They see `np`, `inputs`, `ranges` and the model's `operators`, and
    change `outputs` or the run's `milliseconds`."""
    failure: str = ""
    """The engine does not `load`, fails to `run`, or does one of the other `FAILURES`."""
    all_engines: bool = False
    """Plant `fault` and `failure` in every engine, and not only in delivered ones: those built from a `model.onnx`."""


class SimulatedGpu:
    """One simulated machine. Only engines that were built on it load on it."""

    def __init__(self, folder):
        self.folder = Path(folder)

    @classmethod
    def of_this_process(cls):
        return cls(os.environ["SIMULATED_GPU"])

    @property
    def settings(self):
        file = self.folder / "settings.json"
        return Settings(**json.loads(file.read_text())) if file.exists() else Settings()

    def set(self, **changes):
        """Change some of the `Settings`, and keep the others."""
        new = dataclasses.replace(self.settings, **changes)
        if new.failure not in ("", *FAILURES):
            raise ValueError(f"there is no failure {new.failure!r}: choose from {FAILURES}")
        compile(new.fault, "the planted fault", "exec")
        major, minor = map(int, new.cuda.split("."))
        card = (
            new.count,
            new.capability,
            1000 * major + 10 * minor,
            new.init_error,
            int(new.exclusive),
            new.memory_mib << 20,
        )
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "card").write_text(" ".join(map(str, (*card, new.driver, new.name))))
        (self.folder / "settings.json").write_text(json.dumps(vars(new)))

    def environment(self, stubs):
        """The variables that put a new process, and its children, on this machine."""
        variables = {"SIMULATED_GPU": str(self.folder.absolute()), "SIMULATED_GPU_STUBS": str(stubs)}
        variables["SIMULATED_GPU_CUDART"] = next(Path(stubs).glob("libcudart.so.*")).name
        for name, first in (("LD_LIBRARY_PATH", stubs), ("PYTHONPATH", Path(__file__).with_name("startup"))):
            variables[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
        return variables

    @property
    def builds(self):
        """The builds that succeeded, each with `engine` (a hash), `delivered`, `outputs`, `profiles` and `tf32`."""
        return self._logged("build")

    @property
    def runs(self):
        """The runs of engines, each with `engine`, `delivered`, `profile` and `shapes`, less those being timed."""
        return self._logged("run")

    @property
    def errors(self):
        """Mistakes of the simulator or of a planted fault, which would otherwise pass for a failing engine."""
        return [entry.message for entry in self._logged("error")]

    def clear_log(self):
        for kind in ("build", "run", "error"):
            (self.folder / f"{kind}.log").unlink(missing_ok=True)

    def adopt(self, plan):
        """Let a plan file from elsewhere load, and compute as the engine that was built last."""
        self.record_of(plan.read_bytes()).write_bytes((self.folder / self.builds[-1].engine).read_bytes())

    def record_of(self, plan):
        """The file that describes the engine in these bytes."""
        return self.folder / hashlib.sha256(plan).hexdigest()

    def log(self, kind, **entry):
        with (self.folder / f"{kind}.log").open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def _logged(self, kind):
        file = self.folder / f"{kind}.log"
        lines = file.read_text().splitlines() if file.exists() else []
        return [SimpleNamespace(**json.loads(line)) for line in lines]
