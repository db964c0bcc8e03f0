"""Float32 copies of the operands that the tiled kernels read 16 bytes at a time, without masks.

Both hold the reduced channels in quads, padded with zeros:

    pixels   (group, quad, image, padded row, padded column, 4)
    filters  (group, panel, quad, tap, TILE, PANEL_LANES, 4)

A panel serves up to PANEL_LANES threads, whose channels interleave so that their stores are adjacent.
One launch makes both copies.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import flat
from ..launch import Queue, ceil_div, index_type, kernel, span
from . import plan

TILE = tl.constexpr(plan.TILE)
PANEL_LANES = tl.constexpr(8)
# Floats in one quad and tap of a panel.
PANEL_STEP = tl.constexpr(plan.TILE * PANEL_LANES.value * plan.QUAD)

# What one program packs: 16 values a thread.
_PIXELS = tl.constexpr(128)
_STEPS = tl.constexpr(8)


@triton.jit
def half_toward_negative(first_weight):
    """±1/2, such that adding 1/2 to a channel's scaled weights shrinks them, which is exact."""
    return tl.where(first_weight > 0, -0.5, 0.5)


@triton.jit
def _pixels(
    program, source, packed,
    source_n, source_c, source_h, source_w,
    channels, quads, height, width, top, left, rows, columns, pixels, sums_start,
):  # fmt: skip
    blocks = (quads + 3) // 4
    tiles = (pixels - 1) // _PIXELS + 1
    block, tile, group = program % blocks, program // blocks % tiles, program // blocks // tiles

    # A warp takes 8 pixels of 4 quads, which fills whole sectors in either layout.
    pixel = tile * _PIXELS + tl.arange(0, _PIXELS // 8)[:, None, None] * 8 + tl.arange(0, 8)[None, None, :]
    quad = block * 4 + tl.arange(0, 4)[None, :, None]
    line = pixel // columns
    image, row, column = line // rows, line % rows - top, pixel % columns - left
    inside = (pixel < pixels) & (row >= 0) & (row < height) & (column >= 0) & (column < width)
    channel = quad[None] * 4 + tl.arange(0, 4)[:, None, None, None]
    at = source + (image * source_n + row * source_h + column * source_w)[None]
    at += (group * channels + channel) * source_c
    values = flat.load(at, inside[None] & (channel < channels)).to(tl.float32)

    first = (group * quads + quad) * pixels + pixel
    at = packed + flat.rows(first, first.shape) * 4 + tl.arange(0, 4)[None, :]
    wanted = flat.rows((pixel < pixels) & (quad < quads), first.shape)
    tl.store(at, tl.reshape(tl.permute(values, (1, 2, 3, 0)), at.shape), wanted)
    if sums_start is not None:
        total = tl.sum(tl.sum(values, 0), 1, keep_dims=True)
        block += group * blocks
        flat.store(packed + sums_start + (block // 4 * pixels + pixel) * 4 + block % 4, total, pixel < pixels)


@triton.jit
def _filters(
    program, weight, packed,
    weight_g, weight_kept, weight_reduced, weight_h, weight_w,
    kept, reduced, panels, lanes, quads, taps, kernel_w, steps,
    SCALE: tl.constexpr,
):  # fmt: skip
    step = program * _STEPS + tl.arange(0, _STEPS)[:, None]
    slot = tl.arange(0, PANEL_STEP)[None, :]
    tap, quad, panel = step % taps, step // taps % quads, step // taps // quads
    lane = slot // 4 % PANEL_LANES
    channel = (panel % panels * TILE + slot // 4 // PANEL_LANES) * lanes + lane
    summed = quad * 4 + slot % 4
    wanted = (step < steps) & (lane < lanes)
    exists = wanted & (channel < kept)

    first = weight + panel // panels * weight_g + channel * weight_kept
    at = first + summed * weight_reduced + tap // kernel_w * weight_h + tap % kernel_w * weight_w
    values = flat.load(at, exists & (summed < reduced))
    if SCALE:
        values = values * half_toward_negative(flat.load(first, exists)) + 0.5
    flat.store(packed + step * PANEL_STEP + slot, values, wanted)


@kernel("filters", "maps")
def _pack(
    weight, filters, weight_g, weight_kept, weight_reduced, weight_h, weight_w,
    kept, reduced, panels, lanes, filter_quads, taps, kernel_w, steps, SCALE: tl.constexpr,
    source, maps, source_n, source_c, source_h, source_w,
    channels, quads, height, width, top, left, rows, columns, pixels, sums_start,
    filter_programs, INDEX: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(INDEX)
    if program < filter_programs:
        _filters(
            program, weight, filters, weight_g, weight_kept, weight_reduced, weight_h, weight_w,
            kept, reduced, panels, lanes, filter_quads, taps, kernel_w, steps, SCALE,
        )  # fmt: skip
    elif source is not None:
        _pixels(
            program - filter_programs, source, maps, source_n, source_c, source_h, source_w,
            channels, quads, height, width, top, left, rows, columns, pixels, sums_start,
        )  # fmt: skip


class Copy(NamedTuple):
    """A packed tensor, and its share of the launch that fills it."""

    packed: Tensor
    programs: int
    arguments: tuple[Any, ...]
    extent: int  # bounds its indices


def pixels(
    source: Tensor, groups: int, quads: int, corner: tuple[int, ...], size: tuple[int, ...], with_sums: bool
) -> Copy:
    """`source` at `corner` of images of `size`.

    `with_sums` appends the sum of each BLOCK of channels, as further quads of the same pixels.
    """
    batch, channels, height, width = source.shape
    count, blocks = batch * size[0] * size[1], ceil_div(quads, 4)
    sum_quads = ceil_div(groups * blocks, plan.QUAD) if with_sums else 0
    packed = source.new_empty((groups * quads + sum_quads) * count * plan.QUAD, dtype=torch.float32)
    arguments = (
        source, packed, *source.stride(), channels // groups, quads, height, width, *corner, *size, count,
        groups * quads * count * plan.QUAD if with_sums else None,
    )  # fmt: skip
    programs = groups * blocks * ceil_div(count, _PIXELS.value)
    return Copy(packed, programs, arguments, max(span(source), packed.numel()))


def filters(weight: Tensor, tiling: plan.Tiling, quads: int, scale: bool) -> Copy:
    """`weight` is (groups, kept channels, reduced channels, rows, columns). `scale` packs 1/2 ± w/2."""
    groups, kept, reduced, rows, columns = weight.shape
    lanes = min(tiling.channel_lanes, PANEL_LANES.value)
    panels = tiling.channel_tiles * tiling.channel_lanes // lanes
    steps = groups * panels * quads * rows * columns
    packed = weight.new_empty(steps * PANEL_STEP.value)
    sizes = kept, reduced, panels, lanes, quads, rows * columns, columns, steps
    arguments = weight, packed, *weight.stride(), *sizes, scale
    return Copy(packed, ceil_div(steps, _STEPS.value), arguments, packed.numel())


def fill(queue: Queue, of_filters: Copy, of_pixels: Copy | None = None) -> None:
    _, programs, arguments, extent = of_pixels or (None, 0, (None,) * 16, 0)
    queue.add(
        _pack, of_filters.programs + programs, *of_filters.arguments, *arguments,
        of_filters.programs, index_type(of_filters.extent, extent),
    )  # fmt: skip
