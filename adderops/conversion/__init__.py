"""`convert`: ordinary layers become adder layers, to be trained."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import nn

from adderops.conversion import forms, migration, norms
from adderops.conversion.dataflow import LAYERS
from adderops.conversion.forms import Form
from adderops.conversion.norms import FeatureBatchNorm
from adderops.conversion.plan import Plan, Planner
from adderops.conversion.report import table
from adderops.conversion.roles import OTHER_LAYERS
from adderops.layers.norms import stabilise
from adderops.rewriting import copy_model, rewrite

__all__ = ["FeatureBatchNorm", "convert"]  # pickled models name the norm here

_MISSING_NORM = ("add", "skip", "ignore")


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
            but the first to run and the output layers, as in the AdderNet paper.
        missing_norm: an adder layer does not learn without a norm after it. Where none follows, `"add"`
            adds a BatchNorm, `"skip"` keeps the ordinary layer, and `"ignore"` converts it all the same.
        weight_std: of the new weights. Trained adder weights are about this wide. From the layers' own
            value, 1, deep networks learn far more slowly.
        zero_init_residual: start the norm that ends a converted residual branch at scale 0, so that the
            network starts shallow.
        report: takes the table that says what was done.
        options: `centred`, which is True here, `eta`, `input_grad` and `weight_grad`, for every new layer.
    """
    if missing_norm not in _MISSING_NORM:
        raise ValueError(f"missing_norm must be one of {_MISSING_NORM}, got {missing_norm!r}")
    if unknown := options.keys() - {"centred", "eta", "input_grad", "weight_grad"}:
        raise TypeError(f"convert got unexpected keywords {sorted(unknown)}")
    if not 0 < weight_std < math.inf:
        raise ValueError(f"weight_std must be positive, got {weight_std!r}")
    options = {"centred": True, **options}
    source, model = model, copy_model(model)
    planner = Planner(source, model, filter, missing_norm)
    plan, roles, old = planner.plan(), planner.roles, planner.modules
    unfrozen = [name for name in plan.forms if not all(each.requires_grad for each in old[name].parameters())]
    new = {name: _fresh(form, old[name], weight_std, options) for name, form in plan.forms.items()}

    behind = {norm: old[layer].training for layer in plan.forms for norm in sorted(roles.behind[layer])}
    frozen = {name: old[name] for name in behind if norms.is_frozen_class(old[name])}
    new |= {name: norms.thawed(norm) for name, norm in frozen.items()}
    renewed = [
        name for name in behind if norms.renew(new.get(name, old[name]), behind[name]) or name in frozen
    ]

    zeroed = []
    for name, form in plan.forms.items():
        if zero_init_residual and name in roles.closing:
            closing = roles.closing[name]
            added = new[name].get_submodule("1") if form == Form.NORMED else None
            norm = new.get(closing, old[closing]) if closing else added
            if norm is not None and norms.start_at_zero(norm):
                zeroed.append(closing or f"{name}.1")

    if report is not None:
        changes = {
            "given a BatchNorm": [name for name, form in plan.forms.items() if form == Form.NORMED],
            "unfrozen": unfrozen,
            "norms reset or unfrozen": renewed,
            "norms that start at 0": zeroed,
            "place guessed from widths": [name for name in roles.order if name in roles.unseen],
        }
        title = (
            f"convert: {len(plan.forms)} of {len(plan.forms) + len(plan.kept)} layers are now adder layers"
        )
        report(table(title, changes | _left(plan, old)))
    replacements = {old[name]: module for name, module in new.items()}
    model = stabilise(rewrite(model, [lambda _, module: replacements.get(module)]))
    norms.keep_training(model, [*plan.forms, *behind])
    migration.install(model, plan.forms, planner.released_plan().forms, frozen, options)
    return model


def _fresh(form: Form, old: Any, std: float, options: dict[str, Any]) -> nn.Module:
    """On the old layer's parameters, which keeps their layout and whatever shares them."""
    nn.init.normal_(old.weight.requires_grad_(), std=std)
    if old.bias is not None:
        nn.init.zeros_(old.bias.requires_grad_())
    return forms.build(form, old, old.weight, old.bias, **options)


def _left(plan: Plan, modules: dict[str, nn.Module]) -> dict[str, list[str]]:
    """The layers that stay, by the reason, and those of kinds that have no adder form."""
    rows = defaultdict(list)
    for name, reason in plan.kept.items():
        rows[f"kept: {reason}"].append(name)
    for name, module in modules.items():
        weights = (each for key, each in module.named_parameters(recurse=False) if "weight" in key)
        is_weighted = isinstance(module, OTHER_LAYERS) or any(each.dim() > 1 for each in weights)
        if is_weighted and not isinstance(module, (*LAYERS, nn.LayerNorm)):
            rows[f"cannot convert {type(module).__name__}"].append(name)
    return rows
