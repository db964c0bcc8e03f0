"""The AdderNet authors' `adder2d`.

It is copied from project to project, and forks keep its name while they quantise or change its gradients. So
a candidate is replaced only if it agrees with our layer on a probe, in float64 and in both modes.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from adderops.adaptive import rescale_gradients
from adderops.backends import use_backend
from adderops.layers.adder import AdderConv2d
from adderops.layers.fusible import is_unobserved
from adderops.rewriting import copy_model

# Far above float64's rounding, and far below what even rounding to float32 changes.
_TOLERANCE = 1e-10


def swap(name: str, module: nn.Module) -> nn.Module | None:
    if type(module).__name__.lower() != "adder2d" and "adder" not in module._parameters:
        return None
    try:
        reason = _obstacle(module) or _difference(module)
    except Exception as error:  # a fork's code may raise anything
        reason = f"the probe raised {type(error).__name__}: {error}"
    if reason:
        warnings.warn(f"accelerate left {name or 'the model'} as it is: {reason}", stacklevel=2)
        return None
    return _ours(module)


def _obstacle(module: nn.Module) -> str | None:
    state = [key for key, _ in (*module.named_parameters(), *module.named_buffers())]
    if sorted(state) not in (["adder"], ["adder", "b"]):
        return f"it holds {state}, where the authors' layer holds 'adder' and perhaps 'b'"
    if not all(map(is_unobserved, module.modules())):
        return "it has hooks"
    if module.adder.dtype not in (torch.float32, torch.float64):
        return f"its weights are {module.adder.dtype}"
    return None


def _ours(theirs: Any) -> AdderConv2d:
    """A layer on the same parameters, so that sharing and `requires_grad` carry over."""
    outputs, inputs, *kernel = theirs.adder.shape
    layer = AdderConv2d(inputs, outputs, kernel, theirs.stride, theirs.padding, bias=False, device="meta")
    layer.weight, layer.bias = theirs.adder, theirs._parameters.get("b")
    layer.mark_weight()
    return layer.train(theirs.training)


def _difference(module: nn.Module) -> str | None:
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]), use_backend("reference"):
        torch.default_generator.manual_seed(0)
        theirs = copy_model(module).to("cpu", torch.float64).requires_grad_()
        ours = _ours(copy_model(theirs))
        input = _probe(ours)
        grad = torch.randn_like(ours(input))
        expected = _results(ours, input, grad)
        rescale_gradients(ours)  # in place, as the authors' backward does before it returns
        names = "output", "input gradient", "weight gradient", "bias gradient"
        for training in (True, False):
            found = _results(theirs.train(training), input, grad)
            for name, actual, wanted in zip(names, found, expected, strict=False):
                if actual is None or not (actual - wanted).norm() <= _TOLERANCE * wanted.norm():
                    return f"its {name} differs from the authors' in {'train' if training else 'eval'} mode"
    return None


def _probe(layer: Any) -> Tensor:
    """A few windows each of an ordinary sample, and of one large enough to meet any clipping."""
    height, width = (
        max(1, size - 2 * padding) + stride
        for size, padding, stride in zip(layer.kernel_size, layer.padding, layer.stride, strict=True)
    )
    input = torch.randn(2, layer.in_channels, height, width + 1, dtype=torch.float64, device="cpu")
    input[1] *= 1000
    return input


def _results(layer: Any, input: Tensor, grad: Tensor) -> list[Any]:
    layer.zero_grad()
    input = input.clone().requires_grad_()
    with torch.enable_grad():
        output = layer(input)
        output.backward(grad)
    weight_first = sorted(layer.parameters(), key=Tensor.dim, reverse=True)
    return [output.detach(), input.grad, *[each.grad for each in weight_first]]
