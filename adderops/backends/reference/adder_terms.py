"""Sums over an adder convolution's terms, in operators that torch can differentiate, batch and export.

Derivatives beyond the first and the ONNX form are all `sum(f(x - w) * factors)`, gathered on the outputs, the
inputs or the weights. A chunk of terms has shape (batch, groups, out_channels, window, pixels).
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops.backends.interface import ConvGeometry

# 64 MB of float32. Each chunk is several nodes of an exported graph, so they are larger than the kernels'.
CHUNK_TERMS = 1 << 24
# What a dynamic image size counts as when chunks are sized. A dynamic batch counts as 1.
_TYPICAL_PIXELS = 1024


def sum_terms(
    onto: Literal["output", "input", "weight"],
    function: Callable[[Tensor], Tensor],
    input: Tensor,
    weight: Tensor,
    geometry: ConvGeometry,
    *,
    by_output: Tensor | None = None,
    by_input: Tensor | None = None,
    by_weight: Tensor | None = None,
) -> Tensor:
    """The sum of `function(x - w)` times each given factor, which has the shape of the tensor it names."""
    stride, (top, left, bottom, right), dilation, groups = geometry
    kernel = int(weight.shape[2]), int(weight.shape[3])
    padded = input.shape[2] + top + bottom, input.shape[3] + left + right

    def windows(maps: Tensor) -> Tensor:
        maps = maps.to(weight.dtype)
        maps = F.pad(maps, (left, right, top, bottom)) if any(geometry.padding) else maps
        return _grouped(F.unfold(maps, kernel, dilation, 0, stride), 1, groups).unsqueeze(2)

    def filters(weights: Tensor) -> Tensor:
        return _grouped(weights.flatten(1), 0, groups).unsqueeze(3)

    x, w = windows(input), filters(weight)
    by_input = None if by_input is None else windows(by_input)
    by_weight = None if by_weight is None else filters(by_weight)
    by_output = None if by_output is None else _grouped(by_output.flatten(2), 1, groups).unsqueeze(3)
    channels, step = int(w.shape[1]), _channels_per_chunk(x.shape)
    sums: list[Tensor] = []
    for start in range(0, channels, step):
        chunk = slice(start, start + step)
        terms = function(x - w[:, chunk])
        if by_input is not None:
            terms = terms * by_input
        if by_weight is not None:
            terms = terms * by_weight[:, chunk]
        if by_output is not None:
            terms = terms * by_output[:, :, chunk]
        if onto == "input":
            sums = [terms.sum(2) + sums[0] if sums else terms.sum(2)]
        else:
            sums.append(terms.sum(3 if onto == "output" else (0, 4)))
    if onto == "weight":
        return torch.cat(sums, 1).reshape(weight.shape)
    if onto == "input":
        folded = F.fold(sums[0].flatten(1, 2), padded, kernel, dilation, 0, stride)
        return F.pad(folded, (-left, -right, -top, -bottom)).to(input.dtype)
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
