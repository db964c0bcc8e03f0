"""Adder convolution through csrc/cuda, whose forward pass always takes the direct form."""

from torch import Tensor

from adderops.backends import convolution_weight_grad, cuda
from adderops.backends.interface import ConvGeometry
from adderops.backends.native import conv_params


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvGeometry, out: Tensor) -> None:
    params = conv_params(input, weight, out, geometry)
    cuda.call("adderops_adder_conv_forward", params, (input, weight, bias, out))


def input_grad(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
) -> None:
    params = conv_params(input, weight, grad, geometry, sign=sign)
    cuda.call("adderops_adder_conv_input_grad", params, (input, weight, grad, out))


def weight_grad(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
) -> None:
    if sign:
        params = conv_params(input, weight, grad, geometry, sign=True)
        cuda.call("adderops_adder_conv_weight_grad", params, (input, weight, grad, out))
    else:
        convolution_weight_grad.weight_grad(grad, input, weight, geometry, out)
