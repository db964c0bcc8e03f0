"""Which layers and norms can be merged, and their values once pruning and parametrizations are applied."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from adderops.conversion import FeatureBatchNorm
from adderops.layers import fusible
from adderops.layers.adder import AdderConv1d, AdderConv2d, AdderLinear
from adderops.layers.fused_adder import Affine

# For each kind of layer, the norm that works on its channels.
_NORMS: dict[type, type] = {
    AdderConv2d: nn.BatchNorm2d,
    AdderConv1d: nn.BatchNorm1d,
    AdderLinear: nn.BatchNorm1d,
    nn.Conv2d: nn.BatchNorm2d,
}
# Hooks that only compute a parameter's value.
REPARAMETRIZING = (BasePruningMethod, WeightNorm, SpectralNorm)


class NormState(NamedTuple):
    """Where a state dict has a norm's running mean and variance, weight and bias."""

    keys: Sequence[str | None]
    eps: float


def is_quiet(module: nn.Module) -> bool:
    """Whether no hook needs the module to be called."""
    hooks = module._forward_pre_hooks
    if not all(isinstance(hook, REPARAMETRIZING) for hook in hooks.values()):
        return False
    bare = nn.Module.__new__(nn.Module)
    vars(bare).update(vars(module), _forward_pre_hooks={})
    return fusible.is_unobserved(bare)


def is_mergeable(layer: Any) -> bool:
    """Statistics that were rounded to 16 bits are past saving, so such a layer is left to say so."""
    return (
        type_before_parametrizations(layer) in _NORMS
        and is_quiet(layer)
        and all(each.dtype in (torch.float32, torch.float64) for each in layer.parameters())
    )


def settled(module: Any) -> Any:
    """A plain module with the same results and attributes. It shares whatever parameters are plain."""
    for hook in module._forward_pre_hooks.values():
        hook(module, ())
    kind: Any = type_before_parametrizations(module)
    plain = kind.__new__(kind)
    nn.Module.__init__(plain)
    skipped = {*vars(plain), "weight", "bias"}
    vars(plain).update(
        {k: copy.copy(v) for k, v in vars(module).items() if k not in skipped and not torch.is_tensor(v)}
    )
    trained = any(each.requires_grad for each in module.parameters())
    for name in ("weight", "bias"):
        value = getattr(module, name)
        kept = value is None or isinstance(value, nn.Parameter)
        plain.register_parameter(name, value if kept else nn.Parameter(value.detach().clone(), trained))
    return plain.eval()


def affine_of_module(norm: Any, layer: Any) -> Affine | None:
    if fusible.is_plain(norm, FeatureBatchNorm) and type_before_parametrizations(layer) is AdderLinear:
        inner = affine_of_module(norm.norm, layer)
        return inner and inner._replace(axis=-1)
    suited = _NORMS[type_before_parametrizations(layer)], nn.SyncBatchNorm
    kind = fusible.standard_type(type_before_parametrizations(norm))
    if kind not in suited or not is_quiet(norm):
        return None
    plain = settled(norm)
    return affine(layer.weight, (norm.running_mean, norm.running_var, plain.weight, plain.bias), norm.eps)


def state_of_module(norm: Any, path: str) -> NormState:
    if isinstance(norm, FeatureBatchNorm):
        return state_of_module(norm.norm, f"{path}.norm")
    names = "running_mean", "running_var", "weight", "bias"
    return NormState([None if getattr(norm, name) is None else f"{path}.{name}" for name in names], norm.eps)


def folded(weight: Tensor, bias: Any, norm: Affine) -> tuple[Tensor, Tensor]:
    """An ordinary convolution's weight and bias, which is 0 if it has none, with the norm in them."""
    scaled = torch.empty_like(weight).copy_(weight * norm.scale[:, None, None, None])
    return scaled, ((bias - norm.mean) * norm.scale + norm.shift).to(weight)


def affine(like: Tensor, state: Sequence[Any], eps: float) -> Affine | None:
    """From a norm's running mean and variance, weight and bias, in float64. None unless each has
    one value for each row of `like`."""
    if state[0] is None or state[1] is None:
        return None
    if any(each is not None and (each.shape != like.shape[:1] or each.dtype.itemsize < 4) for each in state):
        return None
    wide: list[Any] = [None if each is None else each.detach().double() for each in state]
    mean, var, weight, bias = wide
    scale = (var + eps).rsqrt() * (1 if weight is None else weight)
    return Affine(mean, scale, torch.zeros_like(mean) if bias is None else bias)
