"""The cache of prepared calls.

Checking a call and choosing its kernel take longer than a small layer's arithmetic, and a network makes the
same calls at every step. So that work is done once for each cache key: the implementation, its options, the
requested backend, and the shape, strides, dtype and device of each tensor. The cache holds no tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adderops import backends
from adderops.ops import layout

# Sized to several large networks at several batch sizes.
_MAX_CALLS = 8192

Tensors = Sequence[Any]  # with None for an absent one
Launch = Callable[..., None]  # takes the operands, and then the results to fill
Spec = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]  # a shape and strides come first


def spec_of(tensor: Tensor) -> Spec:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def all_dense(tensors: Tensors, _results: Tensors) -> Tensors:
    return [None if each is None else layout.dense(each) for each in tensors]


class Implementation(NamedTuple):
    """The steps from a call to its kernel. They may read only what the cache key holds, and keep no tensor.

    Attributes:
        options: the named tuple that the other fields get their options in.
        allocate: `(tensors, options)` checks the call, and returns a tuple of empty results.
        bind: `(tensors, results, options)` returns the `Launch`, given arranged tensors, none of them empty.
        arrange: `(tensors, results)` returns the operands in the layouts that kernels take.
    """

    options: Any
    allocate: Callable[[Tensors, Any], Tensors]
    bind: Callable[[Tensors, Tensors, Any], Launch]
    arrange: Callable[[Tensors, Tensors], Tensors] = all_dense


class PreparedCall:
    """A checked call, which runs on any tensors with the same specs."""

    def __init__(self, implementation: Implementation, tensors: Tensors, options: Any) -> None:
        self.options = options = implementation.options(*options)
        results = implementation.allocate(tensors, options)
        self.results = [None if each is None else spec_of(each) for each in results]
        self._arrange: Callable[[Tensors, Tensors], Tensors] | None = None
        self._launch: Launch | None = None
        if tensors[0].numel() and results[0].numel():
            arranged = implementation.arrange(tensors, results)
            if any(new is not old for new, old in zip(arranged, tensors, strict=True)):
                self._arrange = implementation.arrange
            self._launch = implementation.bind(arranged, results, options)

    def run(self, tensors: Tensors, **launch_options: Any) -> Tensors:
        results: list[Tensor | None] = [None] * len(self.results)
        for index, spec in enumerate(self.results):
            if spec is not None:
                shape, strides, dtype, device = spec
                results[index] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        if self._launch is None:  # every result is empty, or a sum of no terms
            return [None if each is None else each.zero_() for each in results]
        if self._arrange is not None:
            tensors = self._arrange(tensors, results)
        self._launch(*tensors, *results, **launch_options)
        return results


_calls: dict[tuple[Any, ...], PreparedCall] = {}


def prepare(implementation: Implementation, tensors: Tensors, options: Any) -> PreparedCall:
    specs = [None if x is None else (x.shape, x.stride(), x.dtype, x.device) for x in tensors]
    key = implementation, options, backends.requested(), *specs
    call = _calls.get(key)
    if call is None:
        if len(_calls) >= _MAX_CALLS:
            _calls.clear()
        call = _calls[key] = PreparedCall(implementation, tensors, options)
    return call


def clear() -> None:
    """Drops every prepared call, and with it the kernel that was chosen for it."""
    _calls.clear()
