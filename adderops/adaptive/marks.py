"""Which parameters take the adaptive rate.

A parameter carries its eta as an attribute. Copying, loading, pruning and sharding all replace parameters and
drop attributes, so the live layers mark their current ones again when an optimizer shows new parameters.
A module whose parameter was marked by hand does the same, through a `_Slots` that it is given.
"""

import itertools
import math
import numbers
import weakref
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_parameter_registration_hook

from adderops import torch_private
from adderops.ops.dispatch import is_exporting, is_exporting_onnx
from adderops.ops.registration import define

_LAYER_ETA, _USER_ETA = "_adderops_layer_eta", "_adderops_eta"

# The weight, and what pruning, spectral_norm and weight_norm put in its place.
_WEIGHT_NAMES = ("weight", "weight_orig", "weight_g", "weight_v")

# The modules of the DDP communication hooks that update weights themselves, with no optimizer step.
_STEPPING_HOOKS = (".ddp_zero_hook", ".optimizer_overlap_hooks")

# In order of creation, so that a weight shared by layers with different etas always gets the same one.
_layers: weakref.WeakValueDictionary[int, "AdaptiveRateModule"] = weakref.WeakValueDictionary()
_serial = itertools.count()

_SLOTS = "_adderops_slots"
_slots: weakref.WeakSet["_Slots"] = weakref.WeakSet()
# By id, the modules that have been given a parameter, since a parameter does not know its module.
_owners: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def _mark(weight: Tensor, eta: float) -> Tensor:
    if weight.is_leaf:
        setattr(weight, _LAYER_ETA, eta)
    return weight.view_as(weight)


# A traced or exported module has no layers to mark its parameters, so its graph does that.
_marked_in_graph = torch.fx.node.has_side_effect(
    define("marked(Tensor(a) weight, float eta) -> Tensor(a)", _mark)
)


class AdaptiveRateModule(nn.Module):
    """A layer whose weight takes the adaptive rate `eta`, or stays raw if that is None."""

    eta: float | None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Copies and unpickled layers skip __init__, but not this.
        layer = super().__new__(cls)
        _layers[next(_serial)] = layer
        return layer

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A traced or exported module may keep a copy's parameters and drop its layers.
        super().__setstate__(state)
        self.mark_weight()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "eta" or (name == "weight" and name in self._parameters and "eta" in vars(self)):
            self.mark_weight()

    def mark_weight(self) -> None:
        for module, name in self._weight_parameters():
            setattr(module._parameters[name], _LAYER_ETA, self.eta)

    def marked_weight(self) -> Tensor:
        """The weight, for `forward` to use. A graph that is being recorded learns to mark its parameters."""
        weight: Any = self.weight
        if self.eta is None:
            return weight
        if _is_recording(weight):
            for module, name in self._weight_parameters():
                marked = _marked_in_graph(getattr(module, name), self.eta)
                if module is self and name == "weight":
                    weight = marked  # TorchScript drops what is not used
        elif not is_dynamo_compiling() and _LAYER_ETA not in vars(weight) and _is_trained(weight):
            setattr(weight, _LAYER_ETA, self.eta)  # one that `torch.func.functional_call` put here
        return weight

    def _weight_parameters(self) -> list[tuple[nn.Module, str]]:
        """The owners and names of those that stand for the weight, such as `weight_orig` after pruning."""
        found: list[tuple[nn.Module, str]] = [
            (self, name) for name in _WEIGHT_NAMES if self._parameters.get(name) is not None
        ]
        parametrizations: Any = self._modules.get("parametrizations", ())
        if "weight" in parametrizations:
            for module in parametrizations["weight"].modules():
                found += [(module, name) for name, _ in module.named_parameters(recurse=False)]
        return found

    def check_optimizer(self) -> None:
        """For `forward` to call, since an optimizer inside DDP's backward pass shows nowhere else."""
        if is_dynamo_compiling() or not (
            torch.distributed.is_available() and torch.distributed.is_initialized()
        ):
            return
        hooks = (getattr(hook, "__module__", "") for hook in torch_private.ddp_communication_hooks())
        if self.eta is not None and any(module.endswith(_STEPPING_HOOKS) for module in hooks):
            raise RuntimeError(
                "the adaptive rate of adder layers cannot reach an optimizer inside a DDP communication "
                "hook. Use ZeroRedundancyOptimizer with overlap_with_ddp=False, or an ordinary optimizer"
            )


class _Slots:
    """The etas of a module's parameters by name. It is copied and pickled with the module."""

    def __new__(cls, *args: Any) -> Self:
        slots = super().__new__(cls)
        _slots.add(slots)
        return slots

    def __init__(self, module: nn.Module) -> None:
        self.parameters = module._parameters
        self.etas: dict[str, float | None] = {}

    def marked(self) -> list[Tensor]:
        """The present parameters, each with a mark."""
        found: list[Tensor] = []
        for name, eta in vars(self).get("etas", {}).items():
            if (parameter := self.parameters.get(name)) is not None:
                if _USER_ETA not in vars(parameter):
                    _set_eta(parameter, eta)
                self.etas[name] = vars(parameter)[_USER_ETA]
                found.append(parameter)
        return found


def _note_parameter(module: nn.Module, name: str, parameter: Tensor | None) -> None:
    if parameter is None or is_dynamo_compiling():
        return
    _owners[id(module)] = module
    if _USER_ETA in vars(parameter):
        vars(module).setdefault(_SLOTS, _Slots(module)).etas[name] = vars(parameter)[_USER_ETA]


register_module_parameter_registration_hook(_note_parameter)


def _is_trained(weight: Tensor) -> bool:
    return weight.is_leaf and weight.requires_grad


def _is_recording(weight: object) -> bool:
    """Whether this pass makes a graph that may outlive the layer, and be trained."""
    if isinstance(weight, torch.fx.Proxy) or is_exporting():
        return True
    return not is_dynamo_compiling() and torch.jit.is_tracing() and not is_exporting_onnx()


def check_eta(eta: float | None) -> None:
    # Every step checks each weight's, and the abstract class is slow to ask.
    if eta is not None and not ((type(eta) is float or isinstance(eta, numbers.Real)) and 0 < eta < math.inf):
        raise ValueError(f"eta must be a positive number or None, got {eta!r}")


def adaptive_rate(parameter: Tensor, eta: float | None) -> None:
    """Rescale the parameter's gradient to L2 norm `eta * sqrt(numel)` before every optimizer step.

    For weights used with `adderops.functional`; on a layer's weight it overrides the layer's `eta`.
    Deep and pickled copies keep the mark, and so does whatever takes the parameter's place in its module.
    """
    check_eta(eta)
    if not (isinstance(parameter, Tensor) and parameter.is_leaf):
        raise TypeError(
            "adaptive_rate takes the parameter that the optimizer updates, which is a leaf tensor"
        )
    _set_eta(parameter, eta)
    holders = [*_owners.values(), *_live_layers()] if isinstance(parameter, nn.Parameter) else []
    for module in holders:
        for name, each in module._parameters.items():
            if each is parameter:
                _note_parameter(module, name, parameter)


def _set_eta(parameter: Tensor, eta: float | None) -> None:
    setattr(parameter, _USER_ETA, eta)
    if type(parameter) is nn.Parameter:
        # Its own __deepcopy__ drops attributes. Without one, it is copied as it is pickled, which keeps them.
        vars(parameter)["__deepcopy__"] = None


def eta_of(parameter: Tensor) -> float | None:
    attributes = vars(parameter)
    eta = attributes.get(_USER_ETA, attributes.get(_LAYER_ETA))
    check_eta(eta)
    return eta


def is_marked(parameter: Tensor) -> bool:
    """Whether it is an adder weight, with or without the rate."""
    return _USER_ETA in vars(parameter) or _LAYER_ETA in vars(parameter)


def _live_layers() -> list[AdaptiveRateModule]:
    """A layer that is still being built, or whose constructor raised, has no eta."""
    return [layer for ref in _layers.valuerefs() if (layer := ref()) is not None and "eta" in vars(layer)]


def layer_weights() -> list[Tensor]:
    """Those that take the rate, in any model."""
    found = (getattr(module, name) for layer in _live_layers() for module, name in layer._weight_parameters())
    by_hand = (weight for slots in list(_slots) for weight in slots.marked())
    return [weight for weight in dict.fromkeys([*found, *by_hand]) if eta_of(weight) is not None]


def refresh(parameters: Iterable[Tensor]) -> None:
    """Brings all marks up to date, and checks that the rate can reach these parameters."""
    layers = _live_layers()
    for layer in layers:
        layer.mark_weight()
    for slots in list(_slots):
        slots.marked()
    for parameter in parameters:
        if "_fsdp_flattened" in vars(parameter) and (eta_of(parameter) or _holds_a_layer(parameter, layers)):
            raise RuntimeError(
                "FullyShardedDataParallel flattens adder weights, so they cannot take the adaptive rate. "
                "Use torch.distributed.fsdp.fully_shard instead"
            )


def _holds_a_layer(flat_parameter: Tensor, layers: Iterable[AdaptiveRateModule]) -> bool:
    owners: set[nn.Module] = getattr(flat_parameter, "_modules", set())
    return any(layer.eta is not None and not owners.isdisjoint(layer.modules()) for layer in layers)
