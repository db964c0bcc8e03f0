"""Notices any change to the weights and modules that a plan was made from, in microseconds."""

import copy
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from adderops import torch_private

_MEMBERS = operator.itemgetter("_modules", "_parameters", "_buffers")


class WeightWatch:
    """Holds a copy-on-write clone of each weight, so that any write moves the weight to a new address.

    Torch's version counter would miss writes through `.data`, and inference tensors have none. Memory that
    NumPy or another process can write is compared with a real copy instead.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._exposed = [
            (index, each.detach().clone()) for index, each in enumerate(weights) if _is_exposed(each)
        ]
        self._clones = [torch_private.lazy_clone(each.detach()) for each in weights if not _is_exposed(each)]
        # Assigning to `.data` can also give a weight another view of the same memory.
        self._filters = [each.dim() > 1 for each in weights]
        self._parts = [each.nbytes != each.untyped_storage().nbytes() for each in weights]
        self._state = self._state_of(weights)

    def holds(self, weights: Sequence[Tensor]) -> bool:
        return self._state_of(weights) == self._state and all(
            torch.equal(weights[index], copy) for index, copy in self._exposed
        )

    def _state_of(self, weights: Sequence[Tensor]) -> list[Any]:
        return [
            *torch_private.storage_addresses(weights),
            *map(Tensor.numel, weights),
            *map(Tensor.stride, itertools.compress(weights, self._filters)),
            *map(Tensor.storage_offset, itertools.compress(weights, self._parts)),
        ]


def _is_exposed(weight: Tensor) -> bool:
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
