"""Adder convolution through csrc/cpu, which computes in the weight's dtype."""

import torch
from torch import Tensor

from adderops.backends import cpu
from adderops.backends.interface import ConvGeometry, Launch, Strided
from adderops.backends.native import conv_params, layout_params


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvGeometry, out: Tensor) -> None:
    input = cpu.widened(input, weight.dtype)
    params = conv_params(input, weight, out, geometry)
    cpu.call("adderops_adder_conv_forward", params, (input, weight, bias, out))


def distance(input: Tensor, weight: Tensor, geometry: ConvGeometry, out: Tensor) -> None:
    input = cpu.widened(input, weight.dtype)
    cpu.call(
        "adderops_adder_conv_distance", conv_params(input, weight, out, geometry), (input, weight, None, out)
    )


def input_grad(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
) -> None:
    input = cpu.widened(input, weight.dtype)
    result = out if out.dtype == input.dtype else torch.empty_like(input)
    params = conv_params(input, weight, grad, geometry, sign=sign)
    cpu.call("adderops_adder_conv_input_grad", params, (input, weight, grad, result))
    if result is not out:
        cpu.copy(out, result)


def weight_grad(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
) -> None:
    input = cpu.widened(input, weight.dtype)
    params = conv_params(input, weight, grad, geometry, sign=sign)
    cpu.call("adderops_adder_conv_weight_grad", params, (input, weight, grad, out))


def bind(
    kernel: str, layouts: tuple[Strided, ...], dtype: torch.dtype, geometry: ConvGeometry, sign: bool
) -> Launch | None:
    if dtype not in (torch.float32, torch.float64):
        return None
    entry, params = f"adderops_adder_conv_{kernel}", layout_params(layouts, geometry, dtype, sign)
    return lambda *tensors: cpu.call(entry, params, tensors)
