"""Decodes an image to what a viewer would show: upright, in RGB, with white behind what is transparent."""

import contextlib
import hashlib
import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from headlong.inputs.images.sources import ImageError, Sources, check_size, read_file

MAX_PIXELS = 80_000_000
MAX_SIDE = 2**16 - 1
MAX_TOTAL_PIXELS, MAX_TOTAL_BYTES = 2**31, 2**28
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Picture:
    """An image whose upright size is known. A file is not decoded until `decode` is called."""

    height: int
    width: int
    digest: bytes
    decode: Callable[[], Image.Image]
    file_size: int = 0


class Album:
    """Opens the pictures of one prompt, within the limits on all of them together."""

    def __init__(self, sources: Sources) -> None:
        self._sources, self._pixels, self._bytes = sources, 0, 0

    def open(self, value: Any) -> Picture:
        picture = open_picture(value, self._sources)
        self._pixels += picture.height * picture.width
        self._bytes += picture.file_size
        if self._pixels > MAX_TOTAL_PIXELS or self._bytes > MAX_TOTAL_BYTES:
            raise ImageError(f"is past a prompt's limit of {MAX_TOTAL_PIXELS:,} pixels or {MAX_TOTAL_BYTES >> 20} MiB")
        return picture


def open_picture(value: Any, sources: Sources) -> Picture:
    """`value` is a URL, a file's `Path` or bytes, a PIL image, or an array. Raises ImageError."""
    if isinstance(value, str):
        value = sources.read(value)
    with _as_image_error():
        if isinstance(value, os.PathLike):
            value = read_file(value)
        if isinstance(value, bytes | bytearray):
            return _open_file(bytes(value))
        image = value if isinstance(value, Image.Image) else _from_array(value)
        _check_pixels(*image.size)
        image.load()
        image = _as_shown(image, _orientation(image.getexif)).copy()  # the caller may change its own
    digest = hashlib.sha256(f"{image.size}".encode() + image.tobytes()).digest()
    return Picture(image.height, image.width, digest, lambda: image)


def _open_file(data: bytes) -> Picture:
    check_size(len(data))
    header = Image.open(io.BytesIO(data), formats=_FORMATS)
    _check_pixels(*header.size)
    if header.format == "TIFF":  # which Pillow turns itself
        orientation = 1
    elif header.format == "PNG" and b"eXIf" not in data:  # its own method would decode it, to look behind the pixels
        orientation = _orientation(lambda: Image.Image.getexif(header))
    else:
        orientation = _orientation(header.getexif)

    def decode() -> Image.Image:
        with _as_image_error():
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            image.load()
            return _as_shown(image, orientation)

    height, width = header.size if orientation >= 5 else header.size[::-1]
    return Picture(height, width, hashlib.sha256(data).digest(), decode, len(data))


def _from_array(value: Any) -> Image.Image:
    """[height, width], with or without up to 4 channels last or first. Floats are from 0 to 1."""
    if not hasattr(value, "__array__"):
        raise ImageError(f"must be a PIL image, an array, a file's bytes or Path, or a URL, not {type(value).__name__}")
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.ndim == 3 and array.shape[2] > 4:
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or (array.ndim == 3 and array.shape[2] > 4):
        raise ImageError(f"must have the shape [height, width, channels], not {list(value.shape)}")
    _check_pixels(*array.shape[:2])
    if array.dtype != np.uint8:
        white = 65535 if array.dtype.str[1:] == "u2" else 255 if array.dtype.kind in "iu" else 1
        if not 0 <= array.min() <= array.max() <= white:
            raise ImageError("must hold integers from 0 to 255, or floats from 0 to 1")
        array = np.rint(array * np.float32(255 / white)).astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _check_pixels(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ImageError(
            f"has {width} by {height} pixels; the limits are {MAX_PIXELS:,} in all and {MAX_SIDE:,} a side"
        )


def _orientation(read_exif: Callable[[], Image.Exif]) -> int:
    with contextlib.suppress(Exception):  # a viewer shows an image whose metadata is damaged
        if (orientation := read_exif().get(ExifTags.Base.Orientation)) in _TURNS:
            return int(orientation)
    return 1


def _as_shown(image: Image.Image, orientation: int) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these to 255
        levels, clear = np.asarray(image), image.info.get("transparency")
        levels = levels if image.mode == "F" else np.where(levels == clear, 65535, levels.clip(0, 65535)).astype("u2")
        image = _from_array(levels)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


@contextlib.contextmanager
def _as_image_error() -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError("is not a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF file; convert it to one") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError(f"has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ImageError(f"cannot be read: {str(error)[:200]}") from None
