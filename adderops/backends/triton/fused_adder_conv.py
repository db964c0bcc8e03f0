"""The fused adder layer: the forward kernels of adderops.kernels, with their epilogue."""

import torch
from torch import Tensor

from adderops.backends.interface import ConvGeometry
from adderops.backends.triton.adder_conv import describe_conv
from adderops.kernels import adder


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    shift: Tensor,
    residual: Tensor | None,
    activation: str,
    geometry: ConvGeometry,
    out: Tensor,
) -> None:
    epilogue = adder.Epilogue(scale, shift, residual, activation)
    with torch.cuda.device_of(input):
        adder.forward(input, weight, bias, describe_conv(input, weight, out, geometry), epilogue, out)
