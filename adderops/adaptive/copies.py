"""Optimizers that step copies of adder weights, as loops with float32 master weights do.

A copy has no mark, so it is known by its values. If it has the weight's gradient too, it takes the weight's
rate. Equal values alone may be a twin's, so the next step decides: a copy's weight has followed it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from adderops.adaptive import marks, probe

# This many leading values identify a weight inside a flat copy.
_SAMPLE = 8
# Of two gradients that differ by a loss scale and by rounding to 16 bits.
_MIN_COSINE = 0.999

# By id, the weights that an optimizer may hold a copy of, and whether `rescale_gradients` has served them.
_watched: dict[int, bool] = {}


def note_stepped(parameters: Iterable[Tensor]) -> None:
    """A weight that an optimizer steps itself follows no copy."""
    for parameter in parameters if _watched else ():
        _watched.pop(id(parameter), None)


def note_rescaled(weights: Iterable[Tensor]) -> None:
    _watched.update({id(weight): True for weight in weights if id(weight) in _watched})


class _Match(NamedTuple):
    parameter: Tensor
    weight: Tensor
    sample: Tensor  # of the weight, when the parameter was first seen to hold it


class Copies:
    """Those among one optimizer's parameters."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        holds_originals = any(map(marks.is_marked, parameters))
        self._unsearched = [] if holds_originals else list(filter(_has_values, parameters))
        self._undecided: list[_Match] = []
        self.found: list[tuple[Tensor, Tensor]] = []  # each weight, with the copy that takes its rate

    def update(self, optimizer: Optimizer) -> None:
        """For each step to call. Raises if the rate has missed a copy."""
        matches = [each for each in self._undecided if id(each.weight) in _watched]
        matches = [
            each
            for each in matches
            if not marks.is_marked(each.parameter) and _holds(each.parameter, each.weight)
        ]
        self._undecided = []
        for match in matches:
            if torch.equal(_sample(match.weight), match.sample):
                self._undecided.append(match)
            elif not _watched[id(match.weight)] or _normalises(optimizer, match.parameter):
                self._undecided = matches
                raise RuntimeError(
                    f"this optimizer steps a copy of an adder weight of shape {tuple(match.weight.shape)}, "
                    "which the adaptive rate cannot reach. Keep one copy for each parameter, and call "
                    "adderops.adaptive_rate(copy, eta) on those of adder weights. With SGD, calling "
                    "adderops.rescale_gradients(model) before copying the gradients will do"
                )
        if ready := [each for each in self._unsearched if each.grad is not None]:
            self._unsearched = [each for each in self._unsearched if each.grad is None]
            self._search(ready)

    def _search(self, parameters: Sequence[Tensor]) -> None:
        for weight in marks.layer_weights():
            for parameter in parameters if weight.requires_grad and _has_values(weight) else ():
                if not _holds(parameter, weight):
                    continue
                if _shares_gradient(parameter, weight):
                    self.found.append((weight, parameter))
                else:
                    self._undecided.append(_Match(parameter, weight, _sample(weight).clone()))
                    _watched[id(weight)] = False


def _normalises(optimizer: Optimizer, parameter: Tensor) -> bool:
    group = next(each for each in optimizer.param_groups if id(parameter) in map(id, each["params"]))
    return probe.normalising(optimizer, group, parameter.device) is not None


def _has_values(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and not (tensor.is_meta or tensor.is_sparse)


def _sample(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:_SAMPLE]


def _holds(parameter: Tensor, weight: Tensor) -> bool:
    """Whether the parameter has the weight's values, alone or among others, at the weight's precision."""
    if parameter.shape == weight.shape:
        return torch.equal(parameter.detach().to(weight), weight)
    if parameter.dim() != 1 or not _SAMPLE <= weight.numel() <= parameter.numel():
        return False
    runs, sample = (
        parameter.detach().to(weight.dtype).unfold(0, _SAMPLE, 1),
        _sample(weight).to(parameter.device),
    )
    return bool((runs[runs[:, 0] == sample[0]] == sample).all(1).any())


def _shares_gradient(parameter: Tensor, weight: Tensor) -> bool:
    if parameter.grad is None or weight.grad is None or parameter.shape != weight.shape:
        return False
    ours, theirs = (each.to(weight.device, torch.float32).flatten() for each in (weight.grad, parameter.grad))
    return bool(ours @ theirs > _MIN_COSINE * ours.norm() * theirs.norm())
