"""Turn a picture or a WAV file into the value of one of the model's inputs."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from trtready.errors import InputError
from trtready.graph import dtypes
from trtready.inputs import Arrays
from trtready.inputs.audio import read_wav
from trtready.inputs.folders import PICTURES
from trtready.inputs.signature import Signature

_RATE = re.compile(r"sr|fs|sampl(e|ing)_?rate", re.IGNORECASE)


def read_media(path: Path, name: str, signature: Signature, norm: str | None, beside: Arrays) -> Arrays:
    """Return the file as the input `name`. Audio also gives the value of an input for its sample rate."""
    dtype, sizes = signature.wanted[name].dtype, signature.sizes_of(name)
    if path.suffix.lower() in PICTURES:
        from trtready.inputs.pictures import read_picture

        return {name: read_picture(path, name, dtype, sizes, norm)}
    samples, rate = read_wav(path, name, dtype, sizes)
    ports = rate_inputs([*signature.wanted, *signature.optional])
    stated = {key: signature.metadata[key] for key in rate_inputs(signature.metadata) if not ports}
    known = [int(value) for value in stated.values() if value.isdecimal()]
    given = {**signature.fixed, **beside}
    known += [value for port in ports if port in given for value in given[port].ravel().tolist()]
    if other := [value for value in known if value != rate]:
        raise InputError(
            f"{path} is sampled at {rate} Hz, and the model is to run at {other[0]}: "
            f"resample it, as with `ffmpeg -i IN -ar {other[0]} OUT.wav`"
        )
    return {name: samples} | {port: np.array(rate) for port in ports if port not in given}


def rate_inputs(names: Collection[str]) -> list[str]:
    """Return the names that stand for a sample rate."""
    return [name for name in names if _RATE.fullmatch(name)]


def input_for(path: Path, signature: Signature, beside: Collection[str]) -> str:
    """Return the one input that the other files leave for this one."""
    given = {*beside, *(rate_inputs(signature.wanted) if path.suffix.lower() not in PICTURES else ())}
    left = [name for name in signature.wanted if name not in given]
    if len(left) == 1:
        return left[0]
    if not left:
        raise InputError(f"{path} has no input to go to, since all have values already")
    described = ", ".join(f"{name!r} ({dtypes.name(signature.wanted[name].dtype)})" for name in left)
    raise InputError(
        f"{path} can fill only one of the inputs {described}: "
        "give the others with --set, or in a further --inputs NAME.npy or .npz"
    )
