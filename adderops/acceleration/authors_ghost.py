"""The GhostNet authors' modules and bottlenecks, of V1 and V2. They have our keys, but other attributes.

A class counts by its name and its children. One with further children or methods, as in GhostNetV3, is
another layer.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from adderops.acceleration import probe
from adderops.layers.ghost import GhostBottleneck, GhostModule, GhostModuleV2, SqueezeExcite
from adderops.rewriting import copy_model

# The gradient of torch's Hardsigmoid rounds 1/6 to float32.
_TOLERANCE = 1e-6

# Changes a module into ours, in place.
_Adopt = Callable[[Any], None]


def swap(name: str, module: nn.Module) -> nn.Module | None:
    if not type(module).__name__.startswith("Ghost") or isinstance(module, GhostModule | GhostBottleneck):
        return None
    if _has(module, {"primary_conv", "cheap_operation"}, {"gate_fn", "short_conv"}) and hasattr(
        module, "oup"
    ):
        return _checked(name, module, _module)
    if not _has(module, {"ghost1", "ghost2", "shortcut"}, {"conv_dw", "bn_dw", "se"}):
        return None
    se = module._modules.get("se")
    if se is not None and _has(se, {"avg_pool", "conv_reduce", "act1", "conv_expand"}, set()):
        _checked(f"{name}.se".lstrip("."), se, _squeeze_excite)
    return _checked(name, module, _bottleneck)


def _has(module: nn.Module, children: set[str], optional: set[str]) -> bool:
    """Whether it has just these children, and offers nothing but `forward(x)`."""
    methods = {name for name in dir(type(module)) if name[0] != "_" and not hasattr(nn.Module, name)}
    takes_one = len(inspect.signature(module.forward).parameters) == 1
    return children == module._modules.keys() - optional and takes_one and not methods


def _module(module: Any) -> None:
    module.__class__ = GhostModuleV2 if "short_conv" in module._modules else GhostModule
    module.out_chs = module.oup
    for branch in (module.primary_conv, module.cheap_operation):
        if type(branch) is nn.Sequential and type(branch[-1]) is nn.Sequential and not branch[-1]:
            branch[-1] = nn.Identity().train(branch.training)


def _squeeze_excite(module: Any) -> None:
    module.__class__ = SqueezeExcite
    del module.avg_pool
    vars(module).pop("gate_fn", None)
    module.gate = nn.Hardsigmoid().train(module.training)


def _bottleneck(module: Any) -> None:
    module.__class__ = GhostBottleneck
    for child in ("conv_dw", "bn_dw", "se"):
        setattr(module, child, getattr(module, child, None))


def _checked(name: str, module: nn.Module, adopt: _Adopt) -> nn.Module | None:
    if not probe.passes(name, module, lambda theirs: _difference(theirs, adopt)):
        return None
    adopt(module)
    return module


def _difference(theirs: nn.Module, adopt: _Adopt) -> str | None:
    for parameter in theirs.parameters():  # a scale of zero, or a saturated gate, would hide a difference
        nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    ours = copy_model(theirs)
    adopt(ours)
    first: Any = next(each for each in theirs.modules() if hasattr(each, "in_channels"))
    input = probe.samples(theirs, first.in_channels, 4, 5)
    for training in (True, False):
        found, expected = (_results(layer.train(training), input) for layer in (theirs, ours))
        if reason := probe.difference(found, expected, _TOLERANCE, training):
            return reason
    return None


def _results(layer: nn.Module, input: torch.Tensor) -> probe.Results:
    """The gradients count as one, since that of a bias before a norm is all rounding."""
    results = probe.run(layer, input)
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in layer.parameters()]
    return results | {"weight gradient": torch.cat([each.flatten() for each in gradients])}
