"""What the fused and the quantized operator share: running a call that has been checked."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from adderops.ops import layout
from adderops.ops.adder_conv import Plan

Repeat = Callable[[Tensor, Any], Tensor]  # from an input and a residual to the result


def runner(
    kernels: Any,
    launch: Callable[..., None],
    tensors: Sequence[Any],
    activation: str,
    plan: Plan,
    dtype: torch.dtype,
) -> Repeat:
    """What fills a new result of `dtype`, for any input and residual that are like the given ones.

    `tensors` are the input, the weight, 1-D state and the residual. `launch` takes dense forms of those, then
    the activation, the geometry and the result. The kernels' `bind` replaces it if nothing needs copying.
    """
    input, weight, *state, residual = tensors
    geometry, shape, strides = plan
    rearranged = residual is not None and residual.stride() != strides
    bound = None
    if hasattr(kernels, "bind") and not rearranged and layout.is_dense(input) and layout.is_dense(weight):
        layouts = (input.shape, input.stride()), (weight.shape, weight.stride()), (shape, strides)
        if all(each is None or each.is_contiguous() for each in state):
            bound = kernels.bind((weight, *state), layouts, input.dtype, activation, geometry)

    def run(input: Tensor, residual: Any) -> Tensor:
        output = input.new_empty_strided(shape, strides, dtype=dtype)
        if bound:
            bound(input, residual, output)
            return output
        dense = [None if each is None else each.contiguous() for each in state]
        residual = torch.empty_like(output).copy_(residual) if rearranged else residual
        launch(layout.dense(input), layout.dense(weight), *dense, residual, activation, geometry, output)
        return output

    return run
