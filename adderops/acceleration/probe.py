"""Whether a layer that looks like one of ours also computes the same.

Research code is copied from project to project, and forks keep a class's name but change what it does.
So a candidate is replaced only if it agrees with our layer on a probe, in float64 and in both modes.

The probe runs on the layer's own device, since a fork's CUDA extension may take any pointer for a GPU's. TF32
and autocast leave float64 alone, so one tolerance serves every device.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from adderops.backends import use_backend
from adderops.layers.fusible import is_unobserved
from adderops.rewriting import copy_model

Results = dict[str, Any]  # tensors, by the name that a warning gives them


def passes(name: str, module: nn.Module, objection: Callable[[nn.Module], str | None]) -> bool:
    """Warns with the reason if not. `objection` gets a float64 copy, and seeded generators."""
    reason: str | None
    if not all(map(is_unobserved, module.modules())):
        reason = "it has hooks"
    elif any(each.is_meta for each in module.parameters()):
        reason = "it is on the meta device, where it computes nothing to compare"
    else:
        try:
            with torch.inference_mode(False), use_backend("reference"):
                copy = copy_model(module)
                if _device(copy).type == "mps":  # which has no float64
                    copy.cpu()
                with _seeded_on(_device(copy)):
                    reason = objection(copy.double().requires_grad_())
        except Exception as error:  # a fork's code may raise anything
            reason = f"the probe raised {type(error).__name__}: {error}"
    if reason:
        warn(name, reason)
    return not reason


def _device(layer: nn.Module) -> torch.device:
    return next((each.device for each in layer.parameters()), torch.device("cpu"))


@contextlib.contextmanager
def _seeded_on(device: torch.device) -> Iterator[None]:
    """Seeds the generators of the CPU and the device, and restores them afterwards."""
    with contextlib.ExitStack() as stack:
        if device.type in ("cuda", "xpu"):
            gpu = torch.get_device_module(device)
            stack.enter_context(gpu.device(device))  # an extension launches on the current card
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
            gpu.manual_seed(0)
        else:
            stack.enter_context(torch.random.fork_rng([]))
        torch.default_generator.manual_seed(0)
        yield


def warn(name: str, reason: str) -> None:
    warnings.warn(f"accelerate left {name or 'the model'} as it is: {reason}", stacklevel=2)


def samples(layer: nn.Module, channels: int, height: int, width: int) -> Tensor:
    """An ordinary one, and one large enough to meet any clipping, on the layer's device."""
    input = torch.randn(2, channels, height, width, dtype=torch.float64, device="cpu")
    input[1] *= 1000
    return input.to(_device(layer))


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
