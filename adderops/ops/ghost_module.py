"""A 1x1 convolution followed by the Ghost operator, on the CPU backend. Inference takes one kernel."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops.ops.ghost import call_ghost
from adderops.ops.ghost_call import PRECISION, direct, tensors_among
from adderops.ops.pointwise import pointwise
from adderops.ops.running_statistics import Tracked


def call_module(conv: Tensor, *arguments: Any, tracked: Sequence[Tracked | None]) -> Sequence[Any]:
    """`call_ghost(*arguments)`, with its input first convolved by `conv` as autocast would have it."""
    input = arguments[0]
    infers = not (
        arguments[8]  # either norm's batch statistics
        or arguments[14]
        or (torch.is_grad_enabled() and torch._C._any_requires_grad(conv, *tensors_among(arguments)))
    )
    casts = torch.is_autocast_enabled("cpu")
    fits = conv.dtype is (PRECISION[input.dtype] if casts else input.dtype)
    if infers and fits and (call := direct(arguments, conv)):
        return call.forward(arguments, False, conv)
    convolved = F.conv2d(input, conv) if casts else pointwise((input, conv), (False, arguments[-1]))
    return call_ghost(convolved, *arguments[1:], tracked=tracked)
