"""Find the engine that a path stands for."""

from pathlib import Path

from trtready.errors import InputError
from trtready.report import Report
from trtready.report.codec import read_report


def locate_engine(path: Path) -> tuple[Path, Report | None]:
    """Return the engine file, and its report if `path` is an output folder."""
    if path.is_dir():
        report = read_report(path / "report.json")
        if not (path / "model.engine").is_file():
            raise InputError(f"{path} has no engine (its status is {report.status}): build one with `trtready prepare`")
        return path / "model.engine", report
    if not path.is_file():
        raise InputError(f"cannot read {path}: give a folder that `trtready prepare` wrote, or an engine file")
    if path.suffix.lower() in (".onnx", ".json"):
        raise InputError(f"{path} is no engine: run `trtready prepare` on the model, then give its output folder")
    return path, None
