"""Adder convolution through csrc/cuda, whose forward pass always takes the direct form."""

from typing import Any

import torch
from torch import Tensor

from adderops.backends import convolution_weight_grad, cuda
from adderops.backends.cuda import centring
from adderops.backends.interface import ConvGeometry, Launch, Strided
from adderops.backends.native import Conv, conv_params, layout_params

# In the order of their workspaces' sizes.
_PASSES = ("forward", "input_grad", "sign_weight_grad")


def run(
    name: str, params: Conv, tensors: tuple[Any, ...], epilogue: tuple[Tensor | None, ...] = (None,) * 3
) -> None:
    workspace = cuda.workspace("adderops_cuda_conv_workspace", params, _PASSES.index(name), tensors[0])
    cuda.call(f"adderops_cuda_conv_{name}", params, (*tensors, *epilogue, workspace))


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvGeometry, out: Tensor) -> None:
    params = conv_params(input, weight, out, geometry)
    run("forward", params, (input, weight, bias, out))


def input_grad(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
) -> None:
    params = conv_params(input, weight, grad, geometry, sign=sign)
    run("input_grad", params, (input, weight, grad, out))


def weight_grad(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
) -> None:
    if sign:
        params = conv_params(input, weight, grad, geometry, sign=True)
        run("sign_weight_grad", params, (input, weight, grad, out))
    else:
        convolution_weight_grad.weight_grad(centring, grad, input, weight, geometry, out)


def bind(
    kernel: str, layouts: tuple[Strided, ...], dtype: torch.dtype, geometry: ConvGeometry, sign: bool
) -> Launch | None:
    name = "sign_weight_grad" if kernel == "weight_grad" and sign else kernel
    params = layout_params(layouts, geometry, dtype, sign)
    return (lambda *tensors: run(name, params, tensors)) if name in _PASSES else None
