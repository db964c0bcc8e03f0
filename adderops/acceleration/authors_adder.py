"""The AdderNet authors' `adder2d`. Forks of it quantise, or change its gradients."""

from typing import Any

import torch
from torch import nn

from adderops.acceleration import probe
from adderops.adaptive import rescale_gradients
from adderops.layers.adder import AdderConv2d
from adderops.rewriting import copy_model

# Far above float64's rounding, and far below what even rounding to float32 changes.
_TOLERANCE = 1e-10


def swap(name: str, module: nn.Module) -> nn.Module | None:
    if type(module).__name__.lower() != "adder2d" and "adder" not in module._parameters:
        return None
    if reason := _obstacle(module):
        probe.warn(name, reason)
        return None
    return _ours(module) if probe.passes(name, module, _difference) else None


def _obstacle(module: nn.Module) -> str | None:
    state = [key for key, _ in (*module.named_parameters(), *module.named_buffers())]
    if sorted(state) not in (["adder"], ["adder", "b"]):
        return f"it holds {state}, where the authors' layer holds 'adder' and perhaps 'b'"
    if module.adder.dtype not in (torch.float32, torch.float64):
        return f"its weights are {module.adder.dtype}"
    return None


def _ours(theirs: Any) -> AdderConv2d:
    """A layer on the same parameters, so that sharing and `requires_grad` carry over."""
    outputs, inputs, *kernel = theirs.adder.shape
    layer = AdderConv2d(inputs, outputs, kernel, theirs.stride, theirs.padding, bias=False, device="meta")
    layer.weight, layer.bias = theirs.adder, theirs._parameters.get("b")
    return layer.train(theirs.training)


def _difference(theirs: Any) -> str | None:
    ours: Any = _ours(copy_model(theirs))
    height, width = (  # a few windows
        max(1, size - 2 * padding) + stride
        for size, padding, stride in zip(ours.kernel_size, ours.padding, ours.stride, strict=True)
    )
    input = probe.samples(theirs, ours.in_channels, height, width + 1)
    expected = probe.run(ours, input)
    rescale_gradients(ours)  # as the authors' backward does before it returns
    expected |= _gradients(ours.weight, ours.bias)
    for training in (True, False):
        found = probe.run(theirs.train(training), input)
        found |= _gradients(theirs.adder, theirs._parameters.get("b"))
        if reason := probe.difference(found, expected, _TOLERANCE, training):
            return reason
    return None


def _gradients(weight: Any, bias: Any) -> probe.Results:
    return {"weight gradient": weight.grad} | ({} if bias is None else {"bias gradient": bias.grad})
