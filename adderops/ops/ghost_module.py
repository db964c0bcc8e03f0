"""A 1x1 convolution followed by the Ghost operator, on the CPU backend. Inference takes one kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adderops import backends
from adderops.ops import layout
from adderops.ops.dispatch import is_plain
from adderops.ops.ghost import Call, call_ghost, tensors_among
from adderops.ops.pointwise import pointwise


def call_module(conv: Tensor, *arguments: Any) -> Sequence[Any]:
    """`call_ghost(*arguments)`, with its input first convolved by `conv`."""
    input, weight, residual = arguments[:3]
    tensors, shape = (conv, *tensors_among(arguments)), input.shape
    if (
        arguments[8]  # either norm's batch statistics
        or arguments[14]
        or (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors))
        or not layout.is_channels_last(shape, input.stride())
        or not is_plain(tensors)
        or not (shape[0] and conv.shape[1:] == (shape[1], 1, 1) and conv.dtype is input.dtype and conv.is_cpu)
    ):
        return call_ghost(pointwise((input, conv), (False, arguments[-1])), *arguments[1:])
    call = Call(False, input, weight, arguments[3:], conv.shape[0])
    output, residual = call.new_maps(call.shape), call.like_output("residual", residual)
    backends.kernels("cpu", "ghost").module_forward(
        call.input, conv.contiguous(), call.weight, residual, *call.norms, call.geometry, output
    )
    return output, None, None, None, None
