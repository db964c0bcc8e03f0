"""Lets a fused model load a state in which a layer is still apart from its norm.

Such a state comes from the model that was given to `fuse`, or from a release that merged fewer forms.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from adderops import checkpoint_forms
from adderops.fusion import settling
from adderops.layers.form import CENTRED_KEY
from adderops.layers.fused_adder import Affine, FusedAdder, raw_bias


class Merge(NamedTuple):
    """Its names are relative to the module whose `forward` was rewritten."""

    layer: str
    fused: str  # under the layer
    norm: settling.NormState


@torch.no_grad()
def merge_state(
    merges: Sequence[Merge], module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """A pre-hook of `load_state_dict`. What it cannot complete is left for torch to report."""
    modules, stored = dict(module.named_modules(remove_duplicate=False)), dict(state)
    # A layer's places are numbered in turn, so where one is missing, the others' numbers mean nothing.
    apart = {layer for layer, name, _ in merges if f"{prefix}{layer}.{name}.bias" not in stored}
    _settle_forms(module, stored, prefix, apart)
    for layer, name, (keys, eps) in merges:
        target, own = modules.get(f"{layer}.{name}"), f"{prefix}{layer}."
        if target is None or not (layer in apart or _has_no_norm(stored, f"{own}{name}.")):
            continue
        if not all(key is None or prefix + key in stored for key in keys):
            continue
        norm: list[Any] = [key and stored[prefix + key] for key in keys]
        if not norm[0].is_meta and (affine := settling.affine(norm[0], norm, eps)) is not None:
            merged = _merged(target, stored, own, None if layer in apart else name, affine)
            state |= {f"{own}{name}.{key}": value for key, value in merged.items()}
            if merged and isinstance(target, FusedAdder):
                state.pop(own + "weight", None)
                state.pop(own + CENTRED_KEY, None)


def _settle_forms(module: nn.Module, stored: dict[str, Any], prefix: str, layers: set[str]) -> None:
    """Leaves the form's key with just those of the layers that are centred."""
    modules = dict(module.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False))
    firsts = {prefix + layer: modules.get(f"{prefix}{layer}.fused0") for layer in layers}
    weights = {name: ("weight", each.weight) for name, each in firsts.items() if type(each) is FusedAdder}
    for own, centred in checkpoint_forms.decide(stored, modules, weights).items():
        stored.pop(own + CENTRED_KEY, None)
        if centred:
            stored[own + CENTRED_KEY] = torch.ones(())


def _merged(
    target: nn.Module, stored: dict[str, Any], layer: str, name: str | None, affine: Affine
) -> dict[str, Any]:
    """The target's state, from the layer's own or from that of the place `name`. Empty without either."""
    weight, bias = stored.get(layer + "weight"), stored.get(layer + "bias", 0)
    if isinstance(target, nn.Conv2d):
        if weight is None:
            return {}
        return dict(zip(("weight", "bias"), settling.folded(weight, bias, affine), strict=True))
    if weight is not None and type(target) is FusedAdder:
        merged = {key: stored[layer + key] for key in ("weight", CENTRED_KEY) if layer + key in stored}
        like, bias = weight, raw_bias(weight, stored.get(layer + "bias"), CENTRED_KEY in merged)
    elif place := f"{layer}{name}." if name else _place(stored, layer, affine):
        merged = {
            key: stored[place + key] for key in (*target.state_dict(), CENTRED_KEY) if place + key in stored
        }
        like = stored[place + "bias"]
        bias = like.double() + stored[place + "mean"]
    else:
        return {}
    values = zip(("bias", "mean", "scale", "shift"), (bias - affine.mean, *affine[:3]), strict=True)
    return merged | {key: value.to(like) for key, value in values}


def _place(stored: dict[str, Any], layer: str, affine: Affine) -> str | None:
    """The prefix of the stored place with this norm, or else of the first, which ran the unmerged calls."""
    places: list[str] = []
    while all(f"{layer}fused{len(places)}.{key}" in stored for key in ("bias", "mean")):
        places.append(f"{layer}fused{len(places)}.")
    same = [each for each in places if torch.equal(stored[each + "mean"].double(), affine.mean)]
    return next(iter(same or places), None)


def _has_no_norm(state: dict[str, Any], fused: str) -> bool:
    """As `quantize` leaves a layer that `fuse` did not merge."""
    neutral = {"mean": 0, "scale": 1, "shift": 0}
    return all(
        fused + name in state and (state[fused + name] == value).all() for name, value in neutral.items()
    )
