"""The unit that every model family is built from: a layer of the chosen kind, its norm and its activation."""

from typing import Any

from torch import nn

from adderops.layers.adder import AdderConv2d, AdderLinear
from adderops.layers.ghost import GhostModule
from adderops.layers.norms import StableBatchNorm1d, StableBatchNorm2d

LAYERS = ("adder", "conv", "ghost")

Unit = tuple[nn.Module, nn.Module, nn.Module]


def conv_unit(
    layer: str,
    in_channels: int,
    channels: int,
    size: int,
    stride: int = 1,
    *,
    groups: int = 1,
    padded: bool = True,
    relu: bool = True,
) -> Unit:
    """A Ghost module holds its own norms and activations, so identities follow it."""
    _check(layer)
    options: dict[str, Any] = {"padding": size // 2 if padded else 0, "groups": groups, "bias": False}
    if layer == "ghost":
        ghost = GhostModule(
            in_channels,
            channels,
            size,
            stride=stride,
            act_layer=nn.ReLU if relu else None,
            primary_layer=lambda *shape, **keywords: nn.Conv2d(*shape, **keywords | options),
        )
        return ghost, nn.Identity(), nn.Identity()
    conv, norm = (AdderConv2d, StableBatchNorm2d) if layer == "adder" else (nn.Conv2d, nn.BatchNorm2d)
    return conv(in_channels, channels, size, stride, **options), norm(channels), _activation(relu)


def linear_unit(layer: str, in_features: int, features: int, *, relu: bool = True) -> Unit:
    """A Ghost module needs maps to filter, so a Ghost network's linear layers are ordinary."""
    _check(layer)
    linear, norm = (AdderLinear, StableBatchNorm1d) if layer == "adder" else (nn.Linear, nn.BatchNorm1d)
    return linear(in_features, features, bias=False), norm(features), _activation(relu)


def _activation(relu: bool) -> nn.Module:
    return nn.ReLU(inplace=True) if relu else nn.Identity()


def _check(layer: str) -> None:
    if layer not in LAYERS:
        raise ValueError(f"layer must be one of {LAYERS}, got {layer!r}")
