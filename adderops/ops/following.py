"""What a norm after an adder layer remembers between two steps of that layer's weight. None of it is stored.

- Each call notes the offsets in its input. The step adds their change to the running mean.
- Calls between the same two steps may see different distributions, as in a Siamese network. Then each has
  statistics of its own, known by its turn, and the norm's buffers hold their average.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from adderops.ops.offsets import Offsets, Share, part, spread, unbundled

# For a loop that makes new buffers and takes no step. A DenseNet's layer has up to 50 for each call.
_MAX_FOLLOWERS = 4096
# More calls than this are taken for a loop that has stopped stepping.
_MAX_TURNS = 256
# From this many on, joining weights of one shape takes fewer launches than a sum for each.
_WORTH_JOINING = 4

_PLAIN = Tensor, nn.Parameter


class Turns:
    """One norm's calls. It holds none of the norm's tensors, which can therefore be freed."""

    def __init__(self) -> None:
        self.count = 0  # since the last step
        self.stepped = False  # ever, without which calls cannot be counted
        self.trained = False  # by a step of its own layer
        self.averaging = False  # since the statistics were reset, with no step
        self.rows: Tensor | None = None  # (2, turns, channels): each turn's mean and variance, if several

    def take(self, mean: Tensor, var: Tensor, resets: bool) -> int:
        """The turn of a new call."""
        turn = self.count
        self.count += 1
        self.averaging |= resets
        if self.averaging or not self.stepped or turn >= _MAX_TURNS:
            self.rows = None
            return 0
        if turn and (self.rows is None or turn == self.rows.shape[1]):
            new = torch.stack((mean.detach(), var.detach()))[:, None]
            self.rows = torch.cat((new if self.rows is None else self.rows, new), 1)
        return turn

    def end(self, trained: bool) -> None:
        if self.rows is not None and self.count:
            self.rows = self.rows[:, : self.count]
        self.count, self.stepped, self.averaging = 0, True, False
        self.trained |= trained

    def merge(self, mean: Tensor, var: Tensor) -> None:
        if self.rows is not None:
            torch._foreach_copy_([mean.data, var.data], self.rows.mean(1).unbind())
            if self.rows.shape[1] == 1:
                self.rows = None


class _Follower(NamedTuple):
    turns: Turns
    turn: int
    mean: Tensor
    var: Tensor
    share: Share
    scales: Sequence[Tensor]  # copies of the share's, since a compiled graph reuses its memory


# Both go by a tensor's storage, then its place there. A weak reference to the tensor itself would stop
# `torch.utils.swap_tensors`. These are the turns of each running mean, and what awaits each weight's step.
_turns: weakref.WeakKeyDictionary[Any, dict[int, Turns]] = weakref.WeakKeyDictionary()
_followers: weakref.WeakKeyDictionary[Any, dict[int, dict[Any, _Follower]]] = weakref.WeakKeyDictionary()
# Those after frozen layers, for which any step counts.
_untrained: weakref.WeakSet[Turns] = weakref.WeakSet()
# What must happen before running statistics are next used.
_pending: list[Callable[[], None]] = []


def defer(action: Callable[[], None]) -> None:
    _pending.append(action)


def settle() -> None:
    while not is_dynamo_compiling() and _pending:
        try:
            action = _pending.pop()
        except IndexError:  # another thread took it
            return
        action()


def follow(mean: Tensor, var: Tensor, offsets: Offsets, resets: bool) -> tuple[Turns, int] | None:
    """Notes a norm's call, unless its buffers are fake or sharded. It `resets` them if its momentum is 1."""
    if type(mean) not in _PLAIN:
        return None
    places, place = _turns.setdefault(mean.untyped_storage(), {}), mean.storage_offset()
    turns = places.get(place) or places.setdefault(place, Turns())
    turn = turns.take(mean, var, resets)
    for index, (source, share, _) in enumerate(unbundled(offsets)):
        if type(source) in _PLAIN and source.layout == torch.strided:
            own = _followers.setdefault(source.untyped_storage(), {}).setdefault(source.storage_offset(), {})
            copies = share.scales and [each.detach().clone() for each in share.scales]
            own[turns, turn, index] = _Follower(turns, turn, mean, var, share, copies)
            if len(own) > _MAX_FOLLOWERS:
                del own[next(iter(own))]
    if not turns.trained:
        _untrained.add(turns)
    return turns, turn


def _take_followers(source: Tensor) -> list[_Follower]:
    if type(source) not in _PLAIN or source.layout != torch.strided:
        return []
    places = _followers.get(source.untyped_storage())
    return list(places.pop(source.storage_offset(), {}).values()) if places else []


class Derived(NamedTuple):
    """A weight that no optimizer holds as it is: a pruned, parametrized or sharded one."""

    key: Tensor
    offset: Callable[[], Tensor]  # measures it anew


class Step:
    """Made just before weights change, and finished after."""

    @torch.no_grad()
    def __init__(self, pairs: Sequence[tuple[Tensor, Tensor]], derived: Iterable[Derived]) -> None:
        """Each pair is a tensor that may be a layer's weight, and the parameter that is stepped for it."""
        settle()
        self._weights: list[Tensor] = []
        self._followers: list[list[_Follower]] = []  # of each weight
        # Where the difference of the weights does not suffice: a measure, its value now, and its followers.
        self._measured: list[tuple[Callable[[], Tensor], Tensor, list[_Follower]]] = []
        self._shared: dict[Turns, _Follower] = {}
        self._pairs = pairs
        for key, offset in derived:
            if followers := self._moved(key):
                self._measured.append((offset, offset(), followers))
        for weight, stepped in pairs if _followers else ():
            if weight.dim() > 1 and (followers := self._moved(weight)):
                if any([each.scales for each in followers]):
                    offset = _measure(stepped)
                    self._measured.append((offset, offset(), followers))
                else:
                    self._weights.append(stepped)
                    self._followers.append(followers)
        self._magnitudes = list(torch._foreach_abs(self._weights)) if self._weights else []
        if _untrained:
            for turns in _untrained:
                if not turns.trained:
                    turns.end(False)
            _untrained.clear()

    def __bool__(self) -> bool:
        return bool(self._weights or self._measured or self._shared)

    def _moved(self, source: Tensor) -> list[_Follower]:
        """Ends the turns of the source's followers, and gives those that hold its offset."""
        moved = []
        for follower in _take_followers(source):
            turns = follower.turns
            turns.end(True)
            if turns.rows is not None:
                self._shared[turns] = follower
            if follower.share.factor:
                moved.append(follower)
        return moved

    def finish_later(self) -> None:
        """For an update that ends unannounced. A mean that has been loaded or reset by then stays as it is."""
        groups = [*self._followers, *[each[2] for each in self._measured], self._shared.values()]
        means = {each.turns: each.mean.data for group in groups for each in group}
        before = [each.clone() for each in means.values()]

        def finish() -> None:
            found = [each.clone() for each in means.values()]
            self.finish()
            for mean, old, new in zip(means.values(), before, found, strict=True):
                torch.where((old == new).all(), mean, new, out=mean)

        if means:
            defer(finish)

    @torch.no_grad()
    def finish(self) -> None:
        # One launch must not add to the same mean twice, so the n-th batch has each norm's n-th shift.
        batches: defaultdict[int, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        counts: dict[Turns, int] = {}
        for turns, mean, shift in self._shifts():
            count = counts[turns] = counts.get(turns, 0) + 1
            means, shifts = batches[count]
            means.append(mean)
            shifts.append(shift if shift.device == mean.device else shift.to(mean.device))
        for means, shifts in batches.values():
            torch._foreach_add_(means, shifts)
        for turns, follower in self._shared.items():
            turns.merge(follower.mean, follower.var)

    def _shifts(self) -> Iterable[tuple[Turns, Tensor, Tensor]]:
        if self._weights:
            torch._foreach_sub_(self._magnitudes, torch._foreach_abs(self._weights))
        for change, followers in zip(_filter_sums(self._magnitudes), self._followers, strict=True):
            for each in followers:
                if (mean := _moving_part(each)) is not None:
                    yield each.turns, mean, spread(change, each.share, (), mean.shape[0])
        learnt = {_address(each) for each, _ in self._pairs} if self._measured else set()
        for offset, before, followers in self._measured:
            after = offset()
            for each in followers:
                if (mean := _moving_part(each)) is not None:
                    pairs = zip(each.share.scales, each.scales, strict=True)
                    scales = [live if _address(live) in learnt else copy for live, copy in pairs]
                    old = spread(before, each.share, each.scales, mean.shape[0])
                    yield each.turns, mean, spread(after, each.share, scales, mean.shape[0]) - old


def _moving_part(follower: _Follower) -> Tensor | None:
    rows = follower.turns.rows
    if follower.turn >= (1 if rows is None else rows.shape[1]):
        return None
    return part(follower.mean.data if rows is None else rows[0, follower.turn], follower.share.channels)


def _address(tensor: Tensor) -> int:
    is_plain = type(tensor) in _PLAIN and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else -id(tensor)


def offset_of(weight: Tensor) -> Tensor:
    wide = torch.promote_types(weight.dtype, torch.float32)
    return whole(-weight.abs().sum(tuple(range(1, weight.dim())), dtype=wide))


def whole(tensor: Any) -> Tensor:
    """Gathers a sharded tensor."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _measure(weight: Tensor) -> Callable[[], Tensor]:
    return lambda: offset_of(weight)


def _filter_sums(weights: Sequence[Tensor]) -> list[Tensor]:
    alike = defaultdict(list)
    for index, weight in enumerate(weights):
        alike[weight.shape, weight.dtype, weight.device].append(index)
    sums: dict[int, Tensor] = {}
    for (shape, *_), indices in alike.items():
        group, dims = [weights[index] for index in indices], tuple(range(1 - len(shape), 0))
        if len(group) < _WORTH_JOINING:
            sums.update(zip(indices, [each.sum(dims) for each in group], strict=True))
        else:
            sums.update(zip(indices, torch.cat(group).sum(dims).chunk(len(group)), strict=True))
    return [sums[index] for index in range(len(weights))]
