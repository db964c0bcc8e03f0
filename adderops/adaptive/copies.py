"""Optimizers that step copies of adder weights, as loops with float32 master weights do.

A copy has no mark, so it is known by its values. If it has the weight's gradient too, it takes the weight's
rate. Equal values alone may be a twin's, so the next step decides: a copy's weight has followed it.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from adderops.adaptive import marks

# This many leading values identify a weight inside a flat copy.
_SAMPLE = 8
# Of two gradients that differ by a loss scale and by rounding to 16 bits.
_MIN_COSINE = 0.999

# The ids of weights that some optimizer may hold a copy of, until they prove to get the rate themselves.
_unserved: set[int] = set()


def note_served(weights: Iterable[Tensor]) -> None:
    _unserved.difference_update(map(id, weights))


class Copies:
    """Those among one optimizer's parameters."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        holds_originals = any(map(marks.is_marked, parameters))
        self._unsearched = [] if holds_originals else list(filter(_has_values, parameters))
        self.found: list[tuple[Tensor, Tensor]] = []  # each weight, with the copy that takes its rate
        self._suspects: list[tuple[Tensor, Tensor, Tensor]] = []  # a parameter, a weight and its sample then

    def look(self) -> None:
        """For each step to call. Raises if the rate has missed a copy."""
        self._suspects = [each for each in self._suspects if _is_undecided(*each)]
        if ready := [each for each in self._unsearched if each.grad is not None]:
            self._unsearched = [each for each in self._unsearched if each.grad is None]
            self._search(ready)

    def _search(self, parameters: Sequence[Tensor]) -> None:
        for weight in filter(_has_values, marks.layer_weights()):
            for parameter in parameters:
                if not _holds(parameter, weight):
                    continue
                if _shares_gradient(parameter, weight):
                    self.found.append((weight, parameter))
                else:
                    self._suspects.append((parameter, weight, _sample(weight).clone()))
                    _unserved.add(id(weight))


def _is_undecided(parameter: Tensor, weight: Tensor, sample: Tensor) -> bool:
    if id(weight) not in _unserved or marks.is_marked(parameter) or not _holds(parameter, weight):
        return False
    if torch.equal(_sample(weight), sample):
        return True
    raise RuntimeError(
        f"this optimizer steps a copy of an adder weight of shape {tuple(weight.shape)}, which the adaptive "
        "rate cannot reach. Call adderops.adaptive_rate(copy, eta) on each weight's copy or, if the copy is "
        "flat, adderops.rescale_gradients(model) before copying the gradients"
    )


def _has_values(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.requires_grad
        and not (tensor.is_meta or tensor.is_sparse)
    )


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
