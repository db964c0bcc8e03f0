"""A larger learning rate for adder weights, under optimizers that divide the adaptive rate away.

Adam moves every weight by about its learning rate, and adder weights must move some hundred times as far as
a convolution's. So the step runs on a stand-in for the optimizer, which shares its state but has the adder
weights in groups of their own. Schedulers, state dicts and an interrupted step see only the user's groups.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from adderops.adaptive import probe

Group = dict[str, Any]

# The rate grows by this times eta...
GAIN = 1500
# ...but only until the schedule's largest step reaches this. Adder weights and their inputs are about 1 wide.
MAX_STEP = 0.3
# An optimizer with smaller steps than this, in units of its rate, is one whose usual rate is 1, as Adadelta.
_SMALL_STEP = 0.01
# In a user's group, and so in the optimizer's state dict: what the adder weights' part of it must remember.
_KEPT = "adder_weights"


class _Part(NamedTuple):
    group: Group  # the stand-in's
    given: Group  # its entries before the step
    source: Group  # the user's
    boosted: bool


class StandIn:
    def __init__(self, optimizer: Optimizer) -> None:
        # Both the object and its groups last, since a compiled step guards their identity.
        self.optimizer = object.__new__(type(optimizer))
        self._groups: defaultdict[int, Group] = defaultdict(dict)
        self._parts: list[_Part] = []
        self._given: dict[str, Any] = {}

    def prepare(self, optimizer: Optimizer, etas: Mapping[int, float]) -> bool:
        """Whether the step needs the stand-in. `etas` goes by the parameters' ids."""
        self._parts = []
        for source in optimizer.param_groups:
            by_eta = defaultdict(list)
            for parameter in source["params"]:
                by_eta[etas.get(id(parameter))].append(parameter)
            for eta, parameters in by_eta.items():
                changes = _boost(optimizer, source, parameters[0], eta) if eta else {}
                given = {**source, **changes, "params": parameters}
                self._parts.append(_Part(self._groups[len(self._parts)], given, source, bool(changes)))
        if not any(part.boosted for part in self._parts):
            self._parts = []
            return False
        for part in self._parts:
            part.group.update(part.given)
        self._given = {**vars(optimizer), "param_groups": [part.group for part in self._parts]}
        vars(self.optimizer).clear()
        vars(self.optimizer).update(self._given)
        return True

    def finish(self, optimizer: Optimizer) -> None:
        """Keeps what the step wrote, such as a count of steps."""
        if self._parts:
            vars(optimizer).update(_written(vars(self.optimizer), self._given))
        for group, given, source, boosted in self._parts:
            written = _written(group, given)
            if boosted and written:
                source[_KEPT] = source.get(_KEPT, {}) | written
            if not boosted or len(given["params"]) == len(source["params"]):
                source.update(written)
        self._parts = []


def _written(after: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in after.items() if key not in before or before[key] is not value}


def _boost(optimizer: Optimizer, group: Group, weight: Tensor, eta: float) -> Group:
    """The entries that differ for the group's adder weights."""
    kind = probe.normalising(optimizer, group, weight.device)
    if kind is None or group.get("lr") is None:
        return {}
    largest = MAX_STEP / (kind.step if kind.step < _SMALL_STEP else 1)
    gain = eta * GAIN
    if (peak := _peak_rate(group)) * gain > largest:
        gain = largest / peak
        group[_KEPT] = group.get(_KEPT, {}) | {"peak_lr": peak}
    if gain <= 1:
        return {}
    decay = {"weight_decay": group["weight_decay"] / gain} if kind.decouples_decay else {}
    return group.get(_KEPT, {}) | {"lr": group["lr"] * gain} | decay


def _peak_rate(group: Group) -> float:
    """The gain follows the schedule's peak, not its present rate, so that the schedule keeps its shape."""
    known = group.get(_KEPT, {}).get("peak_lr", 0.0)
    rates = [group[key] for key in ("lr", "initial_lr", "max_lr") if group.get(key) is not None]
    if any(isinstance(each, Tensor) and not each.is_cpu for each in rates):  # reading one waits for the GPU
        if not known:
            known = max(map(float, rates))
            group[_KEPT] = group.get(_KEPT, {}) | {"peak_lr": known}
        return known
    return max(known, *map(float, rates))
