"""Read all that the options give as inputs, one set at a time."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtready.errors import InputError, choices
from trtready.inputs import Arrays, Feed
from trtready.inputs.arrays import read_arrays
from trtready.inputs.fit import fit
from trtready.inputs.folders import MEDIA, list_inputs
from trtready.inputs.media import input_for, read_media
from trtready.inputs.objects import labelled_sets, loaded_sets, loader_of
from trtready.inputs.samples import split_samples
from trtready.inputs.signature import Signature
from trtready.option_values import InMemory, input_items
from trtready.options import Options

_Labelled = tuple[str, Arrays]
_Entry = tuple[str, Path]
"""A file or a test_data_set_N folder, after its label."""


def given_paths(options: Options) -> list[Path]:
    """Return the files and folders in --inputs and --calibration, and the data loader script."""
    script = [loader_of(options)[0]] if options.data_loader_script else []
    return [*_paths(options), *_paths(for_calibration(options)), *script]


def for_calibration(options: Options) -> Options:
    """Return the options with --calibration in the place of the inputs."""
    return replace(options, inputs=options.calibration, data_loader_script=None)


def is_made_by_code(options: Options) -> bool:
    """Whether some inputs are in no file."""
    return bool(options.data_loader_script) or len(_paths(options)) < len(input_items(options.inputs))


def _paths(options: Options) -> list[Path]:
    return [item for item in input_items(options.inputs) if isinstance(item, Path)]


class Reader:
    """The user's inputs for one model. Of a folder it holds the file names, and one file's content at a time."""

    def __init__(self, options: Options, signature: Signature) -> None:
        self._options, self._signature = options, signature
        self.notes: list[str] = []
        """What was passed over or resized, as far as the feeds have been read."""

    def feeds(self) -> Generator[Feed, None, None]:
        """Yield each set in the model's types: those of arrays, then pictures and audio, then the data loader's."""
        return self._fitted(self._sets())

    def samples(self) -> Generator[Feed, None, None]:
        """Yield the sets cut into single samples. Of a NumPy file, only the sample in hand is in memory."""
        return self._fitted(split_samples(self._sets(as_samples=True), self._signature.wanted, self._note))

    def _fitted(self, sets: Iterable[_Labelled]) -> Generator[Feed, None, None]:
        signature = self._signature
        for label, arrays in sets:
            claims = {**signature.wanted, **{n: claim for n, claim in signature.optional.items() if n in arrays}}
            yield Feed(label, fit(label, arrays, claims, signature.listed, self._options.dynamic_batch), real=True)

    def _sets(self, as_samples: bool = False) -> Iterator[_Labelled]:
        entries = [entry for path in _paths(self._options) for entry in self._entries(path)]
        media = [entry for entry in entries if entry[1].suffix.lower() in MEDIA]
        others = [entry for entry in entries if entry[1].suffix.lower() not in MEDIA]
        beside: Arrays = {}
        for label, arrays in self._array_sets(others, as_samples):
            if not media or self._signature.wanted.keys() <= arrays.keys():
                yield label, arrays
            elif twice := beside.keys() & arrays.keys():
                raise InputError(f"{label} gives {min(twice)!r} a second value to go with {media[0][0]}: keep one")
            else:
                beside |= {name: np.asarray(array) for name, array in arrays.items()}
        for label, arrays in self._media_sets(media, beside):
            # A new first axis says that the file is one sample, whatever its own first axis is.
            yield label, {name: array[None] for name, array in arrays.items()} if as_samples else arrays
        if self._options.data_loader_script:
            for label, arrays in loaded_sets(*loader_of(self._options)):
                yield label, self._as_polygraphy_matches(arrays)

    def _entries(self, path: Path) -> Iterator[_Entry]:
        listing = list_inputs(path)
        if listing.foreign:
            self._note(f"Files in {path} that are no inputs, such as {listing.foreign[0].name}, were passed over.")
        for entry in listing.entries:
            yield path.name if entry.is_dir() else entry.relative_to(path.parent).as_posix(), entry

    def _array_sets(self, entries: list[_Entry], streams: bool) -> Iterator[_Labelled]:
        """Where a model has several inputs, files that hold one array each are taken together, by their names."""
        wanted, optional = self._signature.wanted, self._signature.optional
        by_file_name = any(path.stem in optional and path.suffix in (".npy", ".pb") for _, path in entries)
        singles: Arrays = {}
        for label, path in entries:
            for content in read_arrays(path, list(wanted), streams):
                if isinstance(content, dict):
                    yield label, content
                elif len(wanted) == 1 and not by_file_name:
                    yield label, dict.fromkeys(wanted, content)
                elif path.stem in wanted or path.stem in optional:
                    if path.stem in singles:
                        yield ", ".join(singles), singles
                        singles = {}
                    singles[path.stem] = content
                else:
                    raise InputError(
                        f"{path} holds one array, and the model has {len(wanted)} inputs: "
                        f"save them in one .npz, or name one file after each; {choices(path.stem, wanted)}"
                    )
        if singles:
            yield ", ".join(singles), singles
        for item in input_items(self._options.inputs):
            if isinstance(item, InMemory):
                yield from labelled_sets(item.sets, "inputs")

    def _media_sets(self, entries: list[_Entry], beside: Arrays) -> Iterator[_Labelled]:
        """The arrays `beside` go with every file. Files that are named after inputs are taken together."""
        signature, norm = self._signature, self._options.image_norm
        labels: list[str] = []
        found: Arrays = {}
        for label, path in entries:
            is_named = path.stem in signature.wanted and path.stem not in beside
            name = path.stem if is_named else input_for(path, signature, beside)
            if name in found:
                break
            found |= read_media(path, name, signature, str(norm) if norm else None, beside)
            labels.append(label)
            self._note_size(path, name, found)
            if signature.wanted.keys() <= {*found, *beside}:
                yield ", ".join(labels), beside | found
                labels, found = [], {}
        if found:  # It lacks an input, which `fit` names.
            yield ", ".join(labels), beside | found

    def _note_size(self, path: Path, name: str, found: Arrays) -> None:
        if path.suffix.lower() == ".wav":
            sizes = self._signature.sizes_of(name)
            self._note(f"Audio for {name!r} is padded to at least {sizes.min}, and cut to at most {sizes.max}.")
        else:
            self._note(f"Pictures for {name!r} are scaled and cropped to {list(found[name].shape)}.")

    def _as_polygraphy_matches(self, arrays: Arrays) -> Arrays:
        """Return a loader's set without the names that the model lacks. A lone array fits a lone input by any name."""
        wanted, optional = self._signature.wanted, self._signature.optional
        if len(wanted) == len(arrays) == 1 and arrays.keys().isdisjoint(optional):
            return dict(zip(wanted, arrays.values(), strict=True))
        unknown = arrays.keys() - {*wanted, *optional}
        if not unknown or not wanted.keys() <= arrays.keys():
            return arrays
        self._note(f"The data loader's {min(unknown)!r} is no input of the model, and was passed over.")
        return {name: array for name, array in arrays.items() if name not in unknown}

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
