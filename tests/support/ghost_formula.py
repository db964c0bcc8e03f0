"""The Ghost operator written out in float64, sharing no code with the package and using no convolution."""

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "identity": lambda v: v,
    "relu": lambda v: torch.where(v <= 0, 0, v),
    "relu6": lambda v: torch.where(v <= 0, 0, torch.where(v >= 6, 6, v)),
    "silu": lambda v: v * torch.sigmoid(v),
    "hardswish": lambda v: v * (v + 3).clamp(0, 6) / 6,
}


def depthwise(maps, weight, stride):
    rows, columns = weight.shape[2:]
    height, width = maps.shape[2:]
    maps = maps.repeat_interleave(weight.shape[0] // maps.shape[1], 1)
    padded = F.pad(maps, (columns // 2, columns // 2, rows // 2, rows // 2))
    total = sum(
        padded[:, :, i : i + height, j : j + width] * weight[:, 0, i, j, None, None]
        for i in range(rows)
        for j in range(columns)
    )
    return total[:, :, ::stride, ::stride]


def normalise(maps, weight, bias, mean, var, eps, batch):
    """The result, and the batch's mean and biased variance, which are empty if it does not use them."""
    statistics = maps.new_empty(0), maps.new_empty(0)
    if batch:
        mean = maps.mean((0, 2, 3))
        var = (maps - mean[:, None, None]).square().mean((0, 2, 3))
        statistics = mean, var
    if mean is not None:
        maps = (maps - mean[:, None, None]) / (var[:, None, None] + eps).sqrt()
    if weight is not None:
        maps = maps * weight[:, None, None]
    return maps if bias is None else maps + bias[:, None, None], statistics


def ghost(input, weight, residual, first, second, channels, stride, keep, activation):
    """The five results of the operator."""
    activate = ACTIVATIONS[activation]
    primary, first_statistics = normalise(input, *first)
    halves = [activate(primary)] if keep else []
    second_statistics = input.new_empty(0), input.new_empty(0)
    if weight is not None:
        cheap, second_statistics = normalise(depthwise(halves[0] if keep else input, weight, stride), *second)
        halves.append(activate(cheap))
    output = torch.cat(halves, 1)[:, :channels]
    return output if residual is None else output + residual, *first_statistics, *second_statistics
