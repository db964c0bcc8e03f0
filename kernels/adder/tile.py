"""What the tiled kernels share. Each is an implicit matrix product of pixels by channels.

Each thread owns TILE pixels by TILE channels, and a step loads one quad of the reduction for each of them
(operands.py): 16 loads for 256 terms. The threads are an explicit axis of every tensor, so Triton
has no layout to convert and uses no shared memory; the L1 cache shares operands between threads. How the
threads divide between pixels and channels is a run-time argument, so all tile shapes are one binary.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import ceil_div
from . import plan
from .pack import PANEL_LANES, TILE
from .plan import Conv

THREADS = tl.constexpr(plan.THREADS)


@triton.jit
def locate(program, groups, channel_lanes, channel_tiles, pixel_tiles, channels_last):
    """This program's product, and its threads' pixels, channels, panels and places in those panels."""
    thread = tl.arange(0, THREADS)[None, None, :]
    pixel_lanes = THREADS // channel_lanes
    # Neighbouring threads store neighbouring elements.
    pixel_lane = tl.where(channels_last != 0, thread // channel_lanes, thread % pixel_lanes)
    lane = tl.where(channels_last != 0, thread % channel_lanes, thread // pixel_lanes)
    pixel_tile = program // channel_tiles % pixel_tiles
    pixel = (pixel_tile * TILE + tl.arange(0, TILE)[:, None, None]) * pixel_lanes + pixel_lane

    lanes = tl.minimum(channel_lanes, PANEL_LANES)
    lane += program % channel_tiles * channel_lanes
    panel, lane = lane // lanes, lane % lanes
    channel = (panel * TILE + tl.arange(0, TILE)[None, :, None]) * lanes + lane
    product = program // channel_tiles // pixel_tiles
    panel += product % groups * (channel_tiles * channel_lanes // lanes)
    return product, pixel, channel, panel, lane


@triton.jit
def unravel(pixel, pixels, rows, columns):
    """A pixel's image, row and column. Those past the end repeat the last."""
    pixel = tl.minimum(pixel, pixels - 1)
    line = pixel // columns
    return line // rows, line % rows, pixel % columns


def without_skipped_pixels(input: Tensor, conv: Conv) -> tuple[Tensor, Conv]:
    """A strided 1x1 layer as one of stride 1, so that only the pixels that it reads are packed."""
    if conv.taps > 1 or conv.padding != (0, 0) or conv.stride == (1, 1):
        return input, conv
    return input[:, :, :: conv.stride[0], :: conv.stride[1]], conv._replace(stride=(1, 1))


def batch_passes(image_quads: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The tensors, in as many slices of the batch as keep the packed copy small."""
    batch = len(tensors[0])
    passes = ceil_div(batch, max(1, plan.MAX_PACKED // (plan.QUAD * image_quads)))
    if passes == 1:
        return iter((tensors,))
    return zip(*(tensor.split(ceil_div(batch, passes)) for tensor in tensors), strict=True)


def new_parts(out: Tensor, tiling: plan.Tiling) -> Tensor:
    """A float32 tensor like `out` for each split, and none where the kernel writes to `out` itself."""
    splits = tiling.splits if tiling.splits > 1 else 0
    return out.new_empty_strided((splits, *out.shape), (out.numel(), *out.stride()), dtype=torch.float32)
