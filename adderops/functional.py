"""The operators as functions, shaped like those of torch.nn.functional."""

import torch
from torch import Tensor

from adderops import backends
from adderops.ops import adder_conv
from adderops.ops.arguments import Size, padding_per_side, per_axis, sign_gradients

__all__ = ["adder_conv2d"]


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
    if weight.dim() != 4:
        raise RuntimeError(f"expected a 4-D weight, got shape {tuple(weight.shape)}")
    stride, dilation = per_axis("stride", stride), per_axis("dilation", dilation)
    padding = padding_per_side(padding, weight.shape[2:], stride, dilation)
    signs = sign_gradients(input_grad, weight_grad)
    unbatched = input.dim() == 3
    output = adder_conv.adder_conv2d(
        input.unsqueeze(0) if unbatched else input,
        _autocast(weight),
        None if bias is None else _autocast(bias),
        stride,
        padding,
        dilation,
        groups,
        *signs,
        backends.chosen(),
    )
    return output.squeeze(0) if unbatched else output


def _autocast(parameter: Tensor) -> Tensor:
    """Under autocast, 16-bit parameters are widened, so that the output is float32."""
    if parameter.dtype in (torch.float16, torch.bfloat16):
        device = parameter.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            return parameter.float()
    return parameter
