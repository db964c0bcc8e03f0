"""Sums over a channel, in a fixed order and without atomics or a launch of their own.

Each program leaves the sums of its part in a buffer that lies as (part, channel, sum). The next kernel's
programs each add up the parts of the channels they need.
"""

import triton
import triton.language as tl

from .walk import THREADS

MOMENTS = tl.constexpr(3)  # a count, a mean, and the sum of squares about that mean


@triton.jit
def _ahead(values, offset):
    """The values of the threads `offset` further on."""
    thread = (tl.arange(0, THREADS) + offset) & (THREADS - 1)
    return [tl.gather(value, thread, 0) for value in values]


@triton.jit
def to_leader(values, team):
    """Each of a tuple of values, summed over a team. Only slot 0 gets the totals."""
    slot, slots, pitch = team
    step = tl.full((), 1, tl.int32)
    while step < slots:
        others, exists = _ahead(values, step * pitch), slot + step < slots
        summed = ()
        for i in tl.static_range(len(values)):
            summed += (tl.where(exists, values[i] + others[i], values[i]),)
        values = summed
        step *= 2
    return values


@triton.jit
def to_all(values, team):
    return _ahead(to_leader(values, team), -team[0] * team[2])


@triton.jit
def leave(buffer, values, part, channel, channels, leader):
    buffer += (part * channels + channel) * len(values)
    for i in tl.static_range(len(values)):
        tl.store(buffer + i, values[i], leader)


@triton.jit
def collect(first, parts, step, team, COUNT: tl.constexpr):
    """The totals of COUNT adjacent sums, whose first part is at `first` and the others `step` apart."""
    slot, slots, _ = team
    totals = (tl.full((THREADS,), 0, first.dtype.element_ty),) * COUNT
    for start in tl.range(0, parts, slots, loop_unroll_factor=4):
        part = start + slot
        added = ()
        for i in tl.static_range(COUNT):
            added += (totals[i] + tl.load(first + part * step + i, part < parts, 0.0),)
        totals = added
    return to_all(totals, team)


@triton.jit
def add_moments(moments, values, exist):
    """Welford's update, for a few values at once. Those that exist come first."""
    count, mean, squares = moments
    mean = tl.where((count == 0) & exist[0], values[0], mean)
    total = tl.full((THREADS,), 0, mean.dtype)
    for i in tl.static_range(len(values)):
        difference = tl.where(exist[i], values[i] - mean, 0.0)
        count += exist[i].to(mean.dtype)
        total += difference
        squares += difference * difference
    return _recentred(count, mean, total, squares)


@triton.jit
def _recentred(count, centre, total, squares):
    """Moments, from the sums of differences from a centre near the mean and of their squares."""
    shift = total / tl.maximum(count, 1.0)
    return count, centre + shift, squares - total * shift


@triton.jit
def _about(centre, count, mean, squares):
    total = count * (mean - centre)
    return total, squares + total * (mean - centre)


@triton.jit
def merge_moments(moments, team):
    """The moments of a team, for its slot 0."""
    count, mean, squares = moments
    everyone, rough = to_all((count, count * mean), team)
    centre = rough / everyone
    total, squares = to_leader(_about(centre, count, mean, squares), team)
    return _recentred(everyone, centre, total, squares)


@triton.jit
def collect_moments(buffer, parts, channel, channels, team):
    """The mean and biased variance. The first part, which no other exceeds by much, gives the centre."""
    slot, slots, _ = team
    buffer += channel * MOMENTS
    centre = tl.load(buffer + 1)
    count = tl.full((THREADS,), 0, centre.dtype)
    total, squares = count, count
    for start in tl.range(0, parts, slots, loop_unroll_factor=4):
        part = start + slot
        at, exists = buffer + part.to(channel.dtype) * channels * MOMENTS, part < parts
        size = tl.load(at, exists, 0.0)
        more = _about(centre, size, tl.load(at + 1, exists, 0.0), tl.load(at + 2, exists, 0.0))
        count, total, squares = count + size, total + more[0], squares + more[1]
    count, total, squares = to_all((count, total, squares), team)
    count, mean, squares = _recentred(count, centre, total, squares)
    return mean, tl.where(squares < 0, 0.0, squares / count)
