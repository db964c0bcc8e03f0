"""Running statistics, as backends/batch_norm_interface.py defines them, without a launch of their own.

    running += gain·(batch - running),  gain = max(momentum, drift / (drift + noise))

A launch that measures a norm's input starts with extra programs, which take the means of its first samples.
The launch that collects the measurement starts with others, which do the update. Drift and noise are sums
over all channels, so where there are samples, that is one program.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launch import ceil_div
from . import sums, walk
from .walk import THREADS

# The momentum, the samples, the step between their pixels, noise per scatter and drift per variance.
Tracking = tuple[float, int, int, float, float]

# Channels of a program that samples, or that updates beside others: one cache line of a channels-last pixel.
_LANES = tl.constexpr(32)
_SLOTS = tl.constexpr(THREADS.value // _LANES.value)
# Rows of the scratch before the samples' means, where the batch's mean and variance wait for the gain.
_KEPT = tl.constexpr(2)


class Tracker(NamedTuple):
    """One norm's running statistics in one call. The default has none."""

    mean: Tensor | None = None
    var: Tensor | None = None
    count: Tensor | None = None  # type: ignore[assignment]
    scratch: Tensor | None = None
    tracking: Tracking = 0.0, 0, 1, 0.0, 0.0

    @staticmethod
    def of(buffers: tuple[Any, ...], tracking: Tracking) -> "Tracker":
        mean, var, count = buffers
        if mean is None:
            return Tracker()
        return Tracker(mean, var, count, mean.new_empty(_KEPT.value + tracking[1], len(mean)), tracking)

    def sampling(self) -> tuple[int, tuple[Any, ...]]:
        """The programs that `sample`, and the sweep's arguments."""
        if self.mean is None or not self.tracking[1]:
            return 0, Tracker()._arguments()
        programs = ceil_div(self.tracking[1] * len(self.mean), _LANES.value)
        return programs, self._replace(mean=None, var=None, count=None)._arguments()

    def updating(self) -> tuple[int, tuple[Any, ...]]:
        """Likewise, for `update`."""
        programs = (
            0 if self.mean is None else 1 if self.tracking[1] else ceil_div(len(self.mean), _LANES.value)
        )
        return programs, self._arguments()

    def _arguments(self) -> tuple[Any, ...]:
        momentum, samples, step, noise, drift = self.tracking
        return *self[:4], float(momentum), samples, step, float(noise), float(drift)


@triton.jit
def sample(
    program, input, scratch, samples, pixel_step, channels, height, width, channels_last, INDEX: tl.constexpr
):  # fmt: skip
    """A team takes one channel of one sample."""
    lanes, slots = tl.full((), _LANES, tl.int32), tl.full((), _SLOTS, tl.int32)
    _, pair, live, team = walk.place(program, samples * channels, lanes, slots, channels_last)
    x_n, x_c, _, x_w = walk.strides(channels, height, width, channels_last, INDEX)
    plane = input + (pair // channels * x_n + pair % channels * x_c)
    taken = (height.to(INDEX) * width - 1) // pixel_step + 1
    # Sums about a value of the sample stay accurate far from zero.
    centre = tl.load(plane).to(tl.float32)
    total = tl.full((THREADS,), 0, tl.float32)
    for start in range(0, taken, 8 * _SLOTS):
        for i in tl.static_range(8):
            pixel = start + i * _SLOTS + team[0]
            value = tl.load(plane + tl.minimum(pixel, taken - 1) * pixel_step * x_w).to(tl.float32)
            total += tl.where(pixel < taken, value - centre, 0.0)
    total = sums.to_leader((total,), team)[0]
    tl.store(scratch + channels * _KEPT + pair, centre + total / taken, live & (team[0] == 0))


@triton.jit
def update(
    program, programs, moments, parts, channels, size,
    running_mean, running_var, count, scratch, momentum, samples, noise_per_scatter, drift_per_variance,
):  # fmt: skip
    """`moments` holds the `parts` of the batch's statistics, which describe `size` values each."""
    lanes = tl.minimum(channels, tl.where(samples > 0, THREADS, _LANES)).to(tl.int32)
    slots, blocks = tl.cast(THREADS, tl.int32) // lanes, (channels - 1) // lanes + 1

    distance = tl.full((THREADS,), 0, tl.float32)
    variance, scatter = distance, distance
    for block in range(program, blocks, programs):
        _, channel, live, team = walk.place(block, channels, lanes, slots, 1)
        mean, var = sums.collect_moments(moments, parts, channel, channels, team)
        leader = live & (team[0] == 0)
        tl.store(scratch + channel, mean, leader)
        tl.store(scratch + channels + channel, var, leader)
        away = mean - tl.load(running_mean + channel, leader)
        distance += tl.where(leader, away * away, 0.0)
        variance += tl.where(leader, var, 0.0)
        for index in tl.range(samples, loop_unroll_factor=8):
            away = tl.load(scratch + channels * (index + _KEPT) + channel) - mean
            scatter += tl.where(leader, away * away, 0.0)

    gain = momentum
    if samples > 0:
        noise = noise_per_scatter * tl.sum(scatter)
        drift = tl.maximum(tl.sum(distance) - noise, 0.0) + drift_per_variance * tl.sum(variance)
        gain = tl.where(drift / (drift + noise) > momentum, drift / (drift + noise), momentum)

    for block in range(program, blocks, programs):
        # Each thread reads back only what it stored, which needs no barrier.
        _, channel, live, team = walk.place(block, channels, lanes, slots, 1)
        leader = live & (team[0] == 0)
        mean, var = tl.load(scratch + channel, leader), tl.load(scratch + channels + channel, leader)
        old_mean, old_var = tl.load(running_mean + channel, leader), tl.load(running_var + channel, leader)
        tl.store(running_mean + channel, old_mean + gain * (mean - old_mean), leader)
        tl.store(running_var + channel, old_var + gain * (var * (size / (size - 1)) - old_var), leader)
    if count is not None:
        tl.store(count, tl.load(count) + 1, program == 0)
