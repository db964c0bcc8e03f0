"""A larger learning rate for adder weights, under optimizers that divide the adaptive rate away.

Adam moves every weight by about its learning rate, and adder weights must move some hundred times as far as
a convolution's. A hook may replace a step's arguments, `self` among them. So the step runs on a stand-in: a
shallow copy of the optimizer that shares its state, but has the adder weights in groups of their own.
Schedulers and state dicts see only the user's groups, and an interrupted step leaves nothing to undo.

Some optimizers choose the rate inside the step. One that writes it into a group has it multiplied as it is
written, from its second step. One that estimates a single rate does so from the ordinary parameters, since
rescaled gradients make the estimate run away, and then steps the adder weights apart.
"""

from collections import defaultdict
from collections.abc import Mapping
from types import MappingProxyType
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
# rate so far, what the optimizer wrote into the adder weights' part of the group, and that it writes rates.
_PEAK, _WRITTEN, _SETS_RATES = "adder_peak_lr", "adder_group", "adder_sets_lr"
# The entries that differ for adder weights.
_RATES = "lr", "weight_decay"


class _Part(NamedTuple):
    source: Group  # the user's
    entries: Group  # before the step
    boosted: bool = False
    eta: float = 0
    kind: probe.Normalising | None = None  # only for adder weights
    rates: Mapping[str, Any] = MappingProxyType({})  # the user's, before the step


class _Watched(probe.Intercepted):
    """The adder weights' group, for an optimizer that may write its rates."""

    def __init__(self, part: _Part, ordinary: Group | None, peak: float) -> None:
        """The optimizer comes to `ordinary` first. `peak` is from before the group's present rate."""
        super().__init__(part.entries)
        self._part, self._ordinary, self._peak = part, ordinary, peak
        self._rates = dict(part.rates)
        self.written: Group = {}  # as the user's group would hold them

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self._rates or not isinstance(value, float | int):
            return super().__setitem__(key, value)
        source = self._part.source
        if self._rates[key] and (plain := (self._ordinary or self._rates)[key]):
            factor = self[key] / self._rates[key]
            # After `group["lr"] *= 0.99` the value has the factor already.
            if factor != 1 and (value > plain * factor**0.5) == (factor > 1):
                value = plain if self._ordinary else value / factor
        self._rates[key] = self.written[key] = value
        group = source | self._rates | {_PEAK: self._peak}
        dict.update(self, self._rates | _boosted(group, self._part.eta, self._part.kind))
        source.pop(_PEAK, None)
        if group[_PEAK]:
            source[_PEAK] = group[_PEAK]


class StandIn:
    def __init__(self, optimizer: Optimizer) -> None:
        # The object and its groups last from step to step, since a compiled step guards their identity.
        self.optimizer = object.__new__(type(optimizer))
        self._groups: defaultdict[int, Group] = defaultdict(dict)
        self._parts: list[tuple[_Part, Group]] = []  # each with the group that the step sees
        self._apart: list[Group] = []  # those that get a step of their own
        self._attributes: dict[str, Any] = {}  # before the step
        self._is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        # None until a step has shown it. Only such an optimizer gets watched groups, which do not compile.
        self._writes_rates = False if self._is_torchs else None
        self._peaks: dict[int, float] = {}  # before the step, by the id of the user's group

    def prepare(self, optimizer: Optimizer, etas: Mapping[int, float]) -> bool:
        """Whether the step needs the stand-in. `etas` goes by the parameters' ids."""
        if self._writes_rates is None and any(_SETS_RATES in each for each in optimizer.param_groups):
            self._writes_rates = True  # a resumed run
        if not self._is_torchs:
            self._peaks = {id(each): each.get(_PEAK, 0.0) for each in optimizer.param_groups}
        split = [_split(optimizer, group, etas) for group in optimizer.param_groups]
        self._parts, self._apart = [], []
        if not self._is_torchs:
            self._set_apart(split)
        # Each group keeps its index, for optimizers that give those a meaning.
        parts = [each[0] for each in split] + [part for each in split for part in each[1:]]
        may_write = self._writes_rates is not False
        if not (self._apart or any(part.boosted or (may_write and part.kind) for part in parts)):
            return False
        for index, part in enumerate(parts):
            if self._writes_rates and part.kind:
                group: Group = self._watched(part)
            else:
                group = self._groups[index]
                group.clear()
                group.update(part.entries)
            self._parts.append((part, group))
        self._attributes = {**vars(optimizer), "param_groups": [group for _, group in self._parts]}
        vars(self.optimizer).update(self._attributes)
        return True

    def _watched(self, part: _Part) -> _Watched:
        ordinary = (group for each, group in self._parts if each.source is part.source and not each.kind)
        return _Watched(part, next(ordinary, None), self._peaks[id(part.source)])

    def _set_apart(self, split: list[list[_Part]]) -> None:
        """Adds an ordinary part, if only an empty one, wherever the optimizer's own rate must show."""
        adders = [part for parts in split for part in parts if part.kind]
        one_rate = any(part.kind and part.kind.one_rate for part in adders)
        if one_rate and len(adders) == sum(map(len, split)):
            raise RuntimeError(
                "this optimizer estimates its rate, which it cannot do from adder weights alone: their "
                "gradients are rescaled. Give it the model's other parameters too"
            )
        for parts in split if one_rate or self._writes_rates else ():
            if parts[0].kind:
                parts.insert(0, _Part(parts[0].source, parts[0].source | {"params": []}))
            if one_rate:
                self._apart += [part.entries for part in parts[1:]]
                del parts[1:]

    def finish(self, optimizer: Optimizer) -> None:
        """Hands back what the step wrote, such as a count of steps, and lets go of the optimizer's state."""
        if not self._parts:
            return
        vars(optimizer).update(_changes(self._attributes, vars(self.optimizer)))
        self._writes_rates = bool(self._writes_rates)
        for part, group in self._parts:
            if written := _changes(part.entries, group):
                self._hand_back(part, group, written)
        for group in self._apart:  # from the estimate that the others began with. Its own is dropped
            vars(self.optimizer).update(self._attributes, param_groups=[group])
            probe.bare_step(self.optimizer)
        vars(self.optimizer).clear()
        self._parts, self._apart, self._attributes = [], [], {}

    def _hand_back(self, part: _Part, group: Group, written: Group) -> None:
        rates = {key: written.pop(key) for key in _RATES if key in written}
        if rates and part.kind and not self._is_torchs:
            self._writes_rates = part.source[_SETS_RATES] = True
            if not isinstance(group, _Watched):
                group = self._watched(part)
                group.update(rates)
            rates = group.written
        if part.boosted and written:
            part.source[_WRITTEN] = part.source.get(_WRITTEN, {}) | written
        if not part.boosted or len(part.entries["params"]) == len(part.source["params"]):
            part.source.update(written | rates)


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in after.items() if key not in before or before[key] is not value}


def _split(optimizer: Optimizer, group: Group, etas: Mapping[int, float]) -> list[_Part]:
    """The ordinary parameters, if any, and then the adder weights of each eta."""
    by_eta = defaultdict(list)
    for parameter in group["params"]:
        by_eta[etas.get(id(parameter), 0)].append(parameter)
    parts = []
    for eta, parameters in sorted(by_eta.items()) or [(0, [])]:
        kind = probe.normalising(optimizer, group, parameters[0].device) if eta and "lr" in group else None
        rates = _boosted(group, eta, kind)
        entries = {**group, "params": parameters}
        if rates:
            entries |= group.get(_WRITTEN, {}) | rates
        plain = {key: group[key] for key in _RATES if key in group} if kind else {}
        parts.append(_Part(group, entries, bool(rates), eta, kind, plain))
    return parts


def _boosted(group: Group, eta: float, kind: probe.Normalising | None) -> Group:
    """The entries that differ for adder weights, if any."""
    if kind is None or group["lr"] is None or (gain := _limited_gain(group, eta * _GAIN, kind)) <= 1:
        return {}
    if kind.decay_power:
        return {"lr": group["lr"] * gain, "weight_decay": group["weight_decay"] / gain**kind.decay_power}
    return {"lr": group["lr"] * gain}


def _limited_gain(group: Group, gain: float, kind: probe.Normalising) -> float:
    """The limit follows the schedule's peak, which it notes in the group, so that a decay keeps its shape."""
    peak, on_gpu = group.get(_PEAK, 0.0), isinstance(group["lr"], Tensor) and not group["lr"].is_cpu
    if not (on_gpu and peak):  # reading it there waits for the GPU, so that happens once
        announced = [float(group[key]) for key in ("initial_lr", "max_lr") if group.get(key) is not None]
        # An initial rate of 1 is that of a schedule that returns the rate itself.
        peak = max(peak, float(group["lr"]), *(each for each in announced if each != 1 or kind.one_rate))
    limit = _MAX_RATE / (kind.step if kind.step < _SMALL_STEP else 1)
    if kind.one_rate:
        limit = _MAX_RATE / float(group.get(probe.ESTIMATE, 1))
    if on_gpu or peak * gain > limit:
        group[_PEAK] = peak
    return limit / peak if peak * gain > limit else gain
