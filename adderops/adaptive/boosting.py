"""A larger learning rate for adder weights, under optimizers that divide the adaptive rate away.

Adam moves every weight by about its learning rate, and adder weights must move some hundred times as far as
a convolution's. A hook may replace a step's arguments, `self` among them. So the step runs on a stand-in: a
shallow copy of the optimizer that shares its state, but has the adder weights in groups of their own.
Schedulers and state dicts see only the user's groups, and an interrupted step leaves nothing to undo.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from adderops.adaptive import probe

Group = dict[str, Any]

# The rate grows by this times eta, but only until the schedule's peak reaches the maximum. A convolution's
# weights are some 0.03 wide and train at up to 0.01; adder weights are 1 to 4 wide.
_GAIN, _MAX_RATE = 1500, 0.3
# An optimizer with smaller steps than this, in units of its rate, is one whose usual rate is 1, as Adadelta.
_SMALL_STEP = 0.01
# Keys in a user's group, and so in the optimizer's state dict. Each is there only if needed: the largest
# rate so far, and what the optimizer wrote into the adder weights' part of the group.
_PEAK, _WRITTEN = "adder_peak_lr", "adder_group"


class _Part(NamedTuple):
    source: Group  # the user's
    entries: Group  # before the step
    boosted: bool


class StandIn:
    def __init__(self, optimizer: Optimizer) -> None:
        # The object and its groups last from step to step, since a compiled step guards their identity.
        self.optimizer = object.__new__(type(optimizer))
        self._groups: defaultdict[int, Group] = defaultdict(dict)
        self._parts: list[_Part] = []
        self._attributes: dict[str, Any] = {}  # before the step

    def prepare(self, optimizer: Optimizer, etas: Mapping[int, float]) -> bool:
        """Whether the step needs the stand-in. `etas` goes by the parameters' ids."""
        split = [_split(optimizer, group, etas) for group in optimizer.param_groups]
        # Each group keeps its index, for optimizers that give those a meaning.
        parts = [each[0] for each in split] + [part for each in split for part in each[1:]]
        self._parts = parts if any(part.boosted for part in parts) else []
        if self._parts:
            for index, part in enumerate(parts):
                self._groups[index].clear()
                self._groups[index].update(part.entries)
            self._attributes = {**vars(optimizer), "param_groups": [*self._groups.values()][: len(parts)]}
            vars(self.optimizer).update(self._attributes)
        return bool(self._parts)

    def finish(self, optimizer: Optimizer) -> None:
        """Hands back what the step wrote, such as a count of steps, and lets go of the optimizer's state."""
        vars(optimizer).update(_changes(self._attributes, vars(self.optimizer)))
        for (source, entries, boosted), group in zip(self._parts, self._groups.values(), strict=False):
            written = _changes(entries, group)
            if boosted and written:
                source[_WRITTEN] = source.get(_WRITTEN, {}) | written
            if not boosted or len(entries["params"]) == len(source["params"]):
                source.update(written)
        vars(self.optimizer).clear()
        self._parts, self._attributes = [], {}


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in after.items() if key not in before or before[key] is not value}


def _split(optimizer: Optimizer, group: Group, etas: Mapping[int, float]) -> list[_Part]:
    """The ordinary parameters, if any, and then the adder weights of each eta."""
    by_eta = defaultdict(list)
    for parameter in group["params"]:
        by_eta[etas.get(id(parameter), 0)].append(parameter)
    parts = []
    for eta, parameters in sorted(by_eta.items()) or [(0, [])]:
        kind = (
            probe.normalising(optimizer, group, parameters[0].device)
            if eta and group.get("lr") is not None
            else None
        )
        gain = 1.0 if kind is None else _limited_gain(group, eta * _GAIN, kind)
        entries = {**group, "params": parameters}
        if kind is not None and gain > 1:
            entries |= group.get(_WRITTEN, {}) | {"lr": group["lr"] * gain}
            if kind.decay_power:
                entries["weight_decay"] = group["weight_decay"] / gain**kind.decay_power
        parts.append(_Part(group, entries, gain > 1))
    return parts


def _limited_gain(group: Group, gain: float, kind: probe.Normalising) -> float:
    """The limit follows the schedule's peak, which it notes in the group, so that a decay keeps its shape."""
    peak, on_gpu = group.get(_PEAK, 0.0), isinstance(group["lr"], Tensor) and not group["lr"].is_cpu
    if not (on_gpu and peak):  # reading it there waits for the GPU, so that happens once
        announced = [float(group[key]) for key in ("initial_lr", "max_lr") if group.get(key) is not None]
        # An initial rate of 1 is that of a schedule that returns the rate itself.
        peak = max(peak, float(group["lr"]), *(each for each in announced if each != 1))
    limit = _MAX_RATE / (kind.step if kind.step < _SMALL_STEP else 1)
    if on_gpu or peak * gain > limit:
        group[_PEAK] = peak
    return limit / peak if peak * gain > limit else gain
