"""Images from a folder that has one subfolder for each class."""

import contextlib
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from adderops.training.images import Images

# In order of preference.
_SPLITS = {"train": ("train", "training"), "test": ("val", "valid", "validation", "test", "testing")}
# Pillow cannot read them all unaided, but a photograph must be named as unreadable rather than left out.
_SUFFIXES = {
    f".{suffix}"
    for suffix in "avif bmp gif heic heif jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tga tif tiff webp".split()  # noqa: SIM905
}
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir")


def from_folder(path: str, split: str) -> Images | None:
    """The "train" or "test" images. A folder without subfolders of such names has only the first."""
    root = _unnested(Path(path))
    children = _by_split_name(_subfolders(root))
    if not children.keys().isdisjoint(_SPLITS["train"]) and not _is_a_class(children):
        found = (children[name] for name in _SPLITS[split] if name in children)
        return next((_classes(_unnested(folder)) for folder in found), None)
    return _classes(root) if split == "train" else None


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


def _classes(root: Path) -> Images:
    found = [(file, child.name) for child in _subfolders(root) for file in _files(child)]
    if not found:
        raise ValueError(
            f"{root} has no subfolders with images: it needs one for each class. "
            "To leave out unlabelled test images, pass the training folder itself"
        )
    files = [file for file, _ in found]
    # macOS decomposes accents in file names.
    labels = np.array([unicodedata.normalize("NFC", name) for _, name in found])
    channels = 1 if all(map(_is_grey, files)) else 3
    listing = "".join(f"{file.relative_to(root)} {file.stat().st_size}\n" for file in files)

    def read(indices: Tensor, size: int) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return torch.cat(list(pool.map(lambda i: _decode(files[i], channels, size), indices.tolist())))

    return Images(str(root), labels, channels, read, zlib.crc32(os.fsencode(listing)))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from None


def _is_grey(path: Path) -> bool:
    with _opened(path) as image:
        return image.mode != "P" and Image.getmodebase(image.mode) == "L"


def _decode(path: Path, channels: int, size: int) -> Tensor:
    with _opened(path) as stored:
        stored.draft(None, (2 * size, 2 * size))  # a large JPEG decodes faster at a fraction of its size
        image = ImageOps.exif_transpose(stored)
        # Pillow's own conversion would clip these at 255.
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        elif image.mode == "F":
            raise ValueError("floating-point pixels have no known range; save them in an .npz file")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
    pixels = np.array(ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR))
    return torch.from_numpy(pixels).view(1, size, size, channels)
