"""Chooses a layer's levels, by what they do to its outputs on the sampled windows.

For x in [low, high] and c = clamp(w, low, high), abs(x - w) = abs(x - c) + abs(w - c). So weights need no
wider range than inputs: the last term is a constant, and goes into the bias with the mean error of rounding.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from adderops import backends
from adderops.backends.quantized_interface import MAX_ZERO_POINT
from adderops.backends.reference.quantized import levels
from adderops.functional import adder_conv2d
from adderops.ops.adder import quantized
from adderops.quantization.calibration import Observation

# How the ranges shrink, and how often: from all that was seen to the typical windows', and on from there.
_OUTER, _INNER = (0.7, 6), (0.85, 24)
# A wider range serves unseen inputs better, so it wins unless its squared error is this much larger.
_TOLERATED = 1.1
_HOPELESS = 2.0  # times the least error so far, which ends the search
_MAX_GAIN = 1e30
# The share of the outputs' variance that rare values may cost the others, lest one glitch spoil a layer.
_RARE_WORTH = 0.05
# A large layer is judged by some of its filters: at least this many, with at least this many weights.
_JUDGED_FILTERS, _JUDGED_WEIGHTS = 64, 1 << 18


class Fit(NamedTuple):
    weight_levels: Tensor
    grid: Tensor
    remainder: Tensor


def fit(seen: Observation, scale: Tensor, bits: int) -> Fit:
    """`scale` is that of the layer's norm, by which each channel's error counts."""
    name, layer = seen.name, seen.layer
    weight = layer.weight.detach().float().reshape(len(layer.weight), -1, *seen.window.kernel)
    typical = _Distances(seen.typical.windows, weight, seen.groups)
    if not typical.exact.isfinite().all():
        raise ValueError(f"{name} cannot be quantized: its weight or its output holds NaN or infinity")
    grid = _best_grid(seen, weight, scale, bits)
    # The weight's strides decide the output's layout, even where it has one channel and either would do.
    like = layer.weight if layer.weight.dim() == 4 else weight
    weight_levels = torch.empty_like(like, dtype=torch.uint8).copy_(levels(weight, grid))
    return Fit(weight_levels, grid, typical.lost(weight_levels, grid).mean(0))


class _Distances:
    """From each window to each filter."""

    def __init__(self, windows: Tensor, weight: Tensor, groups: int) -> None:
        self._windows, self._groups = windows, groups
        self.exact = -adder_conv2d(windows, weight, groups=groups).flatten(1)

    def lost(self, weight_levels: Tensor, grid: Tensor) -> Tensor:
        options = (1, 1), (0, 0, 0, 0), (1, 1), self._groups, "identity", backends.chosen()
        sums = quantized.forward((self._windows, weight_levels, grid, *[None] * 4), options)
        return self.exact - sums.flatten(1) / grid[0]


def _best_grid(seen: Observation, weight: Tensor, scale: Tensor, bits: int) -> Tensor:
    ranges = _ranges(seen, weight, padded=any(seen.window.padding))
    every = max(1, min(len(weight) // _JUDGED_FILTERS, weight.numel() // _JUDGED_WEIGHTS))
    judged = slice(None, None, every if seen.groups == 1 else 1)
    weight, scale = weight[judged], scale[judged]
    typical, extreme = (
        _Distances(each.windows, weight, seen.groups) for each in (seen.typical, seen.extreme)
    )

    def power(values: Tensor, mean: Tensor) -> float:
        return ((values - mean) * scale).square().mean().item()

    rarity, worth = len(extreme.exact) / seen.count, _RARE_WORTH * power(typical.exact, typical.exact.mean(0))
    tried: list[tuple[float, Tensor]] = []
    for low, high in ranges:
        grid = _grid(low, high, bits).to(weight.device)
        weight_levels = levels(weight, grid).byte()
        lost = typical.lost(weight_levels, grid)
        rare = rarity * power(extreme.lost(weight_levels, grid), lost.mean(0))
        error = power(lost, lost.mean(0)) + (min(rare, worth) if worth else rare)
        tried.append((error, grid))
        if error > _HOPELESS * (least := min(each for each, _ in tried)):
            break
    return next((grid for error, grid in tried if error <= _TOLERATED * least), tried[0][1])


def _ranges(seen: Observation, weight: Tensor, padded: bool) -> Iterator[tuple[float, float]]:
    """All that was seen, and ever less of it."""
    if seen.low == seen.high:  # the batches say nothing, but trained weights lie around their inputs
        extent = max(weight.abs().max().item(), abs(seen.low)) or 1
        yield -extent, extent
        return
    ends = (seen.low, seen.high), [each.item() for each in seen.typical.windows.aminmax()]
    outer, inner = ((min(low, 0), max(high, 0)) if padded else (low, high) for low, high in ends)
    centre = 0 if inner[0] <= 0 <= inner[1] else seen.typical.windows.mean().item()

    def shrunk(ends: tuple[float, float], factor: float, times: int) -> list[tuple[float, float]]:
        low, high = (each - centre for each in ends)
        return [(centre + low * factor**count, centre + high * factor**count) for count in range(times)]

    for low, high in shrunk(outer, *_OUTER):
        if (wider := (min(low, inner[0]), max(high, inner[1]))) != inner:
            yield wider
    if inner[0] < inner[1]:
        yield from shrunk(inner, *_INNER)


def _grid(low: float, high: float, bits: int) -> Tensor:
    """Zero is always a whole number of steps from the levels, so padding and ReLU's zeros lose nothing."""
    top = 2**bits - 1
    gain = min(top / (high - low), MAX_ZERO_POINT / max(abs(low), abs(high)), _MAX_GAIN)
    return torch.tensor([gain, round(-low * gain), top], dtype=torch.float32)
