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

from adderops.backends.batch_norm_interface import Norm, Running

# As torch's, in their derivatives at the kinks too. Each passes NaN on.
ACTIVATIONS = ("identity", "relu", "relu6", "silu", "hardswish")
KERNEL_SIZES = (1, 3, 5, 7)
STRIDES = (1, 2)


class GhostGeometry(NamedTuple):
    stride: int
    keep: bool  # whether the output starts with y
    activation: str
    channels_last: bool  # trust this, not the strides, which are arbitrary where a size is 1


UNTRACKED = Running(), Running()


class GhostGradients(NamedTuple):
    """`backward` fills each that is not None.

    `weight` is there when the operator has one, and each norm's two are as in `NormGradients`.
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
