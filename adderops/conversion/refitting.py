"""Changes the structure of a fused or quantized model, for a migration: it is taken apart and fused again.

Only the structure comes through. The values are those of the state that is loaded next.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from adderops.acceleration import accelerate
from adderops.conversion import forms
from adderops.fusion import PASSES, loading
from adderops.layers import rewired
from adderops.layers.fused_adder import FusedAdder, MergedAdder
from adderops.layers.quantized import QuantizedAdder
from adderops.layers.quantized_sequential import QuantizedSequential
from adderops.quantization import structure
from adderops.rewriting import rewrite


def is_fused(model: nn.Module) -> bool:
    return any(isinstance(each, FusedAdder) for each in model.modules())


@torch.no_grad()
def refitted(
    model: nn.Module,
    change: Callable[[nn.Module], None],
    state: Mapping[str, Any],
    ghosts: Mapping[nn.Module, nn.Module],
) -> nn.Module:
    """`change` gets the unfused model. The layers that are quantized in `state` are so in the result.

    `ghosts` has the modules to put in the place of Ghost programs.
    """
    fused = [each for each in model.modules() if isinstance(each, FusedAdder)]
    ghosts = {program: accelerate(module) for program, module in ghosts.items()}
    model = rewrite(model, [lambda _, module: ghosts.get(module), _unfused])
    change(model.to(fused[0].scale.dtype))
    for each in PASSES:
        model = each(model)
    if any(isinstance(each, QuantizedAdder) for each in fused):
        model = structure.with_every_adder_fused(model)
        for name, layer in model.named_modules():
            if type(layer) is FusedAdder and f"{name}.weight_levels" in state:
                shape = layer.out_channels, layer.weight.shape[1], *layer.kernel_size
                levels = layer.weight.new_zeros(shape, dtype=torch.uint8)
                QuantizedAdder.adopt(layer, levels, layer.scale.new_ones(3), torch.zeros_like(layer.bias))
                if f"{name}.weight" not in state:
                    del layer.weight
        structure.chain_sequences(model)
    return model.to(fused[0].dtype)


def become(model: nn.Module, other: nn.Module) -> None:
    """Makes `model` a copy of `other`, in place."""
    state = copy.deepcopy(vars(other), {id(other): model})
    model.__class__ = type(other)
    vars(model).clear()
    vars(model).update(state)


def _unmerged(merged: Any) -> nn.Module:
    fused = merged.fused0
    inputs = getattr(merged, "in_features", None) or merged.in_channels // merged.groups
    weight = fused.scale.new_zeros(fused.out_channels, inputs, *getattr(merged, "kernel_size", ()))
    options = {name: getattr(merged, name) for name in ("centred", "eta", "input_grad", "weight_grad")}
    return forms.build(forms.Form.ADDER, merged, nn.Parameter(weight), merged.bias, **options)


def _unfused(_: str, module: Any) -> nn.Module | None:
    if isinstance(module, MergedAdder):
        return _unmerged(module)
    if isinstance(module, nn.Conv2d):
        for name in [name for name in module._modules if name.startswith("fused")]:
            delattr(module, name)
    if issubclass(type(module), QuantizedSequential):
        del module._calls, module._inside, module._outline
        module.__class__ = nn.Sequential
    elif type(module).__module__ == rewired.__name__:
        module.__class__ = type(module).__base__
    hooks = module._load_state_dict_pre_hooks
    for key in [
        key for key, each in hooks.items() if getattr(each.hook, "func", None) is loading.merge_state
    ]:
        del hooks[key]
    return None
