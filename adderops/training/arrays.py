"""Images from NumPy arrays and .npz files, in the layouts and types that people save."""

import zipfile
import zlib
from collections.abc import Sequence

import numpy as np
import torch

from adderops.training.images import Images, fit

# Keys, in order of preference. Case and underscores do not count, and a split's name goes before or after.
_PIXELS = ("images", "x", "image", "imgs", "data")
_LABELS = ("labels", "y", "label", "targets", "target")
_SPLITS = {"train": ("train", "training"), "test": ("test", "val", "valid", "validation", "testing")}
# Fractional pixels up to this could be a dark image on the scale of 255, or one that overshoots 1.
_AMBIGUOUS_PEAK = 16
# Above ImageNet-21k's count. Larger labels are identifiers, and would make a huge last layer.
_MAX_CLASSES = 2**15


def from_npz(path: str, split: str) -> Images | None:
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
        return from_arrays(path, found[0], found[1])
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
    source: str, images: np.ndarray, labels: np.ndarray, classes: Sequence[str] | None = None
) -> Images:
    try:
        pixels = np.require(_scaled(_channels_last(images)), requirements=["C", "W"])
        labels = _labels(labels, len(pixels))
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    stored = torch.from_numpy(pixels)
    checksum = zlib.crc32(labels.tobytes(), zlib.crc32(pixels.data))
    return Images(
        source, labels, pixels.shape[3], lambda indices, size: fit(stored[indices], size), checksum, classes
    )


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
    if images.shape[3] in (2, 4) and (images[..., -1] != images.max()).any():
        raise ValueError(
            f"images have {images.shape[3]} channels, and the last is not an opaque alpha: save 1 or 3"
        )
    return images[..., : 1 if images.shape[3] < 3 else 3]


def _scaled(images: np.ndarray) -> np.ndarray:
    if images.dtype.kind not in "buif":
        raise ValueError(f"images must be numbers, not {images.dtype}")
    if images.dtype == np.uint8:
        return images
    low, high = images.min(), images.max()
    if images.dtype.kind == "u" and images.itemsize == 2 and high > 255:
        return images.astype(np.float32) / 257
    if low >= 0 and high <= 1 and images.dtype.kind in "bf":
        return images.astype(np.float32) * 255
    if low >= 0 and high <= 255:
        if (images == (whole := images.astype(np.uint8))).all():
            return whole
        if high > _AMBIGUOUS_PEAK:
            return images.astype(np.float32)
    raise ValueError(
        f"pixels must run from 0 to 1 or from 0 to 255, but run from {low:g} to {high:g}. "
        "Save them before normalising"
    )


def _labels(labels: np.ndarray, count: int) -> np.ndarray:
    if labels.shape in ((count, 1), (1, count)):
        labels = labels.reshape(count)
    if labels.ndim not in (1, 2) or len(labels) != count:
        raise ValueError(f"there are {count} images, but the labels' shape is {labels.shape}")
    if labels.ndim == 2:
        if not (((labels == 1).sum(1) == 1).all() and np.count_nonzero(labels) == count):
            raise ValueError(f"labels of shape {labels.shape} must be one-hot: each image has one class")
        labels = labels.argmax(1)
    if labels.dtype.kind in "SU":
        return labels.astype(str)
    if labels.dtype.kind not in "buif":
        raise ValueError(f"labels must be numbers or strings, not {labels.dtype}")
    numbers = labels.astype(np.float64)
    bad = ~((numbers >= 0) & (numbers < _MAX_CLASSES) & (numbers == numbers.round()))
    if bad.any():
        raise ValueError(
            f"labels must be class indices from 0, or names, but label {bad.argmax()} is {labels[bad][0]}"
        )
    return labels.astype(np.int64)
