"""y = bias - Σ |x - w|, two instructions a term, tiled as tile.py describes."""

import math

import triton
import triton.language as tl
from torch import Tensor

from .. import flat
from ..launch import Queue, ceil_div, index_type, kernel
from . import epilogue, plan
from .epilogue import Epilogue
from .operands import Filters, Maps, open_filters, operands, read, within
from .pack import TILE
from .plan import Conv
from .tile import THREADS, batch_passes, locate, new_parts, unravel, without_skipped_pixels


@triton.jit
def _quarters(tile):
    """Each thread's pixels, in four groups."""
    tile = tl.permute(tl.reshape(tile, (2, 2, TILE // 4, tile.shape[1], THREADS)), (2, 3, 4, 0, 1))
    even, odd = tl.split(tile)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@kernel("maps", "filters")
def _forward(
    maps, maps_g, maps_n, maps_quad, maps_h, maps_w, maps_c, top, left, rows, columns,
    filters, filters_g, filters_kept, filters_quad, filters_h, filters_w, FILTERS_C: tl.constexpr,
    bias, scale, shift, residual, out, parts,
    out_split, out_n, out_c, out_h, out_w,
    groups, channels, quads, pixels, height, width,
    kernel_h, kernel_w, stride_h, stride_w, dilation_h, dilation_w,
    channel_lanes, pixel_tiles, channel_tiles, run, channels_last, zero,
    UNROLL: tl.constexpr, ACTIVATION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """The tile is placed again after the main loop; `zero` keeps the first placement from being held."""
    program = tl.program_id(0).to(INDEX)
    product, pixel, channel, panel, lane = locate(
        program, groups, channel_lanes, channel_tiles, pixel_tiles, channels_last
    )
    group, split = product % groups, product // groups
    image, row, column = unravel(pixel, pixels, height, width)

    x_row, x_column = row * stride_h, column * stride_w
    if top is not None:
        x_row, x_column = x_row - top, x_column - left
    corner = image * maps_n + x_row * maps_h + x_column * maps_w
    filters, slots = open_filters(
        filters, filters_g, filters_kept, FILTERS_C, group, panel, lane, channel, channels
    )
    first = split * run
    steps = tl.minimum(run, quads - first).to(tl.int32)

    sums = tl.full((TILE, TILE, THREADS), 0, tl.float32)
    for i in range(kernel_h):
        for j in range(kernel_w):
            down, right = tl.cast(i, INDEX) * dilation_h, tl.cast(j, INDEX) * dilation_w
            inside = None if top is None else within(x_row + down, x_column + right, rows, columns)
            x_at = group * maps_g + first * maps_quad + down * maps_h + right * maps_w
            w_at = first * filters_quad + tl.cast(i, INDEX) * filters_h + tl.cast(j, INDEX) * filters_w
            for _ in tl.range(steps, loop_unroll_factor=UNROLL):
                x, w = read(maps, x_at, corner, maps_c, inside), read(filters, w_at, slots, FILTERS_C, None)
                low = tl.abs(x[0] - w[0]) + tl.abs(x[1] - w[1])
                sums += low + (tl.abs(x[2] - w[2]) + tl.abs(x[3] - w[3]))
                x_at += maps_quad
                w_at += filters_quad

    _, pixel, channel, _, _ = locate(
        program + zero, groups, channel_lanes, channel_tiles, pixel_tiles, channels_last
    )
    image, row, column = unravel(pixel, pixels, height, width)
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
    queue: Queue, input: Tensor, weight: Tensor, bias: Tensor | None, conv: Conv, after: Epilogue, out: Tensor
) -> None:
    input, conv = without_skipped_pixels(input, conv)
    quads, size = ceil_div(conv.group_in, plan.QUAD), conv.reach
    residuals = () if after.residual is None else (after.residual,)
    for x, y, *residual in batch_passes(conv.groups * quads * math.prod(size), input, out, *residuals):
        after = after._replace(residual=residual[0]) if residual else after
        pixels = len(x) * math.prod(conv.out_size)
        tiling = plan.tiling(
            pixels, conv.group_out, conv.groups, quads, plan.QUAD * conv.taps, queue.processors
        )
        maps, filters, _ = operands(queue, x, weight, conv, tiling, quads, conv.padding, size)
        parts = new_parts(y, tiling)
        queue.add(
            _forward, tiling.splits * conv.groups * tiling.pixel_tiles * tiling.channel_tiles,
            *maps, *filters, bias, *after[:3], y, y if after.scale is None and not len(parts) else parts,
            y.numel(), *y.stride(),
            conv.groups, conv.group_out, quads, pixels, *conv.out_size,
            *conv.kernel, *conv.stride, *conv.dilation,
            *tiling[:3], tiling.steps, int(y.stride(1) == 1), 0, _unrolling(maps, filters), after.activation,
            index_type(maps.extent(conv), filters.tensor.numel(), tiling.splits * y.numel()),
            maxnreg=plan.REGISTERS,
        )  # fmt: skip
        if len(parts):
            epilogue.gather(queue, parts, after, y)


def _unrolling(maps: Maps, filters: Filters) -> int:
    """Steps whose loads may start during the one before. Masks and more addresses leave fewer registers."""
    if filters.kept is not None:
        return 1
    return 4 if maps.top is None and maps.channel is None else 2
