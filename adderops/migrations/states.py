"""The state dicts of fused and quantized models of 0.2.0.

An adder layer `L` had a *place* `L.fused0`, `L.fused1`, ... for each call at which it was merged with a norm.
A place held the norm as `mean`, `scale` and `shift`, a `bias` that lacked that mean, and the layer's `weight`
or its `weight_levels` and `grid`. The norm kept its own keys too, but lost their precision in 16 bits.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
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
        for part, layers in programs_of(module).items():
            try:
                _unpack(state, name + part, layers, _named_modules(module, name))
            except ValueError as error:
                errors.append(f"{name + part}dense is from a Ghost module of another architecture: {error}")
    merged = dict[str, dict[int, Place]]()
    for key in state:
        if key.startswith(prefix) and (match := _PLACE_KEY.fullmatch(key)):
            merged.setdefault(match[1], {}).setdefault(int(match[2]), {})[match[3]] = state[key]
    for name, places in merged.items():
        if f"{name}fused0.offset" not in state:  # which only today's quantized layers have
            _unmerge(state, name, places, modules)


def _unpack(
    state: State, prefix: str, layers: Iterable[Any], modules: Iterable[tuple[str, nn.Module]]
) -> None:
    """The norms were folded, so each becomes one that only adds the bias."""
    if f"{prefix}dense" not in state or f"{prefix}fine" not in state:
        return
    names = {module: name for name, module in modules}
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


def _unmerge(state: State, layer: str, places: Mapping[int, Place], modules: Mapping[str, nn.Module]) -> None:
    for index, place in places.items():
        for name in place:
            del state[f"{layer}fused{index}.{name}"]
    if "mean" not in places.get(0, {}):  # a copy of a convolution, with its norm folded in
        return
    own = places[0]
    for index, place in places.items():
        norm = None if is_neutral(place) else _norm_of(place, layer, state, modules)
        if "grid" in place:
            _as_quantized(state, f"{layer}fused{index}.", place)
        # A quantized layer's norm has its variance folded in, and a 16-bit one has lost its values.
        if norm is not None and ("grid" in place or state[f"{norm}running_mean"].dtype.itemsize == 2):
            eps, is_affine = getattr(modules.get(norm), "eps", 1e-5), f"{norm}weight" in state
            values = norm_state(place["mean"], place["scale"], place["shift"], eps, is_affine)
            state |= {norm + key: value for key, value in values.items()}
    module = modules.get(layer)
    kept = module._parameters if isinstance(module, QuantizedLayer) else {}
    if "weight" in own and ("grid" not in own or "weight" in kept):
        state[f"{layer}weight"] = own["weight"]
    if "grid" in own and "bias" not in kept:
        state.pop(f"{layer}bias", None)
    elif "grid" not in own and f"{layer}bias" in state and state[f"{layer}bias"].dtype.itemsize == 2:
        state[f"{layer}bias"] = own["bias"] + own["mean"]


def _as_quantized(state: State, prefix: str, place: Place) -> None:
    """Only a place without a norm keeps its scale and shift. `F.batch_norm` may read buffers of any name."""
    has_norm = any(_is_copy(each, place["mean"]) for key, each in state.items() if ".fused" not in f".{key}")
    names = (
        "weight_levels",
        "grid",
        "bias",
        *(("scale", "shift") if is_neutral(place) or not has_norm else ()),
    )
    state |= {prefix + name: place[name] for name in names} | {f"{prefix}offset": place["mean"]}


def _norm_of(place: Place, layer: str, state: State, modules: Mapping[str, nn.Module]) -> str | None:
    """The prefix of the place's norm. Nothing names it, but the place's values are copies of the norm's."""
    means = (key for key in state if key.endswith("running_mean") and _is_copy(state[key], place["mean"]))
    found = [key.removesuffix("running_mean") for key in means]
    paired = getattr(getattr(modules.get(layer), "fused0", None), "norm", None)

    def is_alike(norm: str) -> bool:
        eps = getattr(modules.get(norm), "eps", 1e-5)
        scale = state.get(f"{norm}weight", 1) / (state[f"{norm}running_var"] + eps).sqrt()
        shift = state.get(f"{norm}bias", torch.zeros_like(scale))
        return _is_copy(scale, place["scale"]) and _is_copy(shift, place["shift"])

    # Untrained norms share their mean. Of those that are alike in all, any will do.
    best = [each for each in found if is_alike(each)] or found
    chosen = [each for each in best if modules.get(each) is paired] or best
    if len(chosen) > 1 and not is_alike(chosen[0]):
        raise RuntimeError(
            f"cannot tell which of {chosen} is the norm that {layer}fused0 holds a changed copy of"
        )
    return next(iter(chosen), None)


def _is_copy(stored: Any, value: Tensor) -> bool:
    """Up to the rounding of what is stored."""
    if not (isinstance(stored, Tensor) and stored.is_floating_point() and stored.shape == value.shape):
        return False
    return torch.allclose(stored.double(), value.to(stored).double(), rtol=4 * torch.finfo(stored.dtype).eps)
