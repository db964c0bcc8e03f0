"""Lets a fused model load a state in which a layer is still apart from its norm.

Such a state comes from the model that was given to `fuse`, or from a release that merged fewer forms.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from adderops.fusion import settling
from adderops.layers.fused_adder import FusedAdder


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
    modules = dict(module.named_modules(remove_duplicate=False))
    for layer, name, (keys, eps) in merges:
        target = modules.get(f"{layer}.{name}")
        if target is not None and all(key is None or prefix + key in state for key in keys):
            norm = [key and state[prefix + key] for key in keys]
            _merge(target, state, f"{prefix}{layer}.", f"{prefix}{layer}.{name}.", norm, eps)


def _merge(
    target: nn.Module, state: dict[str, Any], layer: str, fused: str, norm: list[Any], eps: float
) -> None:
    like: Tensor = norm[0]
    if like.is_meta or (affine := settling.affine(like, norm, eps)) is None:
        return
    bias = state.get(layer + "bias", 0)
    if isinstance(target, nn.Conv2d):
        if fused + "weight" not in state and layer + "weight" in state:
            state[fused + "weight"], state[fused + "bias"] = settling.folded(
                state[layer + "weight"], bias, affine
            )
        return
    if type(target) is FusedAdder and fused + "weight" not in state and layer + "weight" in state:
        state[fused + "weight"] = state.pop(layer + "weight")
    elif _has_no_norm(state, fused):
        bias = state[fused + "bias"]
    else:
        return
    for name, value in zip(
        ("bias", "mean", "scale", "shift"), (bias - affine.mean, *affine[:3]), strict=True
    ):
        state[fused + name] = value.to(like)


def _has_no_norm(state: dict[str, Any], fused: str) -> bool:
    """As `quantize` leaves a layer that `fuse` did not merge."""
    neutral = {"mean": 0, "scale": 1, "shift": 0}
    return all(
        fused + name in state and (state[fused + name] == value).all() for name, value in neutral.items()
    )
