"""`fuse`: the copy of a model for inference. Each kind of fusion is one pass."""

from collections.abc import Callable

import torch
from torch import nn

from adderops.acceleration import accelerate
from adderops.fusion import adder, ghost

# Each takes a private copy in eval mode, which it may change, and returns the model to go on with.
PASSES: tuple[Callable[[nn.Module], nn.Module], ...] = (ghost.fuse_all, adder.fuse_all)


def fuse(model: nn.Module) -> nn.Module:
    """A faster copy of a model in eval mode, with the same results. What cannot be fused stays as it is."""
    model = accelerate(model)
    for name, module in model.named_modules():
        if module.training:
            raise ValueError(
                f"fuse needs eval mode, but {name or 'the model'} is in training mode: call eval() first"
            )
    with torch.no_grad():
        for each in PASSES:
            model = each(model)
    return model
