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
from adderops.layers.fused_adder import FusedAdder
from adderops.ops import quantized
from adderops.quantization.calibration import Observation

_SHRINK, _MOST_SHRINKS = 0.85, 24
# A wider range serves unseen inputs better, so it wins unless its squared error is this much larger.
_TOLERATED = 1.1
_HOPELESS = 2.0  # times the least error so far, which ends the search
_MAX_GAIN = 1e30


class Fit(NamedTuple):
    weight_levels: Tensor
    grid: Tensor
    remainder: Tensor


def fit(name: str, layer: FusedAdder, seen: Observation, bits: int) -> Fit:
    weight = layer.weight.detach().float().reshape(layer.out_channels, -1, *layer.kernel_size)
    exact = -adder_conv2d(seen.windows, weight, groups=layer.groups).flatten(1)
    if not exact.isfinite().all():
        raise ValueError(f"{name} cannot be quantized: its weight or its output holds NaN or infinity")
    options = (1, 1), (0, 0, 0, 0), (1, 1), layer.groups, "identity", backends.chosen()
    tried: list[tuple[float, Tensor, Tensor]] = []
    for low, high in _ranges(seen, weight, padded=any(layer.padding)):
        grid = _grid(low, high, bits).to(weight.device)
        sums = quantized.forward((seen.windows, levels(weight, grid).byte(), grid, *[None] * 4), options)
        lost = exact - sums.flatten(1) / grid[0]
        remainder = lost.mean(0)
        error = ((lost - remainder) * layer.scale).square().mean().item()
        tried.append((error, grid, remainder))
        if error > _HOPELESS * (least := min(each[0] for each in tried)):
            break
    _, grid, remainder = next((each for each in tried if each[0] <= _TOLERATED * least), tried[0])
    # The weight's strides decide the output's layout, even where it has one channel and either would do.
    like = layer.weight if layer.axes == 2 else weight
    return Fit(torch.empty_like(like, dtype=torch.uint8).copy_(levels(weight, grid)), grid, remainder)


def _ranges(seen: Observation, weight: Tensor, padded: bool) -> Iterator[tuple[float, float]]:
    """All that was seen, then the sample's range, and ever less of that."""
    if seen.low == seen.high:  # the batches say nothing, but trained weights lie around their inputs
        extent = max(weight.abs().max().item(), abs(seen.low)) or 1
        yield -extent, extent
        return
    yield (min(seen.low, 0), max(seen.high, 0)) if padded else (seen.low, seen.high)
    low, high = (each.item() for each in seen.windows.aminmax())
    low, high = (min(low, 0), max(high, 0)) if padded else (low, high)
    centre = 0 if low <= 0 <= high else seen.windows.mean().item()
    for count in range(_MOST_SHRINKS if low < high else 0):
        yield centre + (low - centre) * _SHRINK**count, centre + (high - centre) * _SHRINK**count


def _grid(low: float, high: float, bits: int) -> Tensor:
    """Zero is always a whole number of steps from the levels, so padding and ReLU's zeros lose nothing."""
    top = 2**bits - 1
    gain = min(top / (high - low), MAX_ZERO_POINT / max(abs(low), abs(high)), _MAX_GAIN)
    return torch.tensor([gain, round(-low * gain), top], dtype=torch.float32)
