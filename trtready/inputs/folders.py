"""Find the files that a path in --inputs stands for."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from trtready.errors import InputError

FORMATS = ".npz, .npy, Polygraphy's JSON, a picture, a WAV file or a folder of them"
PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
MEDIA = (*PICTURES, ".wav")
_SUFFIXES = (*MEDIA, ".npz", ".npy", ".pb")
_LITTER = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")
_MOST_DEPTH = 8


@dataclass
class Listing:
    """What a path holds, in the order in which it is read."""

    entries: list[Path] = field(default_factory=list)
    """Files, and test_data_set_N folders."""
    foreign: list[Path] = field(default_factory=list)
    """The files of other kinds, which are passed over."""

    @property
    def files(self) -> list[Path]:
        """Every file that is read."""
        return [file for entry in self.entries for file in (numbered_tensors(entry) if entry.is_dir() else [entry])]


def list_inputs(path: Path) -> Listing:
    """Return the entries of a file or a folder. Raises InputError if there are none."""
    try:
        if not path.is_dir():
            if path.exists() and not path.is_file():
                raise InputError(f"{path} is not a regular file: save the inputs to a file first")
            return Listing([path])
        listing = _list_folder(path, _MOST_DEPTH)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    if not listing.entries:
        example = f", only files such as {listing.foreign[0].name}" if listing.foreign else ""
        raise InputError(f"{path} holds no inputs{example}: give {FORMATS}")
    return listing


def numbered_tensors(folder: Path) -> list[Path]:
    """Return the files input_0.pb, input_1.pb and so on of a test_data_set_N folder."""
    numbered = {int(m[1]): path for path in folder.iterdir() if (m := re.fullmatch(r"input_([0-9]+)\.pb", path.name))}
    return [numbered[index] for index in sorted(numbered)]


def _list_folder(folder: Path, depth: int) -> Listing:
    """The folders inside count only if it has no inputs of its own. JSON, which is often labels, counts last."""
    if numbered_tensors(folder):
        return Listing([folder])
    with os.scandir(folder) as scanned:
        visible = [entry for entry in scanned if not entry.name.startswith(".") and entry.name not in _LITTER]
    visible.sort(key=lambda entry: entry.name)
    files = [Path(entry) for entry in visible if entry.is_file() or not Path(entry).exists()]
    folders = (Path(entry) for entry in visible if entry.is_dir())
    inner = [path for path in folders if not folder.resolve().is_relative_to(path.resolve())]  # No link back up.
    if sets := [path for path in inner if path.name.startswith("test_data_set_") and numbered_tensors(path)]:
        return Listing(sets)
    listing = _split(files, _SUFFIXES)
    if listing.entries:
        return listing
    for path in inner if depth else ():
        if path.suffix != ".trtready":
            found = _list_folder(path, depth - 1)
            listing.entries += found.entries
            listing.foreign += found.foreign
    if depth < _MOST_DEPTH or listing.entries:
        return listing
    return _split(files or listing.foreign, (".json",))


def _split(files: list[Path], suffixes: tuple[str, ...]) -> Listing:
    listing = Listing()
    for file in files:
        (listing.entries if file.suffix.lower() in suffixes else listing.foreign).append(file)
    return listing
