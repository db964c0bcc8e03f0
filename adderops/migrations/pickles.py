"""The classes that pickles of 0.2.0 name. Each turns into today's module as it is loaded."""

import sys
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from adderops.inference import precision
from adderops.inference.forward import PlannedForward
from adderops.inference.frozen import Frozen
from adderops.layers import adder, fused_adder
from adderops.layers.quantized import QuantizedAdder, QuantizedLayer
from adderops.migrations import states
from adderops.migrations.ghost_programs import Program


class _FusedGhost(nn.Module):
    def __setstate__(self, state: dict[str, Any]) -> None:
        frozen = Frozen(Program(state["program"], **state["_buffers"]))
        _become(self, frozen, state)
        self.__setstate__(self.__getstate__())  # which gives it a number of its own
        states.accept_released_states(self)


class _MergedAdder(nn.Module):
    """An adder layer's attributes and bias, with its places as children."""

    fused0: Any

    def __setstate__(self, state: dict[str, Any]) -> None:
        children = list(state["_modules"].values())
        places = {index: each._parameters | each._buffers for index, each in enumerate(children)}
        own, bias = places[0], state["_parameters"]["bias"]
        layer: Any = nn.Module()
        vars(layer).update(
            state, _parameters={"weight": own.get("weight"), "bias": bias}, _modules={}, centred=False
        )
        raw_bias, is_alone = own["bias"].double() + own["mean"], isinstance(self, _LoneAdder)
        if "grid" in own:
            _become(self, QuantizedLayer(layer), state)
            for index, place in places.items():
                self.add_module(f"fused{index}", _quantized(self, place, None))
            if is_alone:
                self.fused0.scale, self.fused0.shift = own["scale"], own["shift"]
            if "weight" in own:
                self.register_parameter("weight", children[0].weight)
            # Code may read it, but today's states lack it.
            self.register_buffer("bias", None if bias is None else bias.detach(), persistent=False)
        else:
            layer.__class__ = (adder.AdderLinear, adder.AdderConv1d, adder.AdderConv2d)[
                own["weight"].dim() - 2
            ]
            _become(self, layer, state)
            self.fused0 = fused_adder.FusedAdder(self)
            if bias is not None and bias.dtype.itemsize == 2:
                self.bias = nn.Parameter(raw_bias.to(own["weight"]), bias.requires_grad)
        precision.protect(self)
        if is_alone:
            states.accept_released_states(self)
        else:  # pickle builds the module that merged this one next, which restores the norms from these
            vars(self)["_places"] = places, children[0].dtype


class _Merge(NamedTuple):
    layer: str
    place: str
    norm: Any  # the names of its mean, variance, weight and bias, and its eps


class _Rewired(nn.Module):
    """A module whose `forward` was generated code, and whose loading hook lists what that code merged."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = vars(self).pop("_base", nn.Sequential)
        for name in ("_calls", "_inside", "_outline"):
            state.pop(name, None)
        hooks = state["_load_state_dict_pre_hooks"]
        ours = [key for key, each in hooks.items() if getattr(each.hook, "func", None) is _merge_state]
        merges = [merge for key in ours for merge in hooks.pop(key).hook.args[0]]
        self.__setstate__(state)
        for merge in merges:
            _unmerge(self, merge)
        self.forward = PlannedForward(self)
        states.accept_released_states(self)


def _unmerge(module: nn.Module, merge: _Merge) -> None:
    layer: Any = module.get_submodule(merge.layer)
    if isinstance(layer, nn.Conv2d):  # the place was a copy with the norm folded in
        layer._modules.pop(merge.place, None)
        return
    (places, dtype), (keys, eps) = layer._places, merge.norm
    place = places[int(merge.place.removeprefix("fused"))]
    if "grid" not in place and dtype.itemsize > 2:
        return
    values = states.norm_state(place["mean"], place["scale"], place["shift"], eps, keys[2] is not None)
    for key, value in zip(keys, values.values(), strict=False):
        path, _, name = key.rpartition(".")
        norm = module.get_submodule(path)
        getattr(norm, name).data = value.clone()
        if name in norm._parameters:
            getattr(norm, name).requires_grad_(False)
    if isinstance(norm, precision.NORMS):
        precision.protect(norm)
        if dtype.itemsize == 2:
            norm.to(dtype)
        if "grid" in place and norm.affine:
            layer.add_module(merge.place, _quantized(layer, place, norm))


def _quantized(layer: nn.Module, place: states.Place, norm: nn.Module | None) -> QuantizedAdder:
    raw_bias = place["bias"].double() + place["mean"]
    return QuantizedAdder(layer, place["weight_levels"], place["grid"], raw_bias, norm)


def _become(module: nn.Module, other: nn.Module, state: dict[str, Any]) -> None:
    module.__class__ = type(other)
    vars(module).update(vars(other) | {name: each for name, each in state.items() if "hook" in name})


def _blank(base: type, *_generated: Any) -> nn.Module:
    module = _Rewired.__new__(_Rewired)
    vars(module)["_base"] = base
    return module


def _merge_state(*_: Any) -> None:
    """Only marks the hook that `_Rewired` takes apart."""


class _LoneAdder(_MergedAdder):
    """A quantized layer that was merged with nothing."""


def _tuple(*fields: str) -> type:
    return NamedTuple("Released", [(name, Any) for name in fields])  # type: ignore[return-value]


_NAMES: dict[str, dict[str, Any]] = {
    "adderops.fusion": {},
    "adderops.fusion.loading": {"Merge": _Merge, "merge_state": _merge_state},
    "adderops.fusion.settling": {"NormState": _tuple("keys", "eps")},
    "adderops.layers.fused_adder": {"MergedAdder": _MergedAdder, "LoneAdder": _LoneAdder},
    "adderops.layers.fused_ghost": {"FusedGhost": _FusedGhost},
    "adderops.layers.pooling": {"FusedMaxPool2d": nn.MaxPool2d},
    "adderops.layers.rewired": {"_blank": _blank},
    "adderops.layers.quantized_sequential": {
        "Call": _tuple("layer", "source", "residual"),
        "QuantizedSequential": _Rewired,
        "_blank": lambda blank, recipe: blank(*recipe),
    },
}
for _module, _members in _NAMES.items():
    vars(sys.modules.setdefault(_module, ModuleType(_module))).update(_members)
