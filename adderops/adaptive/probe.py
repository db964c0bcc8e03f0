"""How an optimizer's step depends on the gradient and the weight, found by stepping a few numbers.

Names and options do not tell: Adam, Lion and Muon divide a gradient's scale away, LARS and LAMB also take
the weight's, and many decouple their weight decay without a flag for it.
"""

import functools
import warnings
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

# Only the second half is measured, since RAdam starts as SGD does.
_STEPS = 20
_RATE, _GRADIENT, _DECAY, _FACTOR = 0.01, 0.2, 0.5, 16
# These choose an implementation, not a formula.
_IMPLEMENTATION = ("capturable", "differentiable", "foreach", "fused")


class Normalising(NamedTuple):
    """An optimizer whose steps have a size of their own, whatever the gradient's and the weight's."""

    step: float  # in units of the learning rate
    decouples_decay: bool


def normalising(optimizer: Optimizer, group: dict[str, Any], device: torch.device) -> Normalising | None:
    # A subclass of one of torch's may take other arguments, or do more in a step than its arithmetic.
    kinds = [each for each in type(optimizer).__mro__ if each.__module__.startswith("torch.optim.")]
    kind = type(optimizer) if kinds[0] is Optimizer else kinds[0]
    flags = [
        (key, value) for key, value in group.items() if type(value) is bool and key not in _IMPLEMENTATION
    ]
    return _probed(kind, tuple(flags), bool(group.get("weight_decay")), device)


@functools.cache
def _probed(kind: Any, flags: Any, decays: bool, device: torch.device) -> Normalising | None:
    def move(weight: float = 1, gradient: float = _GRADIENT, decay: float = 1e-9 * decays) -> float:
        signs = torch.eye(4, dtype=torch.float32, device=device) * 2 - 1
        parameter = torch.nn.Parameter(weight * signs)
        optimizer = kind([parameter], lr=_RATE)
        optimizer.param_groups[0].update(flags, weight_decay=decay)
        for step in range(_STEPS):
            if step == _STEPS // 2:
                start = parameter.clone()
            parameter.grad = gradient * signs
            kind.step.__wrapped__(optimizer)  # without anyone's hooks
        return (parameter - start).abs().mean().item() / (_STEPS // 2 * _RATE)

    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            warnings.catch_warnings(action="ignore"),
        ):
            usual, wide = move(), move(weight=_FACTOR)
            if not max(move(gradient=_FACTOR * _GRADIENT), wide) < usual * _FACTOR**0.5:
                return None
            return Normalising(usual, decays and move(_FACTOR, decay=_DECAY) - wide > _FACTOR * _DECAY / 2)
    except Exception:  # it wraps another optimizer, which has its own turn, or needs a closure as L-BFGS does
        return None
