"""The shape of a call, and the path and tile that follow from it. Nothing here is timed or compiled."""

import math
from typing import NamedTuple

import torch

from ..launch import ceil_div, round_up

THREADS = 128  # Triton's default of four warps
# A thread's tile is TILE pixels by TILE channels: 64 sums, which leave room for 64 inputs and the operands.
TILE = 8
# Channels in one 16-byte load.
QUAD = 4
# Output channels between two subtractions of the input gradient's offset; more would cost accuracy.
BLOCK = 16

# Threads of a program that lie along the channels, in order of preference; the rest lie along the pixels.
# 8 makes a tile of 128 pixels by 64 channels, 2 one of 512 by 16, and 128 one of 8 by 1024.
CHANNEL_LANES = (8, 4, 16, 2, 32, 1, 64, 128)

# Taps of a column that share their loads in the direct kernels. More would save few of them.
MAX_SLIDING = 8

# Terms in one running sum; float32 rounding then stays near 2e-6 of it.
MAX_RUN = 16384
# Bounds a packed copy to 256 MB; larger batches take several passes.
MAX_PACKED = 1 << 26

# Up to this many terms, about 70 µs of an H100, a launch that packs takes longer than it saves.
SMALL_TERMS = 700_000_000
# Reading maps in place adds instructions to every term, and packing them costs the same for each element. So
# the first wins up to some number of terms an element. By: backward, whole quads in one load, and padded.
MAX_USES_IN_PLACE = {
    (False, True, False): math.inf,
    (False, True, True): 600,
    (False, False, False): 256,
    (True, True, False): 512,
    (True, False, False): 128,
}
# Left alone, ptxas fits a third program on a multiprocessor, and issues its loads too late to hide them.
REGISTERS = 255


class Conv(NamedTuple):
    """Pairs are (rows, columns). `padding` is the top and the left; the output's size implies the rest."""

    batch: int
    groups: int
    group_in: int
    group_out: int
    size: tuple[int, ...]
    out_size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def reach(self) -> tuple[int, ...]:
        """The part of the padded input that windows cover."""
        axes = zip(self.out_size, self.stride, self.kernel, self.dilation, strict=True)
        return tuple((n - 1) * s + (k - 1) * d + 1 for n, s, k, d in axes)

    @property
    def max_coordinate(self) -> int:
        """Bounds every row and column that a kernel computes, those of masked threads included."""
        return max(self.size) + max(self.reach) + max(self.padding) + TILE * max(self.stride)

    @property
    def is_one_row(self) -> bool:
        return self.size[0] == self.kernel[0] == 1

    @property
    def is_sparse(self) -> bool:
        """Whether extreme padding or dilation would make a packed copy mostly zeros."""
        return math.prod(self.reach) > 16 * max(math.prod(self.size), math.prod(self.out_size), self.taps)

    def transposed(self) -> "Conv":
        pairs = self.size, self.out_size, self.kernel, self.stride, self.padding, self.dilation
        return Conv(self.batch, self.groups, self.group_in, self.group_out, *(pair[::-1] for pair in pairs))


class Tiling(NamedTuple):
    channel_lanes: int
    pixel_tiles: int
    channel_tiles: int
    splits: int  # programs that share one tile's reduction
    steps: int  # of the reduction over channels, in each split


def is_small(conv: Conv) -> bool:
    outputs = conv.batch * conv.groups * conv.group_out * math.prod(conv.out_size)
    return outputs * conv.group_in * conv.taps <= SMALL_TERMS


def reads_in_place(uses: int, backward: bool, quads: bool, padded: bool) -> bool:
    return uses <= MAX_USES_IN_PLACE.get((backward, quads, padded), 0)


def sliding(conv: Conv) -> tuple[int, bool]:
    """How many taps of a column the direct kernels take together, and whether some such runs are shorter."""
    kernel, stride = conv.kernel[0], conv.stride[0]
    if conv.dilation[0] > 1 or kernel <= stride:
        return 1, False
    taps = ceil_div(kernel, stride * ceil_div(kernel, stride * MAX_SLIDING))
    return taps, kernel % (stride * taps) > 0


def tiles_pay(conv: Conv, dtype: torch.dtype, reduced: int, kept: int, unit: int) -> bool:
    """Whether tiles suit a pass that keeps `kept` channels a group, and sums `reduced`, `unit` at a time."""
    if dtype != torch.float32 or conv.is_sparse:
        return False
    # The direct kernels spend no instructions on padded channels, but about four times as many on a term. It
    # is under three where taps share loads, unless long channels-last pixels scatter those.
    cost = 3 if sliding(conv)[0] >= 3 and reduced < TILE else 4
    return reduced >= 2 * BLOCK or round_up(reduced, unit) * round_up(kept, TILE) <= cost * reduced * kept


def tiling(pixels: int, channels: int, copies: int, steps: int, step_terms: int, processors: int) -> Tiling:
    """Tiles `copies` products of `pixels` by `channels` sums, each of `steps` times `step_terms` terms."""

    def tiles(lanes: int) -> tuple[int, int]:
        return ceil_div(pixels, TILE * THREADS // lanes), ceil_div(channels, TILE * lanes)

    # A squarer tile loads less, which is worth a tenth more padding.
    fewest = min(math.prod(tiles(lanes)) for lanes in CHANNEL_LANES)
    lanes = next(lanes for lanes in CHANNEL_LANES if math.prod(tiles(lanes)) <= 1.1 * fewest)
    programs = copies * math.prod(tiles(lanes))

    def time(run: int) -> float:
        """In units of one term for each of a program's sums, about 140 cycles."""
        splits = ceil_div(steps, run)
        waves = ceil_div(programs * splits, processors)
        # A program alone on a multiprocessor waits for its loads about half as long as it computes.
        compute = (waves + 0.5 / waves) * (run * step_terms + 16)
        # A partial tile takes 40 units to write and read back, and the launch that sums them takes 100.
        return compute + (splits > 1) * (40 * programs * splits / processors + 100)

    longest = min(steps, max(1, MAX_RUN // step_terms))
    run = min((ceil_div(longest, parts) for parts in (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64)), key=time)
    return Tiling(lanes, *tiles(lanes), ceil_div(steps, run), run)
