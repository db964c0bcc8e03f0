"""Changes the structure of a fused or quantized model, for a migration: it is taken apart and fused again.

Only the structure comes through. The values are those of the state that is loaded next.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from adderops.conversion import forms
from adderops.inference import precision, preparation, tracing
from adderops.layers.quantized import QuantizedAdder, QuantizedLayer
from adderops.rewriting import rewrite


def is_fused(model: nn.Module) -> bool:
    return isinstance(vars(model).get("forward"), tracing.OwnForward)


@torch.no_grad()
def refitted(
    model: nn.Module, change: Callable[[nn.Module], None], layers: Collection[str], state: Mapping[str, Any]
) -> nn.Module:
    """`change` replaces the `layers` of the unfused model. Those that `state` has quantized become so."""

    def is_changing(name: str) -> bool:
        return name in layers or name.removesuffix(".0") in layers

    def unquantized(name: str, layer: Any) -> nn.Module | None:
        if not (isinstance(layer, QuantizedLayer) and is_changing(name)):
            return None
        filters, channels, *_ = layer.fused0.weight_levels.shape
        weight = layer.fused0.bias.new_zeros(filters, channels, *getattr(layer, "kernel_size", ()))
        bias = nn.Parameter(weight.new_zeros(filters)) if layer.has_bias else None
        return forms.build(forms.Form.ADDER, layer, nn.Parameter(weight), bias)

    def quantized(name: str, layer: Any) -> nn.Module | None:
        levels = state.get(f"{name}.fused0.weight_levels")
        if levels is None or not preparation.is_fused_layer(layer):
            return None
        holder, zeros = QuantizedLayer(layer), layer.weight.new_zeros(len(levels))
        holder.fused0 = QuantizedAdder(
            holder, levels.to(zeros.device, copy=True), zeros.new_ones(3), zeros, None
        )
        return holder

    forwards = (vars(each).get("forward") for each in model.modules())
    narrow = next((each.dtype for each in forwards if isinstance(each, precision.Narrowing)), None)
    model = rewrite(tracing.without_plans(model.float() if narrow else model), [unquantized])
    change(model)
    model = preparation.with_plans(rewrite(preparation.with_fused_layers(model), [quantized]))
    return model.to(narrow) if narrow else model


def become(model: nn.Module, other: nn.Module) -> None:
    """Makes `model` a copy of `other`, in place."""
    state = copy.deepcopy(vars(other), {id(other): model})
    vars(model).clear()
    vars(model).update(state)
