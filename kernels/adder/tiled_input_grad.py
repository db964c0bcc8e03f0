"""The input gradient, two instructions a term, tiled as tile.py describes.

    dx = Σ g·clamp(w - x, -1, 1) = 2·Σ g·(sat((1/2 + w/2) - x/2) - 1/2),  where sat clamps to [0, 1]

The sign form is the same sum with a steeper slope.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from .. import flat
from ..launch import Queue, ceil_div, index_type, kernel
from . import epilogue, plan
from .operands import open_filters, operands, read, within
from .pack import TILE, half_toward_negative
from .plan import Conv
from .tile import THREADS, batch_passes, locate, new_parts, unravel

BLOCK_QUADS = tl.constexpr(plan.BLOCK // plan.QUAD)
# Rounding x moves n terms by up to 6e-8·sqrt(n) of the norm of their g, which is 7e-7 at n = 144.
UNCORRECTED_BLOCKS = tl.constexpr(144 // plan.BLOCK)
# Saturates every difference above 3e-39, so that sat(d·STEEP + 1/2) - 1/2 is sign(d)/2.
STEEP = tl.constexpr(2.0**127)


@triton.jit
def _on_grid(half):
    """Rounds small values to the spacing of floats near 1/2, as the subtraction from 1/2 + w/2 would."""
    return tl.where(tl.abs(half) < 0.25, (half + 0.75) - 0.75, half)


@triton.jit
def _step_back(quotient, rest, step, divisor):
    """Subtracts `step` from a quotient and remainder. The divisions here leave the caller's loop."""
    rest -= step % divisor
    return quotient - step // divisor - (rest < 0).to(tl.int32), tl.where(rest < 0, rest + divisor, rest)


@kernel("maps", "filters")
def _input_grad(
    maps, maps_g, maps_n, maps_quad, maps_h, maps_w, maps_c, top, left, rows, columns,
    filters, filters_g, filters_kept, filters_quad, filters_h, filters_w, FILTERS_C: tl.constexpr, sums_start,
    input, weight, out, parts,
    out_split, input_n, input_c, input_h, input_w, weight_g, weight_c,
    groups, channels, blocks, pixels, height, width, phases_h, phases_w, phase_rows, phase_columns,
    origin_h, origin_w,
    kernel_h, kernel_w, stride_h, stride_w, dilation_h, dilation_w,
    channel_lanes, pixel_tiles, channel_tiles, run, channels_last, zero,
    SIGN: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program's pixels share their remainders by the stride, their phase, and so the taps that reach them.

    The main loop has no register to spare, so the tile is placed again after it. Adding `zero` keeps the
    compiler from holding the first placement instead.
    """
    product, pixel, channel, panel, lane = locate(
        tl.program_id(0).to(INDEX), groups, channel_lanes, channel_tiles, pixel_tiles, channels_last
    )
    group, phase = product % groups, product // groups
    phase_w, phase_h, split = phase % phases_w, phase // phases_w % phases_h, phase // phases_w // phases_h
    # Threads beyond an edge read elements that exist, and store nothing.
    image, a, b = unravel(pixel, pixels, phase_rows, phase_columns)
    row, column = (
        tl.minimum(a * stride_h + phase_h, height - 1),
        tl.minimum(b * stride_w + phase_w, width - 1),
    )
    if top is not None:
        a, b = a - top, b - left
    corner = image * maps_n + a * maps_h + b * maps_w
    clamped = tl.minimum(channel, channels - 1)
    input += group * channels * input_c
    weight += group * weight_g
    x = flat.load(input + (image * input_n + row * input_h + column * input_w) + clamped * input_c).to(
        tl.float32
    )
    if not SIGN:
        scale = half_toward_negative(flat.load(weight + clamped * weight_c))
        x = _on_grid(x * scale)

    filters, slots = open_filters(
        filters, filters_g, filters_kept, FILTERS_C, group, panel, lane, channel, channels
    )
    # As constants, these become the offsets of the unrolled loads.
    grad_step = 1 if sums_start is None and maps_c is None else maps_quad
    filter_step = filters_quad if FILTERS_C is None else 4 * FILTERS_C
    first, taps = split * run, kernel_h * kernel_w
    steps = tl.minimum(run, blocks - first).to(tl.int32)

    sums = tl.full((TILE, TILE, THREADS), 0, tl.float32)
    total = tl.full((TILE, 1, THREADS), 0, tl.float32)
    # Each tap's (phase + origin - tap·dilation) / stride, as a quotient and a remainder.
    down, down_rest = (phase_h + origin_h) // stride_h, (phase_h + origin_h) % stride_h
    for i in range(kernel_h):
        right, right_rest = (phase_w + origin_w) // stride_w, (phase_w + origin_w) % stride_w
        for j in range(kernel_w):
            inside = None if top is None else within(a + down, b + right, rows, columns)
            shift, block = down * maps_h + right * maps_w, group * blocks + first
            g_at = group * maps_g + first * BLOCK_QUADS * maps_quad + shift
            w_at = first * BLOCK_QUADS * filters_quad
            w_at += tl.cast(i, INDEX) * filters_h + tl.cast(j, INDEX) * filters_w
            for _ in range(tl.where((down_rest | right_rest) == 0, steps, 0)):
                block_sum = tl.full((TILE, 1, THREADS), 0, tl.float32)
                for _quad in tl.range(BLOCK_QUADS, loop_unroll_factor=2):
                    w = read(filters, w_at, slots, FILTERS_C, None)
                    g = read(maps, g_at, corner, maps_c, inside)
                    for k in tl.static_range(4):
                        if SIGN:
                            level = (w[k] - x) * STEEP + 0.5
                        elif filters_kept is None:  # packed as 1/2 ± w/2
                            level = w[k] - x
                        else:
                            level = (w[k] * scale + 0.5) - x
                        sums += g[k] * tl.clamp(level, 0.0, 1.0)
                    if sums_start is None:
                        block_sum += (g[0] + g[1]) + (g[2] + g[3])
                    g_at += grad_step
                    w_at += filter_step
                if sums_start is not None:
                    sum_at = sums_start + ((block >> 2) * maps_quad + shift) * 4 + (block & 3)
                    block_sum = flat.load(maps + sum_at + corner * 4)
                # Left to the end, the offset of 1/2 would swamp small differences.
                sums -= 0.5 * block_sum
                total += block_sum
                block += 1
            right, right_rest = _step_back(right, right_rest, dilation_w, stride_w)
        down, down_rest = _step_back(down, down_rest, dilation_h, stride_h)

    if not SIGN:
        sums = tl.where((x != x) & (total != 0), x, sums)  # saturation swallowed it

    _, pixel, channel, _, _ = locate(
        tl.program_id(0).to(INDEX) + zero, groups, channel_lanes, channel_tiles, pixel_tiles, channels_last
    )
    image, a, b = unravel(pixel, pixels, phase_rows, phase_columns)
    row, column = a * stride_h + phase_h, b * stride_w + phase_w
    pixel_at = (
        image * input_n + tl.minimum(row, height - 1) * input_h + tl.minimum(column, width - 1) * input_w
    )
    clamped = tl.minimum(channel, channels - 1)
    exists = (pixel < pixels) & (row < height) & (column < width)
    if SIGN:
        sums *= 2.0
    else:
        scale = half_toward_negative(flat.load(weight + clamped * weight_c))
        if blocks * taps > UNCORRECTED_BLOCKS:
            # Rounding x shifted all its terms alike, so that error grows with Σ g. Take it back.
            half = flat.load(input + pixel_at + clamped * input_c).to(tl.float32) * scale
            sums -= tl.where(tl.abs(half) < 0.25, half - _on_grid(half), 0.0) * total
        sums *= 4.0 * scale
    pixel_at += group * channels * input_c
    exists = exists & (channel < channels)
    # Decided here, since parts are float32 whatever `out` is, and a batch size must not change the binary.
    if run < blocks:
        flat.store(parts + (split * out_split + pixel_at) + clamped * input_c, sums, exists)
    else:
        flat.store(out + pixel_at + clamped * input_c, sums, exists)


def input_grad(
    queue: Queue, grad: Tensor, input: Tensor, weight: Tensor, conv: Conv, sign: bool, out: Tensor
) -> None:
    axes = zip(conv.size, conv.kernel, conv.stride, conv.padding, conv.dilation, strict=True)
    phases, phase_size, corner, origin, size = zip(*(_phase_axis(*axis) for axis in axes), strict=True)
    blocks = ceil_div(conv.group_out, plan.BLOCK)
    quads, copies = blocks * BLOCK_QUADS.value, conv.groups * math.prod(phases)
    step_terms = plan.BLOCK * ceil_div(conv.taps, math.prod(phases))
    for g, x, dx in batch_passes(conv.groups * quads * math.prod(size), grad, input, out):
        pixels = len(x) * math.prod(phase_size)
        tiling = plan.tiling(pixels, conv.group_in, copies, blocks, step_terms, queue.processors)
        maps, filters, sums_start = operands(
            queue, g, weight, conv, tiling, quads, corner, size, backward=True, scale=not sign
        )
        parts = new_parts(dx, tiling)
        extents = maps.extent(conv), filters.tensor.numel(), tiling.splits * dx.numel(), conv.max_coordinate
        queue.add(
            _input_grad, tiling.splits * copies * tiling.pixel_tiles * tiling.channel_tiles,
            *maps, *filters, sums_start, x, weight, dx, parts,
            dx.numel(), *x.stride(), conv.group_out * weight.stride(0), weight.stride(1),
            conv.groups, conv.group_in, blocks, pixels, *conv.size, *phases, *phase_size, *origin,
            *conv.kernel, *conv.stride, *conv.dilation,
            *tiling[:3], tiling.steps, int(x.stride(1) == 1), 0, sign, index_type(*extents),
            maxnreg=plan.REGISTERS,
        )  # fmt: skip
        if len(parts):
            epilogue.gather(queue, parts, epilogue.Epilogue(), dx)


def _phase_axis(size: int, kernel: int, stride: int, padding: int, dilation: int) -> tuple[int, ...]:
    """The phases, the pixels in each, and the packed gradient's corner, origin and size along one axis.

    Through tap i, pixel a·stride + phase meets packed element a + (phase + origin - i·dilation) / stride.
    """
    phases, count = min(stride, size), ceil_div(size, stride)
    corner = ceil_div((kernel - 1) * dilation - padding, stride)
    origin = padding + corner * stride
    return phases, count, corner, origin, count + (phases - 1 + origin) // stride
