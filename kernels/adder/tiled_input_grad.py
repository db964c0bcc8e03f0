"""The input gradient, two instructions a term, tiled as tile.py describes.

    dx = Σ g·clamp(w - x, -1, 1) = 2·Σ g·(sat((1/2 + w/2) - x/2) - 1/2),  where sat clamps to [0, 1]

The sign form is the same sum with a steeper slope.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from .. import flat
from ..launch import ceil_div, index_type, kernel, multiprocessors
from . import pack, plan
from .pack import PANEL_STEP, TILE, half_toward_negative
from .plan import Conv
from .tile import THREADS, add_parts, batch_passes, locate, new_parts, open_panel, unravel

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


@kernel("grads", "filters")
def _input_grad(
    grads, filters, input, weight, out, parts,
    out_split, input_n, input_c, input_h, input_w, weight_g, weight_c,
    groups, channels, blocks, pixels, height, width, phases_h, phases_w, phase_rows, phase_columns,
    rows, columns, plane, sums_start, origin_h, origin_w,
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
    grads += flat.rows((image * rows + a) * columns + b, pixel.shape) * 4
    clamped = tl.minimum(channel, channels - 1)
    input += group * channels * input_c
    weight += group * weight_g
    x = flat.load(input + (image * input_n + row * input_h + column * input_w) + clamped * input_c).to(
        tl.float32
    )
    if not SIGN:
        x = _on_grid(x * half_toward_negative(flat.load(weight + clamped * weight_c)))

    first, taps = split * run, kernel_h * kernel_w
    window = grads + tl.arange(0, 4)[None, :]
    filters, slots = open_panel(filters, (panel * blocks + first) * BLOCK_QUADS * taps, lane)
    grad_step, filter_step = plane.to(INDEX) * 4, taps.to(INDEX) * PANEL_STEP
    steps = tl.minimum(run, blocks - first).to(tl.int32)

    sums = tl.full((TILE, TILE, THREADS), 0, tl.float32)
    total = tl.full((TILE, 1, THREADS), 0, tl.float32)
    # Each tap's (phase + origin - tap·dilation) / stride, as a quotient and a remainder.
    down, down_rest = (phase_h + origin_h) // stride_h, (phase_h + origin_h) % stride_h
    for i in range(kernel_h):
        right, right_rest = (phase_w + origin_w) // stride_w, (phase_w + origin_w) % stride_w
        for j in range(kernel_w):
            shift, block = (down * columns + right) * 4, group * blocks + first
            g_at = block * BLOCK_QUADS * grad_step + shift
            w_at = filters + tl.cast(i * kernel_w + j, INDEX) * PANEL_STEP
            for _ in range(tl.where((down_rest | right_rest) == 0, steps, 0)):
                for _quad in tl.static_range(BLOCK_QUADS):
                    level = tl.reshape(tl.load(w_at + slots), (1, TILE, THREADS, 4)) - x[:, :, :, None]
                    if SIGN:
                        level = level * STEEP + 0.5
                    g = tl.reshape(tl.load(window + g_at), (TILE, 1, THREADS, 4))
                    terms = g * tl.clamp(level, 0.0, 1.0)
                    even, odd = tl.split(tl.reshape(terms, (TILE, TILE, THREADS, 2, 2)))
                    t0, t2 = tl.split(even)
                    t1, t3 = tl.split(odd)
                    sums = sums + t0 + t1 + t2 + t3
                    g_at += grad_step
                    w_at += filter_step
                # Left to the end, the offset of 1/2 would swamp small differences.
                block_sum = tl.load(grads + (sums_start + (block >> 2) * grad_step + (block & 3) + shift))
                block_sum = tl.reshape(block_sum, (TILE, 1, THREADS))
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


def input_grad(grad: Tensor, input: Tensor, weight: Tensor, conv: Conv, sign: bool, out: Tensor) -> None:
    axes = zip(conv.size, conv.kernel, conv.stride, conv.padding, conv.dilation, strict=True)
    phases, phase_size, corner, origin, size = zip(*(_phase_axis(*axis) for axis in axes), strict=True)
    blocks = ceil_div(conv.group_out, plan.BLOCK)
    quads, copies = blocks * BLOCK_QUADS.value, conv.groups * math.prod(phases)
    step_terms = plan.BLOCK * ceil_div(conv.taps, math.prod(phases))
    for g, x, dx in batch_passes(conv.groups * quads * math.prod(size), grad, input, out):
        pixels, plane = len(x) * math.prod(phase_size), len(x) * math.prod(size)
        tiling = plan.tiling(pixels, conv.group_in, copies, blocks, step_terms, multiprocessors(out.device))
        grads = pack.pixels(g, conv.groups, quads, corner, size, with_sums=True)
        filters = pack.filters(weight, conv, tiling, quads, transposed=True, scale=not sign)
        parts = new_parts(dx, tiling)
        _input_grad[(tiling.splits * copies * tiling.pixel_tiles * tiling.channel_tiles,)](
            grads, filters, x, weight, dx, grads if parts is dx else parts,
            dx.numel(), *x.stride(), conv.group_out * weight.stride(0), weight.stride(1),
            conv.groups, conv.group_in, blocks, pixels, *conv.size, *phases, *phase_size,
            *size, plane, conv.groups * quads * plane * plan.QUAD, *origin,
            *conv.kernel, *conv.stride, *conv.dilation,
            *tiling[:3], tiling.steps, int(x.stride(1) == 1), 0,
            sign, index_type(grads.numel(), filters.numel(), parts.numel(), conv.max_coordinate),
        )  # fmt: skip
        add_parts(parts, dx)


def _phase_axis(size: int, kernel: int, stride: int, padding: int, dilation: int) -> tuple[int, ...]:
    """The phases, the pixels in each, and the packed gradient's corner, origin and size along one axis.

    Through tap i, pixel a·stride + phase meets packed element a + (phase + origin - i·dilation) / stride.
    """
    phases, count = min(stride, size), ceil_div(size, stride)
    corner = ceil_div((kernel - 1) * dilation - padding, stride)
    origin = padding + corner * stride
    return phases, count, corner, origin, count + (phases - 1 + origin) // stride
