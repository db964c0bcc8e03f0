"""The operators as functions, shaped like those of torch.nn.functional. All run on one 2-D convolution."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from adderops.ops.adder import adder_conv, lowering
from adderops.ops.adder import centred as centred_conv
from adderops.ops.arguments import Size, sign_gradients
from adderops.ops.norm import adder_output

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
    centred: bool = False,
    input_grad: str = "hardtanh",
    weight_grad: str = "full",
) -> Tensor:
    """`bias - sum(abs(x - w))` over each window, with the arguments of `torch.nn.functional.conv2d`.

    The weight's gradient is raw; `adderops.adaptive_rate` gives it the adaptive learning rate.

    Args:
        centred: add each filter's `sum(abs(w))`, which brings the output near zero. It may then be 16-bit.
        input_grad: `"hardtanh"` for `sum(g * clamp(w - x, -1, 1))`, or `"sign"` for the true gradient.
        weight_grad: `"full"` for `sum(g * (x - w))`, which centring makes `sum(g * x)`, or
            `"sign"` for the true gradient.
    """
    geometry = stride, padding, dilation, groups
    return _call(lowering.conv2d, (input, weight, bias), geometry, centred, (input_grad, weight_grad))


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
    centred: bool = False,
    input_grad: str = "hardtanh",
    weight_grad: str = "full",
) -> Tensor:
    """`adder_conv2d` along one axis, with the arguments of `torch.nn.functional.conv1d`."""
    geometry = stride, padding, dilation, groups
    return _call(lowering.conv1d, (input, weight, bias), geometry, centred, (input_grad, weight_grad))


@torch.fx.wrap
def adder_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    centred: bool = False,
    input_grad: str = "hardtanh",
    weight_grad: str = "full",
) -> Tensor:
    """`bias - sum(abs(x - w))` over the last dimension, with the arguments of `torch.nn.functional.linear`.

    The keywords are those of `adder_conv2d`.
    """
    return _call(lowering.linear, (input, weight, bias), (), centred, (input_grad, weight_grad))


@torch.fx.wrap
def l1_distance(a: Tensor, b: Tensor) -> Tensor:
    """`torch.cdist(a, b, p=1)`: from shapes (..., M, K) and (..., N, K) to (..., M, N), with true gradients.

    Leading dimensions broadcast. 16-bit operands give a float32 result.
    """
    return lowering.distance(a, b)


def _call(
    lower: Callable[..., Tensor],
    tensors: tuple[Tensor, Tensor, Tensor | None],
    geometry: tuple[Any, ...],
    centred: bool,
    modes: tuple[str, str],
) -> Tensor:
    input, weight, bias = adder_output.plain(tensors[0]), *tensors[1:]
    variant = (centred_conv if centred else adder_conv).forward, sign_gradients(*modes)
    if not centred:
        return adder_output.wrap(lower(variant, input, weight, bias, *geometry), weight)
    # The sums are float32 at least, and only the centred result is rounded.
    output = lower(variant, input, _widened(weight), _widened(bias), *geometry)
    if output.dtype == torch.float32 and lowering.is_autocast(output):
        output = output.to(torch.get_autocast_dtype(output.device.type))
    elif input.dtype == weight.dtype != output.dtype:
        output = output.to(input.dtype)
    return adder_output.wrap(output, weight, centred=True)


def _widened(parameter: Any) -> Any:
    return (
        parameter.float()
        if isinstance(parameter, Tensor) and parameter.dtype in adder_conv.HALF
        else parameter
    )
