"""The fused adder layer through csrc/cuda: the plain forward kernels, with an epilogue."""

from torch import Tensor

from adderops.backends.cuda.adder_conv import run
from adderops.backends.interface import ConvGeometry
from adderops.backends.native import conv_params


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
    params = conv_params(input, weight, out, geometry, activation=activation)
    run("forward", params, (input, weight, bias, out), (scale, shift, residual))
