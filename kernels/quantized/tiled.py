"""Σ |level(x) - w| as an implicit matrix product, one instruction for four terms.

A word holds the levels of four channels. Words are packed and tiled as adder.tile does floats, so a step
loads 16 channels for each of a thread's 8 pixels and 8 output channels: 16 loads for 1,024 terms.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from .. import flat
from ..adder import pack, plan
from ..adder.operands import by_group, open_filters, packed_filters, read
from ..adder.pack import TILE
from ..adder.plan import Conv
from ..adder.tile import THREADS, batch_passes, locate, unravel, without_skipped_pixels
from ..launch import Queue, ceil_div, index_type, kernel, round_up, span
from . import terms

_STEP_CHANNELS = 16
_PIXELS = tl.constexpr(128)  # that one program rounds
_BLOCK = tl.constexpr(1024)  # of split sums, that one program adds


def pays(conv: Conv) -> bool:
    """A term of the direct kernel costs about as much as 16 of a tile's, padded ones included."""
    padded = round_up(conv.group_in, _STEP_CHANNELS) * round_up(conv.group_out, plan.TILE)
    return padded <= 16 * conv.group_in * conv.group_out and not conv.is_sparse


@kernel("words")
def _round(
    input, grid, words, input_n, input_c, input_h, input_w,
    channels, steps, height, width, top, left, rows, columns, pixels, INDEX: tl.constexpr,
):  # fmt: skip
    """Writes (group, step, image, padded row, padded column, 4). A warp takes the four words of 8 pixels."""
    program, tiles = tl.program_id(0).to(INDEX), (pixels - 1) // _PIXELS + 1
    step, tile, group = program % steps, program // steps % tiles, program // steps // tiles
    slot = tl.arange(0, 4 * _PIXELS)
    pixel = tile * _PIXELS + slot // 4
    line = pixel // columns
    row, column = line % rows - top, pixel % columns - left
    inside = (pixel < pixels) & (row >= 0) & (row < height) & (column >= 0) & (column < width)
    channel = step * 16 + slot % 4 * 4
    input += (
        line // rows * input_n + (group * channels + channel) * input_c + row * input_h + column * input_w
    )

    gain, low, high = terms.load_grid(grid)
    word = tl.full(slot.shape, 0, tl.int32)
    for byte in tl.static_range(4):
        exists = channel + byte < channels  # the others are level 0, as the weights' padding is
        x = tl.load(input + tl.cast(byte, INDEX) * input_c, inside & exists, 0.0)
        word |= tl.where(exists, terms.level(x, gain, low, high), 0) << 8 * byte
    tl.store(words + ((group * steps + step) * pixels + pixel) * 4 + slot % 4, word, pixel < pixels)


@kernel("words", "filters")
def _tiled(
    words, filters, filters_g, filters_kept, filters_quad, filters_h, filters_w, FILTERS_C: tl.constexpr,
    parts, grid, bias, scale, shift, residual, out,
    out_size, out_n, out_c, out_h, out_w,
    groups, channels, steps, pixels, plane, height, width, rows, columns,
    kernel_h, kernel_w, stride_h, stride_w, dilation_h, dilation_w,
    channel_lanes, pixel_tiles, channel_tiles, run, channels_last, zero,
    ACTIVATION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """The tile is placed again after the main loop; `zero` keeps the first placement from being held."""
    program = tl.program_id(0).to(INDEX)
    product, pixel, channel, panel, lane = locate(
        program, groups, channel_lanes, channel_tiles, pixel_tiles, channels_last
    )
    group, first = product % groups, product // groups * run
    image, row, column = unravel(pixel, pixels, height, width)
    corner = (group * steps + first) * plane + (image * rows + row * stride_h) * columns + column * stride_w
    filters, slots = open_filters(
        filters, filters_g, filters_kept, FILTERS_C, group, panel, lane, channel, channels
    )

    sums = tl.full((TILE, TILE, THREADS), 0, tl.int32)
    for i in range(kernel_h):
        for j in range(kernel_w):
            x_at = tl.cast(i, INDEX) * dilation_h * columns + tl.cast(j, INDEX) * dilation_w
            w_at = first * filters_quad + tl.cast(i, INDEX) * filters_h + tl.cast(j, INDEX) * filters_w
            for _ in range(tl.minimum(run, steps - first).to(tl.int32)):
                x, w = read(words, x_at, corner, None, None), read(filters, w_at, slots, FILTERS_C, None)
                for k in tl.static_range(4):
                    sums = terms.add_distances(sums, x[k], w[k])
                x_at += plane
                w_at += filters_quad

    _product, pixel, channel, _own_panel, _lane = locate(
        program + zero, groups, channel_lanes, channel_tiles, pixel_tiles, channels_last
    )
    image, row, column = unravel(pixel, pixels, height, width)
    exists = (pixel < pixels) & (channel < channels)
    channel = group * channels + tl.minimum(channel, channels - 1)
    at = image * out_n + row * out_h + column * out_w + channel * out_c
    if run < steps:
        flat.store(parts + product // groups * out_size + at, sums, exists)
    else:
        terms.finish(sums, grid, bias, scale, shift, residual, out, channel, at, exists, ACTIVATION)


@kernel()
def _add_parts(
    parts, grid, bias, scale, shift, residual, out, splits, size, channels, channel_stride,
    ACTIVATION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(INDEX) * _BLOCK + tl.arange(0, _BLOCK)
    sums = tl.full((_BLOCK,), 0, tl.int32)
    for _ in range(splits):
        sums += tl.load(parts + at, at < size, 0)
        parts += size
    channel = at // channel_stride % channels
    terms.finish(sums, grid, bias, scale, shift, residual, out, channel, at, at < size, ACTIVATION)


def forward(queue: Queue, input: Tensor, taps: Tensor, conv: Conv, finish: terms.Finish, out: Tensor) -> None:
    """`taps` is the weight as contiguous (out_channels, kH, kW, channels), zero-padded to whole words."""
    input, conv = without_skipped_pixels(input, conv)
    weight = taps.view(-1).view(torch.int32).view(*taps.shape[:3], -1).permute(0, 3, 1, 2)
    steps, size = ceil_div(conv.group_in, _STEP_CHANNELS), conv.reach
    maps = (input, out) if finish.residual is None else (input, out, finish.residual)
    for x, y, *residual in batch_passes(conv.groups * steps * math.prod(size), *maps):
        pixels, plane = len(x) * math.prod(conv.out_size), len(x) * math.prod(size)
        words = weight.new_empty(conv.groups * steps * plane * 4)
        queue.add(
            _round, conv.groups * steps * ceil_div(plane, _PIXELS.value), x, finish.grid, words, *x.stride(),
            conv.group_in, steps, *x.shape[2:], *conv.padding, *size, plane,
            index_type(span(x), words.numel()),
        )  # fmt: skip
        # A word takes as long as a float32 term: one instruction at half the rate.
        tiling = plan.tiling(pixels, conv.group_out, conv.groups, steps, 4 * conv.taps, queue.processors)
        filters = pack.filters(by_group(weight, conv.groups), tiling, steps, scale=False)
        pack.fill(queue, filters)
        parts = words if tiling.splits == 1 else words.new_empty(tiling.splits * y.numel())
        after = finish.grid, *finish.affine, residual[0] if residual else None, y
        index = index_type(words.numel(), filters.extent, tiling.splits * y.numel())
        queue.add(
            _tiled, tiling.splits * conv.groups * tiling.pixel_tiles * tiling.channel_tiles,
            words, *packed_filters(filters.packed, conv, steps), parts, *after, y.numel(), *y.stride(),
            conv.groups, conv.group_out, steps, pixels, plane, *conv.out_size, *size,
            *conv.kernel, *conv.stride, *conv.dilation, *tiling[:3], tiling.steps, int(y.stride(1) == 1), 0,
            finish.activation, index,
        )  # fmt: skip
        if tiling.splits > 1:
            queue.add(
                _add_parts, ceil_div(y.numel(), _BLOCK.value),
                parts, *after, tiling.splits, y.numel(), y.shape[1], y.stride(1), finish.activation, index,
            )  # fmt: skip
