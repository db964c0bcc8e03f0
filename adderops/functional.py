"""The operators as functions, shaped like those of torch.nn.functional. All run on one 2-D convolution."""

import torch
from torch import Tensor

from adderops.ops import lowering, repeats
from adderops.ops.arguments import Size

__all__ = ["adder_conv1d", "adder_conv2d", "adder_linear", "l1_distance"]


@torch.fx.wrap
def adder_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: str | Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    input_grad: str = "hardtanh",
    weight_grad: str = "full",
) -> Tensor:
    """`bias - sum(abs(x - w))` over each window, with the arguments of `torch.nn.functional.conv2d`.

    The weight's gradient is raw; `adderops.adaptive_rate` gives it the adaptive learning rate.

    Args:
        input_grad: `"hardtanh"` for `sum(g * clamp(w - x, -1, 1))`, or `"sign"` for the true gradient.
        weight_grad: `"full"` for `sum(g * (x - w))`, or `"sign"` for the true gradient.
    """
    arguments = stride, padding, dilation, groups, input_grad, weight_grad
    return repeats.call(lowering.conv2d, (input, weight, bias), arguments)


@torch.fx.wrap
def adder_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: str | Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    input_grad: str = "hardtanh",
    weight_grad: str = "full",
) -> Tensor:
    """`adder_conv2d` along one axis, with the arguments of `torch.nn.functional.conv1d`."""
    arguments = stride, padding, dilation, groups, input_grad, weight_grad
    return repeats.call(lowering.conv1d, (input, weight, bias), arguments)


@torch.fx.wrap
def adder_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    input_grad: str = "hardtanh",
    weight_grad: str = "full",
) -> Tensor:
    """`bias - sum(abs(x - w))` over the last dimension, with the arguments of `torch.nn.functional.linear`.

    The gradients are those of `adder_conv2d`.
    """
    return repeats.call(lowering.linear, (input, weight, bias), (input_grad, weight_grad))


@torch.fx.wrap
def l1_distance(a: Tensor, b: Tensor) -> Tensor:
    """`torch.cdist(a, b, p=1)`: from shapes (..., M, K) and (..., N, K) to (..., M, N), with true gradients.

    Leading dimensions broadcast. 16-bit operands give a float32 result.
    """
    return repeats.call(lowering.distance, (a, b, None), ())
