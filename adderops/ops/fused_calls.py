"""A fused or quantized layer's call, bound to the layer's state."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from adderops.ops.prepared import Tensors
from adderops.ops.registration import Operator

Repeat = Callable[[Tensor, Any], Tensor]  # from an input and a residual to the result


def repeater(operator: Operator, tensors: Tensors, options: tuple[Any, ...]) -> Repeat:
    state = [each.detach() for each in tensors[1:-1]]
    return lambda input, residual: operator((input, *state, residual), options)
