"""Read a picture as a viewer shows it, in the layout, size and scale of a model's input."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from trtready.errors import InputError
from trtready.graph import dtypes
from trtready.graph.dtypes import Array
from trtready.option_values import IMAGE_NORMS, mean_and_deviation
from trtready.report.findings import ShapeRange

MOST_PIXELS = 1 << 27
_DECODERS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_WHITE = 255
_WHITE_16 = 65535


def read_picture(path: Path, name: str, dtype: int, sizes: ShapeRange, norm: str | None) -> Array:
    """Return the picture at the input's opt size, repeated to its smallest batch."""
    axis = _channel_axis(sizes)
    shape = [*sizes.opt]
    if len(shape) not in (3, 4) or axis is None:
        raise InputError(
            f"{path} is a picture, and the input {name!r} of shape {shape} has no clear axis of 1, 3 or 4 channels: "
            "give its shape with --shapes, or arrays with --data-loader-script"
        )
    is_grey_batch = len(shape) == 3 and axis == -3 and sizes.min[0] != sizes.max[0]
    channels = 1 if is_grey_batch else shape[axis]
    if len(shape) == 4 or is_grey_batch:
        shape[0] = max(sizes.min[0], 1)
    height, width = shape[-3:-1] if axis == -1 else shape[-2:]
    if not 0 < height * width <= MOST_PIXELS:
        raise InputError(f"{path} cannot be brought to {height}x{width}: give {name!r} another shape with --shapes")
    mean, deviation = _scaling(path, name, dtype, channels, norm)
    pixels = (_pixels(path, channels, (width, height)) - mean) / deviation
    if dtype not in dtypes.FLOATS:
        pixels = np.rint(pixels)
    return np.broadcast_to(pixels if axis == -1 else pixels.transpose(2, 0, 1), shape)


def _channel_axis(sizes: ShapeRange) -> int | None:
    """Return -3 or -1. Of three axes, a dynamic first one is a batch of grey pictures."""
    if len(sizes.opt) < 3:
        return None
    found = [axis for axis in (-3, -1) if sizes.opt[axis] in _MODES]
    fixed = [axis for axis in found if sizes.min[axis] == sizes.max[axis]]
    if not fixed and len(sizes.opt) == 3 and sizes.min[0] != sizes.max[0]:
        return -3 if sizes.min[1:] == sizes.max[1:] else None
    axes = fixed or found
    return axes[0] if len(axes) == 1 else None


def _scaling(path: Path, name: str, dtype: int, channels: int, norm: str | None) -> tuple[Array, Array]:
    """Return the mean and the deviation, for pixels of 0 to 255."""
    if dtype not in dtypes.FLOATS and norm not in (None, "raw"):
        raise InputError(f"--image-norm {norm}: the input {name!r} is {dtypes.name(dtype)}, so it takes raw pixels")
    if norm is None and dtype != dtypes.UINT8:
        raise InputError(
            f"{path} is a picture, and its scaling cannot be guessed: "
            f"give --image-norm {', '.join(IMAGE_NORMS)}, or MEAN/DEVIATION"
        )
    mean, deviation = mean_and_deviation(norm or "raw")
    for values in (mean, deviation):
        if len(values) not in (1, channels):
            raise InputError(
                f"--image-norm {norm} is for {len(values)} channels, and the input {name!r} has {channels}"
            )
    return np.array(mean, np.float32), np.array(deviation, np.float32)


def _pixels(path: Path, channels: int, size: tuple[int, int]) -> Array:
    """Return float32 values of 0 to 255 as [height, width, channels], scaled to cover the size and centred in it."""
    too_large = InputError(f"{path} has over {MOST_PIXELS // 10**6} million pixels: give a smaller picture")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_DECODERS) as stored:
            if stored.width * stored.height > MOST_PIXELS:
                raise too_large
            ImageOps.exif_transpose(stored, in_place=True)
            if stored.mode.startswith(("I", "F")):
                return _deep_grey(stored, channels, size)
            fitted = ImageOps.fit(_in_mode(stored, _MODES[channels]), size)
            return np.asarray(fitted, np.float32).reshape(size[1], size[0], channels)
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise InputError(f"{path} is not a picture in one of the formats {', '.join(_DECODERS)}") from None
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A decoder may raise anything on a damaged file.
        raise InputError(f"cannot read the picture {path}: {getattr(error, 'strerror', None) or error}") from None


def _in_mode(picture: Image.Image, mode: str) -> Image.Image:
    """What is transparent becomes white, since the colours under it are arbitrary."""
    if picture.has_transparency_data and mode != "RGBA":
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert(mode)


def _deep_grey(picture: Image.Image, channels: int, size: tuple[int, int]) -> Array:
    """Scale 16-bit grey, which Pillow's own conversion would clip at 255."""
    values = np.asarray(picture)
    if values.dtype.kind == "f" or values.min() < 0 or values.max() > _WHITE_16:
        raise ValueError("its pixels have no standard range. Scale them, and save them as .npy")
    grey = Image.fromarray(values.astype(np.float32) / (_WHITE_16 // _WHITE))
    pixels = np.repeat(np.asarray(ImageOps.fit(grey, size)).clip(0, _WHITE)[..., None], channels, axis=-1)
    pixels[..., 3:] = _WHITE
    return pixels
