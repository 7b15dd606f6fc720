"""`trtready run`: an engine's outputs for the inputs in files."""

import itertools
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtready.api.engine import Engine
from trtready.api.keywords import with_keywords_of
from trtready.errors import NO_ROOM, InputError
from trtready.inputs.reader import Reader, given_paths
from trtready.inputs.signature import Signature
from trtready.options import Options, StrPath


@with_keywords_of(Options)
def run(path: StrPath, options: Options) -> list[Path]:
    """Run the engine on each set of `inputs`, and save its outputs in `output`, an .npz. Return the files written."""
    return run_engine(path, options, lambda _: None)


def run_engine(path: StrPath, options: Options, tell: Callable[[str], object]) -> list[Path]:
    """With several sets, the files are numbered. `tell` gets a line about each."""
    output, files = Path(options.output or ""), []
    if not options.inputs and not options.data_loader_script:
        raise InputError("`trtready run` needs --inputs: give an .npz with an array for each input")
    if output.suffix != ".npz":
        raise InputError("-o must name an .npz file for the outputs")
    keywords = {name: getattr(options, name) for name in ("device", "target", "plugin", "version_compatible")}
    with Engine(path, **keywords) as engine:
        reader = Reader(options, Signature.of_engine(engine.inputs, engine.profiles))
        feeds = reader.feeds()
        first = list(itertools.islice(feeds, 2))
        for number, feed in enumerate(itertools.chain(first, feeds), 1):
            file = output.with_stem(f"{output.stem}-{number}") if len(first) > 1 else output
            _refuse_if_given(file, given_paths(options))
            try:
                results = engine.run(feed.arrays)
            except InputError as error:
                raise InputError(f"{feed.label}: {error}") from None
            _write(file, results)
            files.append(file)
            tell(f"{feed.label} -> {file}: {', '.join(f'{name} {list(a.shape)}' for name, a in results.items())}")
    for note in reader.notes:
        tell(note)
    return files


def _refuse_if_given(file: Path, given: Sequence[Path]) -> None:
    place = file.resolve()
    if place.exists() and any(place.is_relative_to(path.resolve()) for path in given):
        raise InputError(f"-o would replace {file}, which is among the inputs: name another file")


def _write(file: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """`np.savez` takes some names for its own keywords. NumPy's files have no bfloat16 or fp8, so those are widened."""
    try:
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            with zipfile.ZipFile(Path(folder, file.name), "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array if array.dtype.isbuiltin == 1 else array.astype(np.float32))
            Path(folder, file.name).replace(file)
    except OSError as error:
        if error.errno in NO_ROOM:
            raise
        raise InputError(f"cannot write {file}: {error.strerror}") from None
