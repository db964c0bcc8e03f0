"""`fuse`: the copy of a model for inference, which runs as plans."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from adderops.acceleration import accelerate
from adderops.inference import preparation, tracing
from adderops.inference import report as reports
from adderops.inference.frozen import Frozen


def fuse(
    model: nn.Module, example: Any = None, *, report: Callable[[str], object] | None = print
) -> nn.Module:
    """A faster copy of a model in eval mode, with the same results. What no plan covers stays in torch.

    Args:
        example: an input, or a tuple of arguments. The copy is then frozen: it has no parts that could be
            changed, and so spends no time on watching them. It still takes other inputs.
        report: takes the table that says what was done.
    """
    with torch.inference_mode(False), torch.no_grad():
        model = copy_for_inference("fuse", model)
        if example is None:
            model = preparation.with_plans(model)
            text = reports.of_modules("fuse", model)
        else:
            args = example if isinstance(example, tuple) else (example,)
            model = Frozen(preparation.with_plans(model, freeze=False), args)
            copies = tuple(each.clone() if isinstance(each, torch.Tensor) else each for each in args)
            if refusal := getattr(model.runner(copies), "refusal", None):
                text = f"{reports.of_modules('fuse', model.source)}\nThe example is not used, since {refusal}"
            else:
                text = reports.of_call("fuse", lambda: model(*copies))
    if report:
        report(text)
    return model


def copy_for_inference(function: str, model: nn.Module) -> nn.Module:
    copy = accelerate(model)
    for name, module in copy.named_modules():
        if module.training:
            part = name or "the model"
            raise ValueError(f"{function} needs eval mode, but {part} is in training mode: call eval() first")
    return preparation.with_fused_layers(tracing.without_plans(copy))
