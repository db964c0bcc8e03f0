"""The Ghost operator from torch's own. `formula` is differentiable, so it also serves transforms."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from adderops.backends.batch_norm_interface import Norm
from adderops.backends.ghost_interface import GhostGeometry, GhostGradients
from adderops.backends.reference.batch_norm import (
    ACTIVATE,
    activated,
    fill,
    fill_statistics,
    norm_backward,
    normed,
    widened,
)

TRACKED = ()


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
    out = widened(input)
    if geometry.keep:
        out, first = activated(out, first, geometry.activation)
    if weight is not None:
        cheap, second = activated(_depthwise(out, weight, geometry), second, geometry.activation)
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
        fill_statistics(norm, measured)


def backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    first: Norm,
    second: Norm,
    geometry: GhostGeometry,
    out: GhostGradients,
) -> None:
    grad, input = widened(grad), widened(input)
    kept, activation = input.shape[1] if geometry.keep else 0, geometry.activation
    grad_primary = grad[:, :kept]
    if weight is not None:
        primary = ACTIVATE[activation](normed(input, first)) if kept else input
        cheap = _depthwise(primary, weight, geometry)
        grad_cheap = F.pad(grad[:, kept:], (0, 0, 0, 0, 0, kept + weight.shape[0] - grad.shape[1]))
        grad_cheap = norm_backward(grad_cheap, cheap, second, activation, out.second_weight, out.second_bias)
        window = _window(primary, weight, geometry)
        with torch.autocast(input.device.type, enabled=False):
            fill(out.weight, conv2d_weight(primary, weight.shape, grad_cheap, *window))
            through = conv2d_input(primary.shape, weight, grad_cheap, *window)
        grad_primary = grad_primary + through if kept else through
    if kept:
        grad_primary = norm_backward(grad_primary, input, first, activation, out.first_weight, out.first_bias)
    out.input.copy_(grad_primary)


def _window(maps: Tensor, weight: Tensor, geometry: GhostGeometry) -> tuple[int, tuple[int, int], int, int]:
    return geometry.stride, (weight.shape[2] // 2, weight.shape[3] // 2), 1, maps.shape[1]


def _depthwise(maps: Tensor, weight: Tensor, geometry: GhostGeometry) -> Tensor:
    with torch.autocast(maps.device.type, enabled=False):
        return F.conv2d(maps, weight, None, *_window(maps, weight, geometry))
