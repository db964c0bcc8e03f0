"""One image file: what its header says, its values as stored, and its pixels for a model."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, SAMPLEFORMAT

from adderops.training import format_1_pixels
from adderops.training.pixel_scale import PixelScale, Raster, levels

# Of 16-bit colour, Pillow keeps each sample's high byte. Decoding in the other byte order gives the low one.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}
# TIFF's integers that Pillow reads with the wrong sign, by bits and sample format.
_MISREAD = {(8, 2): np.int8, (32, 1): np.uint32}


class Header(NamedTuple):
    is_grey: bool
    is_wide: bool  # anything but unsigned values of up to 8 bits
    is_coarse: bool  # 16-bit, but only the high bytes can be read
    is_transparent: bool


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from None


def header(path: Path) -> Header:
    with _opened(path) as image:
        is_grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
        is_deep = _is_16_bit_colour(image)
        is_wide = is_deep or image.mode[0] in "IF" or _tiff_samples(image) in _MISREAD
        return Header(is_grey, is_wide, is_deep and not _has_low_bytes(image), image.has_transparency_data)


def _tiff_samples(image: Any) -> tuple[int, int]:
    tags = getattr(image, "tag_v2", {})
    return tags.get(BITSPERSAMPLE, (1,))[0], tags.get(SAMPLEFORMAT, (1,))[0]


def _decoder_arguments(image: Any) -> tuple[Any, ...]:
    arguments = image.tile[0][3] if image.tile else None
    return arguments if isinstance(arguments, tuple) and arguments else (arguments,)


def _is_16_bit_colour(image: Any) -> bool:
    if image.mode[0] in "IF":
        return False
    arguments = _decoder_arguments(image)
    if image.format == "PPM":  # Pillow scales the depth that a file declares to 8 bits
        return arguments[-1] == 65535
    return _tiff_samples(image)[0] == 16 or bool(re.search(";16[BLN]$", str(arguments[0])))


def _has_low_bytes(image: Any) -> bool:
    return bool(re.fullmatch("RGB[AX]?;16[BLN]", str(_decoder_arguments(image)[0])))


def raster(path: Path) -> Raster:
    """Upright, with one or three channels."""
    with _opened(path) as stored:
        if _is_16_bit_colour(stored):
            values = _colour_in_16_bits(stored, path)
        elif stored.mode[0] in "IF" or _tiff_samples(stored) in _MISREAD:
            values = _upright(stored)[..., None]
            if stored.mode != "F" and _tiff_samples(stored) in _MISREAD:
                values = values.view(_MISREAD[_tiff_samples(stored)])
        else:
            values = _upright(stored.convert("RGBA" if stored.has_transparency_data else "RGB"))
        if values.shape[2] == 4:
            return Raster(values[..., :3], values[..., 3:] / np.float32(np.iinfo(values.dtype).max))
        if (key := stored.info.get("transparency")) is not None:
            return Raster(values, (values != key).any(2, keepdims=True).astype(np.float32))
        return Raster(values)


def _upright(image: Any) -> np.ndarray:
    return np.asarray(ImageOps.exif_transpose(image))


def _colour_in_16_bits(stored: Any, path: Path) -> np.ndarray:
    if getattr(stored, "tag_v2", {}).get(PLANAR_CONFIGURATION) == 2:
        raise ValueError("Pillow misreads 16-bit colour in separate planes. Save it interleaved, or as PNG")
    mode = "RGBA" if stored.mode == "RGBA" else "RGB"
    if not _has_low_bytes(stored):
        return _upright(stored.convert(mode)).astype(np.uint16) * 257
    layout, *rest = _decoder_arguments(stored)
    layout = layout[:-1] + _OTHER_ORDER[layout[-1]]
    with Image.open(path) as again:
        low: Any = again
        # Tiles are named tuples from Pillow 11.
        low.tile = [
            getattr(tile, "_make", tuple)((*tile[:3], (layout, *rest) if rest else layout))
            for tile in low.tile
        ]
        return (_upright(stored).astype(np.uint16) << 8 | _upright(low))[..., : len(mode)]


def wide_pixels(path: Path, channels: int, size: int, scale: PixelScale, clip: bool) -> np.ndarray:
    """The central square, as float32 (size, size, channels)."""
    planes = np.moveaxis(levels(raster(path), scale, clip), 2, 0)
    fitted = np.stack([_fitted(Image.fromarray(plane), size) for plane in planes], 2)
    return np.broadcast_to(fitted, (size, size, channels))


def byte_pixels(path: Path, channels: int, size: int, background: int) -> np.ndarray:
    """The central square, as uint8 (size, size, channels). Only runs of format 1 bring wide files here."""
    with _opened(path) as stored:
        stored.draft(None, (2 * size, 2 * size))  # a large JPEG decodes faster at a fraction of its size
        image = format_1_pixels.in_8_bits(ImageOps.exif_transpose(stored))
        if image.has_transparency_data:
            behind = Image.new("RGBA", image.size, (background, background, background, 255))
            image = Image.alpha_composite(behind, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
    return _fitted(image, size).reshape(size, size, channels)


def _fitted(image: Image.Image, size: int) -> np.ndarray:
    return np.asarray(ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR))
