"""Notices any change to the weights and modules that a plan was made from, in microseconds."""

import copy
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from adderops import torch_private
from adderops.rewriting import held_modules

_MEMBERS = operator.itemgetter("_modules", "_parameters", "_buffers")
_LISTS = nn.Sequential, nn.ModuleList, nn.ModuleDict


class WeightWatch:
    """Holds a copy-on-write clone of each weight, so that any write moves the weight to a new address.

    Torch's version counter would miss writes through `.data`, and inference tensors have none. Memory that
    NumPy or another process can write is compared with a real copy instead.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._arm(weights)

    def holds(self, weights: Sequence[Tensor]) -> bool:
        if self._state_of(weights) == self._state:
            return all(torch.equal(weights[index], self._copies[index]) for index in self._lent)
        # A kernel that asks for a weight's address moves it too, and so does `torch.save`.
        is_same = all(map(_is_same, weights, self._copies))
        if is_same:
            self._arm(weights)
        return is_same

    def _arm(self, weights: Sequence[Tensor]) -> None:
        lent = [_is_lent(each) for each in weights]
        self._copies = [
            each.detach().clone() if is_lent else torch_private.lazy_clone(each.detach())
            for each, is_lent in zip(weights, lent, strict=True)
        ]
        self._lent = [index for index, is_lent in enumerate(lent) if is_lent]
        # Assigning to `.data` can also give a weight another view of the same memory.
        self._filters = [each.dim() > 1 for each in weights]
        self._parts = [each.nbytes != each.untyped_storage().nbytes() for each in weights]
        self._state = self._state_of(weights)

    def _state_of(self, weights: Sequence[Tensor]) -> list[Any]:
        return [
            *torch_private.storage_addresses(weights),
            *map(Tensor.numel, weights),
            *map(Tensor.stride, itertools.compress(weights, self._filters)),
            *map(Tensor.storage_offset, itertools.compress(weights, self._parts)),
        ]


def _is_same(weight: Tensor, copy: Tensor) -> bool:
    alike = (weight.dtype, weight.device, weight.stride()) == (copy.dtype, copy.device, copy.stride())
    return alike and torch.equal(weight, copy)


def _is_lent(weight: Tensor) -> bool:
    """NumPy's claim on a storage shows as that it cannot be resized."""
    storage = weight.untyped_storage()
    return not storage.resizable() or (weight.is_cpu and storage.is_shared())


def _is_users(name: str, value: Any) -> bool:
    """Whether it is a container that may be changed in place, other than torch's and our own."""
    return type(value) in (list, dict, set) and not name.startswith("_")


class ModuleWatch:
    """Covers each module's class, attributes, children and hooks, and which tensors it has."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(dict.fromkeys(modules))
        self._attributes = [vars(each) for each in self._modules]
        self._copies = [
            {name: copy.copy(value) if _is_users(name, value) else value for name, value in each.items()}
            for each in self._attributes
        ]
        self._members = [table for each in self._attributes for table in _MEMBERS(each) if table]
        self._others = [
            table
            for each in self._modules
            for table in (*_MEMBERS(vars(each)), *torch_private.forward_hooks(each))
        ]
        self._state = self._state_now()

    def holds(self) -> bool:
        members, *rest = self._state_now()
        try:
            return (
                rest == self._state[1:]
                and all(map(operator.is_, members, self._state[0]))
                and self._attributes == self._copies
            )
        except (RuntimeError, ValueError):  # an attribute has become another tensor or array
            return False

    def _state_now(self) -> list[Any]:
        members = [member for table in self._members for member in table.values()]
        return [members, [*map(len, self._others)], [*map(type, self._modules)]]


class HookWatch:
    """Whether any module inside has a hook, since Dynamo does not guard against new ones."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._containers: list[nn.Module] = []
        self._children: list[Any] | None = None
        self._hooks: list[dict[int, Any]] = []

    def finds_any(self) -> bool:
        if [child for each in self._containers for child in each._modules.values()] != self._children:
            modules = held_modules(self._root)
            self._containers = [each for each in modules if each._modules or isinstance(each, _LISTS)]
            self._children = [child for each in self._containers for child in each._modules.values()]
            self._hooks = [
                table
                for each in modules
                if each is not self._root
                for table in torch_private.forward_hooks(each)
            ]
        return any(self._hooks)
