"""Quantized adder convolution through adderops.kernels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from adderops.backends.interface import ConvGeometry
from adderops.backends.quantized_interface import padded_taps
from adderops.backends.triton.adder_conv import describe_conv
from adderops.kernels import launch, quantized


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
    conv = describe_conv(input, weight, out, geometry)
    tiled = quantized.tiled.pays(conv)
    tensors = (
        input,
        padded_taps(weight, 4) if tiled else weight,
        grid,
        residual,
        out,
        *(affine or (None,) * 3),
    )
    launch.call(_fill, tensors, conv, tiled, activation)


def _fill(queue: launch.Queue, input: Tensor, weight: Tensor, *arguments: Any) -> None:
    grid, residual, out, *affine, conv, tiled, activation = arguments
    path = quantized.tiled if tiled else quantized.direct
    path.forward(queue, input, weight, conv, quantized.Finish(grid, tuple(affine), residual, activation), out)
