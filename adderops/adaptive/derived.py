"""A layer's part in keeping the running mean after it up to date. ops/norm/following.py has the rest."""

import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from torch import Tensor
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from adderops.adaptive import marks
from adderops.ops.norm import following
from adderops.ops.norm.offsets import new_key

Copies = Sequence[tuple[Tensor, Tensor]]  # each a parameter, and the copy that is stepped for it


class FollowedModule(marks.AdaptiveRateModule):
    """Measures a weight that is not a plain parameter, and finishes an update that was made by hand.

    Nothing announces the end of such an update, so it is finished when the model is next used.
    """

    # What norms know such a weight by, since each pass has a new tensor for it.
    _weight_key: Tensor | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        following.settle()  # a parametrized layer is copied without __getstate__
        return super().__new__(cls, *args, **kwargs)

    def __getstate__(self) -> Any:
        following.settle()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._weight_key = new_key() if self._derives_weight() else None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight" and self._weight_key is None and self._derives_weight():
            self._weight_key = new_key()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == "weight" and self._weight_key is None:  # as a parametrization takes its place
            self._weight_key = new_key()

    def train(self, mode: bool = True) -> Self:
        following.settle()
        return super().train(mode)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        following.settle()
        return super()._apply(*args, **kwargs)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        following.settle()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        following.settle()
        super()._load_from_state_dict(*args, **kwargs)

    def _derives_weight(self) -> bool:
        weight = self._parameters.get("weight")
        return bool(self._weight_parameters()) if weight is None else hasattr(weight, "full_tensor")

    def _offset(self, copies: Copies) -> Tensor:
        """That of the weight which the next pass in eval mode would use."""
        stepped = {id(parameter): copy for parameter, copy in copies}
        if (weight := self._parameters.get("weight")) is not None:
            return following.offset_of(stepped.get(id(weight), weight))
        # Torch's reparametrizations read the modules, so these hold the whole, stepped values meanwhile.
        own: Any = [
            (module._parameters, name, getattr(module, name)) for module, name in self._weight_parameters()
        ]
        modes = [(module, module.training) for child in self.children() for module in child.modules()]
        try:
            for parameters, name, parameter in own:
                parameters[name] = following.whole(stepped.get(id(parameter), parameter)).to(parameter.dtype)
            for module, _ in modes:
                module.training = False  # no power iteration, and no random numbers
            return following.offset_of(self._derived_weight())
        finally:
            for parameters, name, parameter in own:
                parameters[name] = parameter
            for module, training in modes:
                module.training = training

    def _derived_weight(self) -> Tensor:
        layer: Any = self
        if "weight" in getattr(self, "parametrizations", ()):
            return layer.parametrizations["weight"]()
        if "weight_mask" in self._buffers:
            return layer.weight_orig * layer.weight_mask
        for hook in self._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm) and hook.name == "weight":
                return hook.compute_weight(self)
            if isinstance(hook, SpectralNorm) and hook.name == "weight":
                return hook.compute_weight(self, do_power_iteration=False)
        return layer.weight


def layers_with(parameters: Iterable[Tensor]) -> list[weakref.ref[FollowedModule]]:
    """Those whose weights depend on any of the parameters."""
    ids = set(map(id, parameters))
    return [
        weakref.ref(layer)
        for layer in marks._live_layers()
        if isinstance(layer, FollowedModule)
        and any(id(module._parameters[name]) in ids for module, name in layer._weight_parameters())
    ]


def weights_of(
    layers: Iterable[weakref.ref[FollowedModule]], copies: Copies = ()
) -> Iterator[following.Derived]:
    for reference in layers:
        if (layer := reference()) is not None and layer._weight_key is not None:
            yield following.Derived(layer._weight_key, functools.partial(layer._offset, copies))
            if not layer._derives_weight():  # any more, as after `prune.remove`
                layer._weight_key = None
