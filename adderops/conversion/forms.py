"""The three forms that a layer can have in a converted model, each built from any other."""

import enum
from collections.abc import Callable
from typing import Any

from torch import nn

from adderops.conversion.norms import AnyBatchNorm1d, AnyBatchNorm2d, FeatureBatchNorm
from adderops.layers.adder import AdderConv1d, AdderConv2d, AdderLayer, AdderLinear

ORDINARY_TYPES = (nn.Linear, nn.Conv1d, nn.Conv2d)

_CONV = (
    "in_channels",
    "out_channels",
    "kernel_size",
    "stride",
    "padding",
    "dilation",
    "groups",
    "padding_mode",
)
_Maker = Callable[..., Any]
# By the number of spatial axes: the ordinary layer, the adder layer, their arguments, and a norm to add.
_KINDS: tuple[tuple[_Maker, _Maker, tuple[str, ...], _Maker], ...] = (
    (nn.Linear, AdderLinear, ("in_features", "out_features"), FeatureBatchNorm),
    (nn.Conv1d, AdderConv1d, _CONV, AnyBatchNorm1d),
    (nn.Conv2d, AdderConv2d, _CONV, AnyBatchNorm2d),
)


class Form(enum.StrEnum):
    ORDINARY = "ordinary"
    ADDER = "adder"
    NORMED = "normed"  # nn.Sequential(adder layer, norm)


def form_of(module: nn.Module | None) -> Form | None:
    if type(module) is nn.Sequential and len(module) == 2 and isinstance(module[0], AdderLayer):
        return Form.NORMED
    if isinstance(module, AdderLayer):
        return Form.ADDER
    return Form.ORDINARY if type(module) in ORDINARY_TYPES else None


def build(form: Form, old: Any, weight: nn.Parameter, bias: nn.Parameter | None, **options: Any) -> nn.Module:
    """A layer with the geometry and mode of `old`, on these parameters. Adder layers take the options."""
    ordinary, adder, names, norm = _KINDS[len(getattr(old, "kernel_size", ()))]
    arguments = {name: getattr(old, name) for name in names}
    if form == Form.ORDINARY:
        layer = ordinary(**arguments, bias=False, device="meta")
        layer.weight, layer.bias = weight, bias
        return layer.train(old.training)
    layer = adder(**arguments, bias=False, device="meta", **options)
    layer.weight, layer.bias = weight, bias
    if form == Form.NORMED:
        layer = nn.Sequential(layer, norm(len(weight), device=weight.device, dtype=weight.dtype))
        # A model's forward may read them, as in `x.view(-1, self.fc.in_features)`.
        vars(layer).update(arguments)
    return layer.train(old.training)
