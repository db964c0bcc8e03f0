"""The state dicts of fused and quantized models of 0.2.0.

An adder layer `L` had a *place* `L.fused0`, `L.fused1`, ... for each call at which it was merged with a norm.
A place held the norm as `mean`, `scale` and `shift`, a `bias` that lacked that mean, and the layer's `weight`
or its `weight_levels` and `grid`. The norm kept its own keys too, but lost their precision in 16 bits.
"""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from adderops import torch_private
from adderops.inference.tracing import Sealed
from adderops.layers.quantized import QuantizedLayer
from adderops.migrations.ghost_programs import Reader, programs_of

State = dict[str, Any]
Place = dict[str, Tensor]

_PLACE_KEY = re.compile(r"((?:.*\.)?)fused(\d+)\.(weight|bias|mean|scale|shift|weight_levels|grid)")


def accept_released_states(model: nn.Module) -> None:
    if _upgrade not in torch_private.load_state_pre_hooks(model).values():
        torch_private.register_first_load_hook(model, _upgrade)  # a converted model's must see today's keys


def _named_modules(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    module = module.source if isinstance(module, Sealed) else module
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _named_modules(child, f"{prefix}{name}.")


@torch.no_grad()
def _upgrade(model: nn.Module, state: State, prefix: str, *rest: Any) -> None:
    modules, errors = dict(_named_modules(model, prefix)), rest[-1]
    for name, module in modules.items():
        for part, layers in programs_of(module).items() if _may_have_programs(state, name) else ():
            try:
                _unpack(
                    state,
                    name + part,
                    layers,
                    {each: key for key, each in modules.items() if key.startswith(name)},
                )
            except ValueError as error:
                errors.append(
                    f"{name + part}dense is from a fused Ghost module of another architecture: {error}"
                )
    merged = dict[str, dict[int, Place]]()
    for key in state:
        if key.startswith(prefix) and (match := _PLACE_KEY.fullmatch(key)):
            merged.setdefault(match[1], {}).setdefault(int(match[2]), {})[match[3]] = state[key]
    for name, places in merged.items():
        if f"{name}fused0.offset" not in state:  # which only today's quantized layers have
            _unmerge(state, name, places, modules)


def _may_have_programs(state: State, prefix: str) -> bool:
    return f"{prefix}dense" in state or f"{prefix}0.dense" in state


def _unpack(state: State, prefix: str, layers: list[Any], names: Mapping[nn.Module, str]) -> None:
    """The norms were folded, so each becomes one that only adds the bias."""
    if f"{prefix}dense" not in state or f"{prefix}fine" not in state:
        return
    reader, found = Reader(state[f"{prefix}dense"], state[f"{prefix}fine"]), {}
    for layer, norm, is_depthwise in layers:
        weight, bias = reader.layer(layer.weight.shape, is_depthwise)
        found[f"{names[layer]}weight"] = weight
        if layer.bias is not None:
            found[f"{names[layer]}bias"], bias = bias, torch.zeros_like(bias)
        if hasattr(norm, "running_mean"):
            values = norm_state(-bias, torch.ones_like(bias), torch.zeros_like(bias), norm.eps, norm.affine)
            found |= {names[norm] + key: value for key, value in (norm.state_dict() | values).items()}
    if not reader.is_finished():
        raise ValueError("it has too many weights")
    del state[f"{prefix}dense"], state[f"{prefix}fine"]
    state |= found


def norm_state(mean: Tensor, scale: Tensor, shift: Tensor, eps: float, is_affine: bool) -> State:
    """That of a norm which gives `(x - mean) * scale + shift`."""
    if not is_affine:
        return {"running_mean": mean, "running_var": scale.square().reciprocal() - eps}
    return {
        "running_mean": mean,
        "running_var": torch.full_like(mean, 1 - eps),
        "weight": scale,
        "bias": shift,
    }


def is_neutral(place: Place) -> bool:
    """As that of a quantized layer that was merged with nothing."""
    return not (place["mean"].any() or place["shift"].any() or (place["scale"] != 1).any())


def widest(name: str, places: Mapping[int, Place]) -> Place:
    """A quantized layer now has one range for all its calls."""
    if "grid" not in places[0] or len(places) == 1:
        return places[0]
    warnings.warn(
        f"{name} was quantized apart for each of its {len(places)} calls, and now takes the widest of those "
        "ranges for all. Quantize the float model again to fit one range to all calls",
        stacklevel=2,
    )
    return min((each for each in places.values() if "grid" in each), key=lambda each: each["grid"][0].item())


def _unmerge(state: State, layer: str, places: Mapping[int, Place], modules: Mapping[str, nn.Module]) -> None:
    keys = list(state)
    start = keys.index(f"{layer}fused{min(places)}.{next(iter(places[min(places)]))}")
    for index, place in places.items():
        for name in place:
            del state[f"{layer}fused{index}.{name}"]
    if (
        not {"bias", "mean", "scale", "shift"} <= places.get(0, {}).keys()
    ):  # a convolution with its norm folded in
        return
    own = widest(layer.removesuffix("."), places)
    is_quantized, is_paired = "grid" in own, False
    for place in places.values():
        # Nothing names a place's norm, but its mean is a copy of that norm's.
        norm = None if is_neutral(place) else _norm_with(state, keys[start:] + keys[:start], place["mean"])
        if norm is not None and (is_quantized or state[f"{norm}running_mean"].dtype.itemsize == 2):
            eps, is_affine = getattr(modules.get(norm), "eps", 1e-5), f"{norm}weight" in state
            values = norm_state(place["mean"], place["scale"], place["shift"], eps, is_affine)
            state |= {norm + key: value for key, value in values.items()}
        is_paired |= place is own and norm is not None
    if not is_quantized:
        state[f"{layer}weight"] = own["weight"]
        if f"{layer}bias" in state and state[f"{layer}bias"].dtype.itemsize == 2:
            state[f"{layer}bias"] = own["bias"] + own["mean"]
        return
    names = "weight_levels", "grid", "bias", *(() if is_paired else ("scale", "shift"))
    state |= {f"{layer}fused0.{name}": own[name] for name in names} | {f"{layer}fused0.offset": own["mean"]}
    module = modules.get(layer)
    kept = module._parameters if isinstance(module, QuantizedLayer) else {}
    if "weight" in own and "weight" in kept:
        state[f"{layer}weight"] = own["weight"]
    if "bias" not in kept:
        state.pop(f"{layer}bias", None)


def _norm_with(state: State, keys: list[str], mean: Tensor) -> str | None:
    for key in keys:
        if not key.endswith("running_mean") or (stored := state[key]).shape != mean.shape:
            continue
        if torch.allclose(stored.double(), mean.to(stored).double(), rtol=2 * torch.finfo(stored.dtype).eps):
            return key.removesuffix("running_mean")
    return None
