"""y = bias - Σ |x - w|, two instructions a term, tiled as tile.py describes."""

import math

import triton
import triton.language as tl
from torch import Tensor

from .. import flat
from ..launch import ceil_div, index_type, kernel, multiprocessors
from . import epilogue, pack, plan
from .epilogue import Epilogue
from .pack import PANEL_STEP, TILE
from .plan import Conv
from .tile import (
    THREADS,
    add_parts,
    batch_passes,
    locate,
    new_parts,
    open_panel,
    unravel,
    without_skipped_pixels,
)


@triton.jit
def _quarters(tile):
    """Each thread's pixels, in four groups."""
    tile = tl.permute(tl.reshape(tile, (2, 2, TILE // 4, tile.shape[1], THREADS)), (2, 3, 4, 0, 1))
    even, odd = tl.split(tile)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@kernel("inputs", "filters")
def _forward(
    inputs, filters, bias, scale, shift, residual, out, parts,
    out_split, out_n, out_c, out_h, out_w,
    groups, channels, quads, pixels, height, width, rows, columns, plane,
    kernel_h, kernel_w, stride_h, stride_w, dilation_h, dilation_w,
    channel_lanes, pixel_tiles, channel_tiles, run, channels_last,
    ACTIVATION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    product, pixel, channel, panel, lane = locate(
        tl.program_id(0).to(INDEX), groups, channel_lanes, channel_tiles, pixel_tiles, channels_last
    )
    group, split = product % groups, product // groups
    image, row, column = unravel(pixel, pixels, height, width)

    first, taps = split * run, kernel_h * kernel_w
    corner = (group * quads + first) * plane + (image * rows + row * stride_h) * columns + column * stride_w
    window = inputs + flat.rows(corner, corner.shape) * 4
    filters, slots = open_panel(filters, (panel * quads + first) * taps, lane)
    input_step, filter_step = plane.to(INDEX) * 4, taps.to(INDEX) * PANEL_STEP
    steps = tl.minimum(run, quads - first).to(tl.int32)

    sums = tl.full((TILE, TILE, THREADS), 0, tl.float32)
    for i in range(kernel_h):
        for j in range(kernel_w):
            x_at = window + (tl.cast(i, INDEX) * dilation_h * columns + tl.cast(j, INDEX) * dilation_w) * 4
            x_at += tl.arange(0, 4)[None, :]
            w_at = filters + tl.cast(i * kernel_w + j, INDEX) * PANEL_STEP
            for _ in range(steps):
                x = tl.reshape(tl.load(x_at), (TILE, 1, THREADS, 4))
                terms = tl.abs(x - tl.reshape(tl.load(w_at + slots), (1, TILE, THREADS, 4)))
                even, odd = tl.split(tl.reshape(terms, (TILE, TILE, THREADS, 2, 2)))
                low, high = tl.split(even + odd)
                sums += low + high
                x_at += input_step
                w_at += filter_step

    sums = -sums
    if bias is not None:
        sums += flat.load(bias + group * channels + channel, (channel < channels) & (split == 0))
    uncut = channel < channels
    pixel_at = split * out_split + image * out_n + row * out_h + column * out_w
    # Clamped, as the pixels are, so that the epilogue's loads need no mask.
    channel = group * channels + tl.minimum(channel, channels - 1)
    channel_at = channel * out_c
    # A run-time choice, so that a batch size does not change the binary.
    if scale is None or run < quads:
        flat.store(parts + pixel_at + channel_at, sums, (pixel < pixels) & uncut)
    else:
        # A few pixels at a time, since a whole tile of the residual and its addresses would spill.
        sums_of, at_of, exists_of = _quarters(sums), _quarters(pixel_at), _quarters(pixel < pixels)
        for k in tl.static_range(4):
            y = epilogue.apply(
                sums_of[k], scale, shift, residual, channel, at_of[k], channel_at, None, ACTIVATION
            )
            flat.store(out + at_of[k] + channel_at, y, exists_of[k] & uncut)


def forward(
    input: Tensor, weight: Tensor, bias: Tensor | None, conv: Conv, after: Epilogue, out: Tensor
) -> None:
    input, conv = without_skipped_pixels(input, conv)
    quads, size = ceil_div(conv.group_in, plan.QUAD), conv.reach
    fused = after.scale is not None
    residuals = () if after.residual is None else (after.residual,)
    for x, y, *residual in batch_passes(conv.groups * quads * math.prod(size), input, out, *residuals):
        after = after._replace(residual=residual[0]) if residual else after
        pixels = len(x) * math.prod(conv.out_size)
        tiling = plan.tiling(
            pixels, conv.group_out, conv.groups, quads, plan.QUAD * conv.taps, multiprocessors(out.device)
        )
        inputs = pack.pixels(x, conv.groups, quads, conv.padding, size, with_sums=False)
        filters = pack.filters(weight, conv, tiling, quads, transposed=False, scale=False)
        parts = new_parts(y, tiling)
        _forward[(tiling.splits * conv.groups * tiling.pixel_tiles * tiling.channel_tiles,)](
            inputs, filters, bias, *after[:3], y, inputs if parts is y and fused else parts,
            y.numel(), *y.stride(),
            conv.groups, conv.group_out, quads, pixels, *conv.out_size, *size, len(x) * math.prod(size),
            *conv.kernel, *conv.stride, *conv.dilation,
            *tiling[:3], tiling.steps, int(y.stride(1) == 1),
            after.activation, index_type(inputs.numel(), filters.numel(), parts.numel()),
        )  # fmt: skip
        if fused and parts is not y:
            epilogue.gather(parts, after, y)
        else:
            add_parts(parts, y)
