"""Labelled images, and how they get to the device.

Black is 0 and white 255, as uint8 or float32, and a batch is (count, height, width, channels).
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from adderops.training.pixel_scale import PixelScale

# Sized to hold CIFAR and its like many times over, and to leave room on a small GPU.
RESIDENT_BYTES = 2**30
# Images read at once while loading or scaling, which bounds the temporaries.
CHUNK = 512


@dataclasses.dataclass(frozen=True)
class Images:
    source: str  # for messages
    labels: np.ndarray  # class indices, or class names
    channels: int
    read: Callable[[Tensor, int], Tensor]  # the images at these indices, as squares of this size
    checksum: int
    scale: PixelScale | None  # None in a run of format 1
    classes: Sequence[str] | None = None  # the names that go with indices, if the source knows them


def fit(pixels: Tensor, size: int) -> Tensor:
    """The central square of each image, scaled bilinearly."""
    height, width = pixels.shape[1:3]
    side = min(height, width)
    pixels = pixels.narrow(1, (height - side) // 2, side).narrow(2, (width - side) // 2, side)
    if side == size:
        return pixels
    scaled = F.interpolate(pixels.permute(0, 3, 1, 2).float(), size, mode="bilinear", antialias=True)
    return (scaled if pixels.is_floating_point() else scaled.round_()).to(pixels.dtype).permute(0, 2, 3, 1)


class Feed:
    """Batches on the device. A small set lives there; a large one is read one batch ahead."""

    def __init__(self, images: Images, labels: Tensor, size: int, device: torch.device) -> None:
        self._read = lambda indices: images.read(indices, size)
        self._labels, self._device = labels.to(device), device
        self._resident: Tensor | None = None
        if self._read(torch.arange(1)).nbytes * len(labels) <= RESIDENT_BYTES:
            chunks = torch.arange(len(labels)).split(CHUNK)
            self._resident = torch.cat([self._read(chunk).to(device) for chunk in chunks])

    def __len__(self) -> int:
        return len(self._labels)

    def batches(self, order: Tensor, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        if not len(order):
            return
        on_device = order.to(self._device).split(batch_size)
        if self._resident is not None:
            for indices in on_device:
                yield self._resident.index_select(0, indices), self._labels[indices]
            return
        first, *rest = order.split(batch_size)
        with ThreadPoolExecutor(1) as reader:
            pending = reader.submit(self._read, first)
            for indices, following in zip(on_device, (*rest, None), strict=True):
                pixels = pending.result()
                if following is not None:
                    pending = reader.submit(self._read, following)
                yield pixels.to(self._device), self._labels[indices]
