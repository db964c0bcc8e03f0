"""The Ghost operator from torch's own. `formula` is differentiable, so it also serves transforms."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from adderops.backends.ghost_interface import GhostGeometry, GhostGradients, Norm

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


def formula(
    input: Tensor,
    weight: Tensor | None,
    residual: Tensor | None,
    first: Norm,
    second: Norm,
    geometry: GhostGeometry,
    channels: int,
) -> tuple[Tensor, Norm, Norm]:
    """The output, and the norms with their batch statistics."""
    activate = ACTIVATE[geometry.activation]
    out = _widened(input)
    if geometry.keep:
        first = _measured(out, first)
        out = activate(_normed(out, first))
    if weight is not None:
        cheap = _depthwise(out, weight, geometry)
        second = _measured(cheap, second)
        cheap = activate(_normed(cheap, second))
        out = torch.cat([out, cheap[:, : channels - out.shape[1]]], 1) if geometry.keep else cheap
    return (out if residual is None else out + residual).to(input.dtype), first, second


def forward(
    input: Tensor,
    weight: Tensor | None,
    residual: Tensor | None,
    first: Norm,
    second: Norm,
    geometry: GhostGeometry,
    out: Tensor,
    _running: object = None,
) -> None:
    result, *norms = formula(input, weight, residual, first, second, geometry, out.shape[1])
    out.copy_(result)
    for norm, measured in zip((first, second), norms, strict=True):
        if norm.batch:
            _fill(norm.mean, measured.mean)
            _fill(norm.var, measured.var)


def backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    first: Norm,
    second: Norm,
    geometry: GhostGeometry,
    out: GhostGradients,
) -> None:
    grad, input = _widened(grad), _widened(input)
    kept = input.shape[1] if geometry.keep else 0
    grad_primary = grad[:, :kept]
    if weight is not None:
        primary = ACTIVATE[geometry.activation](_normed(input, first)) if kept else input
        cheap = _depthwise(primary, weight, geometry)
        grad_cheap = F.pad(grad[:, kept:], (0, 0, 0, 0, 0, kept + weight.shape[0] - grad.shape[1]))
        grad_cheap = _norm_backward(grad_cheap, cheap, second, geometry, out.second_weight, out.second_bias)
        window = _window(primary, weight, geometry)
        with torch.autocast(input.device.type, enabled=False):
            _fill(out.weight, conv2d_weight(primary, weight.shape, grad_cheap, *window))
            through = conv2d_input(primary.shape, weight, grad_cheap, *window)
        grad_primary = grad_primary + through if kept else through
    if kept:
        grad_primary = _norm_backward(grad_primary, input, first, geometry, out.first_weight, out.first_bias)
    out.input.copy_(grad_primary)


def _widened(maps: Tensor) -> Tensor:
    return maps.to(torch.promote_types(maps.dtype, torch.float32))


def _fill(target: Tensor | None, value: Tensor | None) -> None:
    if target is not None and value is not None:
        target.copy_(value)


def _window(maps: Tensor, weight: Tensor, geometry: GhostGeometry) -> tuple[int, tuple[int, int], int, int]:
    return geometry.stride, (weight.shape[2] // 2, weight.shape[3] // 2), 1, maps.shape[1]


def _depthwise(maps: Tensor, weight: Tensor, geometry: GhostGeometry) -> Tensor:
    with torch.autocast(maps.device.type, enabled=False):
        return F.conv2d(maps, weight, None, *_window(maps, weight, geometry))


def _measured(maps: Tensor, norm: Norm) -> Norm:
    if not norm.batch:
        return norm
    var, mean = torch.var_mean(maps, _MAPS, correction=0)
    return norm._replace(mean=mean, var=var)


def _standardised(maps: Tensor, norm: Norm) -> Tensor:
    if norm.mean is None or norm.var is None:
        return maps
    return (maps - norm.mean[:, None, None]) * (norm.var[:, None, None] + norm.eps).rsqrt()


def _normed(maps: Tensor, norm: Norm) -> Tensor:
    maps = _standardised(maps, norm)
    if norm.weight is not None:
        maps = maps * norm.weight[:, None, None]
    return maps if norm.bias is None else maps + norm.bias[:, None, None]


def _norm_backward(
    grad: Tensor,
    maps: Tensor,
    norm: Norm,
    geometry: GhostGeometry,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> Tensor:
    """From the gradient of `activation(norm(maps))` to that of `maps`."""
    grad = CHAIN[geometry.activation](grad, _normed(maps, norm))
    standard = _standardised(maps, norm)
    along, total = (grad * standard).sum(_MAPS), grad.sum(_MAPS)
    _fill(grad_weight, along)
    _fill(grad_bias, total)
    if norm.batch:
        grad = grad - (total[:, None, None] + standard * along[:, None, None]) / maps[:, 0].numel()
    if norm.var is not None:
        grad = grad * (norm.var[:, None, None] + norm.eps).rsqrt()
    return grad if norm.weight is None else grad * norm.weight[:, None, None]
