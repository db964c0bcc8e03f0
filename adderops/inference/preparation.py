"""What `fuse` changes in its copy of a model. Every module keeps its meaning, so any code stays correct."""

import copy
from collections import Counter
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from adderops import torch_private
from adderops.inference import precision, tracing
from adderops.inference.forward import PlannedForward
from adderops.inference.frozen import Frozen
from adderops.inference.operations import LAYERS
from adderops.layers import fusible
from adderops.layers.adder import AdderLayer
from adderops.layers.fused_adder import FusedAdder
from adderops.layers.quantized import QuantizedLayer
from adderops.rewriting import rewrite

# Hooks that only compute a parameter's value.
_REPARAMETRIZING = BasePruningMethod, WeightNorm, SpectralNorm


def with_fused_layers(model: nn.Module) -> nn.Module:
    """Pruning and parametrizations are applied once, and each adder layer gets its `FusedAdder`."""
    model = rewrite(model, [_settled])
    for module in list(model.modules()):
        is_known = (
            isinstance(module, AdderLayer) and tracing.is_layer(module) and "forward" not in vars(module)
        )
        if is_known and not is_fused_layer(module):
            module.fused0 = FusedAdder(module)
    precision.protect(model)
    return model


def is_fused_layer(module: nn.Module) -> bool:
    return isinstance(module, AdderLayer) and "fused0" in module._modules


def with_plans(model: nn.Module, freeze: bool = True) -> nn.Module:
    """Each container gets a `PlannedForward`. With `freeze`, our Ghost modules are frozen instead."""
    from adderops import migrations  # which imports this module

    precision.protect(model)
    if freeze:
        uses = _uses(model)
        model = rewrite(
            model, [lambda _, module: Frozen(module) if _can_freeze(module, uses) else None], wrapping=True
        )
    for module in model.modules():
        holds_layers = bool(module._modules) and not tracing.is_layer(module)
        if (holds_layers or (module is model and tracing.is_layer(module))) and _has_plain_forward(module):
            module.forward = PlannedForward(module)
    migrations.accept_released_states(model)
    return model


def _has_plain_forward(module: nn.Module) -> bool:
    """Not so a list of modules, a scripted module, or a wrapper that calls its module in its own way."""
    is_wrapper = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    forward = next(vars(kind)["forward"] for kind in type(module).__mro__ if "forward" in vars(kind))
    is_code = isinstance(forward, type(_has_plain_forward)) and forward is not nn.Module.forward
    return is_code and "forward" not in vars(module) and not is_wrapper


def _uses(model: nn.Module) -> Counter[int]:
    modules = model.named_modules(remove_duplicate=False)
    return Counter(id(each) for _, each in (*modules, *model.named_parameters(remove_duplicate=False)))


def _can_freeze(module: nn.Module, uses: Counter[int]) -> bool:
    """Only if nothing inside is wanted from outside: by a hook, through sharing, or to be quantized."""
    if type(module) not in tracing.GHOSTS or not all(map(tracing.is_quiet, module.modules())):
        return False
    if not all(type(each) in tracing.CONTAINERS or tracing.is_layer(each) for each in module.modules()):
        return False
    is_private = all(uses[key] == count * uses[id(module)] for key, count in _uses(module).items())
    return is_private and not any(isinstance(each, AdderLayer | QuantizedLayer) for each in module.modules())


def _settled(_: str, module: Any) -> nn.Module | None:
    """A plain layer with the same results. Removing a parametrization would change the source's class too."""
    kind: Any = type_before_parametrizations(module)
    hooks = {
        key: each
        for key, each in torch_private.forward_hooks(module)[0].items()
        if isinstance(each, _REPARAMETRIZING)
    }
    if fusible.standard_type(kind) not in LAYERS or (kind is type(module) and not hooks):
        return None
    for hook in hooks.values():
        hook(module, ())
    plain = kind.__new__(kind)
    nn.Module.__init__(plain)
    own = {"_parameters", "_buffers", "_modules", "_state_dict_hooks", "_load_state_dict_pre_hooks"}
    own |= {"weight", "bias", "_weight_key"}
    vars(plain).update({name: copy.copy(each) for name, each in vars(module).items() if name not in own})
    for key in hooks:
        del torch_private.forward_hooks(plain)[0][key]
    for name, buffer in module._buffers.items():
        if not name.startswith(("weight_", "bias_")):  # a mask, or the vectors of a power iteration
            plain._buffers[name] = buffer
    trained = any(each.requires_grad for each in module.parameters())
    for name in ("weight", "bias"):
        value = getattr(module, name)
        kept = value is None or isinstance(value, nn.Parameter)
        plain._parameters[name] = value if kept else nn.Parameter(value.detach().clone(), trained)
    return plain
