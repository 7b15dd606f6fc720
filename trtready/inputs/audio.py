"""Read a WAV file in the layout, length and scale of a model's input."""

import io
import re
import wave
from pathlib import Path

import numpy as np

from trtready.errors import InputError
from trtready.graph import dtypes
from trtready.graph.dtypes import Array
from trtready.report.findings import ShapeRange

MOST_BYTES = 1 << 30
_EXTENSIBLE = re.compile(rb"fmt \x28\0\0\0(\xfe\xff).{22}\x01\0", re.DOTALL)
"""The longer header for integer samples, which ffmpeg and SoX write for 24 bits. `wave` reads it from Python 3.12."""
_HEADER_BYTES = 1 << 16


def read_wav(path: Path, name: str, dtype: int, sizes: ShapeRange) -> tuple[Array, int]:
    """Return the samples and their rate. They are cut to the input's max length, or padded with silence to its min."""
    axes = _axes(sizes)
    if axes is None or dtype not in (*dtypes.FLOATS, dtypes.INT16):
        raise InputError(
            f"{path} is audio, and the input {name!r} ({dtypes.name(dtype)}, {sizes.opt}) takes no plain samples: "
            "compute its features in a --data-loader-script"
        )
    time, channel = axes
    samples, rate = _decode(path, sizes.max[time])
    shape = [max(size, 1) for size in sizes.min]
    if channel is None or not sizes.min[channel] <= samples.shape[1] <= sizes.max[channel]:
        samples = samples.mean(axis=1, keepdims=True)
    else:
        shape[channel] = samples.shape[1]
    shape[time] = max(shape[time], len(samples))
    samples = np.pad(samples, ((0, shape[time] - len(samples)), (0, 0)))
    if dtype == dtypes.INT16:
        samples = np.rint(samples * 2**15).clip(max=2**15 - 1)
    laid_out = samples if time == -2 else samples.T
    return np.broadcast_to(laid_out[0] if len(shape) == 1 else laid_out, shape), rate


def _axes(sizes: ShapeRange) -> tuple[int, int | None] | None:
    """Return the axis of time, and that of the channels if there is one."""
    rank = len(sizes.opt)
    is_channels = [low == high and low in (1, 2) for low, high in zip(sizes.min, sizes.max, strict=True)]
    if rank not in (1, 2, 3) or all(is_channels):
        return None
    if rank == 1:
        return -1, None
    if is_channels[-1]:
        return -2, -1
    if is_channels[-2] or (rank == 3 and sizes.max[-2] <= 2):
        return -1, -2
    return (-1, None) if rank == 2 else None


def _decode(path: Path, most: int) -> tuple[Array, int]:
    """Return up to `most` frames as [frames, channels] in -1..1, and the sample rate."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} is past the limit of {MOST_BYTES >> 30} GiB: give a shorter clip")
        content = bytearray(path.read_bytes())
        if header := _EXTENSIBLE.search(content, 0, _HEADER_BYTES):
            content[header.start(1) : header.end(1)] = b"\x01\0"
        with wave.open(io.BytesIO(content)) as file:
            channels, width, rate = file.getnchannels(), file.getsampwidth(), file.getframerate()
            data = file.readframes(most)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (wave.Error, EOFError, RuntimeError) as error:
        cause = "holds float or compressed samples" if "format" in str(error) else "is no WAV file, or is damaged"
        raise InputError(f"{path} {cause}: convert it, as with `ffmpeg -i IN -c:a pcm_s16le OUT.wav`") from None
    frames = len(data) // (channels * width)
    if not frames or width > 4:
        raise InputError(f"{path} holds no samples of 8, 16, 24 or 32 bits")
    stored = np.frombuffer(data, np.uint8, frames * channels * width).reshape(frames, channels, width)
    widened = np.zeros((frames, channels, 4), np.uint8)
    widened[..., 4 - width :] = stored ^ 0x80 if width == 1 else stored  # Only 8-bit samples are unsigned.
    return widened.view("<i4")[..., 0] / 2**31, rate
