"""What the batch norm operator may ask of a backend's `batch_norm` module: `forward` and `backward`.

    out = activation(norm(input)) + residual

Arguments are checked, results are allocated and no tensor is empty. The maps (input, residual, output and
their gradients) are dense, and share one dtype and the layout that `channels_last` names. Trust that flag,
since strides are arbitrary where a size is 1. All other tensors are contiguous, and have the dtype that
`interface.PRECISION` gives, as does the arithmetic. The activations are the Ghost operator's.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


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
    """How far running statistics move towards a batch's. ops/norm/running_statistics.py says why.

    The gain is the momentum, unless there are `samples`, which a Ghost operator's second norm never has.
    Then, with sums over the channels, it is `max(momentum, drift / (drift + noise))`, or the momentum if
    that is NaN:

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


class NormGradients(NamedTuple):
    """`backward` fills each that is not None.

    The last two are there together, whenever the norm has a weight, a bias or batch statistics. With `g` the
    gradient of the norm's output they are `sum(g * (v - mean) / sqrt(var + eps))` and `sum(g)`, which the
    gradient through batch statistics needs.
    """

    input: Tensor
    weight: Tensor | None
    bias: Tensor | None


class BatchNormKernels(Protocol):
    TRACKED: tuple[torch.dtype, ...]  # the dtypes of the maps for which `forward` updates running statistics

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None,
        norm: Norm,
        activation: str,
        channels_last: bool,
        out: Tensor,
        running: Running,
    ) -> None: ...

    def backward(
        self,
        grad: Tensor,
        input: Tensor,
        norm: Norm,
        activation: str,
        channels_last: bool,
        out: NormGradients,
    ) -> None: ...
