"""The operators as functions, shaped like those of torch.nn.functional. All run on one 2-D convolution."""

import math

import torch
from torch import Tensor

from adderops import backends
from adderops.ops import adder_conv
from adderops.ops.arguments import Size, integer, padding_per_side, per_axis, sign_gradients
from adderops.ops.dispatch import Operator

__all__ = ["adder_conv1d", "adder_conv2d", "adder_linear", "l1_distance"]

_POINTWISE = (1, 1), (0, 0, 0, 0), (1, 1)  # stride, padding and dilation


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
    unbatched = _is_unbatched(input, weight, 2)
    stride, dilation = per_axis("stride", stride), per_axis("dilation", dilation)
    padding = padding_per_side(padding, weight.shape[2:] if type(padding) is str else (), stride, dilation)
    options = stride, padding, dilation, integer("groups", groups), *sign_gradients(input_grad, weight_grad)
    output = _run(adder_conv.forward, input.unsqueeze(0) if unbatched else input, weight, bias, options)
    return output.squeeze(0) if unbatched else output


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
    _is_unbatched(input, weight, 1)
    stride, dilation = per_axis("stride", stride, 1), per_axis("dilation", dilation, 1)
    padding = padding if isinstance(padding, str) else (0, *per_axis("padding", padding, 1))
    geometry = (1, *stride), padding, (1, *dilation), groups
    output = adder_conv2d(
        input.unsqueeze(-2),
        weight.unsqueeze(2),
        bias,
        *geometry,
        input_grad=input_grad,
        weight_grad=weight_grad,
    )
    return output.squeeze(-2).contiguous()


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
    _check_tensors(input=input, weight=weight)
    if weight.dim() != 2:
        raise RuntimeError(f"expected a 2-D weight, got shape {tuple(weight.shape)}")
    if input.dim() == 0 or input.shape[-1] != weight.shape[1]:
        raise RuntimeError(
            f"a weight of shape {tuple(weight.shape)} expects {weight.shape[1]} features in the last "
            f"dimension, but the input has shape {tuple(input.shape)}"
        )
    return _against_rows(adder_conv.forward, input, weight, bias, sign_gradients(input_grad, weight_grad))


@torch.fx.wrap
def l1_distance(a: Tensor, b: Tensor) -> Tensor:
    """`torch.cdist(a, b, p=1)`: from shapes (..., M, K) and (..., N, K) to (..., M, N), with true gradients.

    Leading dimensions broadcast. 16-bit operands give a float32 result.
    """
    _check_tensors(a=a, b=b)
    if a.dim() < 2 or b.dim() < 2 or a.shape[-1] != b.shape[-1]:
        raise RuntimeError(
            f"expected shapes (..., M, K) and (..., N, K), got {tuple(a.shape)} and {tuple(b.shape)}"
        )
    a, b = (each.float() if each.dtype in adder_conv.HALF else each for each in (a, b))
    if a.dtype != b.dtype or a.dtype not in (torch.float32, torch.float64) or a.device != b.device:
        raise RuntimeError(
            "expected floating-point tensors of one dtype on one device, "
            f"got {a.dtype} on {a.device} and {b.dtype} on {b.device}"
        )
    if a.numel() == 0 or b.numel() == 0:
        return (a.unsqueeze(-2) - b.unsqueeze(-3)).sum(-1)
    if b.dim() == 2:
        return _against_rows(adder_conv.distance, a, b, None, (True, True))
    # Each pair of matrices is a group, with the rows of `a` as filters and those of `b` as pixels.
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (m, k), n, groups = a.shape[-2:], b.shape[-2], math.prod(batch)
    filters = a.expand(*batch, m, k).reshape(groups * m, k, 1, 1)
    pixels = b.expand(*batch, n, k).mT.reshape(1, groups * k, 1, n)
    output = _run(adder_conv.distance, pixels, filters, None, (*_POINTWISE, groups, True, True))
    return output.reshape(*batch, m, n).contiguous()


def _against_rows(
    operator: Operator, input: Tensor, weight: Tensor, bias: Tensor | None, signs: tuple[bool, bool]
) -> Tensor:
    """The input's rows are the pixels of one channels-last image, or of none if there are no rows."""
    rows, (outputs, features) = math.prod(input.shape[:-1]), weight.shape
    image = input.reshape((0, 1, 1, features) if rows == 0 else (1, 1, rows, features)).permute(0, 3, 1, 2)
    output = _run(operator, image, weight.reshape(outputs, features, 1, 1), bias, (*_POINTWISE, 1, *signs))
    return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], outputs).contiguous()


def _run(
    operator: Operator, input: Tensor, weight: Tensor, bias: Tensor | None, options: tuple[object, ...]
) -> Tensor:
    if bias is not None:
        if not isinstance(bias, Tensor):
            raise TypeError(f"bias must be a tensor or None, got {type(bias).__name__}")
        bias = _autocast(bias)
    return operator((input, _autocast(weight), bias), (*options, backends.chosen()))


def _autocast(parameter: Tensor) -> Tensor:
    """Under autocast, 16-bit parameters are widened, so that the output is float32."""
    if parameter.dtype in adder_conv.HALF:
        device = parameter.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            return parameter.float()
    return parameter


def _is_unbatched(input: Tensor, weight: Tensor, axes: int) -> bool:
    """Checks the numbers of dimensions of a convolution's operands."""
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor)):
        _check_tensors(input=input, weight=weight)
    if weight.dim() != axes + 2:
        raise RuntimeError(f"expected a {axes + 2}-D weight, got shape {tuple(weight.shape)}")
    missing = axes + 2 - input.dim()
    if missing not in (0, 1):
        raise RuntimeError(
            f"expected a {axes + 1}-D (unbatched) or {axes + 2}-D input, got shape {tuple(input.shape)}"
        )
    return missing == 1


def _check_tensors(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
