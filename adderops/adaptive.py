"""AdderNet's adaptive learning rate, applied just before every torch.optim step.

Rescaling inside backward would erase GradScaler's factor and bend accumulation, clipping and DDP, so
`.grad` stays raw. A parameter carries its eta as an attribute. Copying, loading, pruning and sharding all
replace parameters and drop attributes, so every live layer marks its current ones again at each step.
"""

import itertools
import math
import numbers
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

_MIN_NORM = 1e-12
_LAYER_ETA, _USER_ETA = "_adderops_layer_eta", "_adderops_eta"

# In order of creation, so that a weight shared by layers with different etas always gets the same one.
_layers: weakref.WeakValueDictionary[int, "AdaptiveRateModule"] = weakref.WeakValueDictionary()
_serial = itertools.count()


class AdaptiveRateModule(nn.Module):
    """A layer whose weight takes the adaptive rate `eta`, or stays raw if that is None."""

    eta: float | None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Copies and unpickled layers skip __init__, but not this.
        layer = super().__new__(cls)
        _layers[next(_serial)] = layer
        return layer

    def mark_weight(self) -> None:
        """Mark the parameters that stand for the weight, such as `weight_orig` after pruning."""
        parameters = [
            p for name, p in self._parameters.items() if name.startswith("weight") and p is not None
        ]
        if parametrize.is_parametrized(self, "weight"):
            parameters += self.get_submodule("parametrizations.weight").parameters()
        for parameter in parameters:
            setattr(parameter, _LAYER_ETA, self.eta)


def check_eta(eta: float | None) -> None:
    if eta is not None and not (isinstance(eta, numbers.Real) and 0 < eta < math.inf):
        raise ValueError(f"eta must be a positive number or None, got {eta!r}")


def adaptive_rate(parameter: Tensor, eta: float | None) -> None:
    """Rescale the parameter's gradient to L2 norm `eta * sqrt(numel)` before every optimizer step.

    For weights used with `adderops.functional`; on a layer's weight it overrides the layer's `eta`.
    `copy.deepcopy` of a parameter drops the mark, so mark the copy too.
    """
    check_eta(eta)
    if not (isinstance(parameter, Tensor) and parameter.is_leaf):
        raise TypeError(
            "adaptive_rate takes the parameter that the optimizer updates, which is a leaf tensor"
        )
    setattr(parameter, _USER_ETA, eta)


def rescale_gradients(model: nn.Module) -> None:
    """Apply the adaptive rate to the model's gradients now, for updates made without torch.optim."""
    _rescale(model.parameters())


@torch.no_grad()
def _rescale(parameters: Iterable[Tensor], grad_scale: Tensor | None = None) -> None:
    for reference in _layers.valuerefs():
        # A layer that is still being built, or whose constructor raised, has no eta.
        if (layer := reference()) is not None and "eta" in vars(layer):
            layer.mark_weight()
    batches: defaultdict[tuple[torch.device, torch.dtype], list[tuple[Tensor, float]]] = defaultdict(list)
    for parameter in parameters:
        eta = getattr(parameter, _USER_ETA, getattr(parameter, _LAYER_ETA, None))
        if eta is not None and (grad := parameter.grad) is not None:
            batches[grad.device, grad.dtype].append((grad, eta * math.sqrt(grad.numel())))
    for (device, _), batch in batches.items():
        grads = [grad for grad, _ in batch]
        divisors = list(torch._foreach_norm(grads))
        if grad_scale is not None:
            torch._foreach_div_(divisors, grad_scale.to(device, non_blocking=True))
        torch._foreach_clamp_min_(divisors, _MIN_NORM)
        torch._foreach_div_(divisors, [target for _, target in batch])
        torch._foreach_div_(grads, divisors)


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    def rescale() -> None:
        # GradScaler leaves a fused optimizer's gradients scaled, and hands it the factor.
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        _rescale(parameters, getattr(optimizer, "grad_scale", None))

    positional = len(args) > 1  # args[0] is the optimizer
    closure = args[1] if positional else kwargs.get("closure")
    if not callable(closure):
        rescale()
        return None

    def closure_then_rescale(*closure_args: Any, **closure_kwargs: Any) -> Any:
        loss = closure(*closure_args, **closure_kwargs)
        rescale()
        return loss

    if positional:
        return (args[0], closure_then_rescale, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure_then_rescale}


register_optimizer_step_pre_hook(_before_step)
