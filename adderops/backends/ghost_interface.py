"""What the Ghost operator may ask of a backend's `ghost` module: `forward` and `backward`.

With `x` the input, of `m` channels, the operator takes one of three forms:

    module      y = act(first(x)),  z = act(second(depthwise(y))),  out = cat(y, z)[:channels] + residual
    primary     y = act(first(x)),                                  out = y + residual          (no weight)
    depthwise   y = x,              z = act(second(depthwise(y))),  out = z + residual          (not keep)

The weight is `(m * multiplier, 1, kh, kw)`, and channel `j` of `z` reads channel `j // multiplier` of `y`,
padded with `kh // 2` and `kw // 2` zeros. `kh` and `kw` are each 1, 3, 5 or 7. Only the depthwise form has a
stride, of 1 or 2; its multiplier is 1 and its `first` is empty. `m <= channels <= m * (1 + multiplier)`:
channels of `z` that are cut off still get their batch statistics, and zero gradients.

Arguments are checked, results are allocated and no tensor is empty. The maps (input, residual, output and
their gradients) are dense, and share `geometry.channels_last` and one dtype. All other tensors are
contiguous, and float32 unless the maps are float64. Arithmetic is in their dtype: `y` and `z` are not rounded
to 16 bits. A backend allocates any workspace itself, and gives the same bits for the same call.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# As torch's, in their derivatives at the kinks too. Each passes NaN on.
ACTIVATIONS = ("identity", "relu", "relu6", "silu", "hardswish")
KERNEL_SIZES = (1, 3, 5, 7)
STRIDES = (1, 2)


class GhostGeometry(NamedTuple):
    stride: int
    keep: bool  # whether the output starts with y
    activation: str
    channels_last: bool  # trust this, not the strides, which are arbitrary where a size is 1


class Norm(NamedTuple):
    """`(v - mean) / sqrt(var + eps) * weight + bias` for each channel.

    Weight, bias, and mean with var, may each be absent. Subtract the mean first: after an adder layer it is
    hundreds of times the spread, which also rules out computing the variance as `E[v^2] - E[v]^2`.

    With `batch`, `forward` fills `mean` and the biased `var` from the batch, and `backward`, which is handed
    those, differentiates through them. Otherwise they are constants.
    """

    weight: Tensor | None = None
    bias: Tensor | None = None
    mean: Tensor | None = None
    var: Tensor | None = None
    eps: float = 0.0
    batch: bool = False


class Tracking(NamedTuple):
    """How far running statistics move towards a batch's. ops/running_statistics.py says why.

    The gain is the momentum, unless there are `samples`, which only the first norm has. Then, with sums over
    the channels, it is `max(momentum, drift / (drift + noise))`, or the momentum if that is NaN:

        noise = noise_per_scatter * sum((mean of a sample - mean)^2), over the batch's first `samples`
        drift = max(sum((mean - running mean)^2) - noise, 0) + drift_per_variance * sum(var)

    A sample's mean is that of its pixels 0, `pixel_step`, 2 * `pixel_step`, ..., which are fewer than 512.
    """

    momentum: float = 0.0
    samples: int = 0
    pixel_step: int = 1
    noise_per_scatter: float = 0.0
    drift_per_variance: float = 0.0


class Running(NamedTuple):
    """What `forward` updates for a norm with batch statistics, unless `mean` is None.

    The float32 `mean` and `var` move by the gain towards the batch's mean and unbiased variance. `count`, if
    there is one, is an int64 scalar, and gains 1.
    """

    mean: Tensor | None = None
    var: Tensor | None = None
    count: Tensor | None = None  # type: ignore[assignment]
    tracking: Tracking = Tracking()


UNTRACKED = Running(), Running()


class GhostGradients(NamedTuple):
    """`backward` fills each that is not None.

    `weight` is there when the operator has one. A norm's two are there together, whenever it has a weight, a
    bias or batch statistics. With `g` the gradient of the norm's output they are
    `sum(g * (v - mean) / sqrt(var + eps))` and `sum(g)`, which the gradient through batch statistics needs.
    """

    input: Tensor
    weight: Tensor | None
    first_weight: Tensor | None
    first_bias: Tensor | None
    second_weight: Tensor | None
    second_bias: Tensor | None


class GhostKernels(Protocol):
    TRACKED: tuple[torch.dtype, ...]  # the dtypes of the maps for which `forward` updates running statistics

    def forward(
        self,
        input: Tensor,
        weight: Tensor | None,
        residual: Tensor | None,
        first: Norm,
        second: Norm,
        geometry: GhostGeometry,
        out: Tensor,
        running: tuple[Running, Running] = UNTRACKED,
    ) -> None: ...

    def backward(
        self,
        grad: Tensor,
        input: Tensor,
        weight: Tensor | None,
        first: Norm,
        second: Norm,
        geometry: GhostGeometry,
        out: GhostGradients,
    ) -> None:
        """Recomputes `y` and `z`, which are never saved."""
