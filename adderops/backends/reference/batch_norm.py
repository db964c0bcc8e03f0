"""The batch norm from torch's own operators. `formula` is differentiable, so it also serves transforms."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops.backends.batch_norm_interface import Norm, NormGradients

ACTIVATE: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda value: value,
    "relu": F.relu,
    "relu6": F.relu6,
    "silu": F.silu,
    "hardswish": F.hardswish,
}

CHAIN: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "identity": lambda grad, value: grad,
    "relu": lambda grad, value: torch.ops.aten.threshold_backward(grad, value, 0),
    "relu6": lambda grad, value: torch.ops.aten.hardtanh_backward(grad, value, 0, 6),
    "silu": torch.ops.aten.silu_backward,
    "hardswish": torch.ops.aten.hardswish_backward,
}

TRACKED = ()

_MAPS = (0, 2, 3)


def formula(input: Tensor, residual: Tensor | None, norm: Norm, activation: str) -> tuple[Tensor, Norm]:
    """The output, and the norm with its batch statistics."""
    out, norm = activated(widened(input), norm, activation)
    return (out if residual is None else out + residual).to(input.dtype), norm


def forward(
    input: Tensor,
    residual: Tensor | None,
    norm: Norm,
    activation: str,
    _channels_last: bool,
    out: Tensor,
    _running: object,
) -> None:
    result, measured = formula(input, residual, norm, activation)
    out.copy_(result)
    fill_statistics(norm, measured)


def backward(
    grad: Tensor, input: Tensor, norm: Norm, activation: str, _channels_last: bool, out: NormGradients
) -> None:
    out.input.copy_(norm_backward(widened(grad), widened(input), norm, activation, out.weight, out.bias))


def activated(maps: Tensor, norm: Norm, activation: str) -> tuple[Tensor, Norm]:
    """`activation(norm(maps))`, and the norm with its batch statistics."""
    if norm.batch:
        var, mean = torch.var_mean(maps, _MAPS, correction=0)
        norm = norm._replace(mean=mean, var=var)
    return ACTIVATE[activation](normed(maps, norm)), norm


def fill_statistics(norm: Norm, measured: Norm) -> None:
    if norm.batch:
        fill(norm.mean, measured.mean)
        fill(norm.var, measured.var)


def widened(maps: Tensor) -> Tensor:
    return maps.to(torch.promote_types(maps.dtype, torch.float32))


def fill(target: Tensor | None, value: Tensor | None) -> None:
    if target is not None and value is not None:
        target.copy_(value)


def _standardised(maps: Tensor, norm: Norm) -> Tensor:
    if norm.mean is None or norm.var is None:
        return maps
    return (maps - norm.mean[:, None, None]) * (norm.var[:, None, None] + norm.eps).rsqrt()


def normed(maps: Tensor, norm: Norm) -> Tensor:
    maps = _standardised(maps, norm)
    if norm.weight is not None:
        maps = maps * norm.weight[:, None, None]
    return maps if norm.bias is None else maps + norm.bias[:, None, None]


def norm_backward(
    grad: Tensor,
    maps: Tensor,
    norm: Norm,
    activation: str,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> Tensor:
    """From the gradient of `activation(norm(maps))` to that of `maps`."""
    grad = CHAIN[activation](grad, normed(maps, norm))
    standard = _standardised(maps, norm)
    along, total = (grad * standard).sum(_MAPS), grad.sum(_MAPS)
    fill(grad_weight, along)
    fill(grad_bias, total)
    if norm.batch:
        grad = grad - (total[:, None, None] + standard * along[:, None, None]) / maps[:, 0].numel()
    if norm.var is not None:
        grad = grad * (norm.var[:, None, None] + norm.eps).rsqrt()
    return grad if norm.weight is None else grad * norm.weight[:, None, None]
