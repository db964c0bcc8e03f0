"""Adder convolution. Each entry point adds the launches that fill `out` to a queue."""

from torch import Tensor

from ..launch import Queue
from . import direct, plan, tiled_forward, tiled_input_grad
from .epilogue import Epilogue
from .plan import Conv
from .sign_weight_grad import sign_weight_grad

__all__ = ["Conv", "Epilogue", "forward", "input_grad", "sign_weight_grad"]


def forward(
    queue: Queue, input: Tensor, weight: Tensor, bias: Tensor | None, conv: Conv, after: Epilogue, out: Tensor
) -> None:
    tiled = plan.tiles_pay(conv, weight.dtype, conv.group_in, conv.group_out, plan.QUAD)
    path = tiled_forward if tiled else direct
    path.forward(queue, input, weight, bias, conv, after, out)


def input_grad(
    queue: Queue, grad: Tensor, input: Tensor, weight: Tensor, conv: Conv, sign: bool, out: Tensor
) -> None:
    tiled = plan.tiles_pay(conv, weight.dtype, conv.group_out, conv.group_in, plan.BLOCK)
    path = tiled_input_grad if tiled else direct
    path.input_grad(queue, grad, input, weight, conv, sign, out)
