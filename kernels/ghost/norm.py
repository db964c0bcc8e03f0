"""A norm as kernels take it. Which of its tensors exist is a run-time argument, so all share a binary."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

# Weight, bias, mean, variance, eps, and whether the statistics are the batch's.
Norm = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, float, bool]
NO_NORM: Norm = None, None, None, None, 0.0, False

WEIGHT, BIAS, STATISTICS, BATCH = (tl.constexpr(1 << bit) for bit in range(4))


def arguments(norm: Norm, nothing: Tensor) -> tuple[Any, ...]:
    """`nothing` stands for a tensor that a kernel will not touch."""
    weight, bias, mean, var, eps, batch = norm
    flags = (weight is not None) | (bias is not None) << 1 | (mean is not None) << 2 | batch << 3
    return *[nothing if each is None else each for each in (weight, bias, mean, var)], float(eps), flags


@triton.jit
def statistics(mean, var, flags, channel):
    stored = (flags & STATISTICS) != 0
    return tl.load(mean + channel, stored, 0.0), tl.load(var + channel, stored, 1.0)


@triton.jit
def factors(weight, bias, var, eps, flags, channel):
    """`inverse`, `scale` and `shift`: `v - mean` times the first is standard, and the others normalise it."""
    inverse = tl.where((flags & STATISTICS) != 0, 1 / tl.sqrt(var + tl.full((), eps, var.dtype)), 1.0)
    scale = inverse * tl.load(weight + channel, (flags & WEIGHT) != 0, 1.0)
    return inverse, scale, tl.load(bias + channel, (flags & BIAS) != 0, 0.0)
