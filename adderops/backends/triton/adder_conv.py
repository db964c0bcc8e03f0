"""Adder convolution through adderops.kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adderops.backends import convolution_weight_grad
from adderops.backends.interface import ConvGeometry, Launch, Strided
from adderops.backends.triton import centring
from adderops.kernels import adder, launch


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvGeometry, out: Tensor) -> None:
    _bound("forward", layouts_of(input, weight, out), input.dtype, geometry, False)(input, weight, bias, out)


def input_grad(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
) -> None:
    _bound("input_grad", layouts_of(input, weight, grad), input.dtype, geometry, sign)(
        input, weight, grad, out
    )


def weight_grad(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
) -> None:
    if sign:
        run = _bound("weight_grad", layouts_of(input, weight, grad), input.dtype, geometry, sign)
        run(input, weight, grad, out)
    else:
        convolution_weight_grad.weight_grad(centring, grad, input, weight, geometry, out)


def bind(
    kernel: str, layouts: tuple[Strided, ...], dtype: torch.dtype, geometry: ConvGeometry, sign: bool
) -> Launch | None:
    if kernel == "distance" or (kernel == "weight_grad" and not sign):  # these take torch's operators too
        return None
    return _bound(kernel, layouts, dtype, geometry, sign)


def _bound(
    kernel: str, layouts: tuple[Strided, ...], dtype: torch.dtype, geometry: ConvGeometry, sign: bool
) -> Launch:
    return launch.bind(_fill, (kernel, layouts, geometry, sign), dtype)


def _fill(
    queue: launch.Queue,
    input: Tensor,
    weight: Tensor,
    operand: Any,
    out: Tensor,
    kernel: str,
    layouts: tuple[Strided, ...],
    geometry: ConvGeometry,
    sign: bool,
) -> None:
    output = out if kernel == "forward" else operand
    input, weight, output = viewed((input, weight, output), layouts)
    conv = describe_conv(input, weight, output, geometry)
    if kernel == "forward":
        adder.forward(queue, input, weight, operand, conv, adder.Epilogue(), output)
    elif kernel == "input_grad":
        adder.input_grad(queue, output, input, weight, conv, sign, out.as_strided(*layouts[0]))
    else:
        adder.sign_weight_grad(queue, output, input, weight, conv, out.as_strided(*layouts[1]))


def layouts_of(*tensors: Tensor) -> tuple[Strided, ...]:
    return tuple([(each.shape, each.stride()) for each in tensors])


def viewed(tensors: Sequence[Tensor], layouts: Sequence[Strided]) -> list[Tensor]:
    return [each.as_strided(*layout) for each, layout in zip(tensors, layouts, strict=True)]


def describe_conv(input: Tensor, weight: Tensor, output: Tensor, geometry: ConvGeometry) -> adder.Conv:
    stride, padding, dilation, groups = geometry
    batch, _, *size = input.shape
    out_channels, group_in, *kernel = weight.shape
    sizes = tuple(size), tuple(output.shape[2:]), tuple(kernel)
    return adder.Conv(batch, groups, group_in, out_channels // groups, *sizes, stride, padding[:2], dilation)
