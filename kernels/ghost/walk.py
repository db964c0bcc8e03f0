"""How threads share maps. Every choice here is a run-time argument, so no size or layout has its own binary.

A thread keeps one channel and walks down strips: `run` rows of one column of one image. A program is `lanes`
channels by `slots` strips, with whichever lies innermost in memory along its threads, and `parts` programs
take turns at those channels' strips. All tensors have one axis, the threads, so Triton has no layout to pick.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch import ceil_div

WARPS = 8
THREADS = tl.constexpr(32 * WARPS)

# Programs on each multiprocessor that keep memory busy. Strips are shortened until there are as many.
FULL = 4
# A 3x3 window reads a fourteenth more than such a strip. It divides the sides of ImageNet's larger maps.
MAX_RUN = 28
# Every program adds up all the parts of its channels' sums, so passes with sums take few and narrow ones.
SUMMING_LANES = 40
# For the others: 128 bytes of a 16-bit pixel, and enough programs that the last wave matters little.
LANES, PROGRAMS = 64, 32


class Walk(NamedTuple):
    channels: int
    lanes: int
    slots: int
    parts: int
    run: int
    channels_last: int

    @property
    def programs(self) -> int:
        return ceil_div(self.channels, self.lanes) * self.parts


def rows_at_once(taps: int) -> int:
    """Rows whose loads a thread issues together, to hide their latency. Registers limit larger windows."""
    return 8 if taps == 1 else 4 if taps <= 9 else 2


def resident(taps: int, weight_grad: bool) -> int:
    """Programs that a multiprocessor holds at once, at these kernels' 64, 80 or 128 registers."""
    return 4 if taps == 1 else 3 if taps <= 9 and not weight_grad else 2


def plan(
    shape: tuple[int, ...], channels_last: bool, rows: int, wave: int, processors: int, spare: int = 0
) -> Walk:
    """The longest strips that still fill the GPU, in multiples of `rows`. Every part gets some.

    A pass with sums gives its `resident` programs as `wave`, and any other 0. `spare` places stay free.
    """
    batch, channels, height, width = shape
    bands = max(
        ceil_div(height, MAX_RUN), ceil_div(processors * FULL * THREADS.value, batch * channels * width)
    )
    run = ceil_div(height, bands * rows) * rows
    strips = batch * ceil_div(height, run) * width
    channels_last = channels_last or height * width == 1
    if channels_last:
        lanes = ceil_div(channels, ceil_div(channels, SUMMING_LANES if wave else LANES))
        slots = min(strips, THREADS.value // lanes)
    else:
        slots = min(strips, THREADS.value)
        lanes = min(channels, THREADS.value // slots)
    most = max(1, (processors * (wave or PROGRAMS) - spare) // ceil_div(channels, lanes))
    turns = ceil_div(strips, slots * most)
    return Walk(channels, lanes, slots, ceil_div(strips, slots * turns), run, int(channels_last))


@triton.jit
def place(program, channels, lanes, slots, channels_last):
    """The program's part, each thread's channel, whether it has one, and the team that shares that channel.

    A team is the thread's slot, the number of slots, and the distance between their threads.
    """
    thread = tl.arange(0, THREADS)
    last = channels_last != 0
    inner = tl.where(last, lanes, slots)
    slow = thread // inner
    fast = thread - slow * inner
    blocks = (channels - 1) // lanes + 1
    channel = program % blocks * lanes + tl.where(last, fast, slow)
    live = (thread < lanes * slots) & (channel < channels)
    team = tl.where(last, slow, fast), slots, tl.where(last, lanes, 1)
    return program // blocks, tl.minimum(channel, channels - 1), live, team


@triton.jit
def strip(index, live, batch, bands, height, width, run):
    """A strip's image, first row and column, and the row that it stays above: 0 if it does not exist."""
    line = index // width
    image = line // bands
    row = (line - image * bands) * run
    return (
        tl.minimum(image, batch - 1),
        row,
        index - line * width,
        tl.where(live & (image < batch), height, 0),
    )


@triton.jit
def strides(channels, height, width, channels_last, INDEX: tl.constexpr):
    """Of images, channels, rows and columns."""
    pixels = height.to(INDEX) * width
    column = tl.where(channels_last != 0, channels, 1).to(INDEX)
    return pixels * channels, tl.where(channels_last != 0, 1, pixels), column * width, column
