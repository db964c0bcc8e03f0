"""Adder convolution through adderops.kernels. Triton launches on the current device, so each call sets it."""

import torch
from torch import Tensor

from adderops.backends import convolution_weight_grad
from adderops.backends.interface import ConvGeometry
from adderops.backends.triton import centring
from adderops.kernels import adder


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvGeometry, out: Tensor) -> None:
    with torch.cuda.device_of(input):
        adder.forward(input, weight, bias, describe_conv(input, weight, out, geometry), adder.Epilogue(), out)


def input_grad(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
) -> None:
    with torch.cuda.device_of(input):
        adder.input_grad(grad, input, weight, describe_conv(input, weight, grad, geometry), sign, out)


def weight_grad(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
) -> None:
    if not sign:
        convolution_weight_grad.weight_grad(centring, grad, input, weight, geometry, out)
        return
    with torch.cuda.device_of(input):
        adder.sign_weight_grad(grad, input, weight, describe_conv(input, weight, grad, geometry), out)


def describe_conv(input: Tensor, weight: Tensor, output: Tensor, geometry: ConvGeometry) -> adder.Conv:
    stride, padding, dilation, groups = geometry
    batch, _, *size = input.shape
    out_channels, group_in, *kernel = weight.shape
    sizes = tuple(size), tuple(output.shape[2:]), tuple(kernel)
    return adder.Conv(batch, groups, group_in, out_channels // groups, *sizes, stride, padding[:2], dilation)
