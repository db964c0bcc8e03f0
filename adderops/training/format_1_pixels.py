"""Pixels as the runs of checkpoint format 1 saw them. Their weights, scores and checksums depend on it.

Each set was scaled by itself, wide image files were taken to fill 16 bits, and transparency became white.
"""

import numpy as np
from PIL import Image

_AMBIGUOUS_PEAK = 16
_REMEDY = "This run stores no pixel scale: evaluate with --pixel-range BLACK WHITE or --background LEVEL"


def from_array(images: np.ndarray) -> np.ndarray:
    if images.shape[3] in (2, 4):
        if (images[..., -1] != images.max()).any():
            raise ValueError(f"the last of {images.shape[3]} channels is not an opaque alpha. {_REMEDY}")
        images = images[..., :-1]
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
    raise ValueError(f"pixels run from {low:g} to {high:g}, not from 0 to 1 or 255. {_REMEDY}")


def in_8_bits(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError(f"floating-point pixels have no known range. {_REMEDY}")
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    return image
