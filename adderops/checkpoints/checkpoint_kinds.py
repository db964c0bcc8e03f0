"""Whether a state was saved from adder layers or ordinary ones, which have the same keys and shapes.

Keys and versions tell for certain. Failing those, a trained BatchNorm's running mean shows which arithmetic
fed it, and failing that, the size of the weights does. Where nothing is decisive the state passes, since a
valid one must never be refused.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from adderops.checkpoints.checkpoint_norms import (
    NARROW,
    Pair,
    has_values,
    is_significant,
    key_of,
    pairings,
    score,
    width,
)
from adderops.layers.form import CENTRED_KEY, AdderModule
from adderops.layers.quantized import QuantizedLayer

_ADDER = AdderModule, QuantizedLayer
# Exactly these, since other projects' adder layers subclass them.
_ORDINARY = nn.Conv1d, nn.Conv2d, nn.Linear


def has_adder_layers(model: nn.Module) -> bool:
    return any(isinstance(module, _ADDER) for module in model.modules())


def mismatch(state: Mapping[str, Any], model: nn.Module, widths: Mapping[str, float]) -> str | None:
    """Why the state, in the model's names, is another kind of layer's. None if it cannot be shown to be."""
    modules = dict(model.named_modules())
    adders = [name for name, module in modules.items() if isinstance(module, _ADDER)]
    ordinary = [name for name, module in modules.items() if type(module) in _ORDINARY]
    versions = {name: each["version"] for name, each in getattr(state, "_metadata", {}).items()}

    def is_marked(name: str) -> bool:
        has_key = key_of(name, CENTRED_KEY) in state or key_of(name, "adder") in state
        return has_key or versions.get(name) == AdderModule._version

    if found := [name for name in ordinary if is_marked(name)]:
        return _describe(found, "an adder layer", "an ordinary layer", "its keys or version show")
    unmarked = [name for name in adders if key_of(name, "weight") in state and not is_marked(name)]
    # Earlier releases gave adder layers version 1, as ordinary ones have. But no file mixes releases.
    is_recent = any(versions.get(name) == AdderModule._version for name in adders)
    if found := [name for name in unmarked if is_recent and versions.get(name) == 1]:
        return _describe(found, "an ordinary layer", "an adder layer", "its version shows")
    reason = "the running mean of the norm after it shows"
    subtracts = False
    for pairs in pairings(state, list(modules)):
        subtracts |= any(
            (pairs[name].mean < pairs[name].bias.clamp_max(0)).all() for name in unmarked if name in pairs
        )
        if found := _multiplied({name: pairs[name] for name in unmarked if name in pairs}):
            return _describe(found, "an ordinary layer", "an adder layer", reason)
        if found := [name for name in ordinary if name in pairs and _is_adders(name, pairs[name], modules)]:
            return _describe(found, "an adder layer", "an ordinary layer", reason)
    if not subtracts and not any(map(is_marked, adders)) and _are_narrow(unmarked, state, widths):
        remedy = " If they are adder weights after all, use model.load_state_dict."
        return (
            _describe(unmarked, "an ordinary layer", "an adder layer", "the size of its weights shows")
            + remedy
        )
    return None


def holds_adder_weights(state: Mapping[str, Any], model: nn.Module, name: str) -> bool:
    """Whether the norm after one ordinary layer shows that."""
    modules = dict(model.named_modules(remove_duplicate=False))
    return any(
        _is_adders(name, each[name], modules) for each in pairings(state, list(modules), [name]) if each
    )


def _is_adders(name: str, pair: Pair, modules: Mapping[str, nn.Module]) -> bool:
    return _subtracted(pair) and not _may_share_its_norm(name, modules, len(pair.mean))


def _describe(names: list[str], stored: str, built: str, reason: str) -> str:
    others = f" The same holds for {len(names) - 1} more." if len(names) > 1 else ""
    return f"{names[0] or 'The model'} is {built}, but was saved from {stored}, as {reason}.{others}"


def _multiplied(pairs: Mapping[str, Pair]) -> list[str]:
    """The layers whose norms measured `sum(x * w)`, if the evidence of all together is decisive.

    A raw adder output never exceeds its bias, but a mean that does may be older than the weights: a model
    can be converted after training. So the means must also rise with the filters' sums, as they do for the
    positive inputs that an activation leaves.
    """
    scores = {}
    for name, (filters, bias, mean, *_) in pairs.items():
        # Adder weights start at a deviation of 1 or more.
        if filters.square().mean() < 0.25 and (mean > bias.clamp_min(0) + 1e-3).any():
            scores[name] = score(filters.sum(1), mean - bias)
    return list(scores) if is_significant(scores.values()) else []


def _are_narrow(names: list[str], state: Mapping[str, Any], widths: Mapping[str, float]) -> bool:
    """Whether the stored weights are a convolution's size, and far from that which the model was given."""
    stored = {name: state[key_of(name, "weight")] for name in names if name in widths}
    narrow = [
        has_values(each) and width(each) < min(NARROW, widths[name] / 4) for name, each in stored.items()
    ]
    return sum(narrow) > 0.9 * len(narrow)


def adder_widths(model: nn.Module) -> dict[str, float]:
    """For `mismatch`, from before the state is loaded."""
    weights = (
        (name, getattr(each, "weight", None))
        for name, each in model.named_modules()
        if isinstance(each, _ADDER)
    )
    return {name: width(weight) for name, weight in weights if has_values(weight)}


def _subtracted(pair: Pair) -> bool:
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
