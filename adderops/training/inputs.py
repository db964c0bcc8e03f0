"""From a batch of pixels to a model's input, on the device and without waiting for it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adderops.training.images import Feed

# The ITU-R 601 weights, as Pillow uses them.
_LUMA = (0.299, 0.587, 0.114)
# Images sampled for a mean and a deviation, which then have about two good digits.
_SAMPLE = 4096


class Statistics(NamedTuple):
    """For each of the model's input channels, with pixels from 0 to 1."""

    mean: list[float]
    std: list[float]


_CIFAR = Statistics([0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010])  # the AdderNet authors'
STATISTICS = {
    "mnist": Statistics([0.1307], [0.3081]),
    "cifar10": _CIFAR,
    "cifar100": _CIFAR,
    "imagenet": Statistics([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
}


def measure(feed: Feed) -> Statistics:
    order = torch.arange(0, len(feed), math.ceil(len(feed) / _SAMPLE))
    batches = (pixels.cpu().double().flatten(0, 2) / 255 for pixels, _ in feed.batches(order, 64))
    sums = [(len(each), each.sum(0), each.square().sum(0)) for each in batches]
    count, total, squares = (sum(column) for column in zip(*sums, strict=True))
    mean = torch.as_tensor(total / count)
    std = (squares / count - mean**2).clamp_min(0).sqrt()
    return Statistics(mean.tolist(), torch.where(std > 1e-6, std, 1).tolist())


def override(
    default: Statistics, channels: int, mean: Sequence[float] | None, std: Sequence[float] | None
) -> Statistics:
    """The user's values where given, one for each channel."""
    chosen = []
    for name, values in (("mean", mean or default.mean), ("std", std or default.std)):
        if len(values) not in (1, channels) or not all(map(math.isfinite, values)):
            raise ValueError(f"--{name} takes one finite number, or one for each of {channels} channels")
        chosen.append(list(values) * (channels // len(values)))
    if min(chosen[1]) <= 0:
        raise ValueError("--std must be positive")
    return Statistics(*chosen)


class Normalise(nn.Module):
    scale: Tensor
    shift: Tensor
    luma: Tensor

    def __init__(self, statistics: Statistics, layout: torch.memory_format = torch.channels_last) -> None:
        super().__init__()
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in statistics)
        self.register_buffer("scale", 1 / (255 * std))
        self.register_buffer("shift", -mean / std)
        self.register_buffer("luma", torch.tensor(_LUMA))
        self.layout = layout

    def forward(self, pixels: Tensor) -> Tensor:
        channels = len(self.scale)
        if pixels.shape[3] > channels:
            pixels = (pixels * self.luma).sum(3, keepdim=True)
        maps = pixels.permute(0, 3, 1, 2).expand(-1, channels, -1, -1)
        return maps.to(torch.float32, copy=True, memory_format=self.layout).mul_(self.scale).add_(self.shift)


def _margin(size: int) -> int:
    """4 pixels for CIFAR's 32."""
    return size // 8


def draw_moves(random: np.random.Generator, count: int, size: int) -> Tensor:
    """For each image: the top and left of its crop in the padded image, and whether to flip it."""
    corners = 2 * _margin(size) + 1
    return torch.from_numpy(random.integers((corners, corners, 2), size=(count, 3)))


def crop_and_flip(pixels: Tensor, moves: Tensor) -> Tensor:
    count, size = pixels.shape[:2]
    padded = F.pad(pixels, (0, 0) + (_margin(size),) * 4)
    top, left, flip = moves[:, :, None, None].unbind(1)
    steps = torch.arange(size, device=pixels.device)
    columns = left + torch.where(flip == 1, size - 1 - steps, steps)
    return padded[torch.arange(count, device=pixels.device)[:, None, None], top + steps[:, None], columns]
