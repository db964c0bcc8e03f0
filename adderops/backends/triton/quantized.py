"""Quantized adder convolution through adderops.kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from adderops.backends.interface import ConvGeometry
from adderops.backends.quantized_interface import padded_taps
from adderops.backends.triton.adder_conv import describe_conv
from adderops.kernels import quantized


def forward(
    input: Tensor,
    weight: Tensor,
    grid: Tensor,
    affine: Sequence[Tensor] | None,
    residual: Tensor | None,
    activation: str,
    geometry: ConvGeometry,
    out: Tensor,
) -> None:
    conv, finish = (
        describe_conv(input, weight, out, geometry),
        quantized.Finish(grid, tuple(affine or (None,) * 3), residual, activation),
    )
    with torch.cuda.device_of(input):
        if quantized.tiled.pays(conv):
            quantized.tiled.forward(input, padded_taps(weight, 4), conv, finish, out)
        else:
            quantized.direct.forward(input, weight, conv, finish, out)
