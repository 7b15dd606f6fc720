"""Write an engine into a Triton model repository.

The first line of `config.pbtxt` holds a digest of the rest, which tells our file from one that a user wrote or edited.
"""

import hashlib
import json
import re
import shutil
from pathlib import Path

from trtready.errors import InputError, MachineError
from trtready.options import SPECS, Options
from trtready.output.scratch import scratch_folder
from trtready.output.triton_config import config_text
from trtready.report import Report

_HEADER = "# Written by trtready, which never overwrites your edits. Digest: "
_LISTED_PLAN = re.compile(r'value: "model_sm([0-9]+)\.plan"')
_LINEAGE = ".trtready-lineage"


def check_triton(target: str, options: Options) -> None:
    """Raise InputError if --triton cannot work with these options."""
    if options.triton is None:
        if options.triton_batching:
            raise InputError("--triton-batching needs --triton: give the folder of a model repository")
        return
    if target != "tensorrt":
        raise InputError(
            "--triton needs classic TensorRT, because Triton cannot load an engine of TensorRT for RTX: "
            "use --target tensorrt on a GPU server"
        )
    if not options.build:
        raise InputError("--triton needs an engine: leave out --no-build")
    if options.in_place_cache:
        raise InputError("--triton gives each input and output a buffer of its own: leave out --in-place-cache")
    if Path(options.triton).exists() and not Path(options.triton).is_dir():
        raise InputError(f"--triton {options.triton} is a file: give the folder of a model repository")


def model_name(model: Path | None) -> str:
    """The name of a model's entry: its file's stem, or its folder's name if the file is just `model.onnx`."""
    if model is None:
        return "model"
    stem = model.parent.resolve().name if model.stem == "model" else model.stem
    return re.sub(r"[^\w.+-]", "_", stem).lstrip(".+-")[:100] or "model"


def deliver(report: Report, engine: Path, repository: Path, name: str) -> Path:
    """Add the engine to the entry `name`. Plans for other GPUs stay if they come from the same model and options."""
    from filelock import FileLock

    entry = repository / name
    try:
        repository.mkdir(parents=True, exist_ok=True)
        with FileLock(repository / ".trtready.lock"), scratch_folder(repository) as scratch:
            _write_entry(report, engine, entry, scratch / "entry")
    except OSError as error:
        raise MachineError(f"cannot write the Triton entry {entry}: {error.strerror}") from None
    return entry


def _write_entry(report: Report, engine: Path, entry: Path, new: Path) -> None:
    """Assemble the entry in `new`, then move it or its files into place."""
    assert report.engine
    built, lineage, stamp = set(report.engine.compute_capabilities), _lineage(report), entry / _LINEAGE
    present = _listed_plans(entry)
    current = present if stamp.exists() and stamp.read_text() == lineage else set()
    body = config_text(report, {number: _plan_name(number) for number in current | built})
    keep_config = _keeps_config(entry, _digest(body))
    for number in built - present:
        if (foreign := entry / "1" / _plan_name(number)).exists():
            raise InputError(f"{foreign} was not written by trtready: move it away")
    (new / "1").mkdir(parents=True)
    for name in ("model.plan", *map(_plan_name, built)):
        shutil.copyfile(engine, new / "1" / name)
    (new / "config.pbtxt").write_text(f"{_HEADER}{_digest(body)}\n{body}", "utf-8", newline="\n")
    (new / _LINEAGE).write_text(lineage)
    if not entry.exists():
        new.rename(entry)
        return
    outdated = present - current
    if keep_config:  # Ours lists only `current` and `built`, so the user has added any other plan.
        outdated &= built
    # In this order, a run that is killed leaves no plan of an older model among those of the new one.
    for number in outdated:
        (entry / "1" / _plan_name(number)).unlink()
    if not keep_config:
        (new / "config.pbtxt").replace(entry / "config.pbtxt")
    (new / _LINEAGE).replace(stamp)
    (entry / "1").mkdir(exist_ok=True)
    for path in (new / "1").iterdir():
        path.replace(entry / "1" / path.name)


def _plan_name(capability: int) -> str:
    return f"model_sm{capability}.plan"


def _config_of(entry: Path) -> str:
    config = entry / "config.pbtxt"
    return config.read_text("utf-8", "replace") if config.exists() else ""


def _listed_plans(entry: Path) -> set[int]:
    """The compute capabilities whose plans exist and are named in the entry's config. Other plans are not ours."""
    listed = map(int, _LISTED_PLAN.findall(_config_of(entry)))
    return {number for number in listed if (entry / "1" / _plan_name(number)).exists()}


def _keeps_config(entry: Path, digest: str) -> bool:
    """Whether the entry's config stays, as it does while ours would be the same. Raises if edits would be lost."""
    if not entry.exists() or not any(entry.iterdir()):
        return False
    config = entry / "config.pbtxt"
    header, _, body = _config_of(entry).partition("\n")
    if not header.startswith(_HEADER):
        raise InputError(f"{entry} was not written by trtready: move it away, or give --triton another repository")
    written = header.removeprefix(_HEADER)
    if written not in (digest, _digest(body)):
        raise InputError(f"{config} was edited, and the new engine needs a new one: move {entry} away, and run again")
    return written == digest


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _lineage(report: Report) -> str:
    """A digest of what plans for different GPUs must share in order to stand for one model."""
    assert report.engine
    model = {name: digest for name, digest in report.hashes.items() if name.startswith("model.onnx")}
    options = {name: value for name, value in report.options.items() if SPECS[name].affects == "engine"}
    return _digest(json.dumps([model, options, repr(report.profiles), report.engine.version], sort_keys=True))
