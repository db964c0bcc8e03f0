"""The sign weight gradient, dw = Σ g·sign(x - w), four instructions a term.

A thread holds the weights and the sums of one tap for a tile of output by input channels, and visits every
`splits`-th pixel. Each split writes its own copy of the result, and the copies are added in a fixed order.
In a contiguous input, neighbouring threads take neighbouring pixels; in a channels-last one, neighbouring
channels.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from .. import flat
from ..launch import Queue, ceil_div, index_type, kernel, round_up
from . import plan
from .epilogue import Epilogue, gather
from .plan import Conv

THREADS = tl.constexpr(plan.THREADS)
# Programs for each multiprocessor: two waves of the large tile.
WAVES = 4
# Pixels that repay a thread's loading of its weights and storing of its sums.
MIN_RUN = 16
# Floats in the 32 bytes that the caches move at least.
SECTOR = 8
# Copies that one thread adds. A small weight has thousands, which would take longer than the kernel.
MAX_COPIES = 32


@kernel()
def _sign_weight_grad(
    grad, input, weight, parts,
    grad_n, grad_c, grad_h, grad_w, input_n, input_c, input_h, input_w,
    weight_k, weight_c, weight_h, weight_w,
    groups, group_in, group_out, in_tiles, out_tiles, height, width, out_height, out_width,
    kernel_h, kernel_w, stride_h, stride_w, top, left, dilation_h, dilation_w,
    batch, splits, inner_splits, steps, part_size,
    TILE: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    thread = tl.program_id(0).to(INDEX) * THREADS + tl.arange(0, THREADS)[None, None, :]
    split, rest = thread % inner_splits, thread // inner_splits
    in_tile, rest = rest % in_tiles, rest // in_tiles
    out_tile, rest = rest % out_tiles, rest // out_tiles
    group, rest = rest % groups, rest // groups
    j, rest = rest % kernel_w, rest // kernel_w
    i, rest = rest % kernel_h, rest // kernel_h
    split += rest * inner_splits

    # A tile's channels interleave with its neighbours'. Those past the end repeat the last.
    k = tl.arange(0, TILE)[:, None, None] * out_tiles + out_tile
    c = tl.arange(0, TILE)[None, :, None] * in_tiles + in_tile
    wanted = (split < splits) & (k < group_out) & (c < group_in)
    k, c = group * group_out + tl.minimum(k, group_out - 1), tl.minimum(c, group_in - 1)
    filter_at, channel_at = k * weight_k + i * weight_h + j * weight_w, c * weight_c
    w = flat.load(weight + filter_at + channel_at)
    grad += k * grad_c
    input += (group * group_in + c) * input_c
    up, back = i * dilation_h - top, j * dilation_w - left

    sums = tl.full((TILE, TILE, THREADS), 0, w.dtype)
    # The pixel advances with carries, which cost a fraction of two divisions.
    image, row, column = split // out_width // out_height, split // out_width % out_height, split % out_width
    images, rows, columns = (
        splits // out_width // out_height,
        splits // out_width % out_height,
        splits % out_width,
    )
    for _ in range(steps):
        exists = image < batch
        g = flat.load(grad + (image * grad_n + row * grad_h + column * grad_w), exists)
        x_row, x_column = row * stride_h + up, column * stride_w + back
        inside = exists & (x_row >= 0) & (x_row < height) & (x_column >= 0) & (x_column < width)
        x = flat.load(input + (image * input_n + x_row * input_h + x_column * input_w), inside).to(w.dtype)
        sums += g * ((x > w).to(w.dtype) - (x < w).to(w.dtype))
        column += columns
        row += rows + (column >= out_width)
        image += images + (row >= out_height)
        column = tl.where(column >= out_width, column - out_width, column)
        row = tl.where(row >= out_height, row - out_height, row)
    flat.store(parts + split * part_size + filter_at + channel_at, sums, wanted)


def sign_weight_grad(
    queue: Queue, grad: Tensor, input: Tensor, weight: Tensor, conv: Conv, out: Tensor
) -> None:
    tile = _tile(conv, weight.dtype)
    in_tiles, out_tiles = ceil_div(conv.group_in, tile), ceil_div(conv.group_out, tile)
    tiles = conv.groups * conv.taps * in_tiles * out_tiles
    pixels = conv.batch * math.prod(conv.out_size)
    # Single sums need few registers, so four times as many threads fit.
    threads = WAVES * plan.THREADS * queue.processors * (4 if tile == 1 else 1)
    channels_last = input.stride(1) == 1
    splits = max(threads // tiles, 1 if channels_last else min(SECTOR, plan.MAX_PACKED // out.numel()))
    splits = max(min(splits, pixels // MIN_RUN), ceil_div(pixels, plan.MAX_RUN))
    rounds = [splits]  # of adding copies: how many each takes together
    while rounds[-1] > MAX_COPIES:
        rounds[-1:] = MAX_COPIES // 2, ceil_div(rounds[-1], MAX_COPIES // 2)
    splits = math.prod(rounds)
    parts = out if splits == 1 else out.new_empty(splits, out.numel())
    queue.add(
        _sign_weight_grad, ceil_div(tiles * splits, plan.THREADS),
        grad, input, weight, parts,
        *grad.stride(), *input.stride(), *weight.stride(),
        conv.groups, conv.group_in, conv.group_out, in_tiles, out_tiles, *conv.size, *conv.out_size,
        *conv.kernel, *conv.stride, *conv.padding, *conv.dilation,
        conv.batch, splits, 1 if channels_last else splits, ceil_div(pixels, splits), out.numel(),
        tile, index_type(grad.numel(), input.numel(), parts.numel(), 3 * pixels, conv.max_coordinate),
    )  # fmt: skip
    for count in rounds if splits > 1 else ():
        copies = parts.view(count, -1)
        parts = out if copies.shape[1] == out.numel() else out.new_empty(1, copies.shape[1])
        gather(queue, copies, Epilogue(), parts)


def _tile(conv: Conv, dtype: torch.dtype) -> int:
    """A full tile, unless its padding costs more than single sums at ten times the instructions a term."""
    tile = plan.TILE if dtype == torch.float32 else plan.TILE // 2
    padded = round_up(conv.group_in, tile) * round_up(conv.group_out, tile)
    return tile if padded <= 10 * conv.group_in * conv.group_out else 1
