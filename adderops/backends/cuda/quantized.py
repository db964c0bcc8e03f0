"""Quantized adder convolution through csrc/cuda/quantized."""

from collections.abc import Sequence

from torch import Tensor

from adderops.backends import cuda
from adderops.backends.interface import ConvGeometry
from adderops.backends.native import conv_params
from adderops.backends.quantized_interface import padded_taps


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
    tensors = padded_taps(weight, 16), grid, *(affine or (None,) * 3), input, residual, out
    cuda.call(
        "adderops_quantized_forward",
        conv_params(input, weight, out, geometry, activation=activation),
        tensors,
    )
