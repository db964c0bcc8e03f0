"""Adder convolution as its formulas read, over a bounded number of terms at a time.

A chunk's terms form a tensor of shape (batch, groups, out_channels, in_channels, kH, kW, rows, columns).
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops.backends.interface import ConvGeometry

# 16 MB of float32 for each temporary: large enough to keep a GPU busy, small beside any device's memory.
CHUNK_TERMS = 1 << 22

_WINDOW, _PIXELS = (3, 4, 5), (0, 6, 7)


class _Chunk(NamedTuple):
    batch: slice
    channels: slice  # output channels, within each group
    rows: slice
    columns: slice

    def of_output(self, output: Tensor, groups: int) -> Tensor:
        part = output.unflatten(1, (groups, -1))[self.batch, :, self.channels, self.rows, self.columns]
        return part[:, :, :, None, None, None]


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvGeometry, out: Tensor) -> None:
    for chunk, difference in _differences(input, weight, geometry, out.shape):
        chunk.of_output(out, geometry.groups).copy_(-difference.abs_().sum(_WINDOW, keepdim=True))
    if bias is not None:
        out += bias[:, None, None]


def input_grad(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
) -> None:
    top, left, bottom, right = geometry.padding
    batch, channels, height, width = input.shape
    padded = weight.new_zeros(batch, channels, top + height + bottom, left + width + right)
    windows = _windows(padded, weight, geometry)
    for chunk, difference in _differences(input, weight, geometry, grad.shape):
        slope = difference.sign_() if sign else difference.clamp_(-1, 1)
        terms = slope.mul_(chunk.of_output(grad, geometry.groups)).sum(2)
        # Windows overlap, but the pixels under one tap do not.
        for i, j in itertools.product(*map(range, weight.shape[2:])):
            windows[chunk.batch, :, :, i, j, chunk.rows, chunk.columns] -= terms[:, :, :, i, j]
    out.copy_(padded[:, :, top : top + height, left : left + width])


def weight_grad(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
) -> None:
    grouped = out.zero_().unflatten(0, (geometry.groups, -1))
    for chunk, difference in _differences(input, weight, geometry, grad.shape):
        slope = difference.sign_() if sign else difference
        grouped[:, chunk.channels] += slope.mul_(chunk.of_output(grad, geometry.groups)).sum(_PIXELS)


def _differences(
    input: Tensor, weight: Tensor, geometry: ConvGeometry, output_shape: torch.Size
) -> Iterator[tuple[_Chunk, Tensor]]:
    """Every term's x - w, a chunk at a time."""
    top, left, bottom, right = geometry.padding
    windows = _windows(F.pad(input.to(weight.dtype), (left, right, top, bottom)), weight, geometry)
    filters = weight.unflatten(0, (geometry.groups, -1))
    batch, _, rows, columns = output_shape
    budget = CHUNK_TERMS // (geometry.groups * math.prod(weight.shape[1:]))
    pieces = []
    for size in (filters.shape[1], columns, rows, batch):
        step = max(1, min(size, budget))
        pieces.append([slice(start, start + step) for start in range(0, size, step)])
        budget //= step
    for k, w, h, n in itertools.product(*pieces):
        yield _Chunk(n, k, h, w), windows[n, :, None, ..., h, w] - filters[:, k, ..., None, None]


def _windows(padded: Tensor, weight: Tensor, geometry: ConvGeometry) -> Tensor:
    """A view of shape (batch, groups, in_channels, kH, kW, rows, columns)."""
    for axis, (stride, dilation) in enumerate(zip(geometry.stride, geometry.dilation, strict=True), start=2):
        padded = padded.unfold(axis, (weight.shape[axis] - 1) * dilation + 1, stride)[..., ::dilation]
    return padded.permute(0, 1, 4, 5, 2, 3).unflatten(1, (geometry.groups, -1))
