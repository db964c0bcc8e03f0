"""Adder convolution in plain differentiable torch, for checks of higher derivatives and of whole loops."""

import torch
import torch.nn.functional as F


def _with_slope(value, surrogate):
    return value.detach() + surrogate - surrogate.detach()


def adder_conv2d(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    """The layer's values and, through autograd, its default first derivatives."""
    shape = F.conv2d(input, weight, None, stride, padding, dilation, groups).shape
    x = F.unfold(input, weight.shape[2:], dilation, padding, stride).unflatten(1, (groups, 1, -1))
    w = weight.flatten(1).unflatten(0, (groups, -1)).unsqueeze(3)
    by_input, by_weight = x - w.detach(), x.detach() - w
    huber = torch.where(by_input.abs() <= 1, by_input**2 / 2, by_input.abs())
    output = -_with_slope((x - w).abs(), huber + by_weight**2 / 2).sum(3).reshape(shape)
    return output if bias is None else output + bias[:, None, None]


def rescaled(grad, eta=0.2):
    """What the AdderNet authors' backward pass returns in place of `grad`."""
    return grad / grad.norm().clamp(min=1e-12) * eta * grad.numel() ** 0.5
