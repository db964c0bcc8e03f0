"""Max-pooling of plain float32 maps on the CPU. It has no derivative, so torch does not know it."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops.backends.cpu import max_pool
from adderops.backends.interface import ConvGeometry
from adderops.ops import layout


def forward(input: Tensor, options: tuple[Any, ...]) -> Tensor | None:
    """`F.max_pool2d(input, *options)`, or None where the kernel does not apply."""
    if input.dim() != 4 or not input.numel() or list in map(type, options):
        return None
    if (plan := _plan(input.shape, input.stride(), options)) is None:
        return None
    shape, strides, window, geometry = plan
    output = input.new_empty_strided(shape, strides)
    max_pool.forward(input, window, geometry, output)
    return output


@functools.lru_cache(maxsize=4096)
def _plan(shape: torch.Size, strides: tuple[int, ...], options: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Torch checks the options, and gives the output's shape and layout."""
    input = torch.empty_strided(shape, strides, dtype=torch.float32, device="meta")
    output = F.max_pool2d(input, *options)
    kernel, stride, padding, dilation = (
        (each * 2)[:2] if isinstance(each, tuple) else (each, each) for each in options[:4]
    )
    # The kernel goes by the channels' stride, so to it a one-pixel input is channels-last.
    alike = (strides[1] == 1) == (output.stride(1) == 1) or 1 in (shape[1], output.shape[2:].numel())
    if dilation != (1, 1) or layout.dense(input) is not input or not alike:
        return None
    geometry = ConvGeometry(stride or kernel, padding * 2, dilation, 1)
    return output.shape, output.stride(), input.new_empty(1, 1, *kernel), geometry
