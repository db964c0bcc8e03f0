"""What a norm after an adder layer remembers between two steps of that layer's weight. None of it is stored.

- Each call notes the offsets in its input. The step adds their change to the running mean.
- Calls between the same two steps may see different distributions, as in a Siamese network. Then each has
  statistics of its own, known by its turn, and the norm's buffers hold their average.
"""

import functools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from adderops.ops.norm.offsets import WHOLE, Offsets, Share, part, spread, unbundled

# For a loop that makes new buffers and takes no step. A DenseNet's layer has up to 50 for each call.
_MAX_FOLLOWERS = 4096
# More calls than this are taken for a loop that has stopped stepping.
_MAX_TURNS = 256
# More steps of other weights than lie between two of a GAN's generator.
_MISSED_STEPS = 10
# From this many on, joining weights of one shape takes fewer launches than a sum for each.
_WORTH_JOINING = 4

_PLAIN = Tensor, nn.Parameter
_Value = TypeVar("_Value")


class Turns:
    """One norm's calls. It holds none of the norm's tensors, which can therefore be freed."""

    __slots__ = "__weakref__", "averaging", "count", "rows", "steps", "trained"

    def __init__(self) -> None:
        self.count = 0  # since the last step
        self.steps = 0  # without which calls cannot be counted
        self.trained = False  # by a step of its own layer
        self.averaging = False  # since the statistics were reset, with no step
        self.rows: Tensor | None = None  # (2, turns, channels): each turn's mean and variance, if several

    def take(self, mean: Tensor, var: Tensor) -> int:
        """The turn of a call that is not the first, once it is counted."""
        turn = self.count - 1
        if self.averaging or not self.steps or turn >= _MAX_TURNS:
            self.rows = None
            return 0
        if self.rows is None or turn == self.rows.shape[1]:
            new = torch.stack((mean.detach(), var.detach()))[:, None]
            self.rows = torch.cat((new if self.rows is None else self.rows, new), 1)
        return turn

    def end(self, trained: bool) -> None:
        if self.rows is not None and self.count:
            self.rows = self.rows[:, : self.count]
        self.count, self.steps, self.averaging = 0, self.steps + 1, False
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


# By address: the turns of each running mean, and what awaits each weight's step.
_turns: dict[int, Turns] = {}
_followers: dict[int, dict[Any, _Follower]] = {}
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
    if not (address := _address(mean)):
        return None
    turns = _turns.get(address) or _entered(_turns, mean, Turns())
    if resets:
        turns.averaging, turns.rows = True, None
    turns.count += 1
    turn = 0 if turns.count == 1 else turns.take(mean, var)
    is_direct = len(offsets) == 1 and type(offsets[0].source) is nn.Parameter
    for index, (source, share, _) in enumerate(offsets if is_direct else unbundled(offsets)):
        if address := _address(source):
            own = _followers.get(address)
            if own is None:
                own = _entered(_followers, source, {})
            elif len(own) >= _MAX_FOLLOWERS:
                del own[next(iter(own))]
            copies = share.scales and [each.detach().clone() for each in share.scales]
            own[turns, turn, index] = _Follower(turns, turn, mean, var, share, copies)
    if not turns.trained:
        _untrained.add(turns)
        if turns.steps == _MISSED_STEPS and any(
            term.share.factor and term.source.grad_fn for term in offsets
        ):
            warnings.warn(
                "the running mean after a raw adder function is one step behind, since its weight is "
                "computed where no layer can repeat that. Pass centred=True, or use "
                "torch.nn.utils.parametrize on a layer",
                RuntimeWarning,
                stacklevel=1,
            )
    return turns, turn


def _address(tensor: Tensor) -> int:
    """0 for a sharded, fake or sparse tensor."""
    return tensor.data_ptr() if type(tensor) in _PLAIN and tensor.layout is torch.strided else 0


def _entered(table: dict[int, _Value], tensor: Tensor, value: _Value) -> _Value:
    """For as long as the storage lives. A weak reference to the tensor would stop `swap_tensors`."""
    table[tensor.data_ptr()] = value
    weakref.finalize(tensor.untyped_storage(), table.pop, tensor.data_ptr(), None)
    return value


class Derived(NamedTuple):
    """A weight that no optimizer holds as it is: a pruned, parametrized or sharded one."""

    key: Tensor
    offset: Callable[[], Tensor]  # measures it anew


class Step:
    """Made just before weights change, and finished after."""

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
                self._measure(offset, followers)
        for weight, stepped in pairs if _followers else ():
            if weight.dim() > 1 and (followers := self._moved(weight)):
                for each in followers:
                    if each.scales:
                        self._measure(functools.partial(offset_of, stepped), followers)
                        break
                else:
                    self._weights.append(stepped)
                    self._followers.append(followers)
        self._magnitudes: list[Tensor] = []
        if self._weights:
            with torch.no_grad():
                self._magnitudes += torch._foreach_abs(self._weights)
        if _untrained:
            for turns in _untrained:
                if not turns.trained:
                    turns.end(False)
            _untrained.clear()

    @torch.no_grad()
    def _measure(self, offset: Callable[[], Tensor], followers: list[_Follower]) -> None:
        self._measured.append((offset, offset(), followers))

    def __bool__(self) -> bool:
        return bool(self._weights or self._measured or self._shared)

    def _moved(self, source: Tensor) -> list[_Follower]:
        """Ends the turns of the source's followers, and gives those that hold its offset."""
        moved: list[_Follower] = []
        if not (own := _followers.get(_address(source))):
            return moved
        for follower in own.values():
            turns = follower.turns
            turns.end(True)
            if turns.rows is not None:
                self._shared[turns] = follower
            if follower.share.factor:
                moved.append(follower)
        own.clear()
        return moved

    def finish_later(self) -> None:
        """For an update that ends unannounced. A mean that was loaded or reset by then stays as it is."""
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
        shifts: list[tuple[Turns, Tensor, Tensor]] = []
        if self._weights:
            torch._foreach_sub_(self._magnitudes, torch._foreach_abs(self._weights))
        for change, followers in zip(_filter_sums(self._magnitudes), self._followers, strict=True):
            for each in followers:
                turns, turn, mean, _, share, _ = each
                if share is WHOLE and turns.rows is None and not turn and mean.is_same_size(change):
                    shifts.append((turns, mean.data, change))
                elif (moving := _moving_part(each)) is not None:
                    shifts.append((turns, moving, spread(change, share, (), moving.shape[0])))
        _add([*shifts, *self._measured_shifts()] if self._measured else shifts)
        for turns, follower in self._shared.items():
            turns.merge(follower.mean, follower.var)

    def _measured_shifts(self) -> Iterator[tuple[Turns, Tensor, Tensor]]:
        learnt = {each.untyped_storage().data_ptr() for each, _ in self._pairs if _address(each)}
        for offset, before, followers in self._measured:
            after = offset()
            for each in followers:
                if (mean := _moving_part(each)) is not None:
                    scales = [
                        live if _address(live) and live.untyped_storage().data_ptr() in learnt else copy
                        for live, copy in zip(each.share.scales, each.scales, strict=True)
                    ]
                    old = spread(before, each.share, each.scales, mean.shape[0])
                    yield each.turns, mean, spread(after, each.share, scales, mean.shape[0]) - old


def _add(shifts: Sequence[tuple[Turns, Tensor, Tensor]]) -> None:
    """In as few launches as can be, none of which adds to one norm's mean twice."""
    while shifts:
        means, amounts, later = {}, [], []
        for turns, mean, shift in shifts:
            if turns in means:
                later.append((turns, mean, shift))
            else:
                means[turns] = mean
                amounts.append(shift if shift.device == mean.device else shift.to(mean.device))
        torch._foreach_add_(list(means.values()), amounts)
        shifts = later


def _moving_part(follower: _Follower) -> Tensor | None:
    rows = follower.turns.rows
    if follower.turn >= (1 if rows is None else rows.shape[1]):
        return None
    return part(follower.mean.data if rows is None else rows[0, follower.turn], follower.share.channels)


def offset_of(weight: Tensor) -> Tensor:
    wide = torch.promote_types(weight.dtype, torch.float32)
    return whole(-weight.abs().sum(tuple(range(1, weight.dim())), dtype=wide))


def whole(tensor: Any) -> Tensor:
    """Gathers a sharded tensor."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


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
