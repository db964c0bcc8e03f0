"""An adder convolution's distances in operators that ONNX has, with every difference spelt out."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops.backends.interface import ConvGeometry

# 64 MB of float32. Each chunk is several nodes of the exported graph, so they are few and large.
CHUNK_TERMS = 1 << 24
# What a dynamic image size counts as when chunks are sized. A dynamic batch counts as 1.
_TYPICAL_PIXELS = 1024


def distances(input: Tensor, weight: Tensor, geometry: ConvGeometry) -> Tensor:
    """`sum(abs(x - w))`. A chunk of terms has shape (batch, groups, out_channels, window, pixels)."""
    stride, (top, left, bottom, right), dilation, groups = geometry
    kernel = int(weight.shape[2]), int(weight.shape[3])
    padded = input.shape[2] + top + bottom, input.shape[3] + left + right
    maps = input.to(weight.dtype)
    maps = F.pad(maps, (left, right, top, bottom)) if any(geometry.padding) else maps
    x = _grouped(F.unfold(maps, kernel, dilation, 0, stride), 1, groups).unsqueeze(2)
    w = _grouped(weight.flatten(1), 0, groups).unsqueeze(3)
    step = _channels_per_chunk(x.shape)
    sums = [(x - w[:, start : start + step]).abs().sum(3) for start in range(0, int(w.shape[1]), step)]
    rows, columns = ((padded[i] - (kernel[i] - 1) * dilation[i] - 1) // stride[i] + 1 for i in (0, 1))
    return torch.cat(sums, 2).reshape(input.shape[0], weight.shape[0], rows, columns)


def _grouped(tensor: Tensor, dim: int, groups: int) -> Tensor:
    shape = tensor.shape
    return tensor.reshape(*shape[:dim], groups, shape[dim] // groups, *shape[dim + 1 :])


def _channels_per_chunk(windows: Sequence[int]) -> int:
    batch, groups, _, window, pixels = windows
    batch = 1 if isinstance(batch, torch.SymInt) else batch
    pixels = _TYPICAL_PIXELS if isinstance(pixels, torch.SymInt) else pixels
    return max(1, CHUNK_TERMS // max(1, math.prod(map(int, (batch, groups, window, pixels)))))
