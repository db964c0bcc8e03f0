"""`convert`: ordinary layers become adder layers, to be trained."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from adderops.conversion.dataflow import LAYERS, Dataflow
from adderops.layers.adder import AdderConv1d, AdderConv2d, AdderLayer, AdderLinear
from adderops.layers.fusible import is_unobserved
from adderops.layers.norms import stabilise
from adderops.rewriting import copy_model, rewrite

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
_MISSING_NORM = ("add", "skip", "ignore")


class FeatureBatchNorm(nn.Module):
    """BatchNorm over the last dimension, where a linear layer has its features, for any leading ones."""

    def __init__(self, features: int, **factory: Any) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(features, **factory)

    def forward(self, input: Tensor) -> Tensor:
        return self.norm(input.reshape(-1, input.shape[-1])).view_as(input)


# For each ordinary layer: the adder layer, the arguments they share, and the norm that suits its output.
_KINDS: dict[type[nn.Module], tuple[Callable[..., AdderLayer], tuple[str, ...], Callable[..., nn.Module]]] = {
    nn.Conv2d: (AdderConv2d, _CONV, nn.BatchNorm2d),
    nn.Conv1d: (AdderConv1d, _CONV, nn.BatchNorm1d),
    nn.Linear: (AdderLinear, ("in_features", "out_features"), FeatureBatchNorm),
}


def convert(
    model: nn.Module,
    filter: Callable[[str, nn.Module], bool] | None = None,
    *,
    missing_norm: str = "add",
    weight_std: float = 4.0,
    zero_init_residual: bool = True,
    report: Callable[[str], object] | None = print,
    **options: Any,
) -> nn.Module:
    """A copy of `model` with adder layers, freshly initialised, in place of Conv2d, Conv1d and Linear.

    Args:
        filter: given a layer's name and the layer, whether to convert it. By default all are converted
            but the first and the last to run, as in the AdderNet paper.
        missing_norm: an adder layer does not learn without a norm after it. Where none follows, `"add"`
            adds a BatchNorm, `"skip"` keeps the ordinary layer, and `"ignore"` converts it all the same.
        weight_std: of the new weights. Trained adder weights are about this wide. From the layers' own
            value, 1, deep networks learn far more slowly.
        zero_init_residual: start the norm that ends a converted residual branch at scale 0, so that the
            network starts shallow.
        report: takes the text that says what was done.
        options: `eta`, `input_grad` and `weight_grad`, for every new layer.
    """
    if missing_norm not in _MISSING_NORM:
        raise ValueError(f"missing_norm must be one of {_MISSING_NORM}, got {missing_norm!r}")
    if unknown := options.keys() - {"eta", "input_grad", "weight_grad"}:
        raise TypeError(f"convert got unexpected keywords {sorted(unknown)}")
    if not 0 < weight_std < math.inf:
        raise ValueError(f"weight_std must be positive, got {weight_std!r}")
    model = copy_model(model)
    flow = Dataflow(model)
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, LAYERS) and not isinstance(module, AdderLayer)
    }
    order = list(flow.normalised)

    def reason_to_keep(name: str, layer: nn.Module) -> str | None:
        if filter is not None and not filter(name, layer):
            return "by the filter"
        if name in flow.read:
            return "whose weights are used from outside"
        if name not in flow.normalised:
            return "that the forward pass never calls"
        if filter is None and name in (order[0], order[-1]):
            return "as first or last"
        if type(layer) not in _KINDS or not is_unobserved(layer):
            return "for being subclassed, parametrized or hooked"
        return "with no norm after them" if missing_norm == "skip" and not flow.normalised[name] else None

    kept = {name: reason for name, layer in layers.items() if (reason := reason_to_keep(name, layer))}
    kept |= dict.fromkeys(
        _tied_to_others(model, layers.keys() - kept), "that share weights with a kept module"
    )
    chosen = [name for name in layers if name not in kept]
    with_norm = [name for name in chosen if missing_norm == "add" and not flow.normalised[name]]
    fresh: dict[Tensor, nn.Parameter] = {}
    new: dict[nn.Module, nn.Module] = {
        layers[name]: _adder(layers[name], name in with_norm, fresh, options) for name in chosen
    }
    for name in chosen:
        nn.init.normal_(fresh[cast(Tensor, layers[name].weight)], std=weight_std)
    closing = [flow.closing[name] for name in chosen if zero_init_residual and name in flow.closing]
    zeroed = [name for name in closing if _zero_scale(model.get_submodule(name))]
    if report is not None:
        changes = {"added a BatchNorm after": with_norm, "set to 0 the scale of": zeroed}
        report(_summary(len(chosen), changes, kept))
    return stabilise(rewrite(model, [lambda _, module: new.get(module)]))


def _tied_to_others(model: nn.Module, chosen: set[str]) -> list[str]:
    """Those of the chosen layers that share a parameter, however indirectly, with a module that stays."""
    owned = {name: set(module.parameters(recurse=False)) for name, module in model.named_modules()}
    staying = set().union(*[parameters for name, parameters in owned.items() if name not in chosen])
    tied = [name for name in owned if name in chosen and owned[name] & staying]
    return tied + _tied_to_others(model, chosen - set(tied)) if tied else []


def _adder(
    old: Any, with_norm: bool, fresh: dict[Tensor, nn.Parameter], options: dict[str, Any]
) -> nn.Module:
    """`fresh` maps old parameters to new ones, which keeps shared ones shared."""
    kind, arguments, norm = _KINDS[type(old)]
    layer = kind(**{name: getattr(old, name) for name in arguments}, bias=False, device="meta", **options)
    for name, parameter in old.named_parameters():
        if parameter not in fresh:
            fresh[parameter] = nn.Parameter(torch.empty_like(parameter), parameter.requires_grad)
        setattr(layer, name, fresh[parameter])
    layer.reset_parameters()
    layer.mark_weight()
    if not with_norm:
        return layer.train(old.training)
    added = norm(len(old.weight), device=old.weight.device, dtype=old.weight.dtype)
    pair = nn.Sequential(layer, added.requires_grad_(old.weight.requires_grad))
    # A model's forward may read them, as in `x.view(-1, self.fc.in_features)`.
    vars(pair).update({name: getattr(old, name) for name in arguments})
    return pair.train(old.training)


def _zero_scale(norm: nn.Module) -> bool:
    """Only a scale that can learn may start at 0."""
    scale = norm._parameters.get("weight")
    if scale is None or not scale.requires_grad:
        return False
    nn.init.zeros_(scale)
    return True


def _summary(converted: int, changes: dict[str, list[str]], kept: dict[str, str]) -> str:
    groups = defaultdict(list, {title: names for title, names in changes.items() if names})
    for name, reason in kept.items():
        groups[f"kept layers {reason}"].append(name)
    lines = [
        f"  {title}: {', '.join(name or '(the model)' for name in names)}" for title, names in groups.items()
    ]
    return "\n".join([f"convert: {converted} of {converted + len(kept)} layers are now adder layers", *lines])
