"""Whether a layer that looks like one of ours also computes the same.

Research code is copied from project to project, and forks keep a class's name but change what it does.
So a candidate is replaced only if it agrees with our layer on a probe, in float64 and in both modes.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from adderops.backends import use_backend
from adderops.layers.fusible import is_unobserved
from adderops.rewriting import copy_model

Results = dict[str, Any]  # tensors, by the name that a warning gives them


def passes(name: str, module: nn.Module, objection: Callable[[nn.Module], str | None]) -> bool:
    """Warns with the reason if not. `objection` gets a float64 copy on the CPU, and a seeded generator."""
    reason: str | None = "it has hooks"
    if all(map(is_unobserved, module.modules())):
        try:
            with torch.inference_mode(False), torch.random.fork_rng(devices=[]), use_backend("reference"):
                torch.default_generator.manual_seed(0)
                reason = objection(copy_model(module).to("cpu", torch.float64).requires_grad_())
        except Exception as error:  # a fork's code may raise anything
            reason = f"the probe raised {type(error).__name__}: {error}"
    if reason:
        warn(name, reason)
    return not reason


def warn(name: str, reason: str) -> None:
    warnings.warn(f"accelerate left {name or 'the model'} as it is: {reason}", stacklevel=2)


def samples(channels: int, height: int, width: int) -> Tensor:
    """An ordinary one, and one large enough to meet any clipping."""
    input = torch.randn(2, channels, height, width, dtype=torch.float64, device="cpu")
    input[1] *= 1000
    return input


def run(layer: nn.Module, input: Tensor) -> Results:
    """One pass each way. The parameters' gradients are left on the layer."""
    layer.zero_grad()
    input = input.clone().requires_grad_()
    with torch.enable_grad():
        output = layer(input)
        output.backward(torch.arange(output.numel()).to(output).cos().view(output.shape))
    return {"output": output.detach(), "input gradient": input.grad}


def difference(found: Results, expected: Results, tolerance: float, training: bool) -> str | None:
    for name, wanted in expected.items():
        actual = found[name]
        comparable = actual is not None and actual.shape == wanted.shape
        if not (comparable and (actual - wanted).norm() <= tolerance * wanted.norm()):
            return f"its {name} differs from the authors' in {'train' if training else 'eval'} mode"
    return None
