"""The rate itself: each gradient is scaled to the L2 norm `eta * sqrt(numel)`."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from adderops.adaptive import copies, derived, marks
from adderops.ops.dispatch import uncompiled
from adderops.ops.norm import following

_MIN_NORM = 1e-12


@uncompiled
def rescale_gradients(model: nn.Module) -> None:
    """Apply the adaptive rate to the model's gradients now, for updates made without torch.optim."""
    parameters = list(model.parameters())
    marks.refresh(parameters)
    etas = [(each, eta) for each in parameters if (eta := marks.eta_of(each))]
    copies.note_rescaled(weight for weight, _ in etas)
    rescale(etas)
    weights = derived.weights_of(derived.layers_with(parameters))
    following.Step([(each, each) for each in parameters], weights).finish_later()


@torch.no_grad()
def rescale(etas: Iterable[tuple[Tensor, float]], grad_scale: Tensor | None = None) -> None:
    batches: defaultdict[tuple[Any, ...], list[tuple[Tensor, float]]] = defaultdict(list)
    for parameter, eta in etas:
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
