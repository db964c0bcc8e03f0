"""Images from a folder that has one subfolder for each class."""

import os
import re
import unicodedata
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from adderops.training import image_files, pixel_scale
from adderops.training.images import Images
from adderops.training.pixel_scale import DECIDING, PixelScale, Scaling

# In order of preference.
_SPLITS = {"train": ("train", "training"), "test": ("val", "valid", "validation", "test", "testing")}
# Pillow cannot read them all unaided, but a photograph must be named as unreadable rather than left out.
_SUFFIXES = {
    f".{suffix}"
    for suffix in "avif bmp gif heic heif jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tga tif tiff webp".split()  # noqa: SIM905
}
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir")
# With white below this, high bytes alone hold fewer than 128 levels.
_LEAST_COARSE_WHITE = 2**15 - 1


def from_folder(path: str, split: str, scaling: Scaling = DECIDING) -> Images | None:
    """The "train" or "test" images. A folder without subfolders of such names has only the first."""
    root = _unnested(Path(path))
    children = _by_split_name(_subfolders(root))
    if not children.keys().isdisjoint(_SPLITS["train"]) and not _is_a_class(children):
        found = (children[name] for name in _SPLITS[split] if name in children)
        return next((_classes(_unnested(folder), scaling) for folder in found), None)
    return _classes(root, scaling) if split == "train" else None


def _unnested(folder: Path) -> Path:
    """Unpacking flowers.zip often gives flowers/flowers."""
    inner = folder / folder.name
    return inner if _subfolders(folder) == [inner] and not _has_images(inner) else folder


def _by_split_name(folders: list[Path]) -> dict[str, Path]:
    """Such as "training" for "Training_Set", and "train" and "test" for "cats_train" beside "cats_test"."""
    named = {re.sub(r"^seg[_ -]|[_ -]?(set|data|images)$", "", each.name.lower()): each for each in folders}
    if not named.keys().isdisjoint(_SPLITS["train"]):
        return named
    for name, folder in named.items():
        siblings = {split: re.sub("train(ing)?", split, name) for split in _SPLITS["test"]}
        tests = {split: named[other] for split, other in siblings.items() if other != name and other in named}
        if tests and not _has_images(folder):
            return {"train": folder, **tests}
    return named


def _is_a_class(children: dict[str, Path]) -> bool:
    """Whether "train" stands beside "car" and "bus", and holds pictures of trains."""
    has_pictures = "train" in children and _has_images(children["train"])
    return has_pictures and not children.keys() <= {*_SPLITS["train"], *_SPLITS["test"]}


def _visible(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if each.name[0] != "." and each.name not in _CLUTTER)


def _subfolders(folder: Path) -> list[Path]:
    return [each for each in _visible(folder) if each.is_dir()]


def _has_images(folder: Path) -> bool:
    return any(map(_is_image, _visible(folder)))


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def _files(folder: Path) -> Iterator[Path]:
    for child in _visible(folder):
        if _is_image(child):
            yield child
        elif child.is_dir():
            yield from _files(child)


def _classes(root: Path, scaling: Scaling) -> Images:
    found = [(file, child.name) for child in _subfolders(root) for file in _files(child)]
    if not found:
        raise ValueError(
            f"{root} has no subfolders with images: it needs one for each class. "
            "To leave out unlabelled test images, pass the training folder itself"
        )
    files = [file for file, _ in found]
    # macOS decomposes accents in file names.
    labels = np.array([unicodedata.normalize("NFC", name) for _, name in found])
    headers = {file: image_files.header(file) for file in files}
    channels = 1 if all(each.is_grey for each in headers.values()) else 3
    listing = "".join(f"{file.relative_to(root)} {file.stat().st_size}\n" for file in files)
    scale = None if scaling.format_1 else _scale(root, headers, scaling)
    dtype = np.float32 if scale and any(each.is_wide for each in headers.values()) else np.uint8

    def decode(file: Path, size: int) -> np.ndarray:
        if scale and headers[file].is_wide:
            return image_files.wide_pixels(file, channels, size, scale, scaling.pixel_range is not None)
        return image_files.byte_pixels(file, channels, size, (scale or PixelScale()).background)

    def read(indices: Tensor, size: int) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            decoded = list(pool.map(lambda index: decode(files[index], size), indices.tolist()))
        return torch.from_numpy(np.stack(decoded, dtype=dtype))

    return Images(str(root), labels, channels, read, zlib.crc32(os.fsencode(listing)), scale)


def _scale(root: Path, headers: dict[Path, image_files.Header], scaling: Scaling) -> PixelScale:
    wide = [file.relative_to(root) for file, each in headers.items() if each.is_wide]
    transparent = [file.relative_to(root) for file, each in headers.items() if each.is_transparent]
    survey = pixel_scale.Survey(
        str(root), len(wide) < len(headers), wide, transparent, lambda name: image_files.raster(root / name)
    )
    scale = pixel_scale.choose(survey, scaling)
    coarse = next((file for file, each in headers.items() if each.is_coarse), None)
    if coarse and scale.range and scale.range[1] - scale.range[0] < _LEAST_COARSE_WHITE:
        raise ValueError(
            f"Pillow reads only the high 8 of the 16 bits in {coarse}, and these images lie mostly in the "
            "low ones. Save them as grey, RGB or RGBA, in PNG or TIFF"
        )
    return scale
