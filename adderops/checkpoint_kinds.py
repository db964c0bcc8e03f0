"""Whether a state was saved from adder layers or ordinary ones, which have the same keys and shapes.

Keys and versions tell for certain. Failing those, a trained BatchNorm's running mean shows which arithmetic
fed it. Where nothing is decisive the state passes, since a valid one must never be refused.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from adderops.layers.form import CENTRED_KEY, AdderModule
from adderops.layers.fused_adder import MergedAdder

_ADDER = AdderModule, MergedAdder
# Exactly these, since other projects' adder layers subclass them.
_ORDINARY = nn.Conv1d, nn.Conv2d, nn.Linear
# Standard scores above this arise by chance once in 30,000 times.
_SIGNIFICANT = 4
# Fewer channels show no pattern.
_LEAST_CHANNELS = 4


class _Pair(NamedTuple):
    """A layer's stored values, and those of the norm that seems to follow it."""

    filters: Tensor  # one in each row
    bias: Tensor
    mean: Tensor
    variance: Tensor


def has_adder_layers(model: nn.Module) -> bool:
    return any(isinstance(module, _ADDER) for module in model.modules())


def mismatch(state: Mapping[str, Any], model: nn.Module) -> str | None:
    """Why the state, in the model's names, is another kind of layer's. None if it cannot be shown to be."""
    modules = dict(model.named_modules())
    adders = [name for name, module in modules.items() if isinstance(module, _ADDER)]
    ordinary = [name for name, module in modules.items() if type(module) in _ORDINARY]
    versions = {name: each["version"] for name, each in getattr(state, "_metadata", {}).items()}

    def is_marked(name: str) -> bool:
        has_key = _key(name, CENTRED_KEY) in state or _key(name, "adder") in state
        return has_key or versions.get(name) == AdderModule._version

    if found := [name for name in ordinary if is_marked(name)]:
        return _describe(found, "an adder layer", "an ordinary layer", "its keys or version show")
    unmarked = [name for name in adders if _key(name, "weight") in state and not is_marked(name)]
    # Earlier releases gave adder layers version 1, as ordinary ones have. But no file mixes releases.
    is_recent = any(versions.get(name) == AdderModule._version for name in adders)
    if found := [name for name in unmarked if is_recent and versions.get(name) == 1]:
        return _describe(found, "an ordinary layer", "an adder layer", "its version shows")
    reason = "the running mean of the norm after it shows"
    for pairs in _pairings(state, list(modules)):
        if found := _multiplied({name: pairs[name] for name in unmarked if name in pairs}):
            return _describe(found, "an ordinary layer", "an adder layer", reason)
        found = [name for name in ordinary if name in pairs and _subtracted(pairs[name])]
        if found := [name for name in found if not _may_share_its_norm(name, modules, len(pairs[name].mean))]:
            return _describe(found, "an adder layer", "an ordinary layer", reason)
    return None


def _describe(names: list[str], stored: str, built: str, reason: str) -> str:
    others = f" The same holds for {len(names) - 1} more." if len(names) > 1 else ""
    return f"{names[0] or 'The model'} is {built}, but was saved from {stored}, as {reason}.{others}"


def _key(module: str, leaf: str) -> str:
    return f"{module}.{leaf}" if module else leaf


def _pairings(state: Mapping[str, Any], modules: list[str]) -> Iterator[dict[str, _Pair]]:
    """Two guesses at each layer's norm: the next module that has a state, and bn2 or norm2 beside conv2."""
    owners = {key.rpartition(".")[0] for key in state}
    names = [name for name in modules if name in owners]
    norms = {_place(name): name for name in names if _key(name, "running_mean") in state}
    for guess in (itertools.pairwise(names), ((name, norms.get(_place(name))) for name in names)):
        yield {layer: pair for layer, norm in guess if norm and (pair := _pair(state, layer, norm))}


def _place(name: str) -> tuple[str, str]:
    parent, _, leaf = name.rpartition(".")
    return parent, re.sub(r"\D", "", leaf)


def _pair(state: Mapping[str, Any], layer: str, norm: str) -> _Pair | None:
    weight: Any = state.get(_key(layer, "weight"))
    if not isinstance(weight, Tensor) or weight.dim() < 2 or len(weight) < _LEAST_CHANNELS:
        return None
    vectors: list[Any] = [state.get(_key(layer, "bias"), torch.zeros(len(weight)))]
    vectors += [state.get(_key(norm, leaf)) for leaf in ("running_mean", "running_var")]
    if not all(isinstance(each, Tensor) and each.shape == weight.shape[:1] for each in vectors):
        return None
    values = [weight.flatten(1), *vectors]
    if not all(type(each) in (Tensor, nn.Parameter) and each.is_floating_point() for each in values):
        return None  # sharded or quantized
    return _Pair(*(each.detach().float() for each in values))


def _multiplied(pairs: Mapping[str, _Pair]) -> list[str]:
    """The layers whose norms measured `sum(x * w)`, if the evidence of all together is decisive.

    A raw adder output never exceeds its bias, but a mean that does may be older than the weights: a model
    can be converted after training. So the means must also rise with the filters' sums, as they do for the
    positive inputs that an activation leaves.
    """
    scores = {}
    for name, (filters, bias, mean, _) in pairs.items():
        # Adder weights start at a deviation of 1 or more.
        if filters.square().mean() < 0.25 and (mean > bias.clamp_min(0) + 1e-3).any():
            correlation = torch.corrcoef(torch.stack([filters.sum(1), mean - bias]))[0, 1]
            fisher = correlation.nan_to_num().clamp(-0.9999, 0.9999).atanh().item()
            scores[name] = fisher * math.sqrt(len(mean) - 3)
    return list(scores) if sum(scores.values()) > _SIGNIFICANT * math.sqrt(len(scores)) else []


def _subtracted(pair: _Pair) -> bool:
    """Whether the norm measured `-sum(abs(x - w))`.

    Every channel then lies many deviations below zero, by a like multiple of `sum(abs(w))`. A convolution
    does that only with filters of one sign.
    """
    depth, size = pair.bias.clamp_max(0) - pair.mean, pair.filters.abs().sum(1)
    multiple = depth / size
    return bool(
        multiple.min() > max(0.05, multiple.median().item() / 2)
        and (depth / pair.variance.sqrt()).median() > 3
        and (pair.filters.sum(1).abs() / size).median() < 0.5
    )


def _may_share_its_norm(name: str, modules: Mapping[str, nn.Module], channels: int) -> bool:
    """As in `norm(adder(x) + conv(x))`. Only in a Sequential does the order of the modules rule that out."""
    if type(modules[name.rpartition(".")[0]]).forward is nn.Sequential.forward:
        return False
    weights = (
        getattr(module, "weight", None) if isinstance(module, _ADDER) else module._parameters.get("adder")
        for module in modules.values()
    )
    return any(weight is not None and len(weight) == channels for weight in weights)
