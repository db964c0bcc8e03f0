"""How an optimizer's step depends on the gradient and the weight, found by stepping a few numbers.

Names and options do not tell: Adam, Lion and Muon divide a gradient's scale away, LARS and LAMB also take
the weight's, and many decouple their weight decay without a flag for it.
"""

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

# Only the second half is measured, since RAdam starts as SGD does.
_STEPS = 20
_RATE, _GRADIENT, _DECAY, _FACTOR = 0.01, 0.2, 0.05, 16
# These choose an implementation, not a formula.
_IMPLEMENTATION = ("capturable", "differentiable", "foreach", "fused")
# The key under which D-Adaptation, Prodigy and their kin keep the factor of the rate that they estimate.
ESTIMATE = "d"


class Normalising(NamedTuple):
    """An optimizer whose steps have a size of their own, whatever the gradient's and the weight's."""

    step: float  # in units of the learning rate
    decay_power: int  # of the learning rate in a decoupled weight decay: 1 in AdamW, 0 in Adam
    one_rate: bool = False  # it refuses groups with different rates, since it estimates one for all


class Intercepted(dict[str, Any]):
    """A group whose `__setitem__` sees every write."""

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value


class _Pinned(Intercepted):
    """A group that keeps its rate, whatever a schedule inside the step writes."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in ("lr", ESTIMATE):
            super().__setitem__(key, value)


_known: dict[tuple[Any, ...], Normalising | None] = {}


def normalising(optimizer: Optimizer, group: dict[str, Any], device: torch.device) -> Normalising | None:
    """None also for a wrapper, whose inner optimizer has its own turn, and for L-BFGS, which needs a loss."""
    # A subclass of one of torch's may do more in a step than its arithmetic.
    torchs = next(each for each in type(optimizer).__mro__ if each.__module__.startswith("torch.optim."))
    kind: Any = type(optimizer) if torchs is Optimizer else torchs
    options = {key: value for key, value in group.items() if key not in _IMPLEMENTATION}
    flags = {key: value for key, value in options.items() if type(value) is bool}
    decays = bool(group.get("weight_decay"))

    def constructed(parameter: nn.Parameter) -> Optimizer:
        return kind([parameter], lr=_RATE)

    def bare(parameter: nn.Parameter) -> Optimizer:
        """For a constructor that takes other arguments."""
        made = object.__new__(kind)
        Optimizer.__init__(made, [parameter], {**optimizer.defaults, "lr": _RATE})
        return made

    key = kind, tuple(flags.items()), decays, device
    if key not in _known:
        _known[key] = None
        for make in (constructed, bare):
            # Others' code may raise anything, warn, or draw random numbers.
            quiet = contextlib.suppress(Exception), warnings.catch_warnings(action="ignore")
            with quiet[0], quiet[1], torch.random.fork_rng([]), torch.inference_mode(False), torch.no_grad():
                _known[key] = _measured(make, flags, decays, device)
                break
    return _known[key]


def _measured(
    make: Callable[[nn.Parameter], Any], flags: dict[str, bool], decays: bool, device: torch.device
) -> Normalising | None:
    signs = torch.eye(4, dtype=torch.float32, device=device) * 2 - 1

    def move(
        weight: float = 1,
        gradient: float = _GRADIENT,
        decay: float = 1e-9,
        rate: float = _RATE,
        pinned: bool = True,
    ) -> float:
        """A step towards zero, in units of `_RATE`."""
        parameter = nn.Parameter(weight * signs)
        optimizer = make(parameter)
        group = optimizer.param_groups[0]
        group.update(flags, weight_decay=decay * decays, lr=rate)
        if ESTIMATE in group:
            group[ESTIMATE] = 1.0
        if pinned or ESTIMATE in group:
            optimizer.param_groups[0] = _Pinned(group)
        for step in range(_STEPS):
            if step == _STEPS // 2:
                start = parameter.clone()
            parameter.grad = gradient * signs
            bare_step(optimizer)
        return ((start - parameter) * signs).mean().item() / (_STEPS // 2 * _RATE)

    def takes_a_second_group(rate: float) -> bool:
        first, second = (nn.Parameter(signs.clone()) for _ in range(2))
        first.grad, second.grad = signs.clone(), signs.clone()
        optimizer = make(first)
        optimizer.param_groups[0].update(flags)
        optimizer.param_groups.append({**optimizer.param_groups[0], "params": [second], "lr": rate})
        try:
            bare_step(optimizer)
        except Exception:
            return False
        return True

    def by_decay(decay: float, rate: float = _RATE) -> float:
        return move(_FACTOR, decay=decay, rate=rate) - move(_FACTOR, rate=rate)

    usual = move()
    if not max(move(gradient=_FACTOR * _GRADIENT), move(_FACTOR)) < usual * _FACTOR**0.5:
        return None
    if move(_FACTOR, pinned=False) > move(pinned=False) * _FACTOR**0.5 > 0:
        return None  # the rate that it sets follows the weight's size
    power = 0
    # A decay that joins the gradient is divided away with it. A decoupled one acts in proportion.
    if decays and by_decay(2 * _DECAY) > 1.8 * (extra := by_decay(_DECAY)) > _FACTOR * _DECAY / 10:
        power = round(math.log2(by_decay(_DECAY, 2 * _RATE) / extra))
    return Normalising(usual, power, takes_a_second_group(_RATE) and not takes_a_second_group(2 * _RATE))


def bare_step(optimizer: Any) -> None:
    """Without anyone's hooks."""
    type(optimizer).step.__wrapped__(optimizer)
