"""`accelerate`: other libraries' adder and Ghost layers become ours. Each source of layers has one rule."""

from torch import nn

from adderops.acceleration import authors_adder, authors_ghost, timm_ghost
from adderops.layers.norms import stabilise
from adderops.rewriting import Rule, copy_model, rewrite

RULES: tuple[Rule, ...] = (authors_adder.swap, timm_ghost.swap, authors_ghost.swap)


def accelerate(model: nn.Module) -> nn.Module:
    """A copy of `model` that gives the same results, in training too, on this package's kernels."""
    return stabilise(rewrite(copy_model(model), RULES))
