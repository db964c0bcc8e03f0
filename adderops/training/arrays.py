"""Images from NumPy arrays and .npz files, in the layouts and types that people save."""

import zipfile
import zlib
from collections.abc import Sequence

import numpy as np
import torch

from adderops.training import format_1_pixels, pixel_scale
from adderops.training.images import CHUNK, Images, fit
from adderops.training.pixel_scale import DECIDING, PixelScale, Raster, Scaling

# Keys, in order of preference. Case and underscores do not count, and a split's name goes before or after.
_PIXELS = ("images", "x", "image", "imgs", "data")
_LABELS = ("labels", "y", "label", "targets", "target")
_SPLITS = {"train": ("train", "training"), "test": ("test", "val", "valid", "validation", "testing")}
# Above ImageNet-21k's count. Larger labels are identifiers, and would make a huge last layer.
_MAX_CLASSES = 2**15


def from_npz(path: str, split: str, scaling: Scaling = DECIDING) -> Images | None:
    """The "train" or "test" arrays. A file with a single pair has only the first."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            keys = list(archive)
            found = [archive[key] for key in _pair(keys, split)]
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(
            f"{path} is not an .npz file, or is damaged ({error}). "
            "Save one with numpy.savez(path, images=..., labels=...)"
        ) from None
    except ValueError as error:
        raise ValueError(
            f"{path} must hold plain arrays: images of one size, and names as labels.astype(str). {error}"
        ) from None
    if found:
        return from_arrays(path, found[0], found[1], scaling=scaling)
    if split == "train":
        raise ValueError(
            f"{path} holds {keys[:8]}, but needs the arrays 'images' and 'labels'. "
            "An archive of image files must be unpacked first"
        )
    return None


def _pair(keys: Sequence[str], split: str) -> Sequence[str]:
    """The keys of a split's images and labels, or none."""
    if list(keys) == ["arr_0", "arr_1"]:  # from savez(path, images, labels). More have no usual order.
        return keys if split == "train" else ()
    plain = {key.lower().replace("_", ""): key for key in keys}
    for name in (*_SPLITS[split], "") if split == "train" else _SPLITS[split]:
        images, labels = (
            [plain[key] for word in words for key in (word + name, name + word) if key in plain]
            for words in (_PIXELS, _LABELS)
        )
        if images and labels:
            return images[0], labels[0]
    return ()


def from_arrays(
    source: str,
    images: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str] | None = None,
    scaling: Scaling = DECIDING,
) -> Images:
    try:
        images = _channels_last(images)
        labels = _labels(labels, len(images))
        raster = Raster(format_1_pixels.from_array(images)) if scaling.format_1 else _raster(images, scaling)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    scale = None if scaling.format_1 else pixel_scale.choose(_survey(source, raster), scaling)
    pixels = _levels(raster, scale, scaling.pixel_range is not None) if scale else raster.colour
    pixels = np.require(pixels, requirements=["C", "W"])
    stored = torch.from_numpy(pixels)
    checksum = zlib.crc32(labels.tobytes(), zlib.crc32(pixels.data))

    def read(indices: torch.Tensor, size: int) -> torch.Tensor:
        return fit(stored[indices], size)

    return Images(source, labels, pixels.shape[3], read, checksum, scale, classes)


def _channels_last(images: np.ndarray) -> np.ndarray:
    shape = images.shape
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and shape[1] <= 4 < shape[3]:
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or not images.size or not images.shape[3] <= 4 < min(images.shape[1:3]):
        raise ValueError(
            f"images must be (N, H, W), (N, H, W, C) or (N, C, H, W), with sides above 4 and C of 1, 3 or 4, "
            f"but their shape is {shape}"
        )
    if images.dtype.kind not in "buif":
        raise ValueError(f"images must be numbers, not {images.dtype}")
    return images


def _raster(images: np.ndarray, scaling: Scaling) -> Raster:
    if images.dtype.kind == "b":
        images = images * np.uint8(255)
    if images.shape[3] in (1, 3):
        return Raster(images)
    colour, last = images[..., :-1], images[..., -1:]
    low, high = last.min(), last.max()
    if low == high:
        return Raster(colour)
    # Most of an alpha is clear or opaque. Depth or infrared is not.
    is_alpha = (
        scaling.background is not None or 2 * np.count_nonzero((last == 0) | (last == high)) > last.size
    )
    if not (is_alpha and low >= 0 and np.isfinite(high)):
        raise ValueError(
            f"images have {images.shape[3]} channels, and the last does not look like an alpha: save 1 or 3, "
            "or pass --background if it is one"
        )
    opaque = 1 if high <= 1 else 2.0 ** max(8, int(high).bit_length()) - 1
    return Raster(colour, last.astype(np.float32) / opaque)


def _part(raster: Raster, index: int | slice) -> Raster:
    return Raster(raster.colour[index], None if raster.alpha is None else raster.alpha[index])


def _survey(source: str, raster: Raster) -> pixel_scale.Survey:
    colour, wide = raster.colour, []
    if colour.dtype != np.uint8:
        # An even sample, and the images with the extremes. NaN counts as both.
        extremes = int(colour.min((1, 2, 3)).argmin()), int(colour.max((1, 2, 3)).argmax())
        wide = sorted({*range(0, len(colour), len(colour) // CHUNK + 1), *extremes})
    transparent = () if raster.alpha is None else range(len(colour))
    return pixel_scale.Survey(source, not wide, wide, transparent, lambda index: _part(raster, index))


def _levels(raster: Raster, scale: PixelScale, clip: bool) -> np.ndarray:
    if raster.colour.dtype == np.uint8 and raster.alpha is None:
        return raster.colour
    pixels = np.empty(raster.colour.shape, np.float32)
    for start in range(0, len(pixels), CHUNK):
        chunk = slice(start, start + CHUNK)
        pixels[chunk] = pixel_scale.levels(_part(raster, chunk), scale, clip)
    # 8-bit values in a wider type take a quarter of the memory, and are resized as their 8-bit copy is.
    if scale.range == (0, 255) and pixels.min() >= 0 and pixels.max() <= 255:
        whole = pixels.astype(np.uint8)
        return whole if (whole == pixels).all() else pixels
    return pixels


def _labels(labels: np.ndarray, count: int) -> np.ndarray:
    if labels.shape in ((count, 1), (1, count)):
        labels = labels.reshape(count)
    if labels.ndim not in (1, 2) or len(labels) != count:
        raise ValueError(f"there are {count} images, but the labels' shape is {labels.shape}")
    if labels.ndim == 2:
        if not (((labels == 1).sum(1) == 1).all() and np.count_nonzero(labels) == count):
            raise ValueError(f"labels of shape {labels.shape} must be one-hot: each image has one class")
        labels = labels.argmax(1)
    if labels.dtype.kind == "S":
        try:
            # The array's width is part of the checksum.
            return np.char.decode(labels, "utf-8").astype(f"U{labels.itemsize}")
        except UnicodeDecodeError as error:
            raise ValueError(f"the label {error.object!r} is not UTF-8: save the labels as strings") from None
    if labels.dtype.kind == "U":
        return labels.astype(str)
    if labels.dtype.kind not in "buif":
        raise ValueError(f"labels must be numbers or strings, not {labels.dtype}")
    numbers = labels.astype(np.float64)
    bad = ~((numbers >= 0) & (numbers < _MAX_CLASSES) & (numbers == numbers.round()))
    if bad.any():
        raise ValueError(
            f"labels must be class indices from 0 to {_MAX_CLASSES - 1:,}, or names, but label "
            f"{bad.argmax()} is {labels[bad][0]}. Save identifiers as labels.astype(str)"
        )
    return labels.astype(np.int64)
