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
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from adderops.ops.dispatch import is_exporting_onnx

_MIN_NORM = 1e-12
_LAYER_ETA, _USER_ETA = "_adderops_layer_eta", "_adderops_eta"

# The weight, and what pruning, spectral_norm and weight_norm put in its place.
_WEIGHT_NAMES = ("weight", "weight_orig", "weight_g", "weight_v")

# The modules of the DDP communication hooks that update weights themselves, with no optimizer step.
_STEPPING_HOOKS = (".ddp_zero_hook", ".optimizer_overlap_hooks")

# In order of creation, so that a weight shared by layers with different etas always gets the same one.
_layers: weakref.WeakValueDictionary[int, "AdaptiveRateModule"] = weakref.WeakValueDictionary()
_serial = itertools.count()


def _mark(weight: Tensor, eta: float) -> Tensor:
    if weight.is_leaf:
        setattr(weight, _LAYER_ETA, eta)
    return weight.view_as(weight)


# A traced or exported module has no layers to mark its parameters, so its graph does that.
_library = torch.library.Library("adderops", "FRAGMENT")
_library.define("marked(Tensor(a) weight, float eta) -> Tensor(a)")
_library.impl("marked", _mark, "CompositeImplicitAutograd")
_marked_in_graph = torch.fx.node.has_side_effect(torch.ops.adderops.marked.default)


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

    def mark_weight(self) -> None:
        for module, name in self._weight_parameters():
            setattr(module._parameters[name], _LAYER_ETA, self.eta)

    def marked_weight(self) -> Tensor:
        """The weight, for `forward` to use. A graph that is being recorded learns to mark its parameters."""
        weight: Any = self.weight
        if self.eta is not None and _is_recording(weight):
            for module, name in self._weight_parameters():
                marked = _marked_in_graph(getattr(module, name), self.eta)
                if module is self and name == "weight":
                    weight = marked  # TorchScript drops what is not used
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
        if is_dynamo_compiling() or (ddp := DistributedDataParallel._active_ddp_module) is None:
            return
        hooks = (getattr(hook, "__module__", "") for hook, _ in ddp._comm_hooks)
        if self.eta is not None and any(module.endswith(_STEPPING_HOOKS) for module in hooks):
            raise RuntimeError(
                "the adaptive rate of adder layers cannot reach an optimizer inside a DDP communication "
                "hook. Use ZeroRedundancyOptimizer with overlap_with_ddp=False, or an ordinary optimizer"
            )


def _is_recording(weight: object) -> bool:
    """Whether this pass makes a graph that may outlive the layer, and be trained."""
    if isinstance(weight, torch.fx.Proxy) or torch.compiler.is_exporting():
        return True
    return not is_dynamo_compiling() and torch._C._is_tracing() and not is_exporting_onnx()


def check_eta(eta: float | None) -> None:
    if eta is not None and not (isinstance(eta, numbers.Real) and 0 < eta < math.inf):
        raise ValueError(f"eta must be a positive number or None, got {eta!r}")


def adaptive_rate(parameter: Tensor, eta: float | None) -> None:
    """Rescale the parameter's gradient to L2 norm `eta * sqrt(numel)` before every optimizer step.

    For weights used with `adderops.functional`; on a layer's weight it overrides the layer's `eta`.
    The mark belongs to this tensor and its deep or pickled copies. Mark a sharded model's parameters again.
    """
    check_eta(eta)
    if not (isinstance(parameter, Tensor) and parameter.is_leaf):
        raise TypeError(
            "adaptive_rate takes the parameter that the optimizer updates, which is a leaf tensor"
        )
    setattr(parameter, _USER_ETA, eta)
    if type(parameter) is nn.Parameter:
        # Its own __deepcopy__ drops attributes. Without one, it is copied as it is pickled, which keeps them.
        vars(parameter)["__deepcopy__"] = None


def rescale_gradients(model: nn.Module) -> None:
    """Apply the adaptive rate to the model's gradients now, for updates made without torch.optim."""
    _rescale(model.parameters())


def _marked(parameters: Iterable[Tensor]) -> list[tuple[Tensor, float]]:
    """The parameters that take the rate, each once, with their etas."""
    # A layer that is still being built, or whose constructor raised, has no eta.
    layers = [layer for ref in _layers.valuerefs() if (layer := ref()) is not None and "eta" in vars(layer)]
    for layer in layers:
        layer.mark_weight()
    marked = {}
    for parameter in parameters:
        attributes = vars(parameter)
        eta = attributes.get(_USER_ETA, attributes.get(_LAYER_ETA))
        if "_fsdp_flattened" in attributes and (eta is not None or _holds_a_layer(parameter, layers)):
            raise RuntimeError(
                "FullyShardedDataParallel flattens adder weights, so they cannot take the adaptive rate. "
                "Use torch.distributed.fsdp.fully_shard instead"
            )
        if eta is not None:
            check_eta(eta)
            marked[id(parameter)] = parameter, eta
    return list(marked.values())


def _holds_a_layer(flat_parameter: Tensor, layers: Iterable[AdaptiveRateModule]) -> bool:
    owners: set[nn.Module] = getattr(flat_parameter, "_modules", set())
    return any(layer.eta is not None and not owners.isdisjoint(layer.modules()) for layer in layers)


@torch._disable_dynamo  # torch.compiler.disable, without importing the compiler before it is needed
@torch.no_grad()
def _rescale(parameters: Iterable[Tensor], grad_scale: Tensor | None = None) -> None:
    batches: defaultdict[tuple[Any, ...], list[tuple[Tensor, float]]] = defaultdict(list)
    for parameter, eta in _marked(parameters):
        if (grad := parameter.grad) is not None:
            kind = grad.device, grad.dtype, getattr(grad, "device_mesh", None)
            batches[kind].append((grad, eta * math.sqrt(grad.numel())))
    for (device, dtype, mesh), batch in batches.items():
        grads = [grad for grad, _ in batch]
        wide = torch.promote_types(dtype, torch.float32)
        if mesh is None:
            norms = list(torch._foreach_norm(grads, 2, wide))
        else:  # sharded: the norm is the whole gradient's
            norms = [torch.linalg.vector_norm(grad.to(wide)).full_tensor() for grad in grads]
            grads = [grad.to_local() for grad in grads]  # type: ignore[attr-defined]
        if grad_scale is not None:
            torch._foreach_div_(norms, grad_scale.to(device, non_blocking=True))
        torch._foreach_clamp_min_(norms, _MIN_NORM)
        torch._foreach_div_(norms, [target for _, target in batch])
        torch._foreach_div_(grads, norms)


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    def rescale() -> None:
        # GradScaler leaves a fused optimizer's gradients scaled, and hands it the factor.
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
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
