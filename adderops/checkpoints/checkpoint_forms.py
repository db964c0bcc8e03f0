"""Which form each adder layer has in a state, whose entries a user may have merged, dropped or edited.

As saved, a centred layer's state has the key `centred_form` and a raw one's does not. Three things show when
that no longer holds:

- The key's value is the mean of its weight, so it names the weight that it belongs to. Being linear, that
  survives averaging. A value of 1 vouches for any weight, and one of 0 declares the layer raw.
- Both tensors carry an attribute, which survives `torch.save`, deep copies and the loss of the key.
- The running mean of the norm after the layer was measured in one of the forms.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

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

CENTRED_KEY = "centred_form"

_TAG = "_adderops_centred"
# Of a weight's mean, in units of its standard error: what float32 arithmetic, a 16-bit cast and an edit such
# as an average of the parameters alone leave. Unrelated weights differ by 1.4.
_EXACT, _ROUNDED, _EDITED = 1e-3, 0.05, 0.25
# The share of a 16-bit number that a few roundings may change.
_ROUNDING = 1 / 64
# A distance between two weights that training from the same start does not reach soon.
_UNRELATED = 0.7


def sign(state: dict[str, Any], prefix: str, key: str, weight: Tensor) -> None:
    """Never waits for a GPU, since an average of weights may take a state at every step."""
    if has_values(weight):
        state[prefix + CENTRED_KEY] = _signature(weight)
        for each in (state[prefix + CENTRED_KEY], state.get(prefix + key)):
            if each is not None:
                setattr(each, _TAG, True)


def declares_centred(entry: Any) -> bool:
    """For an entry, or None, whose weight cannot be compared with it."""
    return entry is not None and not (has_values(entry) and not entry.any())


def _signature(weight: Tensor) -> Tensor:
    return weight.detach().mean(dtype=torch.promote_types(weight.dtype, torch.float32))


def is_own(stored: Any, own: Any, by_value: bool = False) -> bool:
    """Whether an entry is the model's own tensor or a copy. Constants, as in a new norm, prove no copy."""
    if not all(type(each) in (Tensor, nn.Parameter) and not each.is_meta for each in (stored, own)):
        return False
    if stored.shape != own.shape or stored.data_ptr() == own.data_ptr():
        return stored.shape == own.shape
    return (by_value or bool((own != own.flatten()[:1]).any())) and torch.equal(stored.to(own), own)


class _Layer(NamedTuple):
    stored: Tensor
    own: Tensor
    entry: Any  # under the form's key

    @property
    def is_tagged(self) -> bool:
        return _TAG in vars(self.stored)

    @property
    def is_replaced(self) -> bool:
        """Whether the weight is another tensor than the one that was saved with the entry."""
        return _TAG in vars(self.entry) and not self.is_tagged

    @property
    def is_unchanged(self) -> bool:
        return torch.equal(self.stored, self.own.to(self.stored))

    @property
    def has_the_models_entry(self) -> bool:
        return has_values(self.own) and _signature(self.own).item() == self.entry.item() != 0

    @property
    def distance(self) -> float:
        """From the model's weight, relative to their size. About 1 if they are unrelated."""
        stored, own = self.stored.detach().float(), self.own.detach().to(self.stored.device, torch.float32)
        return width(stored - own) / (math.hypot(width(stored), width(own)) or 1)

    def fits(self, tolerance: float) -> bool:
        """Whether the entry is this weight's."""
        found, error = _signature(self.stored).item(), width(self.stored) / math.sqrt(self.stored.numel())
        rounding = abs(found) * (_ROUNDING if tolerance > _EXACT else 1e-5)
        return not abs(found - self.entry.item()) > tolerance * error + rounding


def decide(
    state: Mapping[str, Any], modules: Mapping[str, nn.Module], weights: Mapping[str, tuple[str, Tensor]]
) -> dict[str, bool]:
    """Whether each layer is centred, by its prefix. Where a layer is left out, `declares_centred` tells.

    `weights` has the key and the present value of each adder layer's weight.
    """
    layers = {}
    for name, (key, own) in weights.items():
        stored, entry = state.get(key_of(name, key)), state.get(key_of(name, CENTRED_KEY))
        is_readable = entry is None or (has_values(entry) and entry.numel() == 1)
        if is_readable and isinstance(stored, Tensor) and has_values(stored) and stored.shape == own.shape:
            layers[name] = _Layer(stored, own, entry)
    evidence = _Evidence(state, modules, layers)
    forms, doubtful = {}, {}
    for name, layer in layers.items():
        if layer.entry is None:
            forms[name] = layer.is_tagged and (bool(modules[name].centred) or not evidence.stays(name))
        elif layer.has_the_models_entry:
            if layer.is_unchanged and not layer.is_replaced:
                forms[name] = True
            else:
                doubtful[name] = layer
        elif layer.fits(_EXACT) or abs(layer.entry.item() - 1) < _ROUNDING:
            forms[name] = True
        elif layer.entry.item() == 0 and not layer.fits(_ROUNDED):
            forms[name] = False
        else:
            doubtful[name] = layer
    # One mean may fit by chance, so all inexact entries stand or fall together.
    if any(map(_is_stale, doubtful.values())):
        forms |= _resolved(doubtful, evidence)
    else:
        forms |= dict.fromkeys(doubtful, True)
    unkeyed = [name for name in forms if not forms[name] and (name in doubtful or layers[name].entry is None)]
    forms |= dict.fromkeys(evidence.centred_among(unkeyed), True)
    return {key_of(name, ""): centred for name, centred in forms.items()}


def _is_stale(layer: _Layer) -> bool:
    """Whether the weight has changed without its entry."""
    return layer.is_replaced or layer.has_the_models_entry or not layer.fits(_ROUNDED)


def _resolved(layers: Mapping[str, _Layer], evidence: "_Evidence") -> dict[str, bool]:
    """A raw state was merged over these entries, or a centred state's weights were edited."""
    merged = {name for name, layer in layers.items() if layer.has_the_models_entry}
    edited = {
        name for name in merged if isinstance(layers[name].stored, nn.Parameter) or evidence.stays(name)
    }
    # One centred layer with large inputs may look raw, but hardly all of them.
    votes = [evidence.may_be_raw(name, 1) for name in layers.keys() - edited if evidence.is_measured(name)]
    all_look_raw = bool(votes) and all(votes)

    def is_centred(name: str, layer: _Layer) -> bool:
        if name in edited:
            return True
        if all_look_raw and evidence.is_measured(name):
            return False
        if layer.is_tagged and (not all_look_raw or layer.fits(_ROUNDED)):
            return True
        if all_look_raw:
            if name in merged or not layer.fits(_ROUNDED):
                return False
        elif name in merged:
            if layer.is_unchanged:
                return True
            if layer.distance > _UNRELATED or evidence.may_be_raw(name):
                return False
            if evidence.is_measured(name):
                return True
        elif evidence.excludes_raw(name) or layer.fits(_EDITED):
            return True
        raise _ambiguous(
            name,
            f"its {CENTRED_KEY} belongs to another weight. Either a raw state was merged into a centred one, "
            "or the weight was edited",
        )

    return {name: is_centred(name, layer) for name, layer in layers.items()}


def _ambiguous(name: str, cause: str) -> RuntimeError:
    key = key_of(name, CENTRED_KEY)
    return RuntimeError(
        f"the state does not show whether {name or 'the layer'} is raw or centred: {cause}. Load the state "
        f"as it was saved, with strict=False if it is partial. Or set state[{key!r}] and each like it to "
        "torch.ones(()) for the centred form, or torch.zeros(()) for the raw one"
    )


class _Evidence:
    """What the modules after the layers show."""

    def __init__(
        self, state: Mapping[str, Any], modules: Mapping[str, nn.Module], layers: Mapping[str, _Layer]
    ) -> None:
        self._state, self._modules, self._layers = state, modules, layers
        self._guesses: list[dict[str, Pair]] | None = None

    def _pairs(self, name: str) -> list[Pair]:
        """With each trained norm that may follow the layer."""
        if self._guesses is None:
            self._guesses = list(pairings(self._state, list(self._modules), self._layers))
        return [each[name] for each in self._guesses if name in each and each[name].mean.any()]

    def stays(self, name: str) -> bool:
        """Whether the next module with a state keeps the model's own, so that only the weight is new."""
        later = itertools.dropwhile(lambda other: other != name, self._modules)
        for other in (each for each in later if name and not f"{each}.".startswith(f"{name}.")):
            module = self._modules[other]
            own = dict(
                itertools.chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
            )
            if own and other not in self._layers:
                key = "running_mean" if "running_mean" in own else next(iter(own))
                return is_own(self._state.get(key_of(other, key)), own[key])
        return False

    def is_measured(self, name: str) -> bool:
        return bool(self._pairs(name))

    def may_be_raw(self, name: str, share: float | None = None) -> bool:
        """Two filters' distances from one input add up to at least the distance between the filters.

        A running mean has only a `share` of its value at first.
        """
        for filters, bias, mean, _, norm in self._pairs(name):
            depth, apart = bias - mean, (filters[1:] - filters[:-1]).abs().sum(1)
            if ((depth[1:] + depth[:-1]) / apart).nanmedian() > 0.8 * (share or self._share(norm)):
                return True
        return False

    def _share(self, norm: str) -> float:
        count = self._state.get(key_of(norm, "num_batches_tracked"))
        momentum = getattr(self._modules[norm], "momentum", None) or 0.1
        return 1.0 - (1 - momentum) ** max(1, int(count)) if type(count) is Tensor else 1.0

    def excludes_raw(self, name: str) -> bool:
        return self.is_measured(name) and not self.may_be_raw(name)

    def centred_among(self, names: list[str]) -> list[str]:
        """All of these layers, if they are centred ones that have lost their keys.

        A mean that cannot be a raw layer's may also be older than the weights, or another layer's. A centred
        layer's rises with the number of positive weights, for the positive inputs that an activation leaves.
        """
        scores = {}
        for name in names:
            if width(self._layers[name].stored) > NARROW and self.excludes_raw(name):
                scores[name] = max(map(_centred_score, self._pairs(name)))
        if not is_significant(scores.values()):
            return []
        for name in names:
            if self.may_be_raw(name, 1):
                raise _ambiguous(
                    name,
                    f"it has no {CENTRED_KEY}, but other layers seem to have lost theirs",
                )
        return names


def _centred_score(pair: Pair) -> float:
    """Less what the raw form explains, in a running mean that has only begun to move."""
    height = pair.mean - pair.bias
    return score(pair.filters.sign().sum(1), height) - max(0, score(pair.filters.abs().sum(1), -height))
