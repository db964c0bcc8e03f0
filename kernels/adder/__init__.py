"""Adder convolution. Each entry point fills `out`, on the current device and stream."""

from torch import Tensor

from . import direct, plan, tiled_forward, tiled_input_grad
from .epilogue import Epilogue
from .plan import Conv
from .sign_weight_grad import sign_weight_grad

__all__ = ["Conv", "Epilogue", "forward", "input_grad", "sign_weight_grad"]


def forward(
    input: Tensor, weight: Tensor, bias: Tensor | None, conv: Conv, after: Epilogue, out: Tensor
) -> None:
    tiled = plan.tiles_pay(conv, weight.dtype, conv.group_in, conv.group_out, plan.QUAD)
    path = tiled_forward if tiled else direct
    path.forward(input, weight, bias, conv, after, out)


def input_grad(grad: Tensor, input: Tensor, weight: Tensor, conv: Conv, sign: bool, out: Tensor) -> None:
    tiled = plan.tiles_pay(conv, weight.dtype, conv.group_out, conv.group_in, plan.BLOCK)
    path = tiled_input_grad if tiled else direct
    path.input_grad(grad, input, weight, conv, sign, out)
