"""What the quantized operator may ask of a backend's `quantized` module.

`grid` holds three float32 values: a gain, a zero point and the top level. The last two are integers.

    level(x) = clamp(round_half_even(float32(x) * gain) + zero_point, 0, top), or 0 if that is NaN
    sums     = sum(abs(level(x) - weight)) over each window, where a padded tap has x = 0
    out      = activation((bias - sums / gain) * scale + shift + residual), in float32

Every backend gives the same sums, bit for bit.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops.backends.interface import ConvGeometry

# Keeps every sum inside 32 bits.
MAX_WINDOW = (2**31 - 1) // 255
# Kernels round by adding 1.5 * 2**23, which holds for magnitudes up to 2**22.
MAX_ZERO_POINT = 2**22 - 256


class QuantizedKernels(Protocol):
    def forward(
        self,
        input: Tensor,
        weight: Tensor,
        grid: Tensor,
        affine: Sequence[Tensor] | None,
        residual: Tensor | None,
        activation: str,
        geometry: ConvGeometry,
        out: Tensor,
    ) -> None:
        """Fills `out`, which takes the int32 sums without `affine`, and else has the input's dtype.

        `affine` is the bias, the scale and the shift.
        Arguments are checked, no tensor is empty, and each is dense. The input is float32 or 16-bit and the
        weight uint8. The residual has the shape, strides and dtype of `out`.
        """


def padded_taps(weight: Tensor, unit: int) -> Tensor:
    """As contiguous (out_channels, kH, kW, channels), with each tap padded and aligned to `unit` bytes.

    For GPUs, where nothing is kept between calls: a CUDA graph would go on using what it had captured.
    """
    taps = weight.permute(0, 2, 3, 1)
    if missing := -taps.shape[3] % unit:
        return F.pad(taps, (0, missing)).contiguous()
    return taps.clone(memory_format=torch.contiguous_format) if taps.data_ptr() % unit else taps.contiguous()
