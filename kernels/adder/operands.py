"""Where the tiled kernels read their operands: in place, or from the copies of pack.py.

A step takes one quad of the reduced channels. That is one 16-byte load where they are adjacent and aligned,
as in a packed copy or a channels-last tensor, and otherwise four. In place, padding takes a mask.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import flat
from ..launch import Queue, is_aligned, span
from . import pack, plan
from .pack import PANEL_LANES, PANEL_STEP, TILE
from .plan import QUAD, Conv


class Maps(NamedTuple):
    """The input or the upstream gradient, as a kernel's arguments. Strides count what one load reads."""

    tensor: Tensor
    group: int
    image: int
    quad: int
    row: int
    column: int
    channel: int | None  # None where one load reads a quad
    # The padding to mask, if any.
    top: int | None = None
    left: int | None = None
    rows: int | None = None
    columns: int | None = None

    def extent(self, conv: Conv) -> int:
        """Bounds the offsets that a kernel computes, those of masked loads included."""
        return span(self.tensor) + (
            0 if self.top is None else QUAD * conv.max_coordinate * (self.row + self.column)
        )


class Filters(NamedTuple):
    """The weight, likewise."""

    tensor: Tensor
    group: int  # of a panel, if packed
    kept: int | None  # None if packed
    quad: int
    row: int
    column: int
    channel: int | None  # a constant of the kernel, whose loads then share their addresses


class Operands(NamedTuple):
    maps: Maps
    filters: Filters
    sums_start: int | None  # of the block sums in packed maps


def operands(
    queue: Queue,
    source: Tensor,
    weight: Tensor,
    conv: Conv,
    tiling: plan.Tiling,
    quads: int,
    corner: tuple[int, ...],
    size: tuple[int, ...],
    *,
    backward: bool = False,
    scale: bool = False,
) -> Operands:
    """Packs what should not be read in place. The kernel sees `source` at `corner` of images of `size`."""
    weight = by_group(weight, conv.groups, backward)
    _, kept, reduced, *_ = weight.shape
    small = plan.is_small(conv._replace(batch=len(source)))
    padded = any(corner) or size[0] > source.shape[2] or size[1] > source.shape[3]

    maps = None
    if source.dtype == torch.float32 and reduced == quads * QUAD:
        image, channel, row, column = _strides(source)
        group = reduced * channel
        # Small layers mask even without padding, and so share a binary.
        padding = (*corner, *source.shape[2:]) if padded or small else ()
        if _has_quads(source, 1):
            maps = Maps(source, group // QUAD, image // QUAD, 1, row // QUAD, column // QUAD, None, *padding)
        elif channel > 1:  # or else each thread's loads would have a cache line to themselves
            maps = Maps(source, group, image, QUAD * channel, row, column, channel, *padding)
    if maps and not (small or plan.reads_in_place(conv.taps * kept, backward, maps.channel is None, padded)):
        maps = None
    if maps and small and (filters := _filters_in_place(weight, tiling, maps)):
        return Operands(maps, filters, None)

    of_filters = pack.filters(weight, tiling, quads, scale)
    of_pixels = None if maps else pack.pixels(source, conv.groups, quads, corner, size, with_sums=backward)
    pack.fill(queue, of_filters, of_pixels)
    filters = packed_filters(of_filters.packed, conv, quads)
    if maps:
        return Operands(maps, filters, None)
    assert of_pixels
    plane = len(source) * math.prod(size)
    maps = Maps(of_pixels.packed, quads * plane, math.prod(size), plane, size[1], 1, None)
    return Operands(maps, filters, conv.groups * quads * plane * QUAD if backward else None)


def by_group(weight: Tensor, groups: int, backward: bool = False) -> Tensor:
    """As (groups, kept channels, reduced channels, rows, columns)."""
    weight = weight.unflatten(0, (groups, -1))
    return weight.transpose(1, 2) if backward else weight


def packed_filters(packed: Tensor, conv: Conv, quads: int) -> Filters:
    tap = PANEL_STEP.value // QUAD
    return Filters(packed, quads * conv.taps * tap, None, conv.taps * tap, conv.kernel[1] * tap, tap, None)


def _filters_in_place(weight: Tensor, tiling: plan.Tiling, maps: Maps) -> Filters | None:
    """Unless a warp's load would touch more cache lines than L1 serves in the time of its terms."""
    group, kept, channel, row, column = _strides(weight)
    if tiling.channel_lanes > PANEL_LANES.value:
        return None
    if _has_quads(weight, 2):
        return Filters(weight, group // QUAD, kept // QUAD, 1, row // QUAD, column // QUAD, None)
    # A warp spans at most two kept channels of contiguous maps, and all of the tile's of channels-last ones.
    if maps.channel is not None or kept < channel or tiling.channel_lanes <= 2:
        return Filters(weight, group, kept, QUAD * channel, row, column, channel)
    return None


def _strides(tensor: Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _has_quads(tensor: Tensor, axis: int) -> bool:
    strides = _strides(tensor)
    return strides.pop(axis) == 1 and is_aligned(tensor) and all(each % QUAD == 0 for each in strides)


@triton.jit
def open_filters(
    filters, filters_g, filters_kept, FILTERS_C: tl.constexpr, group, panel, lane, channel, channels
):
    """The `origin` and `spread` that `read` takes, for each thread's channels."""
    if filters_kept is None:
        shape: tl.constexpr = channel.shape
        origin = filters + flat.rows(panel * filters_g + lane, shape) * 4
        spread = tl.broadcast_to(tl.arange(0, TILE)[None, :, None] * PANEL_LANES, shape)
    else:
        origin = filters + group * filters_g * (4 if FILTERS_C is None else 1)
        spread = tl.minimum(channel, channels - 1) * filters_kept
    return origin, spread


@triton.jit
def within(row, column, rows, columns):
    # Without a sign, one comparison tests both ends.
    unsigned: tl.constexpr = tl.uint32 if row.dtype == tl.int32 else tl.uint64
    return (row.to(unsigned) < rows.to(unsigned)) & (column.to(unsigned) < columns.to(unsigned))


@triton.jit
def read(origin, offset, spread, channel_stride, mask):
    """A quad's four channels, each in the shape of `spread`. `offset` is a scalar, and `mask` may be None."""
    if channel_stride is None:
        at = origin + offset * 4 + (flat.rows(spread, spread.shape) * 4 + tl.arange(0, 4)[None, :])
        quads = tl.load(at) if mask is None else tl.load(at, flat.rows(mask, spread.shape), 0.0)
        even, odd = tl.split(tl.reshape(quads, (spread.shape[0], spread.shape[1], spread.shape[2], 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
    else:
        at = origin + offset + spread
        first, second = flat.load(at, mask), flat.load(at + channel_stride, mask)
        third, fourth = flat.load(at + 2 * channel_stride, mask), flat.load(at + 3 * channel_stride, mask)
    return first, second, third, fourth
